"""Read a CSV file in which any column may hold numbers or categories, and none has to be a label."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ebmlab.files.tables.columns import Column, InferredColumn, NominalColumn, finish_categories
from ebmlab.files.tables.delimited import _check_first_name, _number_readers
from ebmlab.files.tables.names import named_columns
from ebmlab.files.tables.numbers import check_decimal, is_number
from ebmlab.files.tables.sheet import Sheet, are_default_names, could_be_name
from ebmlab.files.tables.sniffing import SAMPLE_ROWS, CsvText, has_delimiter, sniff
from ebmlab.files.tables.table import ParsedTable
from ebmlab.files.text import read_lines


def read_plain_csv(
    path: Path, decimal: str | None, nominal: Sequence[str], ignore: Sequence[str], has_header: bool = False
) -> ParsedTable:
    """Read all columns as features. Unless `has_header` says so, the first row shows whether it has names."""
    check_decimal(decimal)
    lines = read_lines(path)
    text = sniff(path, lines) if any(map(has_delimiter, lines[:SAMPLE_ROWS])) else CsvText(path, lines, "\t")
    sheet = Sheet(text, lambda cells: has_header or _is_header(cells, text))
    _check_first_name(sheet)
    ignored = set(named_columns(path, sheet.names, ignore, "ignore") + sheet.row_numbers)
    as_words = set(named_columns(path, sheet.names, nominal, "nominal")) - ignored
    inferred = [column for column in range(len(sheet.names)) if column not in ignored | as_words]
    decimal = decimal or sheet.decimal_mark(inferred)
    numbers = _number_readers(sheet, inferred, decimal)
    readers: dict[int, Column] = {column: InferredColumn(reader) for column, reader in numbers.items()}
    readers |= {column: NominalColumn() for column in as_words}
    values, row_lines = sheet.read(readers, decimal)
    categories = finish_categories(readers, values)
    percentages = [column for column, reader in numbers.items() if reader.has_percentages]
    return ParsedTable(path, values, sheet.names, (), sorted(ignored), categories, row_lines, percentages)


def _is_header(cells: list[str], text: CsvText) -> bool:
    """Tell whether a first row holds names. A word that recurs in its column may be a category instead."""
    if len(cells) > 2 and are_default_names(cells):
        return True
    counts = Counter(place for row in text.sample() for place in enumerate(row.cells))
    recurring = {cell for (_, cell), count in counts.items() if count > 1}
    words = {cell for cell in cells if could_be_name(cell)}
    # A name can be a whole number, such as a year, but a fraction is taken for data.
    has_fraction = any(is_number(cell) and not cell.isdecimal() for cell in set(cells) - words)
    return len(words - recurring) >= max(len(words & recurring), 1) and not has_fraction
