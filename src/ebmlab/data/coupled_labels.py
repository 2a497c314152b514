"""Generate multilabel tasks with known couplings, for which the best possible predictions are known too."""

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

FEATURES = 12
LABELS = 6
USUAL_COUNT = 2  # how many labels the "count" coupling favours
MAX_SAMPLES = 1_000_000
SETS = np.array(list(product((0, 1), repeat=LABELS)), np.float32)  # every label set, shaped (64, 6)


@dataclass(frozen=True)
class CoupledLabels:
    """Generate a multilabel task with 12 standard normal features x and 6 labels y that are coupled.

    The labels are drawn from a rank-one pairwise energy:

        P(y | x) ∝ exp((<W x, y> - strength · d² / 2) / temperature)

    Args:
        coupling: With "varying", d = <A x, y>, so the coupling depends on the row. With "count",
            d = Σ y - 2, so about two labels are on.
        strength: The weight of the coupling. At 0, the labels are independent given x.
        temperature: A positive number. Higher values give noisier labels.
        samples: The number of training rows.
        test_samples: The number of test rows.
        sample_seed: The seed that draws W, A and the rows. A run's own seed has no effect on them.

    Example:
        >>> data = CoupledLabels("count", strength=4.0, samples=100).load(".")
        >>> data.x_train.shape, data.y_train.shape
        ((100, 12), (100, 6))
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
        """Compute the true probability of every label set.

        Args:
            x: Features, shaped `(rows, 12)`.

        Returns:
            P(y | x), shaped `(rows, 64)`, with a column for each row of `SETS`.
        """
        weights, factor = self._random("energy").normal(0, FEATURES**-0.5, (2, FEATURES, LABELS))
        deviations = x @ factor @ SETS.T if self.coupling == "varying" else SETS.sum(1) - USUAL_COUNT
        scores = 2 * x @ weights @ SETS.T - self.strength * deviations**2 / 2
        return softmax(scores / self.temperature, axis=1)

    def load(self, data_dir: Path) -> "CoupledData":
        """Draw the training and test rows.

        Args:
            data_dir: Unused, because no file is read.

        Returns:
            Features `x_train` and `x_test`, shaped `(rows, 12)`, and labels `y_train` and `y_test`, shaped
            `(rows, 6)`. Its method `bayes_labels(x)` gives the best possible predictions.
        """
        x_train, y_train = self._draw("training rows", self.samples)
        x_test, y_test = self._draw("test rows", self.test_samples)
        label_names = [f"y{j}" for j in range(LABELS)]
        return CoupledData(
            name=f"synthetic_{self.coupling}",
            x_train=x_train,
            y_train=y_train,
            x_test=x_test,
            y_test=y_test,
            label_names=tuple(label_names),
            dropped_train=0,
            dropped_test=0,
            digest=digest(x_train, y_train, x_test, y_test),
            preprocessing=Preprocessing(
                features=[f"x{i}" for i in range(FEATURES)],
                categories={},
                labels=label_names,
                fill=[0.0] * FEATURES,
                shift=[0.0] * FEATURES,
                scale=[1.0] * FEATURES,
            ),
            task=self,
        )

    def _draw(self, purpose: str, rows: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Draw features, and then each row's label set by inverting its cumulative distribution."""
        random = self._random(purpose)
        x = random.normal(size=(rows, FEATURES)).astype(np.float32)
        cumulative = self.probabilities(x).cumsum(1)[:, :-1]
        chosen = (cumulative < random.random((rows, 1))).sum(1)
        return x, SETS[chosen]

    def _random(self, purpose: str) -> np.random.RandomState:
        # RandomState's streams are frozen, so no NumPy release changes the data.
        return np.random.RandomState(stream_seed(self.sample_seed, purpose) % 2**32)


@dataclass(frozen=True, eq=False)
class CoupledData(MultilabelData):
    """Hold multilabel data together with the `task` that generated it."""

    task: CoupledLabels

    def bayes_labels(self, x: NDArray[np.float32]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return the predictions that maximise accuracy per label, and those that maximise exact matches."""
        probabilities = self.task.probabilities(x)
        return probabilities @ SETS > 0.5, SETS[probabilities.argmax(1)] > 0.5
