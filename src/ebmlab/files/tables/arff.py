"""Mulan and MEKA ARFF, split into words as Weka splits it."""

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ebmlab.errors import InputError
from ebmlab.files.limits import check_shape
from ebmlab.files.tables.table import (
    Labels,
    ParsedTable,
    label_columns,
    label_count,
    named_columns,
    tidy,
    unescaped,
)
from ebmlab.files.text import read_lines

# A quoted word, a bare one, a comment, a brace, or a quote that is never closed. Commas are as spaces.
WORD = re.compile(r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+"|(?!['"])(?:[^\0- ,%{}\\]++|\\%?)++|%.*|[{}'"]""")
ESCAPE = re.compile(r"\\([0-3][0-7]{2}|[0-7]{1,2}|.)")
CONTROLS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
EMPTY_CELL = re.compile(r"(^|,)\s*+(?=,|$)")
MEKA_COUNT = re.compile(r"""[:\s'"]-C\s+(-?\d{1,9})\b(.*)""")
# Weka appends each filter to the relation, and leaves MEKA's count as it was.
MOVES_COLUMNS = re.compile(r"attribute\.(Reorder|Remove|Add|Copy|AttributeSelection|StringToWordVector)")


def arff_names(path: Path) -> list[str]:
    return _parse_header(path, _sections(path)[0])[1]


def _sections(path: Path) -> tuple[list[tuple[int, str]], list[tuple[int, str]]]:
    """The numbered lines of the header, and of the data."""
    numbered = enumerate(read_lines(path), 1)
    lines = [(number, line) for number, line in numbered if (word := WORD.search(line)) and word[0][0] != "%"]
    start = next((i for i, (_, line) in enumerate(lines) if _words(line)[0].lower() == "@data"), None)
    if start is None:
        raise InputError(f"{path} is not an ARFF file: it has no @data line.")
    number, line = lines[start]
    rest = line[line.index("@") + len("@data") :]
    rows = [(number, rest)] * bool(_words(rest)) + lines[start + 1 :]
    check_shape(path, len(rows), start - 1)
    return lines[:start], rows


def read_arff(path: Path, labels: Labels, ignore: Sequence[str], labelled: bool = True) -> ParsedTable:
    header, rows = _sections(path)
    relation, names, types = _parse_header(path, header)
    ignored = named_columns(path, names, ignore, "ignore")
    readers: list[Callable[[str], float]] = [lambda word: 0] * len(names)
    categories = {}
    for column in sorted(set(range(len(names))).difference(ignored)):
        if re.match(r"(numeric|real|integer)\b", _text(types[column][0]), re.IGNORECASE):
            readers[column] = _number
        else:
            categories[column], readers[column] = _nominal(path, names[column], types[column])
    # Zero is also what a sparse row means by an absent nominal value: the first category.
    values = np.zeros((len(rows), len(names)))
    for target, (number, line) in zip(values, rows, strict=True):
        try:
            cells = _cells(line, len(names))
            target[list(cells)] = [np.nan if word == "?" else readers[i](word) for i, word in cells.items()]
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}.") from None

    def table(columns: list[int]) -> ParsedTable:
        return ParsedTable(path, values, names, columns, ignored, categories, [number for number, _ in rows])

    def can_be_labels(columns: list[int]) -> bool:
        with suppress(InputError):
            return table(columns).label_array().size > 0
        return False

    return table(_label_columns(path, relation, names, labels, can_be_labels) if labelled else [])


def _words(line: str) -> list[str]:
    words = WORD.findall(line)
    return words[:-1] if words and words[-1][0] == "%" else words


def _text(word: str) -> str:
    """A word without its quotes and escapes. Some writers escape a quote in a bare word too."""
    if word[0] not in "'\"":
        return unescaped(word)
    return ESCAPE.sub(
        lambda m: chr(int(m[1], 8)) if "0" <= m[1] < "8" else CONTROLS.get(m[1], m[1]), word[1:-1]
    )


def _parse_header(path: Path, header: list[tuple[int, str]]) -> tuple[str, list[str], list[list[str]]]:
    relation, names, types = "", list[str](), []
    for number, line in header:
        keyword, *rest = _words(line)
        if keyword.lower() == "@attribute" and len(rest) > 1 and not {"'", '"'} & {*rest}:
            names.append(tidy(_text(rest[0])))
            types.append(rest[1:])
        elif keyword.lower() == "@relation" and not (relation or names):
            relation = " ".join([keyword, *rest])
        else:
            raise InputError(f"{path}, line {number}: expected `@attribute NAME TYPE`, not {line[:60]!r}.")
    if not names:
        raise InputError(f"{path} declares no attributes.")
    return relation, names, types


def _number(word: str) -> float:
    with suppress(ValueError):
        if "_" not in word:  # Python would read 1_0 as ten
            return float(word.strip("'\""))
    raise ValueError(f"{word[:60]!r} is not a number")


def _nominal(path: Path, name: str, declared: list[str]) -> tuple[list[str], Callable[[str], float]]:
    words = declared[1:-1]
    codes = {tidy(_text(word)): code for code, word in enumerate(words)}
    if (declared[0], declared[-1]) != ("{", "}") or {"{", "}"} & {*words} or not 0 < len(codes) == len(words):
        raise InputError(
            f"{path}: {name!r} has the type {' '.join(declared)[:60]!r}, which is neither numeric nor a list "
            f"of distinct categories. Mend it, or leave it out with ignore=[{name!r}]."
        )
    as_written = {word: code for code, word in enumerate(words)}

    def code(word: str) -> int:
        if (found := as_written.get(word)) is None and (found := codes.get(tidy(_text(word)))) is None:
            raise ValueError(f"{word[:60]} is not among the declared categories of {name!r}")
        return found

    return list(codes), code


def _cells(line: str, width: int) -> dict[int, str]:
    """The words of a dense or a sparse row, by their columns."""
    words = _words(line)
    if len(words) > 3 and words[-3] == "{" and words[-1] == "}":
        if _number(words[-2]) != 1:
            raise ValueError("the row has an instance weight, which is not supported")
        words = words[:-3]
    elif len(words) < width and words[0] != "{":
        words = _words(
            EMPTY_CELL.sub(r"\1?", line)
        )  # Weka refuses these, but they can only be missing values
    sparse = words[0] == "{" and words[-1] == "}"
    inner = words[1:-1] if sparse else words
    if {"{", "}", "'", '"'} & {*inner} or (
        sparse and (len(inner) % 2 or not "".join(["0", *inner[::2]]).isdecimal())
    ):
        raise ValueError(f"{line[:60]!r} is not an ARFF row (check its commas, quotes and braces)")
    cells = dict(zip(map(int, inner[::2]), inner[1::2], strict=True) if sparse else enumerate(inner))
    if sparse and 2 * len(cells) < len(inner):
        raise ValueError("an index occurs twice")
    if max(cells, default=0) >= width or not (sparse or len(cells) == width):
        raise ValueError(f"the row does not fit the {width} declared attributes")
    return cells


def _label_columns(
    path: Path, relation: str, names: list[str], labels: Labels, can_be_labels: Callable[[list[int]], bool]
) -> list[int]:
    """The user's word comes first, then the XML file's, and only then the relation's, which may be stale."""
    stems = path.stem, re.sub(r"[-_.](train|test|valid)\w*(-sparse)?$", "", path.stem, flags=re.IGNORECASE)
    beside = {file.name.lower(): file for file in path.parent.glob("*.[xX][mM][lL]")}
    xml = next((beside[name] for stem in stems if (name := f"{stem.lower()}.xml") in beside), None)
    meka, count = MEKA_COUNT.search(relation), label_count(labels)
    if not count and (labels is not None or xml or not meka):
        return label_columns(path, names, xml if labels is None else labels)
    declared, moved = (int(meka[1]), MOVES_COLUMNS.search(meka[2])) if meka else (0, None)
    if not (count or 0 < abs(declared) < len(names)):
        raise InputError(f"{path} declares -C {declared}, but has {len(names)} attributes.")
    last = label_columns(path, names, count or abs(declared))
    first, named = list(range(len(last))), None
    with suppress(InputError):  # an XML file that does not fit has no say against the user
        named = label_columns(path, names, xml)
    if count and declared != count:
        if (named and named != last) or (not named and declared not in (0, -count)):
            overruled = xml if named else f"its -C {declared}"
            message = f"{path}: labels={count} takes the last columns, though {overruled} names others"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return last
    if named in (first, last):
        return named
    if count and (moved or not can_be_labels(first)) and can_be_labels(last):
        return last
    ours, other = (first, last) if declared > 0 else (last, first)
    if (count or moved) and can_be_labels(other):
        doubt = f"labels={count} means the last columns" if count else "a filter has since moved its columns"
        raise InputError(
            f"{path} declares -C {declared}, but {doubt}, so its labels may be the first or the last. "
            "Set labels to their names or to a Mulan XML file, or correct the @relation line."
        )
    return ours
