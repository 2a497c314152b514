"""Annealed importance sampling (Neal 2001) of the partition function on a box."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ebmlab.errors import DivergenceError, require_positive
from ebmlab.sampling.buffer import uniform_noise
from ebmlab.sampling.metropolis import Bounds, Energy, Hmc

PILOT_CHAINS = 8
WANTED_ACCEPTANCE = 0.65


@dataclass(frozen=True)
class PartitionEstimate:
    """An unbiased estimate of Z. So log Z is too low on average, and a likelihood too high."""

    log_weights: Tensor  # one for each chain, in float64
    acceptance_rate: float

    @property
    def log_partition(self) -> float:
        return float(self.log_weights.logsumexp(0)) - math.log(len(self.log_weights))

    @property
    def effective_sample_size(self) -> float:
        """From 1 to the number of chains. A low one is a warning; a high one is no proof."""
        return float(1 / self.log_weights.softmax(0).square().sum())


def estimate_log_partition(
    energy: Energy,
    shape: Sequence[int],
    bounds: Bounds,
    chains: int = 256,
    levels: int = 500,
    leapfrog_steps: int = 3,
    generator: torch.Generator | None = None,
    device: torch.device | str = "cpu",
) -> PartitionEstimate:
    """Estimate the log of the integral of exp(-E) over the box in which each coordinate has `bounds`.

    Chains start uniform and cool through exp(-t² E), for t evenly spaced up to 1, with one HMC move a
    level. `shape` is that of one point, and `generator` is a CPU one on any device.
    """
    require_positive(chains=chains, levels=levels)
    width = bounds[1] - bounds[0]
    sampler, step_size = Hmc(1, 1.0, leapfrog_steps, bounds=bounds), width / 20
    # The step size follows chains of its own: adapting to the weighted ones would bias their weights.
    x = uniform_noise(PILOT_CHAINS + chains, shape, bounds, generator).to(device)
    log_weights = torch.full((chains,), math.prod(shape) * math.log(width), dtype=torch.float64)
    coldness, acceptance = 0.0, 0.0
    for level in range(1, levels + 1):
        warmer, coldness = coldness, (level / levels) ** 2
        with torch.no_grad():
            log_weights -= (coldness - warmer) * energy(x[PILOT_CHAINS:]).cpu().double()
        x, accepted = sampler.run_with(partial(_tempered, energy, coldness), x, [step_size], generator)
        surplus = float(accepted[:PILOT_CHAINS].mean()) - WANTED_ACCEPTANCE
        step_size = min(step_size * math.exp(surplus / 3), width / 2)
        acceptance += float(accepted[PILOT_CHAINS:].mean()) / levels
    if not log_weights.logsumexp(0).isfinite():
        raise DivergenceError("the energy is not finite everywhere in the box")
    return PartitionEstimate(log_weights, acceptance)


def _tempered(energy: Energy, coldness: float, x: Tensor) -> Tensor:
    return coldness * energy(x)
