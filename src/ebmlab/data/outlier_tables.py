"""Read benchmark tables with labelled outliers: nine from ADBench, and one from scikit-learn."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from ebmlab.data.splits import split_by_content
from ebmlab.data.tabular import OUTLIER_TUNING_SHARE, TabularData, rows_of, table_of_rows
from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.npz import read_arrays
from ebmlab.files.tables.table import ParsedTable

PUBLISHER = "https://github.com/Minqi824/ADBench/tree/3dac822/adbench/datasets/Classical"
# Each table's numbers of rows, columns and outliers.
SIZES = {
    "annthyroid": (7200, 6, 534),
    "cardio": (1831, 21, 176),
    "fault": (1941, 27, 673),
    "ionosphere": (351, 32, 126),
    "magic_gamma": (19020, 10, 6688),
    "pageblocks": (5393, 10, 510),
    "satellite": (6435, 36, 2036),
    "vowels": (1456, 12, 50),
    "wilt": (4819, 5, 257),
}
SHARES = {"test": 1 / 3, "validation": 1 / 6}


@dataclass(frozen=True)
class OutlierTable:
    """Load a table of ADBench (Han, Hu, Huang, Jiang and Zhao 2022), split by a hash of each row.

    Half of the normal rows train, a third is for testing, and a sixth for tuning. Two thirds of the outliers
    are for testing, and a third for tuning.

    Args:
        name: annthyroid, cardio, fault, ionosphere, magic_gamma, pageblocks, satellite, vowels or wilt.

    Example:
        >>> data = OutlierTable("vowels").load("data")
        >>> data.x_test.shape[1], int(data.y_test.sum())
        (12, 31)
    """

    kind: ClassVar[str] = "tabular data"

    name: str

    def __post_init__(self) -> None:
        if self.name not in SIZES:
            raise InputError(f"There is no outlier table {self.name!r}. Choose one of: {', '.join(SIZES)}.")

    def load(self, data_dir: Path) -> TabularData:
        """Read, split and scale the table.

        Args:
            data_dir: The folder that holds `outliers/<name>.npz`, with the arrays `X` and `y`.

        Returns:
            Standardised rows `x_train`, `x_validation` and `x_test`, shaped `(rows, columns)`, and `y_test`,
            which is 1 for an outlier. The validation rows are a tenth of the half that trains.

        Raises:
            MissingDataError: The file is missing. It is never downloaded.
            InputError: The file is damaged, or holds other data.
        """
        path = Path(data_dir).expanduser() / "outliers" / f"{self.name}.npz"
        if not path.exists():
            raise MissingDataError(
                f"{self.name} cannot be downloaded automatically. Take its npz file from {PUBLISHER}, and "
                f"save it as {path}."
            )
        x, y = read_arrays(path, ("X", "y")).values()
        # Other data must never be scored under a benchmark's name.
        if (*x.shape, np.count_nonzero(y)) != SIZES[self.name] or not np.isfinite(x).all():
            size = "{:,} rows, {} columns and {:,} outliers".format(*SIZES[self.name])
            raise InputError(f"{path} is not the {self.name} table, which has {size}. Replace it.")
        return _split(self.name, table_of_rows(path, x, y))


@dataclass(frozen=True)
class BreastCancer:
    """Load the Wisconsin diagnostic table (Wolberg, Street and Mangasarian 1995), which scikit-learn ships.

    It has 569 rows of 30 numbers. The malignant cases count as outliers, and the split is `OutlierTable`'s.

    Example:
        >>> BreastCancer().load("data").preprocessing["features"][0]
        'mean radius'
    """

    kind: ClassVar[str] = "tabular data"

    def load(self, data_dir: Path) -> TabularData:
        """Split and scale the table.

        Args:
            data_dir: Unused, because the table comes with scikit-learn.

        Returns:
            Standardised rows `x_train`, `x_validation` and `x_test`, shaped `(rows, 30)`, and `y_test`, which
            is 1 for a malignant case.
        """
        from sklearn.datasets import load_breast_cancer

        bundled = load_breast_cancer()
        table = table_of_rows(Path("breast cancer"), bundled.data, bundled.target == 0)
        return _split("breast cancer", replace(table, names=[*bundled.feature_names.tolist(), "malignant"]))


def _split(name: str, table: ParsedTable) -> TabularData:
    """Divide a labelled table into rows for training, testing and tuning."""
    rows = rows_of(table)
    splits = split_by_content(name, rows.hashes, SHARES, "outlier benchmark")
    train, test, reserved = (rows.select(splits[split]) for split in ("train", "test", "validation"))
    # The outliers that were drawn for training are shared out between the other two.
    outliers = train.select(train.y == 1)
    shares = {"validation": OUTLIER_TUNING_SHARE}
    dealt = split_by_content(name, outliers.hashes, shares, "outlier benchmark's outliers")
    test = test.joined(outliers.select(dealt["train"]))
    reserved = reserved.joined(outliers.select(dealt["validation"]))
    return TabularData.prepare(name, table, train.select(train.y == 0), test, reserved)
