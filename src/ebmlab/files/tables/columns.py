"""Read the columns of a CSV file that hold categories, or that may turn out to."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.files.tables.names import tidy
from ebmlab.files.tables.numbers import MISSING, PLACEHOLDERS, NumberColumn, first_lines
from ebmlab.files.tables.table import TRUTH

FEW_CATEGORIES = 20
# Dates, times, amounts and spreadsheet errors, which would otherwise pass for categories.
NOT_A_CATEGORY = re.compile(r"[\W_]*+\d[\d\W_TZ]*+|#[A-Z/0]+[!?]")


class NominalColumn:
    """Read a column in which every cell is a category, even one that looks like a number."""

    def __init__(self) -> None:
        self.first_lines: dict[str, int] = {}  # for each category, in order of occurrence
        self._codes: dict[str, int] = {}

    def read(self, cells: Sequence[str], lines: Sequence[int]) -> NDArray[np.float64]:
        """Return a provisional code for each cell, or NaN if it is missing. `finish` makes them final."""
        codes: dict[str, float] = {}
        for cell, line in first_lines(cells, lines).items():
            if cell.lower() in MISSING:
                codes[cell] = math.nan
                continue
            category = cell.lower() if cell.lower() in TRUTH else tidy(cell)
            self.first_lines.setdefault(category, line)
            codes[cell] = self._codes.setdefault(category, len(self._codes))
        return np.fromiter(map(codes.__getitem__, cells), np.float64, len(cells))

    def finish(self, values: NDArray[np.float64]) -> list[str]:
        """Return the sorted categories, and recode `values` in place, so that row order has no effect."""
        found = set(self._codes)
        # A column of only yes, or of only no, still has both categories.
        for pair in ({"no", "yes"}, {"false", "true"}):
            if found and found < pair:
                found = pair
        categories = sorted(found)
        position = {category: index for index, category in enumerate(categories)}
        final_codes = np.array([position[category] for category in self._codes])
        present = ~np.isnan(values)
        values[present] = final_codes[values[present].astype(int)]
        return categories


class InferredColumn:
    """Read a column that is numeric or nominal, whichever its cells show. It may not be both."""

    def __init__(self, numbers: NumberColumn) -> None:
        self.numbers = numbers
        self._words = NominalColumn()
        self._rows = 0
        self._word_codes: dict[int, NDArray[np.float64]] = {}  # by the first row of each block with words

    def read(self, cells: Sequence[str], lines: Sequence[int]) -> NDArray[np.float64]:
        """Return the cells' numbers, with NaN in place of words until `finish` is called."""
        values, words = self.numbers.read_with_words(cells, lines)
        for word, line in words.items():
            if NOT_A_CATEGORY.fullmatch(word):
                raise self._error(line, f"is {word[:60]!r}, which is not a plain number")
        if words:
            only_words = [cell if cell in words else "" for cell in cells]
            self._word_codes[self._rows] = self._words.read(only_words, lines)
        self._rows += len(cells)
        return values

    def finish(self, values: NDArray[np.float64]) -> list[str]:
        """Return the categories of a nominal column, and put their codes into `values`. Else return none."""
        words = self._words.first_lines
        if not words:
            return []
        if not np.isnan(values).all():
            for word, line in words.items():
                if word.lower() not in PLACEHOLDERS:
                    raise self._error(line, f"is {word[:60]!r}, but is a number elsewhere")
            return []
        self._check_categories(words, len(values))
        for start, codes in self._word_codes.items():
            values[start : start + len(codes)] = codes
        return self._words.finish(values)

    def _check_categories(self, words: Mapping[str, int], rows: int) -> None:
        """Refuse words that look like identifiers, or like two spellings of one category."""
        if len(words) > max(FEW_CATEGORIES, rows / 2):
            raise self._error(min(words.values()), f"has {len(words):,} different texts, like an identifier")
        spellings: dict[str, str] = {}
        for word, line in words.items():
            plain = " ".join(unicodedata.normalize("NFKC", word).casefold().rstrip(".").split())
            earlier = spellings.setdefault(plain, word)
            if earlier != word:
                raise self._error(line, f"is {word!r}, which may be a misspelling of {earlier!r}")

    def _error(self, line: int, fault: str) -> InputError:
        return self.numbers.error(line, f"{fault}. Correct it, or list the column under nominal or ignore.")


Column = NumberColumn | NominalColumn | InferredColumn


def finish_categories(readers: Mapping[int, Column], values: NDArray[np.float64]) -> dict[int, list[str]]:
    """Return the categories of each column that has any, and give those columns their final codes."""
    categories = {}
    for column, reader in readers.items():
        if not isinstance(reader, NumberColumn) and (found := reader.finish(values[:, column])):
            categories[column] = found
    return categories
