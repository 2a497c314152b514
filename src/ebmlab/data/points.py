"""Hold points on the plane, whatever their source."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.files.arrays import digest
from ebmlab.files.preprocessing import Preprocessing

MAX_POINTS = 1_000_000
BOX = (-4.0, 4.0)  # the range of each coordinate, as models see it
COORDINATES = ("column 1", "column 2")
Extent = tuple[float, float, float, float]  # left, right, bottom, top


@dataclass(frozen=True)
class PointSet:
    """Hold three splits of points on the plane, scaled into `BOX`.

    Attributes:
        name: The name that records and reports show.
        train, validation, test: Float32 points, shaped `(n, 2)`.
        extent: The rectangle in the data's own units that was mapped onto `BOX`.
        true_log_density: If the density is known, a function from `(n, 2)` points to `(n,)` log densities.
        names: The names of the two coordinates.
        percentages: The names of those that a file wrote with a percent sign.
        row_hashes: For points from a file, a uint64 hash of each unscaled point, under its split's name.
    """

    name: str
    train: Tensor
    validation: Tensor
    test: Tensor
    extent: Extent = (*BOX, *BOX)
    true_log_density: Callable[[NDArray], NDArray] | None = None
    names: Sequence[str] = COORDINATES
    percentages: Sequence[str] = ()
    row_hashes: Mapping[str, NDArray[np.uint64]] = field(default_factory=dict)

    @property
    def preprocessing(self) -> Preprocessing:
        """Describe the map from the data's own units into `BOX`."""
        low, high = np.reshape(self.extent, (2, 2)).T
        shift = (low + high) / 2
        scale = (high - low) / (BOX[1] - BOX[0])
        preprocessing = Preprocessing(features=list(self.names), shift=shift.tolist(), scale=scale.tolist())
        if self.percentages:
            preprocessing["percentages"] = list(self.percentages)
        return preprocessing

    @cached_property
    def digest(self) -> str:
        """Hash the points and their extent."""
        return digest(self.train, self.validation, self.test, self.extent)

    @property
    def log_area_ratio(self) -> float:
        """Return the amount to subtract from a log density in `BOX` to convert it to the data's own units."""
        left, right, bottom, top = self.extent
        return math.log((right - left) * (top - bottom) / (BOX[1] - BOX[0]) ** 2)
