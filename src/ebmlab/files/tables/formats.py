"""Tell a multilabel file's format, and hand it to that format's reader."""

import re
from collections.abc import Sequence
from itertools import islice
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.files.limits import check_file, check_shape
from ebmlab.files.npz import read_arrays
from ebmlab.files.tables.arff import read_arff
from ebmlab.files.tables.delimited import check_decimal, read_delimited
from ebmlab.files.tables.libsvm import read_libsvm
from ebmlab.files.tables.table import Labels, ParsedTable, label_count
from ebmlab.files.text import read_lines

SUFFIXES = {
    "arff": (".arff",),
    "csv": (".csv", ".tsv"),
    "libsvm": (".svm", ".libsvm", ".svmlight"),
    "npz": (".npz",),
}
PACKED = (".gz", ".bz2", ".xz", ".zip", ".rar", ".7z", ".xlsx", ".xls", ".ods")
LIBSVM_ROW = re.compile(r"\s*+(?:[\d,]++\s++)?(?:\d++:[^\s,:]++\s*+)++(?:#.*)?")


def read_multilabel(
    path: str | PathLike[str],
    labels: Labels = None,
    *,
    format: str | None = None,
    decimal: str | None = None,
    nominal: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Read a Mulan or MEKA ARFF, LIBSVM, CSV or npz file. No row is dropped and nothing is scaled.

    Args:
        path: the file.
        labels: a Mulan XML file, the labels' names, or how many of the last columns are labels.
            Not needed for LIBSVM, npz, MEKA's ARFF, or an ARFF file with its XML file beside it.
        format: "arff", "csv", "libsvm" or "npz", where the file's name does not say.
        decimal: "." or ",", for a CSV file whose numbers do not show which it uses.
        nominal: CSV columns that hold categories, although they look like numbers.
        ignore: ARFF or CSV columns to leave out, such as identifiers.

    Returns:
        X, (rows, features), with NaN for missing values and indicator columns for nominal features;
        and Y, (rows, labels), of 0 and 1.

    Raises:
        InputError: the file is absent, broken, ambiguous, not UTF-8 or too large.
    """
    (table,) = read_tables([Path(path)], labels, format, decimal, nominal, ignore)
    return table.feature_array(), table.label_array()


def read_tables(
    paths: Sequence[Path],
    labels: Labels = None,
    format: str | None = None,
    decimal: str | None = None,
    nominal: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> list[ParsedTable]:
    """Read the parts of one data set, such as its training and test files."""
    label_count(labels)
    if format is not None and format not in SUFFIXES:
        raise InputError(f"format is {format!r}, but must be one of {', '.join(SUFFIXES)}.")
    check_decimal(decimal)
    paths = [path.expanduser() for path in paths]
    format, *others = [format or file_format(path) for path in paths]
    if any(other != format for other in others):
        raise InputError(f"{paths[0]} and {paths[1]} must have the same format.")
    if format == "csv":
        return [read_delimited(path, labels, decimal, nominal, ignore) for path in paths]
    if decimal or len(nominal):
        raise InputError(f"decimal and nominal are for CSV files, but {paths[0]} is {format}.")
    if format == "arff":
        return [read_arff(path, labels, ignore) for path in paths]
    if len(ignore):
        raise InputError(f"ignore is for ARFF and CSV files, but {paths[0]} is {format}.")
    return read_libsvm(paths, labels) if format == "libsvm" else [_read_npz(path, labels) for path in paths]


def _read_npz(path: Path, labels: Labels) -> ParsedTable:
    x, y = read_arrays(path, ("X", "Y")).values()
    if x.ndim != 2 or y.ndim != 2 or len(x) != len(y):
        raise InputError(f"{path}: X and Y must be matrices with equal rows, not {x.shape} and {y.shape}.")
    if labels is not None and label_count(labels) != y.shape[1]:
        raise InputError(f"{path} holds its {y.shape[1]} labels in Y, but labels is {labels!r}. Omit it.")
    check_shape(path, len(x), x.shape[1] + y.shape[1])
    names = [f"{key}[:, {column}]" for key, array in (("X", x), ("Y", y)) for column in range(array.shape[1])]
    return ParsedTable(path, np.hstack([x, y], dtype=np.float64), names, range(x.shape[1], len(names)))


def file_format(path: Path, otherwise: str | None = None) -> str:
    check_file(path)
    suffix = path.suffix.lower()
    for format, suffixes in SUFFIXES.items():
        if suffix in suffixes:
            return format
    if suffix in PACKED:
        raise InputError(f"{path} is an archive or a workbook. Unpack it, or save it as CSV UTF-8.")
    # LIBSVM files have no settled suffix, but no other format has rows like theirs.
    if any(LIBSVM_ROW.fullmatch(line) for line in islice(read_lines(path), 20)):
        return "libsvm"
    if otherwise:
        return otherwise
    raise InputError(
        f"The name of {path} does not tell its format. Set format to one of {', '.join(SUFFIXES)}."
    )
