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
DENSITY_BATCH_SIZE = 4096


@dataclass(frozen=True)
class Shape:
    """Describe the distribution of a point on a curve, at a uniform position, plus Gaussian noise.

    Attributes:
        name: The name that records and reports show.
        curve: A function from positions in [0, 1) to points, written as complex numbers.
        noise: The standard deviation of the noise in each coordinate.
    """

    name: str
    curve: Callable[[NDArray], NDArray]
    noise: float

    def sample(self, count: int, seed: int) -> NDArray:
        """Draw points, shaped `(count, 2)`."""
        random = np.random.default_rng(seed)
        return self._centres(random.random(count)) + self.noise * random.standard_normal((count, 2))

    def log_density(self, points: NDArray) -> NDArray:
        """Compute the log density of `(n, 2)` points, by integrating the noise along the curve."""
        centres = self._centres((np.arange(QUADRATURE_POINTS) + 0.5) / QUADRATURE_POINTS)
        batches = np.array_split(points, math.ceil(len(points) / DENSITY_BATCH_SIZE))
        sums = [logsumexp(-cdist(x, centres, "sqeuclidean") / (2 * self.noise**2), axis=1) for x in batches]
        return np.concatenate(sums) - math.log(2 * math.pi * self.noise**2 * QUADRATURE_POINTS)

    def _centres(self, positions: NDArray) -> NDArray:
        centres = self.curve(positions)
        return np.column_stack([centres.real, centres.imag])


class _SwissRoll(Shape):
    """Sample with scikit-learn's own generator. The curve only gives the density."""

    def sample(self, count: int, seed: int) -> NDArray:
        from sklearn.datasets import make_swiss_roll  # slow to import

        points, _ = make_swiss_roll(count, noise=1.0, random_state=seed)
        return points[:, [0, 2]] / 5


def _roll(positions: NDArray) -> NDArray:
    angle = 1.5 * math.pi * (1 + 2 * positions)
    return angle * np.exp(1j * angle) / 5


def _eight_points(positions: NDArray) -> NDArray:
    return 2.5 * np.exp(2j * math.pi * np.floor(8 * positions) / 8)


def _rings(positions: NDArray) -> NDArray:
    along, ring = np.modf(2 * positions)
    return 1.4 * (ring + 1) * np.exp(2j * math.pi * along)


def _two_spirals(positions: NDArray) -> NDArray:
    along, arm = np.modf(2 * positions)
    angle = 2.5 * math.pi * np.sqrt(0.02 + 0.98 * along)
    return 0.4 * angle * np.exp(1j * (angle + math.pi * arm))


SHAPES: dict[ShapeName, Shape] = {
    "swiss_roll": _SwissRoll("scikit-learn Swiss roll", _roll, noise=0.2),
    "eight_gaussians": Shape("eight Gaussians (synthetic)", _eight_points, noise=0.25),
    "rings": Shape("two rings (synthetic)", _rings, noise=0.15),
    "two_spirals": Shape("two spirals (synthetic)", _two_spirals, noise=0.15),
}


@dataclass(frozen=True)
class SyntheticPoints:
    """Generate points on the plane from a shape with a known density. Every run gets the same points.

    Args:
        shape: "swiss_roll", "eight_gaussians", "rings" or "two_spirals".
        train: The number of training points.
        held_out: The number of validation points, and also the number of test points.

    Example:
        >>> data = SyntheticPoints("rings", train=500, held_out=100).load(".")
        >>> data.train.shape, data.true_log_density(data.test.numpy()).shape
        (torch.Size([500, 2]), (100,))
    """

    kind: ClassVar = "points"

    shape: ShapeName = "swiss_roll"
    train: int = 10000
    held_out: int = 10000

    def __post_init__(self) -> None:
        if self.shape not in SHAPES:
            raise InputError(f"shape must be one of {', '.join(SHAPES)}, not {self.shape!r}")
        if not all(2 <= count <= MAX_POINTS for count in (self.train, self.held_out)):
            raise InputError(f"train and held_out must be from 2 to {MAX_POINTS:,}")

    def load(self, data_dir: Path) -> PointSet:
        """Draw the three splits.

        Args:
            data_dir: Unused, because no file is read.

        Returns:
            Float32 tensors `train`, `validation` and `test`, shaped `(n, 2)` and within [-4, 4], and the
            function `true_log_density`.
        """
        shape = SHAPES[self.shape]

        def draw(count: int, seed: int) -> torch.Tensor:
            # Rounding gives every machine the same values, and so the same run ids.
            return torch.from_numpy(shape.sample(count, seed).round(4).clip(*BOX)).float()

        return PointSet(
            shape.name,
            train=draw(self.train, seed=0),
            validation=draw(self.held_out, seed=1),
            test=draw(self.held_out, seed=2),
            true_log_density=shape.log_density,
        )
