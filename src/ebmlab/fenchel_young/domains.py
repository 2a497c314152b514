"""Define the convex sets over which predictions range. The last axis of a tensor holds one point."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.fenchel_young.calculus import dot

# A point may lie this far outside a domain, to allow for rounding.
MEMBERSHIP_TOLERANCE = 1e-4


class Domain(ABC):
    """This is the base class of the closed convex sets over which predictions range.

    A domain of your own needs to define only `project`.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> class Ball(fy.Domain):
        ...     def project(self, p):
        ...         return p / p.norm(dim=-1, keepdim=True).clamp(min=1)
        >>> fy.Argmax(fy.Bilinear(), fy.SquaredNorm(Ball()))(torch.tensor([3.0, 4.0]))
        tensor([0.6000, 0.8000])
    """

    @abstractmethod
    def project(self, p: Tensor) -> Tensor:
        """Return the nearest point of the set, by operations that autograd can differentiate.

        Args:
            p: Any points, of shape `(..., k)`.

        Returns:
            Their Euclidean projections, of shape `(..., k)`.
        """

    def contains(self, p: Tensor) -> bool:
        """Return whether every row of p lies in the set, up to rounding."""
        return bool((self.project(p) - p).abs().max() <= MEMBERSHIP_TOLERANCE)

    def centre(self, like: Tensor) -> Tensor:
        """Return the point at which iterative solvers start, with the shape, dtype and device of `like`."""
        return self.project(torch.zeros_like(like))

    def inside(self, p: Tensor) -> Tensor:
        """Move p by a negligible amount off the places where an Ω tends to be singular, such as zero."""
        return p.masked_fill(p == 0, torch.finfo(p.dtype).eps ** 2)

    def weighted(self, scores: Tensor, weights: Tensor) -> Tensor:
        """Return the point that maximises <scores, p> - ½ Σ weights · p².

        This is right only for the built-in sets, and is never called for others.
        """
        return self.project(scores / weights)

    def vertex(self, scores: Tensor) -> Tensor:
        """Return a point that maximises <scores, p>, or raise `InputError` if the set cannot find one."""
        raise InputError(f"a linear function has no known maximum over {self}: use a strongly convex omega")

    def tangent_norm(self, weights: Tensor, direction: Tensor) -> Tensor:
        """Return Σ weights · direction², after removing any part that would break an equality constraint."""
        return (weights * direction).mul_(direction).sum(-1)


@dataclass(frozen=True)
class Box(Domain):
    """Represents the unit cube [0, 1]^k, in which each coordinate is the probability of one label.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> fy.Box().project(torch.tensor([-1.0, 0.25, 2.0]))
        tensor([0.0000, 0.2500, 1.0000])
    """

    def project(self, p: Tensor) -> Tensor:
        return p.clamp(0, 1)

    def centre(self, like: Tensor) -> Tensor:
        return like.new_full((), 0.5).expand_as(like)

    def contains(self, p: Tensor) -> bool:
        smallest, largest = p.aminmax()
        return float(smallest) >= -MEMBERSHIP_TOLERANCE and float(largest) <= 1 + MEMBERSHIP_TOLERANCE

    def inside(self, p: Tensor) -> Tensor:
        epsilon = torch.finfo(p.dtype).eps
        return p.clamp(epsilon**2, 1 - epsilon / 2)

    def vertex(self, scores: Tensor) -> Tensor:
        return scores.sign().clamp(min=0)


@dataclass(frozen=True)
class Simplex(Domain):
    """Represents the distributions over k classes: the vectors that have no negative entry and sum to one.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> fy.Simplex().project(torch.tensor([1.0, 0.5, -1.0]))
        tensor([0.7500, 0.2500, 0.0000])
    """

    def project(self, p: Tensor) -> Tensor:
        # A shift does not change the projection. It stops large scores from rounding away the total of 1.
        return self._above_threshold(p - p.detach().amax(-1, keepdim=True), torch.ones_like(p))

    def inside(self, p: Tensor) -> Tensor:
        return BOX.inside(p)

    def weighted(self, scores: Tensor, weights: Tensor) -> Tensor:
        # The largest score may belong to a negligible coordinate, so shift by a first estimate of τ instead.
        return self._above_threshold(scores - self._threshold(scores, 1 / weights), 1 / weights)

    def vertex(self, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).scatter(-1, scores.argmax(-1, keepdim=True), 1.0)

    def tangent_norm(self, weights: Tensor, direction: Tensor) -> Tensor:
        mean = (weights * direction).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True)
        return super().tangent_norm(weights, direction - mean)

    @staticmethod
    def _threshold(scores: Tensor, slopes: Tensor) -> Tensor:
        """Return the τ at which slopes · relu(scores - τ) sums to one. The scores get no gradient."""
        ordered, order = scores.detach().sort(-1, descending=True)
        slopes = slopes.gather(-1, order)
        return (((ordered * slopes).cumsum(-1) - 1) / slopes.cumsum(-1)).amax(-1, keepdim=True)

    def _above_threshold(self, scores: Tensor, slopes: Tensor) -> Tensor:
        """Return slopes · relu(scores - τ), for the τ at which it sums to one."""
        gaps = scores - self._threshold(scores, slopes)
        # `change` is zero, and only carries the derivative of τ. It uses the support that the result really
        # has, because at a tie the sort may give another.
        support = gaps > 0
        change = dot(slopes, (gaps - gaps.detach()).where(support, 0)) / dot(slopes, support)
        return (gaps - change[..., None]).relu() * slopes


@dataclass(frozen=True)
class Reals(Domain):
    """Represents all of R^k, for predictions without constraints. Its projection is the identity."""

    def project(self, p: Tensor) -> Tensor:
        return p


BOX = Box()
REALS = Reals()
