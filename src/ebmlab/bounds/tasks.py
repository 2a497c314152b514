"""Generate tasks that meet the theorems' assumptions, with enough test examples to measure a small gap."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional

from ebmlab.bounds.energies import PairEnergy, minimise_among, minimise_between
from ebmlab.errors import InputError
from ebmlab.files.arrays import digest
from ebmlab.files.preprocessing import Preprocessing
from ebmlab.randomness import stream

Target = Literal["regression", "classification", "implicit"]
Pairs = tuple[Tensor, Tensor]  # x with shape (N, inputs), and y with shape (N,)
MAX_SAMPLES = 200_000
MAX_INPUTS = 100


@dataclass(frozen=True)
class TaskData:
    """Hold the examples of a synthetic task, and its rules for making and scoring predictions.

    Args:
        target: The kind of task: "regression", "classification" or "implicit".
        train: The training pairs (x, y).
        test: The test pairs.
        validation: Held-out pairs for tuning.
    """

    target: Target
    train: Pairs
    test: Pairs
    validation: Pairs | None = None

    target_bound: ClassVar = 1.0  # B, the largest |y|

    @property
    def name(self) -> str:
        """Return the name that records and messages use for this data."""
        return f"synthetic {self.target} task"

    @property
    def digest(self) -> str:
        """Hash the training and test pairs. The validation pairs follow from the same settings."""
        return digest(*self.train, *self.test)

    @property
    def preprocessing(self) -> Preprocessing:
        """Describe the inputs for prediction on new data. They are neither shifted nor scaled."""
        inputs = self.train[0].shape[1]
        features = [f"X[:, {i}]" for i in range(inputs)]
        return Preprocessing(
            features=features, shift=[0.0] * inputs, scale=[1.0] * inputs, target=self.target
        )

    def predict(self, energy: PairEnergy, x: Tensor) -> Tensor:
        """Return the y of lowest energy for each row of `x`, with shape `(N,)`."""
        return self.minimiser(self.target, energy, x)

    @classmethod
    def minimiser(cls, target: str, energy: PairEnergy, x: Tensor) -> Tensor:
        """Predict as `predict` does, for a caller that knows the kind of task but has not loaded its data."""
        if target == "classification":
            return minimise_among(energy, x, torch.tensor([-1.0, 1.0]))
        return minimise_between(energy, x, -cls.target_bound, cls.target_bound)

    def best_constant(self) -> Tensor:
        """Return the constant prediction that has the lowest training error."""
        return self._canonical_answer(self.train[1]).median()

    def error(self, predicted: Tensor, y: Tensor) -> float:
        """Return the share of wrong labels, or for real targets the mean distance to the nearest answer."""
        distances = (self._canonical_answer(predicted) - self._canonical_answer(y)).abs()
        if self.target == "classification":
            return float(distances.sign().mean())
        return float(distances.mean())

    def _canonical_answer(self, y: Tensor) -> Tensor:
        """Map answers that are equally right to one value. In the implicit task, those are y and -y."""
        return y.abs() if self.target == "implicit" else y


@dataclass(frozen=True)
class SyntheticTask:
    """Generate a task with ‖x‖ = 1 and |y| ≤ 1, on which the generalisation gap can be measured precisely.

    x is uniform on the unit sphere, and y is computed from

        t = 0.8 tanh(2 (x₁ + |x₂| - |x₃|)) + noise that is uniform on [-0.2, 0.2]

    Args:
        target: The kind of task. For "regression", y is t. For "classification", y is the sign of t. For
            "implicit", y is ±(1 + t) / 2 with a random sign, so each x has two right answers, and their mean
            is not one of them.
        samples: The number of training examples, from 2 to 200,000.
        test_samples: The number of test examples, and also of validation examples, from 2 to 200,000.
        inputs: The length of x, from 3 to 100.
        sample_seed: The seed from which the examples are drawn.

    Example:
        >>> x, y = SyntheticTask("classification", samples=100, test_samples=500).load().train
        >>> x.shape, y.unique().tolist()
        (torch.Size([100, 8]), [-1.0, 1.0])
    """

    kind: ClassVar = "joint data"

    target: Target
    samples: int = 256
    test_samples: int = 20_000
    inputs: int = 8
    sample_seed: int = 0

    def __post_init__(self) -> None:
        _require_between("samples", self.samples, 2, MAX_SAMPLES)
        _require_between("test_samples", self.test_samples, 2, MAX_SAMPLES)
        _require_between("inputs", self.inputs, 3, MAX_INPUTS)

    def load(self, data_dir: Path | None = None) -> TaskData:
        """Draw the examples.

        Args:
            data_dir: The folder that other data sets read from. It is not used here.

        Returns:
            The data. Its `train`, `test` and `validation` are each a pair of x, with shape `(N, inputs)`,
            and y, with shape `(N,)`.
        """
        return TaskData(
            self.target,
            train=self._draw(self.samples, "train"),
            test=self._draw(self.test_samples, "test"),
            validation=self._draw(self.test_samples, "validation"),
        )

    def _draw(self, count: int, split: str) -> Pairs:
        generator = stream(self.sample_seed, f"synthetic {split}")
        x = functional.normalize(torch.randn(count, self.inputs, generator=generator))
        noise, random_sign = 2 * torch.rand(2, count, generator=generator) - 1
        t = 0.8 * torch.tanh(2 * (x[:, 0] + x[:, 1].abs() - x[:, 2].abs())) + 0.2 * noise
        targets = {
            "regression": t,
            "classification": torch.ones(count).copysign(t),
            "implicit": ((1 + t) / 2).copysign(random_sign),
        }
        return x, targets[self.target]


def _require_between(name: str, value: int, smallest: int, largest: int) -> None:
    if not smallest <= value <= largest:
        raise InputError(f"{name} must be from {smallest} to {largest:,}, not {value}")
