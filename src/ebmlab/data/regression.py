"""Hold a regression table that is ready for training, whatever its source."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.data.columns import (
    MAX_STANDARD_VALUE,
    TUNING_SHARE,
    VALIDATION_SHARE,
    Examples,
    centre_and_spread,
    fit_columns,
    hold_out,
)
from ebmlab.data.splits import Hashes
from ebmlab.errors import InputError
from ebmlab.files.arrays import digest
from ebmlab.files.preprocessing import Preprocessing, rescale
from ebmlab.files.tables.table import ParsedTable

# A constant target has no spread, so this share of its size stands in for one.
CONSTANT_TARGET_SPREAD = 1e-6


@dataclass(frozen=True, eq=False)
class RegressionData:
    """Hold the rows of a table with one numeric target.

    Attributes:
        name: The name that records and reports show.
        x_train, x_validation, x_test: Standardised float32 features, shaped `(rows, features)`, with NaN for
            missing values. The validation rows choose the checkpoint and calibrate it.
        y_train, y_validation, y_test: The float64 targets in their own units, shaped `(rows,)`.
        preprocessing: How the table's columns became these features, and the target's shift and scale.
        row_hashes: The hash of each row, for each split.
        digest: A hash of the arrays as they were loaded.
        dropped: How many rows were left out because their target is missing.
    """

    name: str
    x_train: NDArray[np.float32]
    y_train: NDArray[np.float64]
    x_validation: NDArray[np.float32]
    y_validation: NDArray[np.float64]
    x_test: NDArray[np.float32]
    y_test: NDArray[np.float64]
    preprocessing: Preprocessing
    row_hashes: Mapping[str, Hashes]
    digest: str
    dropped: int = 0

    @classmethod
    def prepare(
        cls, name: str, table: ParsedTable, train: Examples, test: Examples, dropped: int = 0
    ) -> Self:
        """Hold validation rows out of `train`, and scale all rows by the statistics of the others."""
        kept, held = hold_out(name, train.hashes, VALIDATION_SHARE, "validation")
        splits = {"train": train.select(kept), "validation": train.select(held), "test": test}
        preprocessing = fit_columns(table, splits["train"].x)
        shift, scale = centre_and_spread(splits["train"].y)
        preprocessing["labels"] = list(table.label_names)
        preprocessing["target_shift"] = shift
        preprocessing["target_scale"] = scale or CONSTANT_TARGET_SPREAD * (abs(shift) or 1)
        arrays: list[NDArray] = []
        for examples in splits.values():
            arrays += [rescale(examples.x.copy(), preprocessing), examples.y]
        hashes = {split: examples.hashes for split, examples in splits.items()}
        x_train, y_train, x_validation, y_validation, x_test, y_test = arrays
        return cls(
            name=name,
            x_train=x_train,
            y_train=y_train,
            x_validation=x_validation,
            y_validation=y_validation,
            x_test=x_test,
            y_test=y_test,
            preprocessing=preprocessing,
            row_hashes=hashes,
            digest=digest(*arrays),
            dropped=dropped,
        )

    def for_tuning(self) -> Self:
        """Return the data in which a fixed fifth of the training rows replaces the test rows.

        The validation rows cannot serve for that, because the model is chosen and calibrated on them.
        """
        hashes = self.row_hashes["train"]
        kept, held = hold_out(self.name, hashes, TUNING_SHARE, "tuning")
        return replace(
            self,
            name=f"{self.name} (validation)",
            x_train=self.x_train[kept],
            y_train=self.y_train[kept],
            x_test=self.x_train[held],
            y_test=self.y_train[held],
            row_hashes={**self.row_hashes, "train": hashes[kept], "test": hashes[held]},
        )

    def tensors(self, split: str) -> tuple[Tensor, Tensor]:
        """Return a split's features and its standardised targets, as float32 tensors for training."""
        shift, scale = self.preprocessing["target_shift"], self.preprocessing["target_scale"]
        y = ((getattr(self, f"y_{split}") - shift) / scale).clip(-MAX_STANDARD_VALUE, MAX_STANDARD_VALUE)
        return torch.from_numpy(getattr(self, f"x_{split}")), torch.from_numpy(y).float()


def table_of_arrays(path: Path, x: NDArray, y: NDArray) -> ParsedTable:
    """Join numeric features `(rows, features)` or `(rows,)` and targets `(rows,)` into a table."""
    if x.ndim not in (1, 2) or y.shape not in ((len(x),), (len(x), 1)):
        raise InputError(
            f"{path}: X must have shape (rows, features) and y shape (rows,), not {x.shape} and {y.shape}."
        )
    values = np.column_stack([x, y]).astype(np.float64)
    features = values.shape[1] - 1
    return ParsedTable(path, values, [*(f"X[:, {i}]" for i in range(features)), "y"], labels=[features])
