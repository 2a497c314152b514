"""Draw points from synthetic shapes whose exact density is known."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from ebmlab.data.points import BOX, MAX_POINTS, PointSet
from ebmlab.errors import InputError

ShapeName = Literal["swiss_roll", "eight_gaussians", "rings", "two_spirals"]
QUADRATURE_POINTS = 1024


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
