"""Define the regularisers Ω(p), which make the argmax unique and smooth.

Each Ω carries the domain over which p ranges, and maps points of shape `(..., k)` to values of shape `(...)`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.fenchel_young.calculus import dot, require_row_values, value_and_gradient
from ebmlab.fenchel_young.domains import BOX, REALS, Box, Domain, Reals, Simplex
from ebmlab.fenchel_young.mappings import entmax, require_alpha
from ebmlab.fenchel_young.thresholds import NEAR_SOFTMAX, power
from ebmlab.fenchel_young.waiting import may_have_any


class Omega:
    """Turns a function of p into a regulariser Ω on a domain. It is also the base class of the built-in ones.

    The solvers take a gradient step on `to_scores(p)`, and return to the domain with `from_scores`. For a
    function of your own, that is an ordinary gradient step followed by a Euclidean projection.

    Args:
        function: A function that maps p of shape `(..., k)` to values of shape `(...)`. It needs to be
            differentiable only inside the domain. Where it gives a NaN on the boundary, as 0 log 0 does, its
            limit is used. Gradients reach its parameters.
        domain: The set over which p ranges.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> omega = fy.Omega(lambda p: (p * p.log()).sum(-1), fy.Simplex())
        >>> omega(torch.tensor([0.5, 0.5, 0.0]))
        tensor(-0.6931)
    """

    def __init__(self, function: Callable[[Tensor], Tensor], domain: Domain = BOX) -> None:
        if not isinstance(domain, Domain):
            raise InputError(f"domain must be a Domain, such as Box() or Simplex(), not {domain!r}")
        self.function = function
        self.domain = domain

    def __call__(self, p: Tensor) -> Tensor:
        """Evaluate Ω.

        Args:
            p: Points of the domain, of shape `(..., k)`.

        Returns:
            The values, of shape `(...)`.
        """
        value = self._evaluate(p)
        # A NaN on the boundary, such as 0 log 0, is replaced by the value just inside the domain.
        undefined = value.isnan()
        if may_have_any(undefined):
            return self._evaluate(self._nudge_inside(p).where(undefined[..., None], p))
        return value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.domain})"

    def difference(self, p: Tensor, q: Tensor) -> Tensor:
        """Return Ω(p) - Ω(q), of shape `(...)`, for p and q of shape `(..., k)`."""
        return self(p) - self(q)

    def gradient(self, p: Tensor) -> Tensor:
        """Return the gradient of Ω at p. Both have shape `(..., k)`."""
        gradient = self._autograd_gradient(p)
        undefined = gradient.isnan()
        if may_have_any(undefined):
            return self._autograd_gradient(self._nudge_inside(p).where(undefined, p))
        return gradient

    def steepness(self, p: Tensor) -> Tensor | None:
        """Return the row sums of Ω's Hessian, by which the solvers shorten the step of each coordinate.

        Near the boundary these sums span many orders of magnitude, so no single step size suits all the
        coordinates. The result is None if the solvers cannot use it, or do not need it.
        """
        if not _is_built_in(self.domain):
            return None

        def gradient_sum(_: object, point: Tensor) -> Tensor:
            return self._autograd_gradient(point).sum(-1)

        with torch.no_grad():
            _, row_sums = value_and_gradient(gradient_sum, (), self.domain.inside(p))
        return row_sums.nan_to_num(nan=0, posinf=0, neginf=0)

    def to_scores(self, p: Tensor) -> Tensor:
        """Map points of the domain to the space in which the solvers take their steps."""
        return p

    def from_scores(self, scores: Tensor) -> Tensor:
        """Map scores back to points of the domain. This undoes `to_scores`."""
        return self.domain.project(scores)

    def to_point(self, scores: Tensor, masked: Tensor | None, weights: Tensor | None = None) -> Tensor:
        """Map scores to points of the domain, as `from_scores` does, with the `masked` coordinates at zero.

        With `weights`, the domain's weighted projection takes the place of `from_scores`.
        """
        project = self.from_scores if weights is None else partial(self.domain.weighted, weights=weights)
        if masked is None:
            return project(scores)
        if _is_built_in(self.domain):
            return project(scores.masked_fill(masked, -math.inf)).masked_fill(masked, 0)
        # For a user's domain, try two stand-ins for the masked scores. If the best point of the whole domain
        # is then zero on the masked classes, it is also the best of the points that are zero there.
        for stand_in in (self.to_scores(torch.zeros_like(scores)), -math.inf):
            p = project(scores.where(~masked, stand_in))
            if not (p[masked].abs() > 0).any():
                return p.masked_fill(masked, 0)
        raise InputError(f"a class is masked by a score of -inf, but {self.domain} cannot hold it at 0")

    def full_step(self, p: Tensor, phi_gradient: Tensor) -> Tensor:
        """Return the scores after an ascent step of size one on Φ - Ω. It leaves a maximum in place."""
        return p + phi_gradient - self._autograd_gradient(self._nudge_inside(p))

    def _nudge_inside(self, p: Tensor) -> Tensor:
        """Move p off the boundary, and let gradients pass as if it had not moved."""
        return self.domain.inside(p.detach()) + (p - p.detach())

    def _autograd_gradient(self, p: Tensor) -> Tensor:
        _, gradient = value_and_gradient(lambda _, point: self._evaluate(point), (), p)
        return gradient

    def _evaluate(self, p: Tensor) -> Tensor:
        """Call the user's function, and check the shape of its result."""
        return require_row_values("omega", self.function(p), p)


class BuiltInOmega(Omega):
    """This is the base class of our own regularisers, whose formulas need no special care on the boundary."""

    def __call__(self, p: Tensor) -> Tensor:
        return self.function(p)

    def steepness(self, p: Tensor) -> None:
        return None


class NoOmega(BuiltInOmega):
    """Applies no regularisation, which gives the hard argmax of Φ.

        Ω(p) = 0

    Args:
        domain: The set over which p ranges. With a coupling that is linear in p, it must be `Box()` or
            `Simplex()`.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> fy.Argmax(fy.Bilinear(), fy.NoOmega(fy.Simplex()))(torch.tensor([0.2, 0.7, 0.1]))
        tensor([0., 1., 0.])
    """

    def __init__(self, domain: Domain = BOX) -> None:
        super().__init__(self._value, domain)

    def _value(self, p: Tensor) -> Tensor:
        return p.new_zeros(p.shape[:-1])

    def gradient(self, p: Tensor) -> Tensor:
        return torch.zeros_like(p)

    def full_step(self, p: Tensor, phi_gradient: Tensor) -> Tensor:
        return p + phi_gradient


class ClosedFormOmega(BuiltInOmega, ABC):
    """This is the base class of the strongly convex Ω whose `from_scores` maximises <scores, p> - Ω(p).

    The solvers then do mirror ascent: they step on ∇Ω(p), and one full step solves a Φ that is linear in p.
    """

    def __init__(self, domain: Domain, scale: float) -> None:
        super().__init__(self._value, domain)
        if not 0 < scale < math.inf:
            raise InputError(f"scale must be positive and finite, not {scale}")
        self.scale = scale

    @abstractmethod
    def _value(self, p: Tensor) -> Tensor:
        """Evaluate Ω at points of shape `(..., k)`."""

    @abstractmethod
    def sensitivity(self, p: Tensor, direction: Tensor) -> Tensor:
        """Return <direction, J direction>, where J is the Jacobian of `from_scores` at the scores of p."""

    def to_scores(self, p: Tensor) -> Tensor:
        return self.gradient(p)

    def full_step(self, p: Tensor, phi_gradient: Tensor) -> Tensor:
        return phi_gradient


class Shannon(ClosedFormOmega):
    """Regularises by the negative Shannon entropy, which gives softmax or the sigmoid with `Bilinear`.

        Ω(p) = scale · Σ p log p                           on the simplex, which gives softmax
        Ω(p) = scale · Σ [p log p + (1 - p) log(1 - p)]    on the box, which gives the sigmoid

    Args:
        domain: `Box()` or `Simplex()`.
        scale: A positive factor, which acts as a temperature.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> fy.Argmax(fy.Bilinear(), fy.Shannon())(torch.tensor([0.0, 2.0]))
        tensor([0.5000, 0.8808])
    """

    def __init__(self, domain: Domain = BOX, scale: float = 1.0) -> None:
        super().__init__(domain, scale)
        if not isinstance(domain, Box | Simplex):
            raise InputError(f"Shannon needs Box() or Simplex() as its domain, not {domain}")
        self._binary = isinstance(domain, Box)

    def _value(self, p: Tensor) -> Tensor:
        terms = p * _finite_log(p)
        if self._binary:
            terms = terms + (1 - p) * _finite_log(1 - p)
        return self.scale * terms.sum(-1)

    def gradient(self, p: Tensor) -> Tensor:
        if self._binary:
            return self.scale * (_finite_log(p) - _finite_log(1 - p))
        return self.scale * (_finite_log(p) + 1)

    def from_scores(self, scores: Tensor) -> Tensor:
        scores = scores / self.scale
        return scores.sigmoid() if self._binary else scores.softmax(-1)

    def sensitivity(self, p: Tensor, direction: Tensor) -> Tensor:
        slopes = p * (1 - p) if self._binary else p
        return self.domain.tangent_norm(slopes, direction) / self.scale


class Tsallis(ClosedFormOmega):
    """Regularises by the negative Tsallis entropy on the simplex, which gives α-entmax with `Bilinear`.

        Ω(p) = scale · (Σ p^α - 1) / (α (α - 1))

    Args:
        alpha: A number of at least 1. At 1, this is `Shannon` and gives softmax. At 2, it gives sparsemax.
        scale: A positive factor, which acts as a temperature.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> fy.Argmax(fy.Bilinear(), fy.Tsallis(2))(torch.tensor([1.0, 0.5, -1.0]))
        tensor([0.7500, 0.2500, 0.0000])
    """

    def __init__(self, alpha: float = 1.5, scale: float = 1.0) -> None:
        super().__init__(Simplex(), scale)
        require_alpha(alpha)
        self.alpha = float(alpha)

    def __repr__(self) -> str:
        return f"Tsallis({self.alpha})"

    def _value(self, p: Tensor) -> Tensor:
        if self.alpha < NEAR_SOFTMAX:
            # Here Σ p^α - 1 would be mostly rounding error.
            return dot(p, self.gradient(p)) / self.alpha
        a = self.alpha - 1
        powers = p if a == 1 else power(p, a)
        return (dot(p, powers) - 1) * (self.scale / (self.alpha * a))

    def gradient(self, p: Tensor) -> Tensor:
        """Return the gradient of Ω at p, up to an added constant, which has no effect on the simplex."""
        a = self.alpha - 1
        if a == 0:
            return self.scale * _finite_log(p)
        if self.alpha < NEAR_SOFTMAX:
            return self.scale * ((a * _finite_log(p)).expm1() / a)
        return self.scale / a * power(p, a)

    def from_scores(self, scores: Tensor) -> Tensor:
        return entmax(scores if self.scale == 1 else scores / self.scale, self.alpha)

    def sensitivity(self, p: Tensor, direction: Tensor) -> Tensor:
        return self.domain.tangent_norm(power(p, 2 - self.alpha), direction) / self.scale


class QuadraticOmega(ClosedFormOmega):
    """This is the base class of the regularisers Ω(p) = (curvature / 2) ‖p‖² + slope · Σ p."""

    curvature: float
    slope: float

    def _value(self, p: Tensor) -> Tensor:
        return self.curvature / 2 * dot(p, p + 2 * self.slope / self.curvature)

    def difference(self, p: Tensor, q: Tensor) -> Tensor:
        # The difference of a quadratic is its gradient at the midpoint times the step.
        # `rsub` computes slope + curvature · (p + q) / 2 in a single call.
        midpoint_gradient = torch.rsub(p + q, self.slope, alpha=-self.curvature / 2)
        return dot(midpoint_gradient, p - q)

    def gradient(self, p: Tensor) -> Tensor:
        return self.curvature * p + self.slope

    def unconstrained(self, scores: Tensor) -> Tensor:
        """Return the maximiser of <scores, p> - Ω(p) over all of R^k, whatever the domain is."""
        return (scores - self.slope).div_(self.curvature)

    def from_scores(self, scores: Tensor) -> Tensor:
        return self.domain.project(self.unconstrained(scores))

    def sensitivity(self, p: Tensor, direction: Tensor) -> Tensor:
        # `is_free` is 1 for a coordinate that can move, and 0 for one on the boundary.
        if isinstance(self.domain, Box):
            is_free = p.frac().ceil_()  # This is 1 where 0 < p < 1, computed without leaving floats.
        elif isinstance(self.domain, Simplex):
            is_free = p.sign()
        else:
            is_free = torch.ones_like(p)
        return self.domain.tangent_norm(is_free, direction) / self.curvature


class Gini(QuadraticOmega):
    """Regularises by the negative Gini impurity, which gives predictions with exact zeros and ones.

        Ω(p) = scale · Σ (p² - p)

    With `Bilinear`, the default `Gini()` gives clip((v + 1) / 2, 0, 1), and `Gini(Simplex(), 0.5)` gives
    sparsemax.

    Args:
        domain: The set over which p ranges.
        scale: A positive factor. A larger one keeps the predictions nearer to the centre of the domain.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> fy.Argmax(fy.Bilinear(), fy.Gini())(torch.tensor([-2.0, 0.0, 0.5]))
        tensor([0.0000, 0.5000, 0.7500])
    """

    def __init__(self, domain: Domain = BOX, scale: float = 1.0) -> None:
        super().__init__(domain, scale)
        self.curvature = 2 * scale
        self.slope = -scale


class SquaredNorm(QuadraticOmega):
    """Regularises by the squared Euclidean norm.

        Ω(p) = (scale / 2) ‖p‖²

    With `Bilinear`, the argmax is the projection of v / scale onto the domain. With the default arguments,
    the Fenchel-Young loss is then least squares, ½ ‖v - y‖².

    Args:
        domain: The set over which p ranges.
        scale: A positive factor.
    """

    def __init__(self, domain: Domain = REALS, scale: float = 1.0) -> None:
        super().__init__(domain, scale)
        self.curvature = scale
        self.slope = 0.0


def _is_built_in(domain: Domain) -> bool:
    """Return whether the domain is exactly one of ours. A subclass may have changed the set."""
    return type(domain) in (Box, Simplex, Reals)


def _finite_log(p: Tensor) -> Tensor:
    """Return log p, with a finite value at zero, so that 0 log 0 is 0."""
    return p.clamp(min=torch.finfo(p.dtype).tiny).log()
