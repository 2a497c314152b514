"""Points on the plane: a synthetic shape, or a user's file."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.data.digest import digest
from ebmlab.data.formats.points import MOST_POINTS, read_points
from ebmlab.data.shapes import SHAPES, ShapeName
from ebmlab.errors import InputError

BOX = (-4.0, 4.0)  # of each coordinate, as models see it
FEWEST_POINTS = 20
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

    @cached_property
    def digest(self) -> str:
        return digest(self.train, self.validation, self.test, self.extent)

    @property
    def log_area_ratio(self) -> float:
        """Subtract it from a log density in `BOX` to get one in the data's units."""
        left, right, bottom, top = self.extent
        return math.log((right - left) * (top - bottom) / (BOX[1] - BOX[0]) ** 2)


@dataclass(frozen=True)
class SyntheticPoints:
    """Draws from a shape with a known density. They are the same for every run's seed."""

    kind: ClassVar = "points"

    shape: ShapeName = "swiss_roll"
    train: int = 10000
    held_out: int = 10000  # for validation, and as many again for testing

    def __post_init__(self) -> None:
        if self.shape not in SHAPES:
            raise InputError(f"shape must be one of {', '.join(SHAPES)}, not {self.shape!r}")
        if not all(2 <= count <= MOST_POINTS for count in (self.train, self.held_out)):
            raise InputError(f"train and held_out must be from 2 to {MOST_POINTS:,}")

    def load(self, data_dir: Path) -> PointSet:
        shape, counts = SHAPES[self.shape], (self.train, self.held_out, self.held_out)
        # Rounded, so that every machine gets the same values and the same run ids.
        splits = (shape.sample(count, seed).round(4).clip(*BOX) for seed, count in enumerate(counts))
        train, validation, test = (torch.from_numpy(split).float() for split in splits)
        return PointSet(shape.name, train, validation, test, true_log_density=shape.log_density)


@dataclass(frozen=True)
class PointsFile:
    """A CSV or npy file of points, split at random into 60% for training and 20% each to validate and test.

    Args:
        columns: The names of two CSV columns, if the file has more.
        box: The declared (left, right, bottom, top). By default, the points' range and a sixth more each way.
        decimal: "." or ",", for a CSV file whose numbers do not show which it uses.
    """

    kind: ClassVar = "points"
    provenance: ClassVar = ("path", "columns", "decimal")

    path: Path
    columns: tuple[str, str] | None = None
    box: Extent | None = None
    decimal: str | None = None

    def load(self, data_dir: Path) -> PointSet:
        path = Path(self.path).expanduser()
        points = read_points(path, self.columns, self.decimal)
        if len(points) < FEWEST_POINTS:
            raise InputError(f"{path} has {len(points)} points, and at least {FEWEST_POINTS} are needed.")
        low, high = self._corners(path, points)
        scaled = BOX[0] + (BOX[1] - BOX[0]) * (points - low) / (high - low)
        shuffled = torch.from_numpy(np.random.default_rng(0).permutation(scaled)).float()
        held_out = len(points) // 5
        train, validation, test = shuffled.split([len(points) - 2 * held_out, held_out, held_out])
        left, bottom, right, top = map(float, (*low, *high))
        return PointSet(path.name, train, validation, test, (left, right, bottom, top))

    def _corners(self, path: Path, points: NDArray) -> tuple[NDArray, NDArray]:
        least, most = points.min(0), points.max(0)
        if (least == most).any():
            raise InputError(f"{path}: one coordinate is the same for all points, so they have no density.")
        if self.box is None:
            return least - (most - least) / 6, most + (most - least) / 6
        low, high = np.reshape(self.box, (2, 2)).T
        if (least < low).any() or (most > high).any():
            reach = f"[{least[0]:g}, {most[0]:g}, {least[1]:g}, {most[1]:g}]"
            raise InputError(f"box (left, right, bottom, top) must hold the points of {path}: {reach}.")
        return low, high
