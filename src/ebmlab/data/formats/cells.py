"""What a spreadsheet's cell means: a number, a missing value or a word."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from ebmlab.data.formats.columns import tidy
from ebmlab.data.formats.table import TRUTH
from ebmlab.errors import InputError

MISSING = {"", "?", "na", "n/a", "#n/a", "nan", "null"}
FEW_CATEGORIES = 20
# Dates, times, amounts and spreadsheet errors, which would otherwise pass for categories.
NOT_A_CATEGORY = re.compile(r"[\W_]*+\d[\d\W_TZ]*+|#[A-Z/0]+[!?]")
# The marks that group thousands beside each decimal mark.
GROUPING = {".": ", '’\u00a0\u202f", ",": ". '’\u00a0\u202f"}
NUMBER = {
    mark: re.compile(
        rf"[-+−]?(?:(?:[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"
        r"|[-+]?inf(?:inity)?",
        re.IGNORECASE | re.ASCII,
    )
    for mark, grouping in GROUPING.items()
}
TO_PYTHON = {
    mark: str.maketrans({**dict.fromkeys(grouping), mark: ".", "−": "-"})
    for mark, grouping in GROUPING.items()
}


def number(cell: str, decimal: str) -> float | None:
    """The cell's value, NaN if it is missing, or None if it is a word."""
    if NUMBER[decimal].fullmatch(cell):
        return float(cell.translate(TO_PYTHON[decimal]))
    return float("nan") if cell.lower() in MISSING else None


def is_word(cell: str) -> bool:
    return number(cell, ".") is None and number(cell, ",") is None


def decimal_mark(path: Path, cells: Iterable[tuple[int, str]], delimiter: str) -> str:
    """The mark that the first telling number uses. One such as 1,234 tells nothing."""
    doubtful = None
    for line, cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark, pattern in NUMBER.items() if pattern.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
            # Between commas, 1.234 is what every program writes for a fraction.
            if marks and not (delimiter == "," and "." in cell):
                doubtful = doubtful or (line, cell)
    if doubtful:
        raise InputError(
            f"{path}, line {doubtful[0]}: {doubtful[1]!r} may be a fraction or thousands. "
            "Set decimal to '.' or ','."
        )
    return "."


class CellCoder:
    """Turns rows into numbers, coding each column's words in the order of their arrival."""

    def __init__(
        self, path: Path, names: list[str], decimal: str, ignored: list[int], nominal: list[int]
    ) -> None:
        self.path, self.names, self.decimal = path, names, decimal
        self.ignored, self.nominal = set(ignored), set(nominal)
        self.codes: dict[int, dict[str, int]] = {}
        self.word_cells: Counter[int] = Counter()
        self.first_lines: dict[int, dict[str, int]] = {}

    def convert(self, line: int, row: list[str]) -> list[float]:
        # Most rows hold only plain numbers, which need no pattern. Python would read 1_0 as ten.
        text = "".join(row)
        if not (self.ignored or self.nominal or "_" in text or GROUPING[self.decimal][0] in text):
            with suppress(ValueError):
                return [float(cell.replace(",", ".")) for cell in row]
        return [self._value(line, column, cell) for column, cell in enumerate(row)]

    def _value(self, line: int, column: int, cell: str) -> float:
        if column in self.ignored:
            return 0
        if column in self.nominal:
            if cell.lower() in MISSING:
                return np.nan
        elif (value := number(cell, self.decimal)) is not None:
            return value
        elif NOT_A_CATEGORY.fullmatch(cell):
            raise self._refusal(line, column, f"is {cell[:60]!r}, which is not a plain number")
        self.word_cells[column] += 1
        word = cell.lower() if cell.lower() in TRUTH else tidy(cell)
        self.first_lines.setdefault(column, {}).setdefault(word, line)
        codes = self.codes.setdefault(column, {})
        return codes.setdefault(word, len(codes))

    def categories(self, values: np.ndarray) -> dict[int, list[str]]:
        """Sort each column's words, and recode `values` to match, so that the rows' order has no say."""
        categories = {}
        for column, codes in self.codes.items():
            present, line = ~np.isnan(values[:, column]), min(self.first_lines[column].values())
            if self.word_cells[column] < present.sum():
                raise self._refusal(line, column, f"is {next(iter(codes))[:60]!r}, but is a number elsewhere")
            if column not in self.nominal:
                self._check_categories(column, len(values))
            # A column of only yes, or only no, still has both categories.
            for pair in (("no", "yes"), ("false", "true")):
                if set(codes) < set(pair):
                    codes.update({word: 1 for word in pair if word not in codes})
            categories[column] = sorted(codes)
            ranks = np.argsort([codes[word] for word in categories[column]])
            values[present, column] = ranks[values[present, column].astype(int)]
        return categories

    def _check_categories(self, column: int, rows: int) -> None:
        lines = self.first_lines[column]
        if len(lines) > max(FEW_CATEGORIES, rows / 2):
            raise self._refusal(min(lines.values()), column, f"has {len(lines):,} texts, like an identifier")
        spellings: dict[str, str] = {}
        for word, line in lines.items():
            plain = " ".join(unicodedata.normalize("NFKC", word).casefold().rstrip(".").split())
            if (earlier := spellings.setdefault(plain, word)) != word:
                raise self._refusal(line, column, f"is {word!r}, which may be a misspelling of {earlier!r}")

    def _refusal(self, line: int, column: int, fault: str) -> InputError:
        name = self.names[column]
        return InputError(
            f"{self.path}, line {line}: {name!r} {fault}. Mend it, or list it under nominal or ignore."
        )
