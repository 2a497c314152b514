"""Predictions of a trained regression model, as NumPy arrays in the target's own units."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from ebmlab.errors import InputError
from ebmlab.files.preprocessing import Preprocessing
from ebmlab.learners.ensemble import require_counts
from ebmlab.randomness import stream

Array = NDArray[np.float64]

# A batch has at most this many rows, and fewer if each row has so many values that memory would run short.
MAX_BATCH_ROWS = 512
MAX_BATCH_VALUES = 2**16


class DensityPredictor:
    """Evaluates p(y | x) for standardised features `x`, shaped `(rows, features)`.

    It computes in float64 on the CPU, so that a row's result does not depend on its batch or on the device.

    Args:
        model: A module whose `predictive(x)` gives the density of the standardised target, with the methods
            of a `TiltedMixture`. It is copied.
        preprocessing: That of the training data, with the target's shift and scale.
    """

    def __init__(self, model: nn.Module, preprocessing: Preprocessing) -> None:
        self.model: Any = copy.deepcopy(model).cpu().double().eval().requires_grad_(False)
        self.preprocessing = preprocessing
        self._shift = preprocessing["target_shift"]
        self._scale = preprocessing["target_scale"]

    def mean(self, x: NDArray) -> Array:
        """Return each row's expected target, shaped `(rows,)`."""
        return self._shift + self._scale * self._in_batches(x, 1, lambda density, _: density.mean())

    def quantiles(self, x: NDArray, levels: ArrayLike) -> Array:
        """Return each row's quantiles, shaped `(rows, levels)`, or `(rows,)` for a single level."""
        levels = np.array(levels, np.float64)
        if levels.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
            raise InputError(f"quantiles must be levels strictly between 0 and 1, not {levels.tolist()}")
        wanted = torch.from_numpy(levels.reshape(-1))
        found = self._in_batches(x, len(wanted), lambda density, _: density.quantile(wanted))
        return self._shift + self._scale * found.reshape(len(x), *levels.shape)

    def log_density(self, x: NDArray, y: ArrayLike) -> Array:
        """Return log p(y | x) for `y` shaped `(rows,)` or `(rows, K)`, in that shape."""
        return self._at_targets(x, y, "log_density") - math.log(self._scale)

    def cdf(self, x: NDArray, y: ArrayLike) -> Array:
        """Return the probability of a target below `y`, which is shaped `(rows,)` or `(rows, K)`."""
        return self._at_targets(x, y, "cdf")

    def sample(self, x: NDArray, count: int, seed: int) -> Array:
        """Draw targets, shaped `(rows, count)`."""
        require_counts(n_samples=count)
        generator = stream(seed, "regression samples")
        drawn = self._in_batches(x, count, lambda density, _: density.sample(count, generator))
        return self._shift + self._scale * drawn

    def _at_targets(self, x: NDArray, y: ArrayLike, method: str) -> Array:
        """Check and standardise the targets, and call a method of the densities on them."""
        y = np.asarray(y, np.float64)
        if y.ndim not in (1, 2) or len(y) != len(x):
            raise InputError(f"y must have shape ({len(x)},) or ({len(x)}, K), not {y.shape}")
        if not np.isfinite(y).all():
            raise InputError("y has a missing or infinite value, which has no density")
        targets = (torch.tensor(np.ascontiguousarray(y)).reshape(len(x), -1) - self._shift) / self._scale
        values = self._in_batches(
            x, targets.shape[1], lambda density, rows: getattr(density, method)(targets[rows])
        )
        return values.reshape(y.shape)

    def _in_batches(self, x: NDArray, values_per_row: int, function: Callable[[Any, slice], Tensor]) -> Array:
        """Call `function` on each batch's density and rows, and join the results."""
        size = min(MAX_BATCH_ROWS, max(MAX_BATCH_VALUES // max(values_per_row, 1), 1))
        results = []
        for start in range(0, len(x), size):
            rows = slice(start, start + size)
            results.append(function(self.model.predictive(torch.tensor(x[rows], dtype=torch.float64)), rows))
        return torch.cat(results).numpy()
