"""Define the interface that all solvers of the argmax share, and the result that they return."""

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

Mask = Tensor | None


class Solution(NamedTuple):
    """Holds the maximiser that a solver found, and says how well it was found.

    Attributes:
        p: The maximiser, of shape `(..., k)`.
        residual: For each row, the largest move of a coordinate under one full ascent step from p. It has
            shape `(...)`, and is zero exactly at stationary points.
        converged: Whether each row converged, as booleans of shape `(...)`.
        iterations: The number of iterations that ran. On an accelerator, this includes any that ran after
            the last row had stopped.
    """

    p: Tensor
    residual: Tensor
    converged: Tensor
    iterations: int


@dataclass(frozen=True)
class Solver(ABC):
    """This is the base class of the solvers, which maximise Φ(v, p) - Ω(p) over p.

    Each row stops on its own, so its result does not depend on the rest of the batch.

    Args:
        iterations: The largest number of iterations.
        tolerance: The residual at which a row stops. The default is 1e-5 in float32, and 1e-10 in float64.
    """

    iterations: int = 500
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.iterations, int) or self.iterations < 1:
            raise InputError(f"iterations must be a positive integer, not {self.iterations!r}")
        if self.tolerance is not None and not 0 <= self.tolerance < math.inf:
            raise InputError(f"tolerance must be finite and at least 0, not {self.tolerance}")

    @abstractmethod
    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor, masked: Mask = None) -> Solution:
        """Maximise Φ(v, p) - Ω(p) over p. `Argmax` calls this with gradients disabled.

        Args:
            phi: The coupling Φ.
            omega: The regulariser Ω, which carries the domain.
            v: The input of Φ, with batch axes `(...)` and no -inf scores.
            start: A point of the domain that is zero on the masked classes, of shape `(..., k)`.
            masked: Booleans of shape `(..., k)` that are True where p must be zero, or None.

        Returns:
            A `Solution`, whose p has the shape of `start`.
        """

    def tolerance_for(self, like: Tensor) -> float:
        """Return the tolerance that applies to tensors of the dtype of `like`."""
        if self.tolerance is not None:
            return self.tolerance
        return 1e-10 if like.dtype == torch.float64 else 1e-5


def residual_of(omega: Omega, p: Tensor, phi_gradient: Tensor, masked: Mask = None) -> Tensor:
    """Return, for each row, the largest move of a coordinate under one full ascent step from p."""
    stepped = omega.to_point(omega.full_step(p, phi_gradient), masked)
    return (stepped - p).abs_().amax(-1)
