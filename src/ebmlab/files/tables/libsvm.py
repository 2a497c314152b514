"""Read multilabel LIBSVM files, with scikit-learn's parser."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.sparse import csr_matrix

from ebmlab.errors import InputError
from ebmlab.files.limits import MAX_COLUMNS, check_shape
from ebmlab.files.tables.names import Labels, label_count, label_names
from ebmlab.files.tables.table import ParsedTable
from ebmlab.files.text import read_lines

# An optional first line gives the numbers of rows, features and labels.
SHAPE_LINE = re.compile(r"\s*(\d{1,30})\s+(\d{1,30})\s+(\d{1,30})\s*")


@dataclass(frozen=True)
class _LibsvmFile:
    """Hold one file's sparse contents."""

    path: Path
    features: csr_matrix  # its columns are the indices as the file writes them
    label_sets: list[tuple[float, ...]]
    lines: list[int]  # the line number of each row
    declared: tuple[int, int] | None  # the numbers of features and labels, if the first line gives them


def read_libsvm(paths: Sequence[Path], labels: Labels) -> list[ParsedTable]:
    """Read the files together, since each alone shows neither its width nor where its numbering starts."""
    files = [_parse(path) for path in paths]
    declared = {file.declared for file in files}
    if len(declared) > 1:
        raise InputError(f"{paths[0]} and {paths[1]} must declare the same numbers of features and labels.")
    if shape := declared.pop():
        indices = range(shape[0])
        declared_labels = range(shape[1])
    else:
        first = 0 if any((file.features.indices == 0).any() for file in files) else 1
        indices = range(first, max(file.features.shape[1] for file in files))
        declared_labels = None
    label_ids = _label_ids(files, labels, declared_labels)
    return [_table(file, indices, label_ids) for file in files]


def read_libsvm_features(path: Path, names: Sequence[str]) -> np.ndarray:
    """Read new rows for a model that was trained on the features `names`, and number them as it did."""
    file = _parse(path)
    first = re.fullmatch(r"feature (\d+)", names[0])
    if not first:
        raise InputError(f"{path} numbers its features, but the model's have names. Give a CSV or ARFF file.")
    indices = range(int(first[1]), int(first[1]) + len(names))
    return _table(replace(file, label_sets=[]), indices, ()).values


def _parse(path: Path) -> _LibsvmFile:
    from sklearn.datasets import load_svmlight_file  # slow to import

    contents = enumerate(map(_content, read_lines(path)), 1)
    rows = {line: text for line, text in contents if text}
    declared = None
    if rows and (match := SHAPE_LINE.fullmatch(rows[min(rows)])):
        size, features, labels = map(int, match.groups())
        check_shape(path, size, features + labels)
        del rows[min(rows)]
        if size != len(rows):
            raise InputError(f"{path} declares {size:,} rows, but has {len(rows):,}.")
        declared = features, labels
    if not rows:
        raise InputError(f"{path} has no data rows.")
    lines = list(rows)
    stream = io.BytesIO("".join(f"{text}\n" for text in rows.values()).encode())
    try:
        matrix, label_sets = load_svmlight_file(stream, multilabel=True, zero_based=True)
    except (ValueError, OverflowError) as error:
        # The parser does not name the line, but it stops reading there.
        line = lines[stream.getvalue().count(b"\n", 0, stream.tell()) - 1]
        if isinstance(error, OverflowError):
            raise InputError(f"{path}, line {line}: an index is past the limit of {MAX_COLUMNS:,}.") from None
        raise InputError(
            f"{path}, line {line}: expected `label,label index:value index:value` ({str(error)[:100]})."
        ) from None
    for line, label_set in zip(lines, label_sets, strict=True):
        if wrong := [label for label in label_set if label < 0 or not label.is_integer()]:
            raise InputError(f"{path}, line {line}: the label {wrong[0]:g} is not a whole number from 0 up.")
    return _LibsvmFile(path, matrix, label_sets, lines, declared)


def _content(line: str) -> str:
    """Return a line without its comment."""
    # scikit-learn writes a row with no labels and only zeros as one space, and would not read it back.
    return "1:0" if line == " " else line.partition("#")[0].strip()


def _label_ids(files: list[_LibsvmFile], labels: Labels, declared: range | None) -> Sequence[int]:
    """Return the numbers that stand for the labels, in the order of the label columns."""
    path = files[0].path
    count = label_count(labels)
    if labels is not None and not count:
        names = label_names(labels)
        if not all(name.isdecimal() for name in names) or len(set(map(int, names))) < len(names):
            raise InputError(f"{path} numbers its labels, so labels must be a count or distinct numbers.")
        return [int(name) for name in names]
    if declared is not None:
        if count not in (None, len(declared)):
            raise InputError(f"{path} declares {len(declared)} labels, but labels is {count}.")
        return declared
    used = {int(label) for file in files for label_set in file.label_sets for label in label_set}
    if not used:
        raise InputError(f"{path} has no labels.")
    first = 0 if 0 in used else 1
    if count and first == 1 and max(used) < count:
        raise InputError(
            f"{path} uses neither label 0 nor label {count}, so its numbering may start at 0 or at 1. "
            "List the numbers, as in labels=[0, 1, 2]."
        )
    count = count or max(used) + 1 - first
    check_shape(path, 1, count)
    return range(first, first + count)


def _table(file: _LibsvmFile, indices: range, label_ids: Sequence[int]) -> ParsedTable:
    """Make a dense table, with a column for each of the feature `indices` and then for each label."""
    width = len(indices)
    check_shape(file.path, len(file.lines), width + len(label_ids))
    entries = file.features.tocoo()
    outside = (entries.col >= indices.stop) | (entries.col < indices.start)
    if outside.any():
        line = file.lines[entries.row[outside.argmax()]]
        raise InputError(f"{file.path}, line {line}: an index is outside the {width} declared features.")
    values = np.zeros((len(file.lines), width + len(label_ids)))
    values[entries.row, entries.col - indices.start] = entries.data
    columns = {label: column for column, label in enumerate(label_ids, width)}
    for row, label_set in enumerate(file.label_sets):
        for label in map(int, label_set):
            if label not in columns:
                raise InputError(
                    f"{file.path}, line {file.lines[row]}: label {label} is not among the "
                    f"{len(columns)} expected, which start at {min(columns, default=0)}."
                )
            values[row, columns[label]] = 1
    names = [f"feature {index}" for index in indices] + [str(label) for label in label_ids]
    return ParsedTable(file.path, values, names, list(columns.values()), lines=file.lines)
