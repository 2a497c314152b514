"""What every solver takes and returns."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.fenchel_young.calculus import Input
from ebmlab.fenchel_young.couplings import Coupling
from ebmlab.fenchel_young.omegas import Omega


class Solution(NamedTuple):
    """An argmax `(..., k)`, each row's residual and convergence `(...)`, and the iterations used.

    The residual is the largest move of a coordinate under one full ascent step: zero exactly at
    stationary points.
    """

    p: Tensor
    residual: Tensor
    converged: Tensor
    iterations: int


@dataclass(frozen=True)
class Solver(ABC):
    """Stops each row on its own, so that its result does not depend on the rest of the batch.

    The default tolerance on the residual is 1e-10 in float64, and 1e-5 in float32.
    """

    iterations: int = 500
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.iterations, int) or self.iterations < 1:
            raise InputError(f"iterations must be a positive integer, not {self.iterations!r}")
        if self.tolerance is not None and not 0 <= self.tolerance < math.inf:
            raise InputError(f"tolerance must be finite and at least 0, not {self.tolerance}")

    @abstractmethod
    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor) -> Solution:
        """Maximise Φ(v, p) - Ω(p). `start` is a point of the domain, with the result's shape."""

    def threshold(self, like: Tensor) -> float:
        if self.tolerance is not None:
            return self.tolerance
        return 1e-10 if like.dtype == torch.float64 else 1e-5


def residual_of(omega: Omega, p: Tensor, phi_gradient: Tensor) -> Tensor:
    return (omega.from_scores(omega.full_step(p, phi_gradient)) - p).abs_().amax(-1)
