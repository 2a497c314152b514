"""Scores and samples of a trained model of a table, as NumPy arrays in the table's own units."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ebmlab.data.table_coding import TableCoding, decode, log_scales
from ebmlab.errors import InputError
from ebmlab.files.limits import MAX_VALUES
from ebmlab.learners.ensemble import require_counts
from ebmlab.randomness import stream
from ebmlab.tabular.energy import TableEnergy

Array = NDArray[np.float64]

MAX_BATCH_CELLS = 2**14
MIN_BATCH_ROWS = 64
SAMPLES_AT_ONCE = 4096


class TablePredictor:
    """Scores encoded rows `x`, shaped `(rows, columns)`, and draws new ones.

    It computes in float64 on the CPU, so that a row's result does not depend on its batch or on the device.

    Args:
        model: A `TableEnergy` or a baseline. It is copied.
        coding: That of the training data.
    """

    def __init__(self, model: nn.Module, coding: TableCoding) -> None:
        self.model: Any = copy.deepcopy(model).cpu().double().eval().requires_grad_(False)
        self.coding = coding
        # This turns a density of standardised rows into one in the table's units.
        self._log_volume = float(log_scales(coding).sum()) if isinstance(model, TableEnergy) else 0.0

    @property
    def offset(self) -> float:
        """Return the score that 5% of the held-out rows fall below."""
        return -float(self.model.threshold) - self._log_volume

    def scores(self, x: NDArray) -> Array:
        """Return each row's score, shaped `(rows,)`. It is lower for outliers."""
        return -_in_batches(self.model.outlier_energy, x) - self._log_volume

    def log_density(self, x: NDArray) -> Array:
        """Return the log density of the cells that each row has, shaped `(rows,)`."""
        return -_in_batches(self.model, x) - ~np.isnan(x) @ log_scales(self.coding)

    def sample(self, count: int, seed: int) -> Array:
        """Draw rows of numbers in their own units and indices of categories, shaped `(count, columns)`."""
        if not hasattr(self.model, "sample"):
            raise InputError(f"{type(self.model).__name__} only scores rows, and cannot draw any")
        require_counts(n_samples=count)
        if count * len(self.coding["features"]) > MAX_VALUES:
            raise InputError(f"{count:,} rows would pass the limit of {MAX_VALUES:,} values. Draw fewer.")
        generator = stream(seed, "table samples")
        sizes = [min(SAMPLES_AT_ONCE, count - start) for start in range(0, count, SAMPLES_AT_ONCE)]
        return decode(torch.cat([self.model.sample(size, generator) for size in sizes]).numpy(), self.coding)


def _in_batches(function: Callable[[Tensor], Tensor], x: NDArray) -> Array:
    size = max(MAX_BATCH_CELLS // x.shape[1], MIN_BATCH_ROWS)
    return torch.cat([function(rows.double()) for rows in torch.from_numpy(x).split(size)]).numpy()
