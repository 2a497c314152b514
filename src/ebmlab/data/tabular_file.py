"""Read a user's table, whose rows are to be modelled as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from ebmlab.data.columns import TEST_SHARE, Examples, check_test_settings, hold_out, table_paths
from ebmlab.data.table_coding import with_other_category
from ebmlab.data.tabular import OUTLIER_TUNING_SHARE, TabularData, rows_of, table_of_rows
from ebmlab.errors import InputError
from ebmlab.files.limits import check_file
from ebmlab.files.npz import read_arrays
from ebmlab.files.tables.arff import read_arff
from ebmlab.files.tables.formats import file_format
from ebmlab.files.tables.names import named_columns
from ebmlab.files.tables.plain_csv import read_plain_csv
from ebmlab.files.tables.table import ParsedTable


@dataclass(frozen=True)
class TabularFile:
    r"""Load your own table of numbers and categories from a CSV, ARFF or npz file. Cells may be missing.

    A hash of each row decides whether it is held out, so it stays on its side as the data changes.

    Args:
        path: The file. An npz file holds the array `X`.
        label: The column that marks known outliers with 1, yes or true, if there is one. In an npz file it is
            an array. Those rows are never trained on. Without a `test_path`, two thirds of them are test
            rows. The others are for tuning.
        test_path: A test file with the same columns. Without one, rows of `path` are held out.
        test_share: The share of normal rows to hold out when there is no `test_path`. The default is 0.2.
        format: "arff", "csv" or "npz", where the file's name does not say.
        decimal: "." or ",", for a CSV file whose numbers do not show which it uses.
        nominal: CSV columns that hold categories, although they look like numbers.
        ignore: ARFF or CSV columns to leave out, such as identifiers.

    Example:
        >>> _ = Path("train.csv").write_text("size,colour\n1,red\n5,blue\n,green\n")
        >>> _ = Path("test.csv").write_text("size,colour\n2,red\n")
        >>> TabularFile("train.csv", test_path="test.csv").load(".").x_test.shape
        (1, 2)
    """

    kind: ClassVar[str] = "tabular data"
    provenance: ClassVar[tuple[str, ...]] = ("path", "test_path")

    path: str
    label: str | int | None = None
    test_path: str | None = None
    test_share: float | None = None
    format: Literal["arff", "csv", "npz"] | None = None
    decimal: str | None = None
    nominal: Sequence[str] = ()
    ignore: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_test_settings(self.test_path, self.test_share)

    def load(self, data_dir: Path) -> TabularData:
        """Read, split and encode the data.

        Args:
            data_dir: Unused, because `path` says where the file is.

        Returns:
            The rows `x_train`, `x_validation` and `x_test`, shaped `(rows, columns)`, of standardised numbers
            and indices of categories, and `y_test`, which is 1 for a known outlier.

        Raises:
            InputError: A file is missing, broken, ambiguous or too large, or has too few rows.
        """
        path, *test_paths = table_paths(self.path, self.test_path)
        as_read = self._read(path)
        table = with_other_category(as_read)
        rows = rows_of(table)
        if rows.y.all():
            raise InputError(f"{path}: label marks every row as an outlier, so none is left to train on.")
        train, outliers = rows.select(rows.y == 0), rows.select(rows.y == 1)
        if test_paths:
            test = rows_of(with_other_category(self._read(test_paths[0]), as_read), table)
            if test.y.all():
                raise InputError(f"{test_paths[0]} has only outliers, but scoring needs normal rows too.")
            return TabularData.prepare(path.name, table, train, test, outliers)
        kept, held = hold_out(path.name, train.hashes, self.test_share or TEST_SHARE, "testing")
        tested, reserved = _share_out(path.name, outliers)
        return TabularData.prepare(
            path.name, table, train.select(kept), train.select(held).joined(tested), reserved
        )

    def _read(self, path: Path) -> ParsedTable:
        """Read a file, and check its label column."""
        table = self._parse(path)
        if table.labels and (table.values[:, table.labels] == -1).any():
            raise InputError(
                f"{path}: the label {self.label!r} has -1, which marks an outlier in some tables and a "
                "normal row in others. Write 1 for an outlier, and 0 for a normal row."
            )
        return table

    def _parse(self, path: Path) -> ParsedTable:
        check_file(path)
        format = self.format or file_format(path, otherwise="csv")
        labels = [] if self.label is None else [str(self.label)]
        if format == "libsvm":
            raise InputError(f"{path} is a LIBSVM file, but a table must be CSV, ARFF or npz. Convert it.")
        if format != "csv" and (self.decimal or self.nominal):
            raise InputError(f"decimal and nominal are for CSV files, but {path} is {format}.")
        if format == "npz":
            if self.ignore:
                raise InputError(f"ignore is for ARFF and CSV files, but {path} is npz.")
            return table_of_rows(path, *read_arrays(path, ["X", *labels]).values())
        if format == "arff":
            table = read_arff(path, None, self.ignore, labelled=False)
        else:
            table = read_plain_csv(path, self.decimal, self.nominal, self.ignore, has_header=bool(labels))
        return replace(table, labels=named_columns(path, table.names, labels, "label"))


def _share_out(name: str, outliers: Examples) -> tuple[Examples, Examples]:
    """Return the outliers to test on and those to tune on. A single one is for testing."""
    if len(np.unique(outliers.hashes)) < 2:
        return outliers, outliers.select(np.arange(0))
    tested, reserved = hold_out(name, outliers.hashes, OUTLIER_TUNING_SHARE, "tuning")
    return outliers.select(tested), outliers.select(reserved)
