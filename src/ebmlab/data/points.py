"""Points on the plane: a synthetic shape with its exact density, or a user's file."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.special import logsumexp
from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.files.arrays import digest, npy_array
from ebmlab.files.preprocessing import Preprocessing
from ebmlab.files.tables.delimited import read_columns
from ebmlab.files.tables.table import check_file

ShapeName = Literal["swiss_roll", "eight_gaussians", "rings", "two_spirals"]
QUADRATURE_POINTS = 1024
MAX_POINTS = 1_000_000
BOX = (-4.0, 4.0)  # of each coordinate, as models see it
MIN_POINTS = 20
COORDINATES = ("column 1", "column 2")
Extent = tuple[float, float, float, float]  # left, right, bottom, top


@dataclass(frozen=True)
class Shape:
    """A point of `curve` at a uniform position in [0, 1), plus Gaussian noise."""

    name: str
    curve: Callable[[NDArray], NDArray]  # to complex numbers
    noise: float

    def sample(self, count: int, seed: int) -> NDArray:
        random = np.random.default_rng(seed)
        return self._centres(random.random(count)) + self.noise * random.standard_normal((count, 2))

    def log_density(self, points: NDArray) -> NDArray:
        centres = self._centres((np.arange(QUADRATURE_POINTS) + 0.5) / QUADRATURE_POINTS)
        batches = np.array_split(points, math.ceil(len(points) / 4096))
        sums = [logsumexp(-cdist(x, centres, "sqeuclidean") / (2 * self.noise**2), axis=1) for x in batches]
        return np.concatenate(sums) - math.log(2 * math.pi * self.noise**2 * QUADRATURE_POINTS)

    def _centres(self, positions: NDArray) -> NDArray:
        centres = self.curve(positions)
        return np.column_stack([centres.real, centres.imag])


class _SwissRoll(Shape):
    def sample(self, count: int, seed: int) -> NDArray:
        from sklearn.datasets import make_swiss_roll  # slow to import

        return make_swiss_roll(count, noise=1.0, random_state=seed)[0][:, [0, 2]] / 5


def _roll(u: NDArray) -> NDArray:
    angle = 1.5 * math.pi * (1 + 2 * u)
    return angle * np.exp(1j * angle) / 5


def _eight_points(u: NDArray) -> NDArray:
    return 2.5 * np.exp(2j * math.pi * np.floor(8 * u) / 8)


def _rings(u: NDArray) -> NDArray:
    along, ring = np.modf(2 * u)
    return 1.4 * (ring + 1) * np.exp(2j * math.pi * along)


def _two_spirals(u: NDArray) -> NDArray:
    along, arm = np.modf(2 * u)
    angle = 2.5 * math.pi * np.sqrt(0.02 + 0.98 * along)
    return 0.4 * angle * np.exp(1j * (angle + math.pi * arm))


SHAPES: dict[ShapeName, Shape] = {
    "swiss_roll": _SwissRoll("scikit-learn Swiss roll", _roll, 0.2),
    "eight_gaussians": Shape("eight Gaussians (synthetic)", _eight_points, 0.25),
    "rings": Shape("two rings (synthetic)", _rings, 0.15),
    "two_spirals": Shape("two spirals (synthetic)", _two_spirals, 0.15),
}


def read_points(
    path: Path, columns: Sequence[str] | None = None, decimal: str | None = None
) -> tuple[NDArray, list[str]]:
    """An `(n, 2)` array of finite numbers, and the names of its columns."""
    check_file(path)
    if path.suffix.lower() == ".npy":
        if columns or decimal:
            raise InputError(f"columns and decimal are for CSV files, but {path} is npy.")
        points, names, places = npy_array(path), list(COORDINATES), None
        if points.dtype.kind not in "iuf" or points.shape[1:] != (2,):
            raise InputError(f"{path} must hold numbers shaped (n, 2), not {points.dtype} {points.shape}.")
    elif path.suffix.lower() in (".csv", ".tsv", ".txt"):
        points, names, places = read_columns(path, 2, columns, decimal)
    else:
        raise InputError(f"{path} must be a .csv, .tsv, .txt or .npy file.")
    if len(points) > MAX_POINTS:
        raise InputError(f"{path} has {len(points):,} points, past the limit of {MAX_POINTS:,}.")
    if len(unsound := np.flatnonzero(~np.isfinite(points).all(1))):
        place = f"line {places[unsound[0]]}" if places else f"row {unsound[0] + 1}"
        raise InputError(f"{path}, {place}: a coordinate is missing or not finite.")
    return np.array(points, np.float64), names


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
        if not all(2 <= count <= MAX_POINTS for count in (self.train, self.held_out)):
            raise InputError(f"train and held_out must be from 2 to {MAX_POINTS:,}")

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
        points, names = read_points(path, self.columns, self.decimal)
        if len(points) < MIN_POINTS:
            raise InputError(f"{path} has {len(points)} points, and at least {MIN_POINTS} are needed.")
        low, high = self._corners(path, points)
        scaled = BOX[0] + (BOX[1] - BOX[0]) * (points - low) / (high - low)
        shuffled = torch.from_numpy(np.random.default_rng(0).permutation(scaled)).float()
        held_out = len(points) // 5
        train, validation, test = shuffled.split([len(points) - 2 * held_out, held_out, held_out])
        left, bottom, right, top = map(float, (*low, *high))
        return PointSet(path.name, train, validation, test, (left, right, bottom, top), names=names)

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
