"""Mulan and MEKA ARFF. liac-arff parses the rows and the nominal declarations."""

import re
from collections.abc import Sequence
from pathlib import Path

import arff
import numpy as np

from ebmlab.data.formats.table import (
    Labels,
    Table,
    check_shape,
    label_columns,
    label_count,
    named_columns,
    read_lines,
    tidy,
)
from ebmlab.errors import InputError

QUOTED = r"""'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\""""
BEFORE_COMMENT = re.compile(rf"""((?:{QUOTED}|[^%'"])*+)%""")
ATTRIBUTE = re.compile(rf"@attribute\s+({QUOTED}|[^\s{{]++)\s*(.+)", re.IGNORECASE)
MEKA_COUNT = re.compile(r"[:\s]-C\s+(-?\d{1,9})\b")
SPARSE_INDEX = re.compile(r"[{,]\s*(\d+)\s")


def read_arff(path: Path, labels: Labels, ignore: Sequence[str]) -> Table:
    content = {
        number: text
        for number, line in enumerate(read_lines(path), 1)
        if (text := _without_comment(line).strip())
    }
    data_line = next((number for number, text in content.items() if text.lower() == "@data"), None)
    if data_line is None:
        raise InputError(f"{path} is not an ARFF file: it has no @data line.")
    rows = {number: text for number, text in content.items() if number > data_line}
    header = {number: text for number, text in content.items() if number < data_line}
    check_shape(path, len(rows), len(header) - 1)
    relation, names, types = _parse_header(path, header)
    chosen = _label_columns(path, relation, names, labels)
    ignored = named_columns(path, names, ignore, "ignore")
    values, categories = _parse_rows(path, _declarations(path, names, types, set(ignored)), rows, ignored)
    return Table(path, values, names, chosen, ignored, categories, list(rows))


def _without_comment(line: str) -> str:
    match = BEFORE_COMMENT.match(line) if "%" in line else None
    return match[1] if match else line


def _parse_header(path: Path, header: dict[int, str]) -> tuple[str, list[str], list[str]]:
    # liac-arff's own header rules refuse tabs, keep the escapes in names, and truncate `integer` values.
    relation, names, types = "", [], []
    for number, text in header.items():
        if match := ATTRIBUTE.fullmatch(text):
            name = match[1]
            names.append(tidy(re.sub(r"\\(.)", r"\1", name[1:-1]) if name[0] in "'\"" else name))
            types.append(match[2])
        elif text.lower().startswith("@relation") and not (relation or names):
            relation = text
        else:
            raise InputError(f"{path}, line {number}: expected `@attribute NAME TYPE`, not {text[:60]!r}.")
    if not names:
        raise InputError(f"{path} declares no attributes.")
    return relation, names, types


def _label_columns(path: Path, relation: str, names: list[str], labels: Labels) -> list[int]:
    meka = MEKA_COUNT.search(relation)
    if meka and (labels is None or label_count(labels)):
        count = int(meka[1])
        if not 0 < abs(count) < len(names):
            raise InputError(f"{path} declares -C {count}, but has {len(names)} attributes.")
        if labels is not None and labels != abs(count):
            raise InputError(f"{path} declares -C {count}, but labels is {labels}. Omit it, or list names.")
        return list(range(count) if count > 0 else range(len(names) + count, len(names)))
    if labels is None:
        stems = path.stem, re.sub(r"[-_](train|test)$", "", path.stem, flags=re.IGNORECASE)
        labels = next((xml for stem in stems if (xml := path.with_name(f"{stem}.xml")).is_file()), None)
    return label_columns(path, names, labels)


def _declarations(path: Path, names: list[str], types: list[str], ignored: set[int]) -> list[str]:
    declarations = []
    for column, (name, declared) in enumerate(zip(names, types, strict=True)):
        if column in ignored:
            declared = "string"
        elif re.match(r"(numeric|real|integer)\b", declared, re.IGNORECASE):
            declared = "numeric"
        elif not _is_nominal(declared):
            raise InputError(
                f"{path}: {name!r} has the type {declared[:60]!r}, which is neither numeric nor a list of "
                f"distinct categories. Mend it, or leave it out with ignore=[{name!r}]."
            )
        declarations.append(f"@attribute a{column} {declared}")
    return declarations


def _is_nominal(declared: str) -> bool:
    try:
        words = arff.load(["@relation r", f"@attribute a {declared}", "@data"])["attributes"][0][1]
    except (arff.ArffException, IndexError):
        return False
    return isinstance(words, list) and None not in words and 0 < len(words) == len(set(words))


def _parse_rows(
    path: Path, declarations: list[str], rows: dict[int, str], ignored: list[int]
) -> tuple[np.ndarray, dict[int, list[str]]]:
    sparse = all(text.startswith("{") for text in rows.values())
    parsed = arff.load(
        ["@relation r", *declarations, "@data", *rows.values()],
        encode_nominal=True,
        return_type=arff.LOD_GEN if sparse else arff.DENSE_GEN,
    )
    # Zero is also what a sparse row means by an absent nominal value: the first category.
    values = np.zeros((len(rows), len(declarations)))
    for target, (number, text) in zip(values, rows.items(), strict=True):
        try:
            row = next(parsed["data"])
            indices = SPARSE_INDEX.findall(re.sub(QUOTED, "q", text)) if text.startswith("{") else []
            if len(set(indices)) < len(indices):
                raise ValueError("an index occurs twice")
            for column in ignored:
                row[column] = 0
            if sparse:
                target[list(row)] = list(row.values())
            else:
                target[:] = row
        except (arff.ArffException, ValueError) as error:
            raise InputError(f"{path}, line {number}: {_cause(error, text, len(target))}.") from None
    attributes = enumerate(parsed["attributes"])
    return values, {
        column: list(map(tidy, kind)) for column, (_, kind) in attributes if isinstance(kind, list)
    }


def _cause(error: Exception, text: str, width: int) -> str:
    if re.search(r",\s*\{[\d.]+\}$", text):
        return "the row has an instance weight, which is not supported"
    if isinstance(error, arff.BadDataFormat):
        return f"the row does not fit the {width} declared attributes"
    if isinstance(error, arff.BadNumericalValue):
        return "a numeric attribute has a value that is not a number"
    if isinstance(error, arff.BadNominalValue):
        return error.message.removesuffix(", at line %d.")
    if isinstance(error, arff.ArffException):
        return f"{text[:60]!r} is not an ARFF row (check its commas, quotes and braces)"
    return str(error)
