"""Find the delimiter of a CSV file, and split the file into rows. Every command reads CSV through this."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ebmlab.errors import InputError
from ebmlab.files.limits import check_shape

# An earlier delimiter wins a tie. The comma is last because it also occurs within numbers.
DELIMITERS = "\t;|,"
SAMPLE_ROWS = 50
# Excel takes a first line such as "sep=;" as the delimiter.
DELIMITER_HINT = re.compile(r'"?sep=(.)"?[,;\t]*')


class CsvRow(NamedTuple):
    """Hold a row's cells, and the number of the line on which it starts."""

    line: int
    cells: list[str]


class CsvText(NamedTuple):
    """Hold the lines of a CSV file, with their delimiter. `path` is the file that messages name."""

    path: Path
    lines: list[str]
    delimiter: str

    def raw_rows(self) -> Iterator[CsvRow]:
        """Yield every row, with any space that follows a cell's text. A blank line has no cells."""
        # What follows the last line end is not a line.
        lines = self.lines if self.lines[-1] else self.lines[:-1]
        ended = False

        def with_line_ends() -> Iterator[str]:
            nonlocal ended
            yield from (f"{line}\n" for line in lines)
            ended = True

        reader = csv.reader(with_line_ends(), delimiter=self.delimiter, skipinitialspace=True)
        line = 1
        try:
            for cells in reader:
                # The reader asks for a line past the last one only while it is inside quotes.
                if ended:
                    raise csv.Error("a quote is never closed")
                yield CsvRow(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, line {line}: {error}.") from None

    def rows(self) -> Iterator[CsvRow]:
        """Yield each row that is not empty, without the space around its cells."""
        for line, cells in self.raw_rows():
            stripped = list(map(str.strip, cells))
            if any(stripped):
                yield CsvRow(line, stripped)

    def sample(self) -> list[CsvRow]:
        """Return the first rows that are not empty."""
        return list(islice(self.rows(), SAMPLE_ROWS))


def sniff(
    path: Path, lines: list[str], is_known_header: Callable[[list[str]], bool] | None = None
) -> CsvText:
    """Find the delimiter of a file's lines.

    A `sep=` line decides if there is one. Next, a caller that knows its header gets the delimiter that
    splits one of the first rows into that header. Otherwise, the delimiter that splits the most lines into
    equally many cells wins.
    """
    if hint := DELIMITER_HINT.fullmatch(lines[0]):
        return CsvText(path, ["", *lines[1:]], hint[1])
    if is_known_header:
        for delimiter in DELIMITERS:
            text = CsvText(path, lines, delimiter)
            with suppress(InputError):  # the wrong delimiter can leave a quote open
                if any(is_known_header(row.cells) for row in islice(text.rows(), SAMPLE_ROWS)):
                    return text
    sample = list(islice(filter(str.strip, lines), SAMPLE_ROWS))
    votes = {delimiter: _rows_of_equal_width(path, sample, delimiter) for delimiter in DELIMITERS}
    best = max(votes, key=votes.__getitem__)
    if not votes[best]:
        raise InputError(f"{path} has no columns separated by commas, semicolons, tabs or bars.")
    return CsvText(path, lines, best)


def has_delimiter(line: str) -> bool:
    return any(delimiter in line for delimiter in DELIMITERS)


def spaces_as_tabs(lines: list[str]) -> list[str]:
    """Separate the columns with tabs if spaces are all that separates them, as `numpy.savetxt` writes."""
    if any(map(has_delimiter, lines)):
        return lines
    return ["\t".join(line.removeprefix("# ").split()) for line in lines]


def _rows_of_equal_width(path: Path, sample: list[str], delimiter: str) -> int:
    """Count the rows that have the most common number of cells, among those with more than one."""
    check_shape(path, 1, max(line.count(delimiter) for line in sample))
    try:
        widths = Counter(len(row) for row in csv.reader(sample, delimiter=delimiter) if len(row) > 1)
    except csv.Error:
        return 0
    return max(widths.values(), default=0)
