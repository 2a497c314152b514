"""Synthetic tasks with ‖x‖ = 1 and |y| ≤ 1, and as many test examples as a small gap needs."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional

from ebmlab.bounds.energies import Energy, minimise_among, minimise_between
from ebmlab.errors import InputError
from ebmlab.files.arrays import digest
from ebmlab.files.preprocessing import Preprocessing
from ebmlab.randomness import stream

Target = Literal["regression", "classification", "implicit"]
Pairs = tuple[Tensor, Tensor]
MAX_SAMPLES, MAX_INPUTS = 200_000, 100


@dataclass(frozen=True)
class TaskData:
    target: Target
    train: Pairs
    test: Pairs
    validation: Pairs | None = None  # for tuning; it follows from the same settings, so the digest omits it

    target_bound: ClassVar = 1.0

    @property
    def name(self) -> str:
        return f"synthetic {self.target} task"

    @property
    def digest(self) -> str:
        return digest(*self.train, *self.test)

    @property
    def preprocessing(self) -> Preprocessing:
        inputs = self.train[0].shape[1]
        features = [f"X[:, {i}]" for i in range(inputs)]
        return Preprocessing(
            features=features, shift=[0.0] * inputs, scale=[1.0] * inputs, target=self.target
        )

    def predict(self, energy: Energy, x: Tensor) -> Tensor:
        return self.minimiser(self.target, energy, x)

    @classmethod
    def minimiser(cls, target: str, energy: Energy, x: Tensor) -> Tensor:
        if target == "classification":
            return minimise_among(energy, x, torch.tensor([-1.0, 1.0]))
        return minimise_between(energy, x, -cls.target_bound, cls.target_bound)

    def best_constant(self) -> Tensor:
        """The one answer with the least training error."""
        return self._folded(self.train[1]).median()

    def error(self, predicted: Tensor, y: Tensor) -> float:
        """The share of wrong labels, or the mean distance to the nearest right answer."""
        distances = (self._folded(predicted) - self._folded(y)).abs()
        return float(distances.sign().mean() if self.target == "classification" else distances.mean())

    def _folded(self, y: Tensor) -> Tensor:
        return y.abs() if self.target == "implicit" else y


@dataclass(frozen=True)
class SyntheticTask:
    """x is uniform on the unit sphere, and t = 0.8 tanh(2 (x₁ + |x₂| - |x₃|)) + uniform noise on ±0.2.

    For `regression` y is t, and for `classification` its sign. For `implicit` y is ±(1 + t) / 2 with a
    random sign: each x has two answers, and their mean is no answer.
    """

    kind: ClassVar = "joint data"

    target: Target
    samples: int = 256
    test_samples: int = 20_000
    inputs: int = 8
    sample_seed: int = 0

    def __post_init__(self) -> None:
        limits = {"samples": (2, MAX_SAMPLES), "test_samples": (2, MAX_SAMPLES), "inputs": (3, MAX_INPUTS)}
        for name, (least, most) in limits.items():
            if not least <= getattr(self, name) <= most:
                raise InputError(f"{name} must be from {least} to {most:,}, not {getattr(self, name)}")

    def load(self, data_dir: Path | None = None) -> TaskData:
        held_out = (self._draw(self.test_samples, split) for split in ("test", "validation"))
        return TaskData(self.target, self._draw(self.samples, "train"), *held_out)

    def _draw(self, count: int, split: str) -> Pairs:
        generator = stream(self.sample_seed, f"synthetic {split}")
        x = functional.normalize(torch.randn(count, self.inputs, generator=generator))
        noise, coin = 2 * torch.rand(2, count, generator=generator) - 1
        t = 0.8 * torch.tanh(2 * (x[:, 0] + x[:, 1].abs() - x[:, 2].abs())) + 0.2 * noise
        targets = {
            "regression": t,
            "classification": torch.ones(count).copysign(t),
            "implicit": ((1 + t) / 2).copysign(coin),
        }
        return x, targets[self.target]
