"""Generate the first 1-D task of Gustafsson, Danelljan and Schön (2022), whose density is known."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ebmlab.data.columns import Examples
from ebmlab.data.regression import RegressionData, table_of_arrays
from ebmlab.errors import require_positive
from ebmlab.randomness import stream_seed

Array = NDArray[np.float64]

X_LIMIT = 3.0
BRANCH_WEIGHTS = {1: 0.8, -1: 0.2}  # of the branch around each multiple of sin x
BRANCH_NOISE = 0.075
LOG_NORMAL_SIGMA = 0.25
# The KL divergence is integrated over this many values of x, and over these values of the standard noise.
X_NODES = 1024
NOISE_NODES = np.linspace(-6, 6, 121)


class BranchingCurveData(RegressionData):
    """Holds a sample of the task, and compares a model with its true density."""

    def kl_divergence(self, log_density: Callable[[Array, Array], Array]) -> float:
        """Return the mean over x of KL(true p(y | x) ‖ model), by quadrature.

        Args:
            log_density: The model. It maps unscaled x `(rows, 1)` and y `(rows, N)` to `(rows, N)`.
        """
        x = X_LIMIT * ((2 * np.arange(X_NODES)[:, None] + 1) / X_NODES - 1)
        weights = np.exp(_log_normal_density(NOISE_NODES))
        weights /= weights.sum()
        divergence = 0.0
        for sign, branch_weight in BRANCH_WEIGHTS.items():
            y = _target(x, sign, NOISE_NODES)
            divergence += branch_weight * float(
                np.mean((_true_log_density(x, y) - log_density(x, y)) @ weights)
            )
        return divergence


@dataclass(frozen=True)
class BranchingCurve:
    """Generate a 1-D regression task, whose target has two modes on the left and is skewed on the right.

    x is uniform on [-3, 3]. For x < 0, y is normal with a standard deviation of 0.075 around sin x, or with
    probability 0.2 around -sin x. Otherwise y + 1 is log-normal, with a sigma of 0.25.

    Args:
        samples: The number of training points, including those that are held out for validation.
        test_samples: The number of test points.
        sample_seed: The seed of the points.

    Example:
        >>> data = BranchingCurve().load(".")
        >>> len(data.y_train) + len(data.y_validation), data.x_test.shape
        (2000, (2000, 1))
    """

    kind: ClassVar[str] = "regression data"

    samples: int = 2000
    test_samples: int = 2000
    sample_seed: int = 0

    def __post_init__(self) -> None:
        require_positive(samples=self.samples, test_samples=self.test_samples)

    def load(self, data_dir: Path) -> BranchingCurveData:
        """Draw, split and scale the points.

        Args:
            data_dir: Unused, because the points are generated.

        Returns:
            Standardised inputs `x_train`, `x_validation` and `x_test`, shaped `(points, 1)`, and the matching
            targets `y_*`. Its method `kl_divergence` scores a model against the true density.
        """
        name = "branching curve"
        sizes = {"train": self.samples, "test": self.test_samples}
        tables = [table_of_arrays(Path(name), *self._draw(split, size)) for split, size in sizes.items()]
        train, test = (Examples.of(table, table.values[:, -1]) for table in tables)
        return BranchingCurveData.prepare(name, tables[0], train, test)

    def _draw(self, split: str, size: int) -> tuple[Array, Array]:
        # RandomState's streams are frozen, so no NumPy release changes the points.
        random = np.random.RandomState(stream_seed(self.sample_seed, f"branching curve {split}") % 2**32)
        x = random.uniform(-X_LIMIT, X_LIMIT, size)
        signs = random.choice(list(BRANCH_WEIGHTS), size, p=list(BRANCH_WEIGHTS.values()))
        return x, _target(x, signs, random.standard_normal(size))


def _target(x: Array, sign: int | NDArray, noise: Array) -> Array:
    """Return y, given its branch and standard normal noise."""
    return np.where(x < 0, sign * np.sin(x) + BRANCH_NOISE * noise, np.expm1(LOG_NORMAL_SIGMA * noise))


def _true_log_density(x: Array, y: Array) -> Array:
    branches = [
        math.log(weight / BRANCH_NOISE) + _log_normal_density((y - sign * np.sin(x)) / BRANCH_NOISE)
        for sign, weight in BRANCH_WEIGHTS.items()
    ]
    logarithm = np.log1p(np.where(x < 0, 0, y))
    skewed = _log_normal_density(logarithm / LOG_NORMAL_SIGMA) - math.log(LOG_NORMAL_SIGMA) - logarithm
    return np.where(x < 0, np.logaddexp(*branches), skewed)


def _log_normal_density(z: Array) -> Array:
    """Return the log of the standard normal density."""
    return -(z**2 + math.log(2 * math.pi)) / 2
