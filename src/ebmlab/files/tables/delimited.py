"""Read training data from CSV files, as programs and spreadsheets save them."""

from collections.abc import Sequence
from pathlib import Path

from ebmlab.errors import InputError
from ebmlab.files.tables.columns import Column, InferredColumn, NominalColumn, finish_categories
from ebmlab.files.tables.names import Labels, label_columns, label_count, named_columns
from ebmlab.files.tables.numbers import NumberColumn, check_decimal
from ebmlab.files.tables.sheet import ROW_NUMBER_NAMES, Sheet, are_default_names, could_be_name
from ebmlab.files.tables.sniffing import SAMPLE_ROWS, sniff, spaces_as_tabs
from ebmlab.files.tables.table import TRUTH, ParsedTable
from ebmlab.files.text import read_lines


def read_delimited(
    path: Path, labels: Labels, decimal: str | None, nominal: Sequence[str], ignore: Sequence[str]
) -> ParsedTable:
    """Read a multilabel CSV file. The arguments are those of `read_multilabel`."""
    count = label_count(labels)
    # Labels that are given by name need a header.
    sheet = Sheet(sniff(path, read_lines(path)), lambda cells: not count or _is_header(cells, count))
    _check_first_name(sheet)
    names = sheet.names
    chosen_labels = label_columns(path, names, labels)
    ignored = set(named_columns(path, names, ignore, "ignore") + sheet.row_numbers)
    as_words = set(named_columns(path, names, nominal, "nominal"))
    used = [column for column in range(len(names)) if column not in ignored]
    inferred = [column for column in used if column not in as_words]
    decimal = decimal or sheet.decimal_mark(inferred)
    numbers = _number_readers(sheet, inferred, decimal)
    readers: dict[int, Column] = {
        column: InferredColumn(numbers[column]) if column in numbers else NominalColumn() for column in used
    }
    values, lines = sheet.read(readers, decimal)
    categories = finish_categories(readers, values)
    percentages = [column for column, reader in numbers.items() if reader.has_percentages]
    return ParsedTable(path, values, names, chosen_labels, sorted(ignored), categories, lines, percentages)


def read_columns(path: Path, count: int, wanted: Sequence[str] | None, decimal: str | None) -> ParsedTable:
    """Read `count` columns of numbers: those that `wanted` names, or else all that the file has."""
    check_decimal(decimal)
    text = spaces_as_tabs(read_lines(path))
    # A DataFrame's default names, 0 and 1, can be told from a point only if other points have fractions.
    has_fractions = any("." in line for line in text[1:SAMPLE_ROWS])
    default_names = [str(i) for i in range(count)]

    def is_header(cells: list[str]) -> bool:
        return bool(wanted) or (has_fractions and cells == default_names) or _is_header(cells, count)

    sheet = Sheet(sniff(path, text), is_header)
    _check_first_name(sheet)
    if wanted:
        chosen = named_columns(path, sheet.names, wanted, "columns")
    else:
        chosen = [column for column in range(len(sheet.names)) if column not in sheet.row_numbers]
    if len(chosen) != count:
        listed = ", ".join(map(repr, sheet.names[:8]))
        raise InputError(f"{path} has {len(chosen)} columns ({listed}). Set columns to the names of {count}.")
    decimal = decimal or sheet.decimal_mark(sorted(chosen))
    readers = _number_readers(sheet, chosen, decimal)
    values, lines = sheet.read(readers, decimal)
    names = [sheet.names[column] for column in chosen]
    percentages = [i for i, column in enumerate(chosen) if readers[column].has_percentages]
    return ParsedTable(path, values[:, chosen], names, labels=(), lines=lines, percentages=percentages)


def _number_readers(sheet: Sheet, columns: Sequence[int], decimal: str) -> dict[int, NumberColumn]:
    return {column: NumberColumn(f"{sheet.path}, line", sheet.names[column], decimal) for column in columns}


def _is_header(cells: list[str], count: int) -> bool:
    """Tell whether a first row holds names, given that the last `count` columns never hold words."""
    if len(cells) > 2 and are_default_names(cells):
        return True
    named = [could_be_name(cell) and cell.lower() not in TRUTH for cell in cells[-count:]]
    others_are_named = all(could_be_name(cell) for cell in cells[:-count] if cell)
    return all(named) or (any(named) and others_are_named)


def _check_first_name(sheet: Sheet) -> None:
    """Refuse a first column with no name that does not just number the rows, since its role is unclear."""
    if sheet.names[0] in ROW_NUMBER_NAMES and not sheet.row_numbers:
        raise InputError(f"{sheet.path}: the first column has no name. Name it, or remove it.")
