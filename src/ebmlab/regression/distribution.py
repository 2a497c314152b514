"""An energy over one number, whose partition function, distribution function and samples are exact."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

# Quantiles are found by bisection on asinh(y), which reaches |y| = 1e17 and ends within 1e-13.
BISECTION_RANGE = 40.0
BISECTION_STEPS = 50
MEAN_NODES = 12  # of the Gauss-Legendre rule between two knots


@dataclass(frozen=True)
class TiltedMixture:
    """A density exp(-E(y)) / Z over one number, for each row of a batch.

    It has C components. Each is a Student's t density f with four degrees of freedom, which a
    piecewise-linear energy g tilts:

        exp(-E(y)) = Σ over components of f(z) / scale × exp(-g(F(z))),  with z = (y - location) / scale

    F is the distribution function of f, and g joins evenly spaced knots on [0, 1]. Substituting u = F(z)
    turns each component's integral into that of exp(-g(u)), so Z is exact. The height of a component's knots
    sets its weight, and their shape can skew it or give it several modes.

    Args:
        location: Shape `(..., C)`, where the leading axes index the rows.
        scale: Positive, with shape `(..., C)`.
        knots: The values of g at K + 1 points, with shape `(..., C, K + 1)`.

    Example:
        >>> plain = TiltedMixture(torch.zeros(1), torch.ones(1), torch.zeros(1, 2))  # Student's t itself
        >>> plain.log_density(torch.zeros(1)).exp()
        tensor([0.3750])
        >>> round(plain.quantile(torch.tensor([0.975])).item(), 3)
        2.776
    """

    location: Tensor
    scale: Tensor
    knots: Tensor

    def energy(self, y: Tensor) -> Tensor:
        """Return E(y) for N values of each row. Both `y` and the result have shape `(..., N)`."""
        log_base, position = self._locate(y)
        _, _, tilt = self._interpolate(position)
        return -(log_base - tilt).logsumexp(-2)

    @cached_property
    def log_partition(self) -> Tensor:
        """Return log Z, with shape `(...)`."""
        return self._log_bin_masses.flatten(-2).logsumexp(-1)

    def log_density(self, y: Tensor) -> Tensor:
        """Return -E(y) - log Z. Both `y` and the result have shape `(..., N)`."""
        return -self.energy(y) - self.log_partition[..., None]

    def cdf(self, y: Tensor) -> Tensor:
        """Return the probability of a value below `y`. Both `y` and the result have shape `(..., N)`."""
        _, position = self._locate(y)
        bins, left, tilt = self._interpolate(position)
        log_height = _log_mean_exp(left, tilt) - self.log_partition[..., None, None]
        within_bin = (position - bins) / self._bins * log_height.exp()
        return (self._probability_below_bin.gather(-1, bins) + within_bin).sum(-2).clamp(0, 1)

    def quantile(self, levels: Tensor) -> Tensor:
        """Invert `cdf` at `levels`, which has shape `(N,)`. The result has shape `(..., N)`."""
        middle = self.location.new_zeros(*self.location.shape[:-1], len(levels))
        for step in range(1, BISECTION_STEPS + 1):
            move = BISECTION_RANGE / 2**step
            middle = torch.where(self.cdf(middle.sinh()) < levels, middle + move, middle - move)
        return middle.sinh()

    def mean(self) -> Tensor:
        """Return the expected value, with shape `(...)`, by Gauss-Legendre quadrature between the knots."""
        # With z = 2 tan θ, z f(z) dz is 1.5 sin θ cos² θ dθ, which is smooth and has a finite range.
        nodes, weights = map(self.knots.new_tensor, np.polynomial.legendre.leggauss(MEAN_NODES))
        edges = _inverse_base_sine(torch.linspace(0, 1, self._bins + 1).to(self.knots)).asin()
        half_widths = edges.diff()[:, None] / 2
        angles = (edges[:-1, None] + half_widths * (1 + nodes)).flatten()
        weights = (half_widths * weights).flatten() * 1.5 * angles.sin() * angles.cos().square()
        position = self._bins * _base_cdf(angles.sin())
        _, _, tilt = self._interpolate(position.expand(*self.location.shape, -1))
        offsets = (weights * (-tilt - self.log_partition[..., None, None]).exp()).sum(-1)
        return (self._bin_probabilities.sum(-1) * self.location + self.scale * offsets).sum(-1)

    def sample(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw `count` independent values for each row, exactly. The result has shape `(..., count)`."""
        shape = (2, *self.location.shape[:-1], count)
        bin_draw, draw = self.location.new_empty(shape).uniform_(generator=generator)
        # The first draw picks a component and one of its bins together.
        cumulative = self._bin_probabilities.flatten(-2).cumsum(-1)
        chosen = torch.searchsorted(cumulative, bin_draw).clamp_max(cumulative.shape[-1] - 1)
        component = chosen // self._bins

        # Within the bin, u has a truncated exponential density. It is drawn from the likelier end.
        rise = self.knots.diff().flatten(-2).gather(-1, chosen)
        rate = rise.abs().clamp_min(_smallest_rise(rise))
        distance = -torch.log1p(draw * torch.expm1(-rate)) / rate
        u = (chosen % self._bins + torch.where(rise >= 0, distance, 1 - distance)) / self._bins
        eps = torch.finfo(u.dtype).eps
        z = 2 * _inverse_base_sine(u.clamp(eps, 1 - eps)).asin().tan()
        return self.location.gather(-1, component) + self.scale.gather(-1, component) * z

    def averaged(self) -> "TiltedMixture":
        """Return the mean of the densities along the first axis, which indexes an ensemble's members."""
        normalised = self.knots + self.log_partition[..., None, None] + math.log(len(self.knots))
        return TiltedMixture(
            torch.cat(self.location.unbind(), -1),
            torch.cat(self.scale.unbind(), -1),
            torch.cat(normalised.unbind(), -2),
        )

    @property
    def _bins(self) -> int:
        return self.knots.shape[-1] - 1

    @cached_property
    def _log_bin_masses(self) -> Tensor:
        """Return the log of the integral of exp(-g) between each two knots, with shape `(..., C, K)`."""
        return _log_mean_exp(self.knots[..., :-1], self.knots[..., 1:]) - math.log(self._bins)

    @cached_property
    def _bin_probabilities(self) -> Tensor:
        return (self._log_bin_masses - self.log_partition[..., None, None]).exp()

    @cached_property
    def _probability_below_bin(self) -> Tensor:
        return self._bin_probabilities.cumsum(-1) - self._bin_probabilities

    def _locate(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return log(f(z) / scale), and F(z) in units of bins. Both have shape `(..., C, N)`."""
        log_base, sine = student_t(y[..., None, :], self.location[..., None], self.scale[..., None])
        return log_base, self._bins * _base_cdf(sine)

    def _interpolate(self, position: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the bin of each position, g at that bin's left knot, and g at the position."""
        bins = position.detach().long().clamp(0, self._bins - 1)
        left = self.knots.gather(-1, bins)
        right = self.knots.gather(-1, bins + 1)
        return bins, left, left + (position - bins) * (right - left)


def student_t(y: Tensor, location: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log density of Student's t with four degrees of freedom at `y`, and z / √(4 + z²)."""
    largest = torch.finfo(scale.dtype).max / 2
    z = ((y - location) / scale).clamp(-largest, largest)
    radius = torch.hypot(z, z.new_full((), 2))  # Unlike z², this cannot overflow.
    return math.log(12) - 5 * radius.log() - scale.log(), z / radius


def _base_cdf(sine: Tensor) -> Tensor:
    """Return F(z), given z / √(4 + z²)."""
    return (1 + sine).square() * (2 - sine) / 4


def _inverse_base_sine(u: Tensor) -> Tensor:
    """Invert `_base_cdf`, which is a cubic with a trigonometric solution."""
    return (2 * ((2 * u - 1).asin() / 3).sin()).clamp(-1, 1)


def _log_mean_exp(left: Tensor, right: Tensor) -> Tensor:
    """Return the log of the mean of exp(-g), where g runs linearly from `left` to `right`."""
    rise = (right - left).abs().clamp_min(_smallest_rise(left))
    return (rise - left - right) / 2 + (-torch.expm1(-rise) / rise).log()


def _smallest_rise(like: Tensor) -> float:
    """Return the rise below which a segment counts as flat. Its square is lost to rounding."""
    return torch.finfo(like.dtype).eps ** 0.5
