"""Read a user's regression table."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from ebmlab.data.columns import TEST_SHARE, Examples, check_test_settings, hold_out, table_paths
from ebmlab.data.regression import RegressionData, table_of_arrays
from ebmlab.errors import InputError
from ebmlab.files.limits import check_file
from ebmlab.files.npz import read_arrays
from ebmlab.files.tables.formats import file_format, read_tables
from ebmlab.files.tables.table import ParsedTable


@dataclass(frozen=True)
class RegressionFile:
    r"""Load your own table with a numeric target from a CSV, ARFF or npz file.

    Categorical features become indicator columns, and features may be missing. Rows without a target are
    left out. A hash of each row decides whether it is held out, so it stays on its side as the data changes.

    Args:
        path: The file. An npz file holds the arrays `X` and `y`.
        target: The name of the column to predict. By default it is the last one.
        test_path: A test file with the same columns. Without one, rows of `path` are held out.
        test_share: The share of rows to hold out when there is no `test_path`. The default is 0.2.
        format: "arff", "csv" or "npz", where the file's name does not say.
        decimal: "." or ",", for a CSV file whose numbers do not show which it uses.
        nominal: CSV columns that hold categories, although they look like numbers.
        ignore: ARFF or CSV columns to leave out, such as identifiers.

    Example:
        >>> _ = Path("train.csv").write_text("price,size,colour\n3,1,red\n9,5,blue\n4,,green\n")
        >>> _ = Path("test.csv").write_text("price,size,colour\n5,2,red\n")
        >>> data = RegressionFile("train.csv", target="price", test_path="test.csv").load(".")
        >>> data.x_test.shape, data.y_test.tolist()
        ((1, 4), [5.0])
    """

    kind: ClassVar[str] = "regression data"
    provenance: ClassVar[tuple[str, ...]] = ("path", "test_path")

    path: str
    target: str | int | None = None
    test_path: str | None = None
    test_share: float | None = None
    format: Literal["arff", "csv", "npz"] | None = None
    decimal: str | None = None
    nominal: Sequence[str] = ()
    ignore: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_test_settings(self.test_path, self.test_share)

    def load(self, data_dir: Path) -> RegressionData:
        """Read, split and scale the data.

        Args:
            data_dir: Unused, because `path` says where the file is.

        Returns:
            Standardised features `x_train`, `x_validation` and `x_test`, shaped `(rows, features)`, and the
            matching targets `y_*` in their own units, shaped `(rows,)`.

        Raises:
            InputError: A file is missing, broken, ambiguous or too large, or has too few rows.
        """
        paths = table_paths(self.path, self.test_path)
        name = paths[0].name
        tables = [self._read(path) for path in paths]
        parts = [_rows_with_targets(table, tables[0]) for table in tables]
        dropped = sum(len(table.values) for table in tables) - sum(len(part.y) for part in parts)
        if len(parts) == 1:
            kept, held = hold_out(name, parts[0].hashes, self.test_share or TEST_SHARE, "testing")
            parts = [parts[0].select(kept), parts[0].select(held)]
        return RegressionData.prepare(name, tables[0], parts[0], parts[1], dropped)

    def _read(self, path: Path) -> ParsedTable:
        check_file(path)
        format = self.format or file_format(path, otherwise="csv")
        if format == "libsvm":
            raise InputError(f"{path} is a LIBSVM file, but regression reads CSV, ARFF and npz. Convert it.")
        if format == "npz":
            if self.target is not None or self.decimal or self.nominal or self.ignore:
                raise InputError(
                    f"{path} holds X and y, so target, decimal, nominal and ignore do not apply."
                )
            return table_of_arrays(path, *read_arrays(path, ("X", "y")).values())
        labels = 1 if self.target is None else [str(self.target)]
        try:
            (table,) = read_tables([path], labels, format, self.decimal, self.nominal, self.ignore)
        except InputError as error:  # The readers call this setting `labels`.
            raise InputError(str(error).replace("which labels names", "which target names")) from None
        return table


def _rows_with_targets(table: ParsedTable, reference: ParsedTable) -> Examples:
    """Check the target column, and return the rows that have a value in it."""
    (column,) = table.labels
    place = f"{table.path}: the target {table.names[column]!r}"
    if column in table.categories:
        example = table.categories[column][0]
        raise InputError(f"{place} holds categories, such as {example!r}. Set target to a numeric column.")
    if (column in table.percentages) != (reference.labels[0] in reference.percentages):
        raise InputError(f"{place} has percent signs in only one of the two files.")
    y = table.values[:, column]
    if np.isinf(y).any():
        row = int(np.isinf(y).argmax())
        where = f"line {table.lines[row]}" if table.lines else f"row {row + 1}"
        raise InputError(f"{place} is infinite in {where}.")
    if np.isnan(y).all():
        raise InputError(f"{place} is missing in every row.")
    return Examples.of(table, y, reference).select(~np.isnan(y))
