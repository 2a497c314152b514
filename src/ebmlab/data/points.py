"""Hold points on the plane, whatever their source."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.files.arrays import digest
from ebmlab.files.preprocessing import Preprocessing

MAX_POINTS = 1_000_000
BOX = (-4.0, 4.0)  # of each coordinate, as models see it
COORDINATES = ("column 1", "column 2")
Extent = tuple[float, float, float, float]  # left, right, bottom, top


@dataclass(frozen=True)
class PointSet:
    """Three splits of `(n, 2)` points in `BOX`, which stands for `extent` in the data's own units."""

    name: str
    train: Tensor
    validation: Tensor
    test: Tensor
    extent: Extent = (*BOX, *BOX)
    true_log_density: Callable[[NDArray], NDArray] | None = None
    names: Sequence[str] = COORDINATES

    @property
    def preprocessing(self) -> Preprocessing:
        low, high = np.reshape(self.extent, (2, 2)).T
        shift, scale = (low + high) / 2, (high - low) / (BOX[1] - BOX[0])
        return Preprocessing(features=list(self.names), shift=shift.tolist(), scale=scale.tolist())

    @cached_property
    def digest(self) -> str:
        return digest(self.train, self.validation, self.test, self.extent)

    @property
    def log_area_ratio(self) -> float:
        """Subtract it from a log density in `BOX` to get one in the data's units."""
        left, right, bottom, top = self.extent
        return math.log((right - left) * (top - bottom) / (BOX[1] - BOX[0]) ** 2)
