"""Integrate and sample a two-dimensional density on a grid, without Markov chains."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.distance import jensenshannon
from scipy.special import xlog1py
from torch import Tensor

from ebmlab.energies import Energy, energy_values
from ebmlab.errors import DivergenceError, InputError, require_positive

BATCH_SIZE = 4096
# SciPy's Jensen-Shannon distance is trusted only above this value.
MIN_SCIPY_DISTANCE = 1e-2


@dataclass(frozen=True)
class PlaneGrid:
    """Divides a square of the plane into cells, on which an energy can be normalised and sampled.

    Values on the grid have the shape `(size, size)` and are indexed as `[y, x]`. Both coordinates
    increase with the index.

    Args:
        bounds: The lowest and the highest value of each coordinate.
        size: The number of cells along each side.

    Example:
        >>> grid = PlaneGrid(bounds=(-5, 5), size=100)
        >>> energies = grid.energies(lambda x: x.square().sum(1) / 2)
        >>> round(grid.log_partition(energies), 3)  # For a standard Gaussian it is log 2π.
        1.838
        >>> grid.sample(energies, 500).shape
        torch.Size([500, 2])
    """

    bounds: tuple[float, float]
    size: int

    def __post_init__(self) -> None:
        require_positive(size=self.size, width=self.bounds[1] - self.bounds[0])

    @property
    def cell_width(self) -> float:
        """Return the length of one cell's side."""
        return (self.bounds[1] - self.bounds[0]) / self.size

    @property
    def ticks(self) -> Tensor:
        """Return the `(size,)` coordinates of the cells' centres along either axis, in float64."""
        return self.bounds[0] + self.cell_width * (torch.arange(self.size, dtype=torch.float64) + 0.5)

    @property
    def centres(self) -> Tensor:
        """Return the `(size², 2)` points (x, y) at the cells' centres. x varies fastest."""
        return torch.cartesian_prod(self.ticks, self.ticks).flip(1)

    def energies(self, energy: Energy, device: torch.device | str = "cpu") -> Tensor:
        """Evaluate an energy at the centre of every cell.

        Args:
            energy: Maps float32 points `(B, 2)` to energies `(B,)` or `(B, 1)`.
            device: The device on which the energy expects its input.

        Returns:
            The float64 energies, of shape `(size, size)`, on the CPU.

        Raises:
            DivergenceError: The energy is not finite at some cell.
        """
        return energies_of(energy, self.centres.float(), device).view(self.size, self.size)

    def log_partition(self, energies: Tensor) -> float:
        """Integrate exp(-E) over the square by the midpoint rule.

        Args:
            energies: The `(size, size)` result of `energies`.

        Returns:
            The logarithm of the integral.
        """
        return float((-energies).flatten().logsumexp(0)) + 2 * math.log(self.cell_width)

    def sample(self, energies: Tensor, count: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw independent samples from the density that is proportional to exp(-E).

        Each sample picks a cell with probability proportional to exp(-E), and is uniform within it.

        Args:
            energies: The `(size, size)` result of `energies`.
            count: The number of samples.
            generator: A CPU generator. The default is torch's global one.

        Returns:
            The float64 points (x, y), of shape `(count, 2)`.
        """
        quantiles, x_offsets, y_offsets = torch.rand(3, count, generator=generator, dtype=torch.float64)
        cumulative = (-energies).flatten().softmax(0).cumsum(0)
        # The last sum may round to less than 1, so it is left out and the last cell takes the remainder.
        cells = torch.searchsorted(cumulative[:-1], quantiles)
        return self.centres[cells] + self.cell_width * (torch.stack([x_offsets, y_offsets], 1) - 0.5)

    def kernel_density(self, points: Tensor, bandwidth: float) -> Tensor:
        """Estimate the density of a set of points with a Gaussian kernel.

        Args:
            points: The points (x, y), of shape `(N, 2)`, on the CPU.
            bandwidth: The kernel's standard deviation.

        Returns:
            The float64 density, of shape `(size, size)`, scaled to integrate to 1 over the square.
        """
        total = torch.zeros(self.size, self.size, dtype=torch.float64)
        for batch in points.double().split(BATCH_SIZE):
            # A Gaussian kernel is the product of one factor for x and one for y, each `(points, size)`.
            offsets = (batch.T[..., None] - self.ticks) / bandwidth
            x_factors, y_factors = (-0.5 * offsets.square()).exp()
            total += y_factors.T @ x_factors
        return total / (total.sum() * self.cell_width**2)


@torch.no_grad()
def energies_of(energy: Energy, points: Tensor, device: torch.device | str) -> Tensor:
    """Evaluate an energy at `(N, 2)` points in batches, and return `(N,)` float64 values on the CPU."""
    batches = points.split(BATCH_SIZE)
    values = torch.cat([energy_values(energy, batch.to(device)).cpu() for batch in batches]).double()
    if not values.isfinite().all():
        raise DivergenceError("the energy is not finite everywhere in the box")
    return values


def js_distance(a: Tensor, b: Tensor) -> float:
    """Compute the Jensen-Shannon distance between two densities on the same grid.

    With p and q the densities scaled to sum to 1, and m = (p + q) / 2, it is

        sqrt((KL(p ‖ m) + KL(q ‖ m)) / 2),

    where KL is in nats.

    Args:
        a: Non-negative values of any shape, such as a density on a `PlaneGrid`. They need not sum to 1.
        b: Non-negative values of the same shape.

    Returns:
        The distance, from 0 for equal densities to sqrt(ln 2) ≈ 0.83 for densities that do not overlap.

    Example:
        >>> round(js_distance(torch.tensor([1.0, 0.0]), torch.tensor([0.0, 5.0])), 3)
        0.833
    """
    if a.shape != b.shape:
        raise InputError(f"the two densities must have one shape, not {tuple(a.shape)} and {tuple(b.shape)}")
    for density in (a, b):
        if not (0 < density.sum() < math.inf and (density >= 0).all()):
            raise InputError("a density must be finite, non-negative, and not zero everywhere")
    p = a.flatten().numpy(force=True)
    q = b.flatten().numpy(force=True)
    with np.errstate(invalid="ignore"):
        distance = float(jensenshannon(p, q))
    # SciPy's terms cancel if the densities are close, and are infinite if half a tiny value rounds to zero.
    if MIN_SCIPY_DISTANCE < distance < math.inf:
        return distance
    return _accurate_js_distance(p.astype(float), q.astype(float))


def _accurate_js_distance(p: NDArray[np.float64], q: NDArray[np.float64]) -> float:
    """Compute the distance from r = (p - q) / (p + q), which stays accurate when the densities are close.

    The divergence is the sum of (p + q) ((1 + r) log(1 + r) + (1 - r) log(1 - r)) / 4.
    """
    p = p / p.sum()
    q = q / q.sum()
    has_mass = p + q > 0
    total = (p + q)[has_mass]
    ratio = (p - q)[has_mass] / total
    terms = xlog1py(1 + ratio, ratio) + xlog1py(1 - ratio, -ratio)
    return math.sqrt(max(total @ terms, 0) / 4)
