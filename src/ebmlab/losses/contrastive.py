"""The contrastive-divergence loss."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ebmlab.errors import InputError


@dataclass(frozen=True)
class ContrastiveDivergence:
    """mean E(real) - mean E(sampled) + alpha * (mean E(real)² + mean E(sampled)²).

    The penalty holds the energies near zero; without it training soon runs away.
    """

    kind: ClassVar = "contrastive loss"

    alpha: float = 0.1

    def __post_init__(self) -> None:
        if not self.alpha >= 0:
            raise InputError(f"alpha must not be negative, but is {self.alpha}")

    def __call__(self, real: Tensor, sampled: Tensor) -> Tensor:
        """The loss of two batches of energies."""
        return real.mean() - sampled.mean() + self.alpha * (real.square().mean() + sampled.square().mean())
