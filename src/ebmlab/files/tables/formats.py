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
from ebmlab.files.tables.delimited import read_delimited
from ebmlab.files.tables.libsvm import read_libsvm
from ebmlab.files.tables.names import Labels, label_count
from ebmlab.files.tables.numbers import check_decimal
from ebmlab.files.tables.table import ParsedTable
from ebmlab.files.text import read_lines

SUFFIXES = {
    "arff": (".arff",),
    "csv": (".csv", ".tsv"),
    "libsvm": (".svm", ".libsvm", ".svmlight"),
    "npz": (".npz",),
}
ARCHIVES_AND_WORKBOOKS = (".gz", ".bz2", ".xz", ".zip", ".rar", ".7z", ".xlsx", ".xls", ".ods")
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
    r"""Read a Mulan or MEKA ARFF, LIBSVM, CSV or npz file. No row is dropped and nothing is scaled.

    Args:
        path: The file.
        labels: A Mulan XML file, the labels' names, or how many of the last columns are labels.
            LIBSVM, npz and MEKA files do not need it, nor does an ARFF file with its XML file beside it.
        format: "arff", "csv", "libsvm" or "npz", where the file's name does not say.
        decimal: "." or ",", for a CSV file whose numbers do not show which it uses.
        nominal: CSV columns that hold categories, although they look like numbers.
        ignore: ARFF or CSV columns to leave out, such as identifiers.

    Returns:
        The features X, as float64 shaped `(rows, features)`, with NaN for missing values and indicator
        columns for nominal features. And the labels Y, as int64 zeros and ones shaped `(rows, labels)`.

    Raises:
        InputError: The file is missing, broken, ambiguous, not UTF-8 or too large.

    Example:
        >>> _ = Path("tags.csv").write_text("size,weight,cheap\n1.5,,yes\n4,20,no\n")
        >>> X, Y = read_multilabel("tags.csv", labels=1)
        >>> X.tolist(), Y.tolist()
        ([[1.5, nan], [4.0, 20.0]], [[1], [0]])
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
    label_count(labels)  # refuses an invalid value before any file is read
    if format is not None and format not in SUFFIXES:
        raise InputError(f"format is {format!r}, but must be one of {', '.join(SUFFIXES)}.")
    check_decimal(decimal)
    paths = [path.expanduser() for path in paths]
    for path in paths:
        check_file(path)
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
    if format == "libsvm":
        return read_libsvm(paths, labels)
    return [_read_npz(path, labels) for path in paths]


def _read_npz(path: Path, labels: Labels) -> ParsedTable:
    x, y = read_arrays(path, ("X", "Y")).values()
    if x.ndim != 2 or y.ndim != 2 or len(x) != len(y):
        raise InputError(f"{path}: X and Y must be matrices with equal rows, not {x.shape} and {y.shape}.")
    if labels is not None and label_count(labels) != y.shape[1]:
        raise InputError(f"{path} holds its {y.shape[1]} labels in Y, but labels is {labels!r}. Omit it.")
    check_shape(path, len(x), x.shape[1] + y.shape[1])
    names = [f"X[:, {i}]" for i in range(x.shape[1])] + [f"Y[:, {i}]" for i in range(y.shape[1])]
    return ParsedTable(path, np.hstack([x, y], dtype=np.float64), names, range(x.shape[1], len(names)))


def file_format(path: Path, otherwise: str | None = None) -> str:
    """Tell an existing file's format from its suffix or its first lines, or else return `otherwise`."""
    suffix = path.suffix.lower()
    for format, suffixes in SUFFIXES.items():
        if suffix in suffixes:
            return format
    if suffix in ARCHIVES_AND_WORKBOOKS:
        raise InputError(f"{path} is an archive or a workbook. Unpack it, or save it as CSV UTF-8.")
    # LIBSVM files have no standard suffix, but no other format has rows like theirs.
    if any(LIBSVM_ROW.fullmatch(line) for line in islice(read_lines(path), 20)):
        return "libsvm"
    if otherwise:
        return otherwise
    raise InputError(
        f"The name of {path} does not tell its format. Set format to one of {', '.join(SUFFIXES)}."
    )
