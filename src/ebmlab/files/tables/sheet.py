"""Find the table in a CSV file, below any titles and within any margins, and read its columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.files.limits import check_shape
from ebmlab.files.tables.columns import Column, NominalColumn
from ebmlab.files.tables.names import tidy
from ebmlab.files.tables.numbers import (
    MISSING,
    find_decimal_mark,
    is_number,
    is_percentage,
    without_percent_sign,
)
from ebmlab.files.tables.sniffing import DELIMITERS, CsvRow, CsvText

# pandas and R write row numbers into a first column with no name. pandas reads that back under the second.
ROW_NUMBER_NAMES = ("", "Unnamed: 0")
# Cells are converted a block of rows at a time, which bounds the memory that their text takes.
BLOCK_CELLS = 200_000
MIN_BLOCK_ROWS = 32


class Sheet:
    """Locate the table in a CSV file.

    Args:
        text: The file's lines and delimiter.
        is_header: A function that tells whether the cells of the table's first row are column names.
        keep_empty_rows: Whether a row of empty cells is a row of missing values, and not a gap to skip.
            A blank line is such a row only in a table of one column.

    Attributes:
        names: The name of each column. Without a header, they are "column 1", "column 2" and so on.
        row_numbers: `[0]` if the first column only numbers the rows, and otherwise `[]`.
    """

    def __init__(
        self, text: CsvText, is_header: Callable[[list[str]], bool], keep_empty_rows: bool = False
    ) -> None:
        self.text = text
        self.path = text.path
        self._keep_empty_rows = keep_empty_rows
        sample = text.sample()
        if not sample:
            raise InputError(f"{self.path} has no data rows.")
        titles = _count_titles(sample)
        first, *below = sample[titles:]
        left = min(_filled(row)[0] for row in sample[titles:])
        self._span = slice(left, _filled(first)[-1] + 1)
        self.row_numbers: list[int] = []
        if is_header(_header_candidate(first, below)[self._span]):
            self.names = [tidy(cell) for cell in first.cells[self._span]]
            self.names[0] = self.names[0].removeprefix("# ")  # numpy.savetxt writes a header as a comment
            if self.names[0] in ROW_NUMBER_NAMES and _numbers_the_rows(below, left):
                self.row_numbers = [0]
            self._first_line = first.line + 1
        elif titles:
            raise InputError(
                f"{self.path}, line {sample[0].line}: this is neither a full header nor a data row."
            )
        else:
            self._span = slice(left, max(_filled(row)[-1] for row in sample) + 1)
            self.names = [f"column {i + 1}" for i in range(self._span.stop - left)]
            self._first_line = 1
        self._data_lines = self._find_data_lines()
        check_shape(self.path, len(self._data_lines), len(self.names))

    def rows(self, strip: bool = True) -> Iterator[CsvRow]:
        """Yield the table's rows, each with a cell for every column."""
        last_line = max(self._data_lines, default=0)
        for line, raw_cells in self.text.raw_rows():
            if line < self._first_line:
                continue
            cells = list(map(str.strip, raw_cells))
            if any(cells):
                self._check_fits(line, cells)
                yield CsvRow(line, (cells if strip else raw_cells)[self._span])
            elif self._keep_empty_rows and (len(cells) > 1 or (len(self.names) == 1 and line <= last_line)):
                yield CsvRow(line, [""] * len(self.names))

    def decimal_mark(self, columns: Sequence[int]) -> str:
        """Find the decimal mark from the numbers in these columns."""
        # A comma that is also the delimiter can be part of a cell only within quotes.
        sign_of_comma = '"' if self.text.delimiter == "," else ","
        if not any("." in text or sign_of_comma in text for text in self._data_lines.values()):
            return "."
        cells = ((row.line, row.cells[column]) for row in self.rows() for column in columns)
        return find_decimal_mark(self.path, cells, self.text.delimiter)

    def read(self, readers: Mapping[int, Column], decimal: str) -> tuple[NDArray[np.float64], list[int]]:
        """Read each column with its reader.

        Returns:
            The values, shaped `(rows, columns)`, with zeros where there is no reader, and each row's line.
        """
        values = np.zeros((len(self._data_lines), len(self.names)))
        if not any(isinstance(reader, NominalColumn) for reader in readers.values()):
            numbers = self._read_plain_numbers(list(readers), decimal)
            if numbers is not None:
                values[:, list(readers)] = numbers
                return values, list(self._data_lines)
        lines: list[int] = []
        rows = self.rows()
        while block := list(islice(rows, max(BLOCK_CELLS // len(self.names), MIN_BLOCK_ROWS))):
            block_lines = [row.line for row in block]
            cells = list(zip(*(row.cells for row in block), strict=True))
            target = values[len(lines) : len(lines) + len(block)]
            for column, reader in readers.items():
                target[:, column] = reader.read(cells[column], block_lines)
            lines += block_lines
        return values[: len(lines)], lines

    def _read_plain_numbers(self, columns: list[int], decimal: str) -> NDArray[np.float64] | None:
        """Read the columns with NumPy's compiled parser, or return None if they are not all plain numbers."""
        delimiter = self.text.delimiter
        lines = list(self._data_lines.values())
        if not (lines and columns and self._span.start == 0 and delimiter in DELIMITERS):
            return None
        # NumPy would skip blank lines, and overlook extra cells.
        if any(not line or '"' in line or line.count(delimiter) != len(self.names) - 1 for line in lines):
            return None
        if decimal == ",":
            if delimiter == "," or any("." in line for line in lines):
                return None
            lines = [line.replace(",", ".") for line in lines]
        try:
            return np.loadtxt(lines, delimiter=delimiter, usecols=columns, comments=None, ndmin=2)
        except ValueError:
            return None

    def _find_data_lines(self) -> dict[int, str]:
        """Map the number of each line that may hold a row to its text."""
        numbered = list(enumerate(self.text.lines, 1))[self._first_line - 1 :]
        if not self._keep_empty_rows:
            return {line: text for line, text in numbered if text.strip(f"{self.text.delimiter} ")}
        if len(self.names) > 1:
            return {line: text for line, text in numbered if text}
        while numbered and not numbered[-1][1]:  # blank lines at the end of a file are not rows
            numbered.pop()
        return dict(numbered)

    def _check_fits(self, line: int, cells: list[str]) -> None:
        place = f"{self.path}, line {line}"
        if len(cells) < self._span.stop or any(cells[self._span.stop :]):
            raise InputError(f"{place}: expected {self._span.stop} cells, but found {len(cells)}.")
        if any(cells[: self._span.start]):
            raise InputError(f"{place}: there is a cell to the left of the table's first column.")


def could_be_name(cell: str) -> bool:
    """Tell whether a cell is neither a plain number nor missing. A percentage, as in 95%, can be a name."""
    return is_percentage(cell) or not (is_number(cell) or cell.lower() in MISSING)


def are_default_names(cells: list[str]) -> bool:
    """Tell whether the filled cells are 0, 1, 2 and so on, as pandas calls columns that have no names."""
    filled = [cell for cell in cells if cell]
    return filled == [str(i) for i in range(len(filled))]


def _filled(row: CsvRow) -> list[int]:
    """Return the positions of the cells that are not empty."""
    return [position for position, cell in enumerate(row.cells) if cell]


def _count_titles(sample: list[CsvRow]) -> int:
    """Count the leading rows that start with a word, and fill at most half as many cells as later rows."""
    widths = [len(_filled(row)) for row in sample]
    if max(widths) == 1:  # in a table of one column, a title cannot be told from the header
        return 0
    max_width = max(1, int(np.median(widths[len(widths) // 2 :])) // 2)
    for count, row in enumerate(sample[:-1]):
        first_cell = next(filter(None, row.cells))
        if widths[count] > max_width or not could_be_name(first_cell) or is_percentage(first_cell):
            return count
    return len(sample) - 1


def _header_candidate(first: CsvRow, below: list[CsvRow]) -> list[str]:
    """Return the first row's cells. A percentage above other percentages is data, and loses its sign."""
    percent_columns = {i for row in below for i, cell in enumerate(row.cells) if is_percentage(cell)}
    return [
        without_percent_sign(cell) if i in percent_columns and is_percentage(cell) else cell
        for i, cell in enumerate(first.cells)
    ]


def _numbers_the_rows(rows: list[CsvRow], position: int) -> bool:
    """Tell whether the cells at this position are distinct whole numbers."""
    cells = [row.cells[position] for row in rows if len(row.cells) > position]
    return all(cell.isdecimal() for cell in cells) and len(set(cells)) == len(cells)
