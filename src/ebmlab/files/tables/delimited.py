"""CSV as programs and spreadsheets save it, and what each cell means: a number, a missing value or a word."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from ebmlab.errors import InputError
from ebmlab.files.limits import check_shape
from ebmlab.files.tables.names import Labels, label_columns, label_count, named_columns, tidy
from ebmlab.files.tables.sniffing import SAMPLE_ROWS, CsvRow, sniff, spaces_as_tabs
from ebmlab.files.tables.table import TRUTH, ParsedTable
from ebmlab.files.text import read_lines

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

# pandas' name for the nameless first column in which it, and R, number the rows.
ROW_NUMBERS = "Unnamed: 0"

NumberedCells = tuple[int, list[str]]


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


class Sheet:
    """A file's table: its columns' names, and its rows without any titles above them."""

    def __init__(self, path: Path, lines: list[str], is_header: Callable[[list[str]], bool]) -> None:
        self.text = sniff(path, lines)
        self.path, self.lines, self.delimiter = self.text
        sample = self.text.sample()
        if not sample:
            raise InputError(f"{path} has no data rows.")
        self.names, self.span, self.start = _layout(path, sample, is_header)
        body = islice(self.lines, self.start - 1, None)
        self.size = sum(1 for line in body if line.strip(f"{self.delimiter} "))
        check_shape(path, self.size, len(self.names))
        self.row_numbers = [0] if self.names[0] == ROW_NUMBERS else []

    def body(self) -> Iterator[NumberedCells]:
        rows = self.text.rows()
        return (_fit(self.path, row, self.span) for row in rows if row[0] >= self.start)

    def decimal_mark(self, skipped: set[int]) -> str:
        cells = ((line, cell) for line, row in self.body() for i, cell in enumerate(row) if i not in skipped)
        return decimal_mark(self.path, cells, self.delimiter)

    def table(self, coder: CellCoder, labels: Sequence[int]) -> ParsedTable:
        values = np.empty((self.size, len(self.names)))
        lines: list[int] = []
        for line, row in self.body():
            values[len(lines)] = coder.convert(line, row)
            lines.append(line)
        values = values[: len(lines)]
        return ParsedTable(
            self.path, values, self.names, labels, [*coder.ignored], coder.categories(values), lines
        )


def check_decimal(decimal: str | None) -> None:
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal is {decimal!r}, but must be '.' or ','.")


def read_delimited(
    path: Path, labels: Labels, decimal: str | None, nominal: Sequence[str], ignore: Sequence[str]
) -> ParsedTable:
    sheet = Sheet(path, read_lines(path), lambda row: _is_header(row, labels))
    names = sheet.names
    chosen = label_columns(path, names, labels)
    ignored = named_columns(path, names, ignore, "ignore") + sheet.row_numbers
    as_words = named_columns(path, names, nominal, "nominal")
    coder = CellCoder(path, names, decimal or sheet.decimal_mark({*ignored, *as_words}), ignored, as_words)
    return sheet.table(coder, chosen)


def read_columns(
    path: Path, count: int, wanted: Sequence[str] | None, decimal: str | None
) -> tuple[np.ndarray, list[str], list[int]]:
    """The `wanted` columns of numbers, or else the file's only `count`; their names; and each row's line."""
    check_decimal(decimal)
    text = spaces_as_tabs(read_lines(path))
    # A DataFrame's default names, 0 and 1, can be told from a point only if the points are not whole.
    fractional = any("." in line for line in text[1:SAMPLE_ROWS])
    default_names = [list(map(str, range(count)))] * fractional
    sheet = Sheet(path, text, lambda row: bool(wanted) or row in default_names or _is_header(row, count))
    everything = [i for i in range(len(sheet.names)) if i not in sheet.row_numbers]
    chosen = named_columns(path, sheet.names, wanted, "columns") if wanted else everything
    if len(chosen) != count:
        listed = ", ".join(map(repr, sheet.names[:8]))
        raise InputError(f"{path} has {len(chosen)} columns ({listed}). Set columns to the names of {count}.")
    mark = decimal or sheet.decimal_mark(set(range(len(sheet.names))).difference(chosen))
    values, lines = [], []
    for line, row in sheet.body():
        for i in chosen:
            if (value := number(row[i], mark)) is None:
                raise InputError(f"{path}, line {line}: {sheet.names[i]!r} is {row[i][:60]!r}, not a number.")
            values.append(value)
        lines.append(line)
    return np.reshape(values, (-1, count)), [sheet.names[i] for i in chosen], lines


def _layout(
    path: Path, sample: list[CsvRow], is_header: Callable[[list[str]], bool]
) -> tuple[list[str], range, int]:
    """The columns' names, their positions within a row, and the line on which the data start."""
    filled = [[column for column, cell in enumerate(row) if cell] for _, row in sample]
    usual = max(1, int(np.median([len(columns) for columns in filled[len(filled) // 2 :]])) // 2)
    titles = 0
    while titles < len(sample) - 1 and len(filled[titles]) <= usual and _is_title(sample[titles][1]):
        titles += 1
    (line, first), body = sample[titles], sample[titles + 1 :]
    span = range(min(columns[0] for columns in filled[titles:]), filled[titles][-1] + 1)
    if not is_header(first[span.start : span.stop]):
        if titles:
            raise InputError(f"{path}, line {sample[0][0]}: this is neither a full header nor a data row.")
        span = range(span.start, max(columns[-1] for columns in filled) + 1)
        return [f"column {column + 1}" for column in range(len(span))], span, line
    names = [tidy(cell) for cell in first[span.start : span.stop]]
    names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes a header
    if names[0] in ("", ROW_NUMBERS):
        cells = [row[span.start] for _, row in body if len(row) > span.start]
        if not all(cell.isdecimal() for cell in cells) or len(set(cells)) < len(cells):
            raise InputError(f"{path}, line {line}: the first column has no name. Name it, or remove it.")
        names[0] = ROW_NUMBERS
    return names, span, line + 1


def _is_title(row: list[str]) -> bool:
    return is_word(next(filter(None, row)))


def _is_header(row: list[str], labels: Labels) -> bool:
    if not (count := label_count(labels)):
        return True
    if len(row) > 2 and [cell for cell in row if cell] == list(map(str, range(sum(map(bool, row))))):
        return True  # a DataFrame's default names
    named = [is_word(cell) and cell.lower() not in TRUTH for cell in row[-count:]]
    return all(named) or (any(named) and all(map(is_word, filter(None, row[:-count]))))


def _fit(path: Path, row: NumberedCells, span: range) -> NumberedCells:
    line, cells = row
    if len(cells) < span.stop or any(cells[span.stop :]):
        raise InputError(f"{path}, line {line}: expected {span.stop} cells, but found {len(cells)}.")
    if any(cells[: span.start]):
        raise InputError(f"{path}, line {line}: there is a cell to the left of the table's first column.")
    return line, cells[span.start : span.stop]
