"""Hold a table whose rows are to be modelled as a whole, whatever its source."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.data.columns import (
    TUNING_SHARE,
    VALIDATION_SHARE,
    Examples,
    describe_columns,
    hash_table,
    hold_out,
)
from ebmlab.data.splits import Hashes
from ebmlab.data.table_coding import TableCoding, encode, fit_coding, from_indicators
from ebmlab.errors import InputError
from ebmlab.files.arrays import digest
from ebmlab.files.tables.table import ParsedTable

OUTLIER_TUNING_SHARE = 1 / 3  # of the known outliers, which are kept out of the test rows


@dataclass(frozen=True, eq=False)
class TabularData:
    """Hold the rows of a table. Those that are known to be outliers are never trained on.

    Attributes:
        name: The name that records and reports show.
        x_train, x_validation, x_test: Float32 rows, shaped `(rows, columns)`, of standardised numbers and
            indices of categories, with NaN for missing values. The validation rows choose the checkpoint.
        y_test: For each test row, 1 if it is a known outlier, and otherwise 0.
        reserved: The rows that only tuning uses, encoded like the others.
        preprocessing: How the table's cells became these numbers.
        row_hashes: The hash of each row, for each split.
        digest: A hash of the arrays as they were loaded.
    """

    name: str
    x_train: NDArray[np.float32]
    x_validation: NDArray[np.float32]
    x_test: NDArray[np.float32]
    y_test: NDArray[np.float64]
    reserved: Examples
    preprocessing: TableCoding
    row_hashes: Mapping[str, Hashes]
    digest: str

    @classmethod
    def prepare(
        cls, name: str, table: ParsedTable, train: Examples, test: Examples, reserved: Examples
    ) -> Self:
        """Hold validation rows out of `train`, and encode all rows by the statistics of the others."""
        kept, held = hold_out(name, train.hashes, VALIDATION_SHARE, "validation")
        coding = fit_coding(table, train.x[kept])
        if np.isinf(coding["scale"]).all():
            raise InputError(f"{name} has only missing values in its training rows.")
        x_train, x_validation, x_test, x_reserved = (
            encode(cells, coding) for cells in (train.x[kept], train.x[held], test.x, reserved.x)
        )
        return cls(
            name=name,
            x_train=x_train,
            x_validation=x_validation,
            x_test=x_test,
            y_test=test.y,
            reserved=reserved._replace(x=x_reserved),
            preprocessing=coding,
            row_hashes={"train": train.hashes[kept], "validation": train.hashes[held], "test": test.hashes},
            digest=digest(x_train, x_validation, x_test, test.y, x_reserved, reserved.y),
        )

    def for_tuning(self) -> Self:
        """Return the data in which the reserved rows replace the test rows.

        If no normal rows are reserved, a fixed fifth of the training rows is held out to join them.
        """
        train = Examples(self.x_train, np.zeros(len(self.x_train)), self.row_hashes["train"])
        test = self.reserved
        if test.y.all():
            kept, held = hold_out(self.name, train.hashes, TUNING_SHARE, "tuning")
            test = test.joined(train.select(held))
            train = train.select(kept)
        return replace(
            self,
            name=f"{self.name} (validation)",
            x_train=train.x,
            x_test=test.x,
            y_test=test.y,
            row_hashes={**self.row_hashes, "train": train.hashes, "test": test.hashes},
        )

    def tensors(self, split: str) -> tuple[Tensor]:
        """Return the one tensor that training takes of a split."""
        return (torch.from_numpy(getattr(self, f"x_{split}")),)


def rows_of(table: ParsedTable, reference: ParsedTable | None = None) -> Examples:
    """Take a table's features, with 1 as the target of a labelled outlier and 0 as that of any other row.

    A test table gets the training table as its `reference`. Both must come from `with_other_category`.
    """
    cells = from_indicators(table.feature_array(reference), describe_columns(reference or table))
    labels = table.label_array()[:, 0].astype(np.float64) if table.labels else np.zeros(len(cells))
    return Examples(cells, labels, hash_table(table))


def table_of_rows(path: Path, x: NDArray, y: NDArray | None = None) -> ParsedTable:
    """Make a table of numeric rows `(rows, columns)`, and of any labels `(rows,)`."""
    if x.ndim != 2 or (y is not None and y.shape not in ((len(x),), (len(x), 1))):
        found = x.shape if y is None else f"{x.shape} and {y.shape}"
        raise InputError(f"{path}: X must have shape (rows, columns), and any y shape (rows,), not {found}.")
    names = [f"X[:, {i}]" for i in range(x.shape[1])]
    if y is None:
        return ParsedTable(path, x.astype(np.float64), names, labels=())
    return ParsedTable(path, np.column_stack([x, y]).astype(np.float64), [*names, "y"], labels=[len(names)])
