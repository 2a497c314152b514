"""The convex sets C over which predictions range. The last axis of a tensor is one point."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from ebmlab.errors import InputError

ROUNDING = 1e-4


class Domain(ABC):
    """A closed convex set. A domain of your own needs only `project`."""

    @abstractmethod
    def project(self, p: Tensor) -> Tensor:
        """The nearest point of the set, differentiably."""

    def contains(self, p: Tensor) -> bool:
        """Whether every point is in the set, up to rounding."""
        return bool((self.project(p) - p).abs().max() <= ROUNDING)

    def centre(self, like: Tensor) -> Tensor:
        """Where iterative solvers start."""
        return self.project(torch.zeros_like(like))

    def vertex(self, scores: Tensor) -> Tensor:
        """A point that maximises <scores, p>."""
        raise InputError(f"a linear function has no known maximum over {self}: use a strongly convex omega")

    def tangent_norm(self, weights: Tensor, direction: Tensor) -> Tensor:
        """Σ weights · direction², less the part of `direction` that equality constraints forbid."""
        return (weights * direction).mul_(direction).sum(-1)


@dataclass(frozen=True)
class Box(Domain):
    """[0, 1]^k."""

    def project(self, p: Tensor) -> Tensor:
        return p.clamp(0, 1)

    def centre(self, like: Tensor) -> Tensor:
        return like.new_full((), 0.5).expand_as(like)

    def contains(self, p: Tensor) -> bool:
        least, most = p.aminmax()
        return float(least) >= -ROUNDING and float(most) <= 1 + ROUNDING

    def vertex(self, scores: Tensor) -> Tensor:
        return scores.sign().clamp(min=0)


@dataclass(frozen=True)
class Simplex(Domain):
    """Non-negative vectors that sum to one."""

    def project(self, p: Tensor) -> Tensor:
        # A shift changes nothing, and keeps large scores from swamping the 1 below.
        p = p - p.detach().amax(-1, keepdim=True)
        counts = torch.arange(1, p.shape[-1] + 1, dtype=p.dtype, device=p.device)
        thresholds = (p.sort(-1, descending=True).values.cumsum(-1) - 1) / counts
        return (p - thresholds.max(-1, keepdim=True).values).relu()

    def vertex(self, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).scatter(-1, scores.argmax(-1, keepdim=True), 1.0)

    def tangent_norm(self, weights: Tensor, direction: Tensor) -> Tensor:
        mean = (weights * direction).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)
        return super().tangent_norm(weights, direction - mean)


@dataclass(frozen=True)
class Reals(Domain):
    """All of R^k."""

    def project(self, p: Tensor) -> Tensor:
        return p
