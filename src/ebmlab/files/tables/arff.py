"""Read Mulan's and MEKA's ARFF files, splitting each line into words as Weka does."""

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ebmlab.errors import InputError
from ebmlab.files.limits import check_shape
from ebmlab.files.tables.names import Labels, label_columns, label_count, named_columns, tidy, unescaped
from ebmlab.files.tables.table import ParsedTable
from ebmlab.files.text import read_lines

# Commas and white space both separate words.
WORD = re.compile(
    r"""
      '(?:\\.|[^'\\])*+'                    # a word in single quotes
    | "(?:\\.|[^"\\])*+"                    # a word in double quotes
    | (?!['"])(?:[^\0- ,%{}\\]++|\\%?)++    # a bare word
    | %.*                                   # a comment
    | [{}'"]                                # a brace, or a quote that is never closed
    """,
    re.VERBOSE,
)
QUOTES = {"'", '"'}
BRACES = {"{", "}"}
ESCAPE = re.compile(r"\\([0-3][0-7]{2}|[0-7]{1,2}|.)")
CONTROL_CHARACTERS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
EMPTY_CELL = re.compile(r"(^|,)\s*+(?=,|$)")
# In the relation, MEKA's `-C n` says that the first n columns are labels, or the last if n is negative.
MEKA_COUNT = re.compile(r"""[:\s'"]-C\s+(-?\d{1,9})\b(.*)""")
# Weka appends each filter to the relation, and leaves MEKA's count as it was.
MOVES_COLUMNS = re.compile(r"attribute\.(Reorder|Remove|Add|Copy|AttributeSelection|StringToWordVector)")

NumberedLines = list[tuple[int, str]]
CellParser = Callable[[str], float]


class _Header(NamedTuple):
    relation: str
    names: list[str]
    types: list[list[str]]  # the words of each attribute's type


def arff_names(path: Path) -> list[str]:
    """Return the names of a file's attributes."""
    header_lines, _ = _sections(path)
    return _parse_header(path, header_lines).names


def read_arff(path: Path, labels: Labels, ignore: Sequence[str], labelled: bool = True) -> ParsedTable:
    """Read a dense or sparse ARFF file.

    If `labelled` is false, no column is taken as a label, and a line of only commas is a row of missing
    values, so that each row gets a prediction.
    """
    header_lines, rows = _sections(path, keep_empty_rows=not labelled)
    header = _parse_header(path, header_lines)
    ignored = named_columns(path, header.names, ignore, "ignore")
    parsers, categories = _cell_parsers(path, header, set(ignored))
    # A sparse row leaves out zeros. For a nominal attribute, zero is the first category.
    values = np.zeros((len(rows), len(header.names)))
    for row, (number, line) in zip(values, rows, strict=True):
        try:
            cells = _cells(line, len(header.names))
            row[list(cells)] = [np.nan if word == "?" else parsers[i](word) for i, word in cells.items()]
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}.") from None
    lines = [number for number, _ in rows]

    def table_with_labels(columns: list[int]) -> ParsedTable:
        return ParsedTable(path, values, header.names, columns, ignored, categories, lines)

    def can_be_labels(columns: list[int]) -> bool:
        try:
            table_with_labels(columns).label_array()
        except InputError:
            return False
        return True

    return table_with_labels(_choose_labels(path, header, labels, can_be_labels) if labelled else [])


def _sections(path: Path, keep_empty_rows: bool = False) -> tuple[NumberedLines, NumberedLines]:
    """Return the lines of the header and those of the data, without empty lines and comments."""
    every_line = list(enumerate(read_lines(path), 1))
    lines = [(number, line) for number, line in every_line if _has_words(line)]
    start = next((i for i, (_, line) in enumerate(lines) if _words(line)[0].lower() == "@data"), None)
    if start is None:
        raise InputError(f"{path} is not an ARFF file: it has no @data line.")
    data_number, data_line = lines[start]
    rows = [
        (number, line)
        for number, line in every_line[data_number:]
        if _has_words(line) or (keep_empty_rows and line.lstrip().startswith(","))
    ]
    # The first row may follow @data on the same line.
    rest = data_line[data_line.index("@") + len("@data") :]
    if _has_words(rest):
        rows.insert(0, (data_number, rest))
    check_shape(path, len(rows), start - 1)
    return lines[:start], rows


def _has_words(line: str) -> bool:
    first = WORD.search(line)
    return first is not None and not first[0].startswith("%")


def _words(line: str) -> list[str]:
    """Split a line into words, which keep their quotes, and drop any comment."""
    words = WORD.findall(line)
    return words[:-1] if words and words[-1].startswith("%") else words


def _unquoted(word: str) -> str:
    """Remove a word's quotes and escapes. Some programs escape a quote in a bare word too."""
    if word[0] not in QUOTES:
        return unescaped(word)
    return ESCAPE.sub(_escaped_character, word[1:-1])


def _escaped_character(match: re.Match[str]) -> str:
    escape = match[1]
    if escape[0] in "01234567":
        return chr(int(escape, 8))
    return CONTROL_CHARACTERS.get(escape, escape)


def _parse_header(path: Path, lines: NumberedLines) -> _Header:
    relation = ""
    names: list[str] = []
    types = []
    for number, line in lines:
        keyword, *rest = _words(line)
        if keyword.lower() == "@attribute" and len(rest) > 1 and QUOTES.isdisjoint(rest):
            names.append(tidy(_unquoted(rest[0])))
            types.append(rest[1:])
        elif keyword.lower() == "@relation" and not (relation or names):
            relation = " ".join([keyword, *rest])
        else:
            raise InputError(f"{path}, line {number}: expected `@attribute NAME TYPE`, not {line[:60]!r}.")
    if not names:
        raise InputError(f"{path} declares no attributes.")
    return _Header(relation, names, types)


def _cell_parsers(
    path: Path, header: _Header, ignored: set[int]
) -> tuple[list[CellParser], dict[int, list[str]]]:
    """Return a parser for each column's cells, and the categories of the nominal columns."""
    parsers: list[CellParser] = []
    categories = {}
    for column, (name, declared) in enumerate(zip(header.names, header.types, strict=True)):
        if column in ignored:
            parsers.append(lambda word: 0)
        elif re.match(r"(numeric|real|integer)\b", _unquoted(declared[0]), re.IGNORECASE):
            parsers.append(_number)
        else:
            categories[column], parser = _nominal(path, name, declared)
            parsers.append(parser)
    return parsers, categories


def _number(word: str) -> float:
    with suppress(ValueError):
        if "_" not in word:  # Python would read 1_0 as ten
            return float(word.strip("'\""))
    raise ValueError(f"{word[:60]!r} is not a number")


def _nominal(path: Path, name: str, declared: list[str]) -> tuple[list[str], CellParser]:
    """Return a nominal attribute's categories, and a parser from a cell to the index of its category."""
    words = declared[1:-1]
    codes = {tidy(_unquoted(word)): code for code, word in enumerate(words)}
    is_list = declared[0] == "{" and declared[-1] == "}" and BRACES.isdisjoint(words)
    if not is_list or not words or len(codes) < len(words):
        raise InputError(
            f"{path}: {name!r} has the type {' '.join(declared)[:60]!r}, which is neither numeric nor a list "
            f"of distinct categories. Correct it, or leave it out with ignore=[{name!r}]."
        )
    as_written = {word: code for code, word in enumerate(words)}

    def code(word: str) -> int:
        if word in as_written:  # most cells are, and need no unquoting
            return as_written[word]
        category = tidy(_unquoted(word))
        if category not in codes:
            raise ValueError(f"{word[:60]} is not among the declared categories of {name!r}")
        return codes[category]

    return list(codes), code


def _cells(line: str, width: int) -> dict[int, str]:
    """Map each column that a dense or sparse row mentions to its word."""
    words = _words(line)
    has_weight = len(words) > 3 and words[-3] == "{" and words[-1] == "}"
    if has_weight:
        if _number(words[-2]) != 1:
            raise ValueError("the row has an instance weight, which is not supported")
        words = words[:-3]
    elif len(words) < width and words[:1] != ["{"]:
        # Weka refuses empty cells, but they can only be missing values.
        words = _words(EMPTY_CELL.sub(r"\1?", line))
    is_sparse = words[0] == "{" and words[-1] == "}"
    if is_sparse:
        words = words[1:-1]
    if not (QUOTES | BRACES).isdisjoint(words) or (is_sparse and not _are_indexed(words)):
        raise ValueError(f"{line[:60]!r} is not an ARFF row (check its commas, quotes and braces)")
    if is_sparse:
        cells = dict(zip(map(int, words[::2]), words[1::2], strict=True))
        if 2 * len(cells) < len(words):
            raise ValueError("an index occurs twice")
        fits = max(cells, default=0) < width
    else:
        cells = dict(enumerate(words))
        fits = len(cells) == width
    if not fits:
        raise ValueError(f"the row does not fit the {width} declared attributes")
    return cells


def _are_indexed(words: list[str]) -> bool:
    """Tell whether the words are pairs of a column's index and a value."""
    return len(words) % 2 == 0 and all(map(str.isdecimal, words[::2]))


def _choose_labels(
    path: Path, header: _Header, labels: Labels, can_be_labels: Callable[[list[int]], bool]
) -> list[int]:
    """Choose the label columns: by `labels`, else by an XML file, else by the relation, which may be stale.

    A count means the last columns, unless the relation has the same count for the first ones. Then the XML
    file or the columns' values must show which end is meant.
    """
    names = header.names
    xml = _xml_beside(path)
    meka = MEKA_COUNT.search(header.relation)
    count = label_count(labels)
    if labels is None and (xml or not meka):
        return label_columns(path, names, xml)
    if labels is not None and not count:
        return label_columns(path, names, labels)

    declared = int(meka[1]) if meka else 0
    columns_moved = bool(meka and MOVES_COLUMNS.search(meka[2]))
    if not count and not 0 < abs(declared) < len(names):
        raise InputError(f"{path} declares -C {declared}, but has {len(names)} attributes.")
    last = label_columns(path, names, count or abs(declared))
    first = list(range(len(last)))
    from_xml = None
    with suppress(InputError):  # an XML file that does not fit the table cannot overrule the user
        from_xml = label_columns(path, names, xml)

    if count and count != declared:
        disagrees = from_xml != last if from_xml else declared not in (0, -count)
        if disagrees:
            overruled = xml if from_xml else f"its -C {declared}"
            message = f"{path}: labels={count} takes the last columns, though {overruled} names others"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return last
    if from_xml in (first, last):
        return from_xml
    if count and (columns_moved or not can_be_labels(first)) and can_be_labels(last):
        return last
    declared_end, other_end = (first, last) if declared > 0 else (last, first)
    if (count or columns_moved) and can_be_labels(other_end):
        doubt = f"labels={count} means the last columns" if count else "a filter has since moved its columns"
        raise InputError(
            f"{path} declares -C {declared}, but {doubt}, so its labels may be the first or the last. "
            "Set labels to their names or to a Mulan XML file, or correct the @relation line."
        )
    return declared_end


def _xml_beside(path: Path) -> Path | None:
    """Find NAME.xml beside NAME.arff or NAME-train.arff, in upper or lower case."""
    without_split = re.sub(r"[-_.](train|test|valid)\w*(-sparse)?$", "", path.stem, flags=re.IGNORECASE)
    files = {file.stem.lower(): file for file in path.parent.glob("*.[xX][mM][lL]")}
    return files.get(path.stem.lower()) or files.get(without_split.lower())
