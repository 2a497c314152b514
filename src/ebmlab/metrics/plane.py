"""Densities on a square of the plane, where a grid can do the integrals exactly."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.distance import jensenshannon
from scipy.special import xlog1py
from torch import Tensor

from ebmlab.energies import Energy, energy_values
from ebmlab.errors import DivergenceError, InputError, require_positive

BATCH_SIZE = 4096
NEARLY_EQUAL = 1e-2


@dataclass(frozen=True)
class PlaneGrid:
    """`size` × `size` cells over the square in which each coordinate has `bounds`.

    Values on it are indexed [y, x], as in a picture.
    """

    bounds: tuple[float, float]
    size: int

    def __post_init__(self) -> None:
        require_positive(size=self.size, width=self.bounds[1] - self.bounds[0])

    @property
    def cell_width(self) -> float:
        return (self.bounds[1] - self.bounds[0]) / self.size

    @property
    def ticks(self) -> Tensor:
        return self.bounds[0] + self.cell_width * (torch.arange(self.size, dtype=torch.float64) + 0.5)

    @property
    def centres(self) -> Tensor:
        return torch.cartesian_prod(self.ticks, self.ticks).flip(1)

    def energies(self, energy: Energy, device: torch.device | str = "cpu") -> Tensor:
        return energies_of(energy, self.centres.float(), device).view(self.size, self.size)

    def log_partition(self, energies: Tensor) -> float:
        """The log of the integral of exp(-E) over the square, by the midpoint rule."""
        return float((-energies).flatten().logsumexp(0)) + 2 * math.log(self.cell_width)

    def sample(self, energies: Tensor, count: int, generator: torch.Generator | None = None) -> Tensor:
        """Independent draws from exp(-E), uniform within each cell."""
        where, *within = torch.rand(3, count, generator=generator, dtype=torch.float64)
        cells = torch.searchsorted((-energies).flatten().softmax(0).cumsum(0)[:-1], where)
        return self.centres[cells] + self.cell_width * (torch.stack(within, 1) - 0.5)

    def kernel_density(self, points: Tensor, bandwidth: float) -> Tensor:
        """A Gaussian kernel density estimate, scaled to integrate to 1 over the square."""
        total = torch.zeros(self.size, self.size, dtype=torch.float64)
        for batch in points.double().split(BATCH_SIZE):
            across, up = (-0.5 * ((batch.T[..., None] - self.ticks) / bandwidth).square()).exp()
            total += up.T @ across
        return total / (total.sum() * self.cell_width**2)


@torch.no_grad()
def energies_of(energy: Energy, points: Tensor, device: torch.device | str) -> Tensor:
    batches = points.split(BATCH_SIZE)
    values = torch.cat([energy_values(energy, batch.to(device)).cpu() for batch in batches]).double()
    if not values.isfinite().all():
        raise DivergenceError("the energy is not finite everywhere in the box")
    return values


def js_distance(a: Tensor, b: Tensor) -> float:
    """The root of the Jensen-Shannon divergence in nats, of two densities on one grid: 0 to 0.83."""
    if a.shape != b.shape or not all(0 < d.sum() < math.inf and (d >= 0).all() for d in (a, b)):
        raise InputError("need two densities of one shape: finite, not negative, and not all zero")
    p, q = (density.flatten().numpy(force=True) for density in (a, b))
    with np.errstate(invalid="ignore"):
        if NEARLY_EQUAL < (distance := float(jensenshannon(p, q))) < math.inf:
            return distance
    # SciPy's terms cancel between near densities, and overflow where half a tiny one rounds to zero.
    p, q = (density / density.sum() for density in (p.astype(float), q.astype(float)))
    total = (p + q)[p + q > 0]
    lead = (p - q)[p + q > 0] / total
    return math.sqrt(max(total @ (xlog1py(1 + lead, lead) + xlog1py(1 - lead, -lead)), 0) / 4)
