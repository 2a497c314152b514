"""Regularisers Ω, and the convex sets C over which predictions range.

Each Ω carries its domain and maps `(..., k) -> (...)`: the last axis of a tensor is one prediction.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.fenchel_young.calculus import dot, require_row_values, value_and_gradient
from ebmlab.fenchel_young.mappings import entmax, require_alpha
from ebmlab.fenchel_young.thresholds import NEAR_SOFTMAX, power
from ebmlab.fenchel_young.waiting import possibly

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

    def inside(self, p: Tensor) -> Tensor:
        """p, moved by less than rounding off the places where an Ω tends to be singular."""
        return p.masked_fill(p == 0, torch.finfo(p.dtype).eps ** 2)

    def weighted(self, scores: Tensor, weights: Tensor) -> Tensor:
        """The point that maximises <scores, p> - ½ Σ weights · p². Only for the built-in sets."""
        return self.project(scores / weights)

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

    def inside(self, p: Tensor) -> Tensor:
        epsilon = torch.finfo(p.dtype).eps
        return p.clamp(epsilon**2, 1 - epsilon / 2)

    def vertex(self, scores: Tensor) -> Tensor:
        return scores.sign().clamp(min=0)


@dataclass(frozen=True)
class Simplex(Domain):
    """Non-negative vectors that sum to one."""

    def project(self, p: Tensor) -> Tensor:
        # A shift changes nothing, and keeps large scores from swamping the 1 below.
        return self._fill(p - p.detach().amax(-1, keepdim=True), torch.ones_like(p))

    def inside(self, p: Tensor) -> Tensor:
        return BOX.inside(p)

    def weighted(self, scores: Tensor, weights: Tensor) -> Tensor:
        # Here the largest score may be a negligible coordinate's, so the shift is a first estimate.
        return self._fill(scores - self._level(scores, 1 / weights), 1 / weights)

    @staticmethod
    def _level(scores: Tensor, shares: Tensor) -> Tensor:
        """The t at which shares · relu(scores - t) sums to one."""
        ordered, order = scores.detach().sort(-1, descending=True)
        shares = shares.gather(-1, order)
        return (((ordered * shares).cumsum(-1) - 1) / shares.cumsum(-1)).amax(-1, keepdim=True)

    def _fill(self, scores: Tensor, shares: Tensor) -> Tensor:
        gaps = scores - self._level(scores, shares)
        # The level's derivative, from the support that p really has: at a tie, the sort may say otherwise.
        support = gaps > 0
        change = dot(shares, (gaps - gaps.detach()).where(support, 0)) / dot(shares, support)
        return (gaps - change[..., None]).relu() * shares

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


BOX = Box()
REALS = Reals()


class Omega:
    """Any function of p that is differentiable inside a domain.

    Solvers take a gradient step on `to_scores(p)` and return to the domain by `from_scores`.
    Here that is a Euclidean step and a projection.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], domain: Domain = BOX) -> None:
        if not isinstance(domain, Domain):
            raise InputError(f"domain must be a Domain, such as Box() or Simplex(), not {domain!r}")
        self.function = function
        self.domain = domain

    def __call__(self, p: Tensor) -> Tensor:
        value = self._checked(p)
        # As 0 log 0 is: its limit takes its place.
        if possibly(undefined := value.isnan()):
            return self._checked(self._inside(p).where(undefined[..., None], p))
        return value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.domain})"

    def difference(self, p: Tensor, q: Tensor) -> Tensor:
        """Ω(p) - Ω(q)."""
        return self(p) - self(q)

    def gradient(self, p: Tensor) -> Tensor:
        gradient = self._gradient(p)
        if possibly(undefined := gradient.isnan()):
            return self._gradient(self._inside(p).where(undefined, p))
        return gradient

    def steepness(self, p: Tensor) -> Tensor | None:
        """The row sums of Ω's Hessian, by which solvers shorten each coordinate's step, if they need to.

        Near the boundary these span many orders of magnitude, and no one step size suits them all.
        """
        if type(self.domain) not in (Box, Simplex, Reals):
            return None
        with torch.no_grad():
            sums = value_and_gradient(lambda _, q: self._gradient(q).sum(-1), (), self.domain.inside(p))[1]
        return sums.nan_to_num(0, 0, 0)

    def to_scores(self, p: Tensor) -> Tensor:
        return p

    def from_scores(self, scores: Tensor) -> Tensor:
        return self.domain.project(scores)

    def to_point(self, scores: Tensor, masked: Tensor | None, weights: Tensor | None = None) -> Tensor:
        """`from_scores`, or the domain's `weighted` point, with the `masked` coordinates held at zero."""
        place = self.from_scores if weights is None else partial(self.domain.weighted, weights=weights)
        if masked is None:
            return place(scores)
        if type(self.domain) in (Box, Simplex, Reals):
            return place(scores.masked_fill(masked, -math.inf)).masked_fill(masked, 0)
        # If the best point of the whole domain has those zeros, it is also the best that has them.
        for fill in (self.to_scores(torch.zeros_like(scores)), -math.inf):
            p = place(scores.where(~masked, fill))
            if not p[masked].abs().gt(0).any():
                return p.masked_fill(masked, 0)
        raise InputError(f"a class is masked by -inf, but {self.domain} cannot hold it at 0")

    def full_step(self, p: Tensor, phi_gradient: Tensor) -> Tensor:
        """The scores after a step of size one up Φ - Ω. A maximum is a fixed point of that step."""
        return p + phi_gradient - self._gradient(self._inside(p))

    def _inside(self, p: Tensor) -> Tensor:
        return self.domain.inside(p.detach()) + (p - p.detach())

    def _gradient(self, p: Tensor) -> Tensor:
        return value_and_gradient(lambda _, q: self._checked(q), (), p)[1]

    def _checked(self, p: Tensor) -> Tensor:
        return require_row_values("omega", self.function(p), p)


class BuiltInOmega(Omega):
    """One whose formulas hold on the boundary as they stand."""

    def __call__(self, p: Tensor) -> Tensor:
        return self.function(p)

    def steepness(self, p: Tensor) -> None:
        return None


class NoOmega(BuiltInOmega):
    """Ω = 0: the hard argmax."""

    def __init__(self, domain: Domain = BOX) -> None:
        super().__init__(self._value, domain)

    def _value(self, p: Tensor) -> Tensor:
        return p.new_zeros(p.shape[:-1])

    def gradient(self, p: Tensor) -> Tensor:
        return torch.zeros_like(p)

    def full_step(self, p: Tensor, phi_gradient: Tensor) -> Tensor:
        return p + phi_gradient


class ClosedFormOmega(BuiltInOmega, ABC):
    """A strongly convex Ω whose `from_scores` is the argmax of <scores, p> - Ω(p).

    Solvers then step in Ω's own geometry, where one full step solves a linear Φ.
    """

    def __init__(self, domain: Domain, scale: float) -> None:
        super().__init__(self._value, domain)
        if not 0 < scale < math.inf:
            raise InputError(f"scale must be positive and finite, not {scale}")
        self.scale = scale

    @abstractmethod
    def _value(self, p: Tensor) -> Tensor: ...

    @abstractmethod
    def sensitivity(self, p: Tensor, direction: Tensor) -> Tensor:
        """<direction, J direction>, for the Jacobian J of `from_scores` where it returns p."""

    def to_scores(self, p: Tensor) -> Tensor:
        return self.gradient(p)

    def full_step(self, p: Tensor, phi_gradient: Tensor) -> Tensor:
        return phi_gradient


class Shannon(ClosedFormOmega):
    """`scale` times the negative entropy: softmax on the simplex, and the sigmoid on the box."""

    def __init__(self, domain: Domain = BOX, scale: float = 1.0) -> None:
        super().__init__(domain, scale)
        if not isinstance(domain, Box | Simplex):
            raise InputError(f"Shannon needs Box() or Simplex(), not {domain}")
        self._binary = isinstance(domain, Box)

    def _value(self, p: Tensor) -> Tensor:
        terms = p * _log(p) + (1 - p) * _log(1 - p) if self._binary else p * _log(p)
        return self.scale * terms.sum(-1)

    def gradient(self, p: Tensor) -> Tensor:
        return self.scale * (_log(p) - _log(1 - p) if self._binary else _log(p) + 1)

    def from_scores(self, scores: Tensor) -> Tensor:
        scores = scores / self.scale
        return scores.sigmoid() if self._binary else scores.softmax(-1)

    def sensitivity(self, p: Tensor, direction: Tensor) -> Tensor:
        return self.domain.tangent_norm(p * (1 - p) if self._binary else p, direction) / self.scale


class Tsallis(ClosedFormOmega):
    """scale · (Σ p^α - 1) / (α (α - 1)) on the simplex, which gives α-entmax. At α = 1 it is `Shannon`."""

    def __init__(self, alpha: float = 1.5, scale: float = 1.0) -> None:
        super().__init__(Simplex(), scale)
        require_alpha(alpha)
        self.alpha = float(alpha)

    def __repr__(self) -> str:
        return f"Tsallis({self.alpha})"

    def _value(self, p: Tensor) -> Tensor:
        a = self.alpha - 1
        if self.alpha < NEAR_SOFTMAX:  # where Σ p^α - 1 would be mostly rounding
            return dot(p, self.gradient(p)) / self.alpha
        return (dot(p, p if a == 1 else power(p, a)) - 1) * (self.scale / (self.alpha * a))

    def gradient(self, p: Tensor) -> Tensor:
        """Up to a constant, which the simplex ignores."""
        a = self.alpha - 1
        if self.alpha < NEAR_SOFTMAX:
            return self.scale * ((a * _log(p)).expm1() / a if a else _log(p))
        return self.scale / a * power(p, a)

    def from_scores(self, scores: Tensor) -> Tensor:
        return entmax(scores if self.scale == 1 else scores / self.scale, self.alpha)

    def sensitivity(self, p: Tensor, direction: Tensor) -> Tensor:
        return self.domain.tangent_norm(power(p, 2 - self.alpha), direction) / self.scale


class QuadraticOmega(ClosedFormOmega):
    """(curvature / 2) ‖p‖² + slope Σ p."""

    curvature: float
    slope: float

    def _value(self, p: Tensor) -> Tensor:
        return self.curvature / 2 * dot(p, p + 2 * self.slope / self.curvature)

    def difference(self, p: Tensor, q: Tensor) -> Tensor:
        # A quadratic's difference is its gradient at the midpoint times the step.
        return dot(torch.rsub(p + q, self.slope, alpha=-self.curvature / 2), p - q)

    def gradient(self, p: Tensor) -> Tensor:
        return self.curvature * p + self.slope

    def unconstrained(self, scores: Tensor) -> Tensor:
        """The argmax over all of R^k."""
        return (scores - self.slope).div_(self.curvature)

    def from_scores(self, scores: Tensor) -> Tensor:
        return self.domain.project(self.unconstrained(scores))

    def sensitivity(self, p: Tensor, direction: Tensor) -> Tensor:
        if isinstance(self.domain, Box):
            free = p.frac().ceil_()
        else:
            free = p.sign() if isinstance(self.domain, Simplex) else torch.ones_like(p)
        return self.domain.tangent_norm(free, direction) / self.curvature


class Gini(QuadraticOmega):
    """scale · Σ (p² - p): clip((u + 1) / 2) on the box. `Gini(Simplex(), 0.5)` gives sparsemax."""

    def __init__(self, domain: Domain = BOX, scale: float = 1.0) -> None:
        super().__init__(domain, scale)
        self.curvature, self.slope = 2 * scale, -scale


class SquaredNorm(QuadraticOmega):
    """(scale / 2) ‖p‖²."""

    def __init__(self, domain: Domain = REALS, scale: float = 1.0) -> None:
        super().__init__(domain, scale)
        self.curvature, self.slope = scale, 0.0


def _log(p: Tensor) -> Tensor:
    return p.clamp(min=torch.finfo(p.dtype).tiny).log()
