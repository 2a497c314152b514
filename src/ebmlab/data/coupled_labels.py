"""Synthetic multilabel tasks whose couplings are known, and so their best possible predictions."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from ebmlab.data.multilabel import MultilabelData
from ebmlab.errors import InputError, require_positive
from ebmlab.files.arrays import digest
from ebmlab.files.preprocessing import Preprocessing
from ebmlab.randomness import stream_seed

FEATURES, LABELS, USUAL_COUNT, MAX_SAMPLES = 12, 6, 2, 1_000_000
SETS = np.array(list(product((0, 1), repeat=LABELS)), np.float32)


@dataclass(frozen=True)
class CoupledLabels:
    """Normal features x, and labels with P(y | x) ∝ exp((<W x, y> - strength · d² / 2) / temperature).

    With `coupling="varying"`, d = <A x, y>. With `"count"`, d = Σ y - 2, so about two labels are on.
    Both are rank-one pairwise energies. `sample_seed` draws W, A and the rows.
    """

    kind: ClassVar[str] = "multilabel data"

    coupling: Literal["varying", "count"]
    strength: float
    temperature: float = 1.0
    samples: int = 2000
    test_samples: int = 1000
    sample_seed: int = 0

    def __post_init__(self) -> None:
        require_positive(samples=self.samples, test_samples=self.test_samples)
        if self.coupling not in ("varying", "count"):
            raise InputError(f"coupling must be varying or count, not {self.coupling!r}")
        if not self.temperature > 0:
            raise InputError(f"temperature must be positive, not {self.temperature}")
        if self.samples + self.test_samples > MAX_SAMPLES:
            raise InputError(f"samples and test_samples may add up to {MAX_SAMPLES:,} at most")

    def probabilities(self, x: NDArray[np.float32]) -> NDArray[np.float64]:
        """For each row, of each of the `SETS`."""
        weights, factor = self._random("energy").normal(0, FEATURES**-0.5, (2, FEATURES, LABELS))
        deviations = x @ factor @ SETS.T if self.coupling == "varying" else SETS.sum(1) - USUAL_COUNT
        return softmax((2 * x @ weights @ SETS.T - self.strength * deviations**2 / 2) / self.temperature, 1)

    def load(self, data_dir: Path) -> "CoupledData":
        arrays = [*self._draw("training rows", self.samples), *self._draw("test rows", self.test_samples)]
        names = [f"y{j}" for j in range(LABELS)]
        preprocessing = Preprocessing(
            features=[f"x{i}" for i in range(FEATURES)], categories={}, labels=names
        )
        preprocessing.update({"fill": [0.0] * FEATURES, "shift": [0.0] * FEATURES, "scale": [1.0] * FEATURES})
        x, y, x_test, y_test = arrays
        name = f"synthetic_{self.coupling}"
        return CoupledData(
            name, x, y, x_test, y_test, tuple(names), 0, 0, digest(*arrays), preprocessing, self
        )

    def _draw(self, purpose: str, rows: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        random = self._random(purpose)
        x = random.normal(size=(rows, FEATURES)).astype(np.float32)
        return x, SETS[(self.probabilities(x).cumsum(1)[:, :-1] < random.random((rows, 1))).sum(1)]

    def _random(self, purpose: str) -> np.random.RandomState:
        return np.random.RandomState(stream_seed(self.sample_seed, purpose) % 2**32)  # its streams are frozen


@dataclass(frozen=True, eq=False)
class CoupledData(MultilabelData):
    task: CoupledLabels

    def bayes_labels(self, x: NDArray[np.float32]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """The best predictions for accuracy per label, and for an exact match."""
        probabilities = self.task.probabilities(x)
        return probabilities @ SETS > 0.5, SETS[probabilities.argmax(1)] > 0.5
