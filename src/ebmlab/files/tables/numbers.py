"""Read the numbers in a CSV file. Training, `predict` and `verdict` all follow these rules.

- A file has one decimal mark, a point or a comma. The other one, a space or an apostrophe may separate
  thousands.
- A column of percentages is read without the sign, so 88% is 88. A column may not mix the two forms.
- An empty cell is missing, as are the usual words for that. So are a dash and "none", among numbers.
"""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ebmlab.errors import InputError

# These three sets are in lower case.
NAN = {"nan", "+nan", "-nan"}
MISSING = {"", "?", "na", "n/a", "#n/a", "null", *NAN}
# These are missing values in a column of numbers, but categories in a column of words.
PLACEHOLDERS = {"-", "–", "—", "−", "none"}

OTHER_MARK = {".": ",", ",": "."}
SPACES_AND_APOSTROPHES = " \u00a0\u2009\u202f'’"


def _number_pattern(decimal: str) -> re.Pattern[str]:
    thousands = OTHER_MARK[decimal] + SPACES_AND_APOSTROPHES
    return re.compile(
        rf"""
        [-+−]?
        (?: (?: [1-9]\d{{0,2}} (?:[{thousands}]\d{{3}})+ | \d+ )    # the whole part, grouped or not
            (?: [{decimal}]\d* )?                                   # and any fraction
          | [{decimal}]\d+                                          # or only a fraction
        )
        (?: [eE][-+]?\d+ )?
        | [-+]? (?ai:inf(?:inity)?)
        """,
        re.VERBOSE,
    )


_NUMBER = {decimal: _number_pattern(decimal) for decimal in OTHER_MARK}
_TO_PYTHON = {
    decimal: str.maketrans({**dict.fromkeys(other + SPACES_AND_APOSTROPHES), decimal: ".", "−": "-"})
    for decimal, other in OTHER_MARK.items()
}
_MISSING_AS_NAN = {spelling: "nan" for word in MISSING for spelling in (word, word.upper())}


def parse_number(cell: str, decimal: str) -> float | None:
    """Return a cell's value, NaN if it is missing, or None if it is a word."""
    digits = without_percent_sign(cell)
    if _NUMBER[decimal].fullmatch(digits):
        return float(digits.translate(_TO_PYTHON[decimal]))
    return math.nan if cell.lower() in MISSING else None


def without_percent_sign(cell: str) -> str:
    return cell.removesuffix("%").rstrip()


def is_number(cell: str) -> bool:
    """Tell whether a cell is a number or a percentage, with either decimal mark."""
    return bool(_possible_marks(cell))


def is_percentage(cell: str) -> bool:
    return cell.endswith("%") and is_number(cell)


def check_decimal(decimal: str | None) -> None:
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal is {decimal!r}, but must be '.' or ','.")


def find_decimal_mark(path: Path, cells: Iterable[tuple[int, str]], delimiter: str) -> str:
    """Return the decimal mark of the first number that has only one reading.

    Args:
        path: The file that an error names.
        cells: Pairs of a line number and a cell.
        delimiter: What separates the file's columns.

    Raises:
        InputError: Some number, such as 1,234, has two readings, and no other settles it.
    """
    ambiguous = None
    for line, cell in cells:
        if "." not in cell and "," not in cell:
            continue
        marks = _possible_marks(cell)
        if len(marks) == 1:
            return marks[0]
        # Between commas, 1.234 is what every program writes for a fraction.
        if marks and not ambiguous and not (delimiter == "," and "." in cell):
            ambiguous = f"{path}, line {line}: {cell!r} may be a fraction or thousands"
    if ambiguous:
        raise InputError(f"{ambiguous}. Set decimal (--decimal for predict and verdict) to '.' or ','.")
    return "."


class NumberColumn:
    """Read one column of numbers, in one block of cells or in several.

    Args:
        where: What an error puts before a cell's position, such as "a.csv, line".
        name: The column's name.
        decimal: The decimal mark.
    """

    def __init__(self, where: str, name: str, decimal: str) -> None:
        self.where = where
        self.name = name
        self.decimal = decimal
        # The line and the text of a percentage and of a plain number, once the column has shown one.
        self._percentage: tuple[int, str] | None = None
        self._plain: tuple[int, str] | None = None

    @property
    def has_percentages(self) -> bool:
        return self._percentage is not None

    def read(self, cells: Sequence[str], lines: Sequence[int]) -> NDArray[np.float64]:
        """Return the cells' values, with NaN for missing ones. A word is an error."""
        values, words = self.read_with_words(cells, lines)
        for word, line in words.items():
            if word.lower() not in PLACEHOLDERS:
                raise self.error(line, f"is {word[:60]!r}, not a number such as 1234{self.decimal}5.")
        return values

    def read_with_words(
        self, cells: Sequence[str], lines: Sequence[int]
    ) -> tuple[NDArray[np.float64], dict[str, int]]:
        """Return the cells' values, with NaN for words and missing ones, and each word's first line."""
        values = _plain_numbers(cells, self.decimal)
        if values is not None:
            finite = np.isfinite(values)
            if finite.any():
                first = int(finite.argmax())
                self._note_form(lines[first], cells[first])
            return values, {}
        parsed = {}
        words = {}
        for cell, line in first_lines(cells, lines).items():
            value = parse_number(cell, self.decimal)
            if value is None:
                words[cell] = line
            elif math.isfinite(value):
                self._note_form(line, cell)
            parsed[cell] = math.nan if value is None else value
        return np.fromiter(map(parsed.__getitem__, cells), np.float64, len(cells)), words

    def error(self, line: int, fault: str) -> InputError:
        return InputError(f"{self.where} {line}: {self.name!r} {fault}")

    def _note_form(self, line: int, cell: str) -> None:
        """Refuse a mix of percentages and plain numbers, in which 0.5 might mean 0.5% or 50%."""
        if cell.endswith("%"):
            self._percentage = self._percentage or (line, cell)
            other = self._plain
        else:
            self._plain = self._plain or (line, cell)
            other = self._percentage
        if other:
            raise self.error(
                line,
                f"is {cell!r}, but is {other[1]!r} elsewhere. Write all its numbers as percentages, or none.",
            )


def first_lines(cells: Sequence[str], lines: Sequence[int]) -> dict[str, int]:
    """Map each distinct cell to the line on which it first occurs, in order of occurrence."""
    earliest = dict(zip(reversed(cells), reversed(lines), strict=True))
    return {cell: earliest[cell] for cell in dict.fromkeys(cells)}


def _possible_marks(cell: str) -> list[str]:
    """Return the decimal marks under which a cell is a number."""
    digits = without_percent_sign(cell)
    return [decimal for decimal, pattern in _NUMBER.items() if pattern.fullmatch(digits)]


def _plain_numbers(cells: Sequence[str], decimal: str) -> NDArray[np.float64] | None:
    """Convert all the cells at once, or return None if any needs `parse_number`. Most columns need none."""
    text = "".join(cells)
    if "_" in text or OTHER_MARK[decimal] in text:  # Python would read 1_0 as ten
        return None
    if decimal == ",":
        cells = [cell.replace(",", ".") for cell in cells]
    try:
        return np.fromiter(map(float, map(_MISSING_AS_NAN.get, cells, cells)), np.float64, len(cells))
    except ValueError:
        return None
