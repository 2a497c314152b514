"""Metropolis samplers, which target exp(-E) exactly, and annealed importance sampling with them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from ebmlab.energies import Energy, energy_values
from ebmlab.errors import DivergenceError, InputError, require_positive
from ebmlab.randomness import on_device
from ebmlab.sampling.buffer import uniform_noise
from ebmlab.sampling.langevin_step import Schedule, check_schedule, step_share, value_and_gradient

Bounds = tuple[float, float]
PILOT_CHAINS = 8
WANTED_ACCEPTANCE = 0.65


class _Adjusted(ABC):
    kind: ClassVar = "sampler"

    def __call__(self, energy: Energy, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Run one chain from each row of `x`. No gradient flows through the result."""
        return self.run(energy, x, generator)[0]

    @abstractmethod
    def run(
        self, energy: Energy, x: Tensor, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """The chains' ends, and the share of proposals that each chain accepted."""


@dataclass(frozen=True)
class Hmc(_Adjusted):
    """Hamiltonian Monte Carlo with unit masses. A path that meets `bounds` bounces off.

    Args:
        steps: The number of proposals in a chain.
        step_size: The length of a leapfrog step.
        leapfrog_steps: The gradients that a proposal takes.
        jitter: Each proposal's step varies by up to this share, so that no path is periodic.
        bounds: The (low, high) limits of each coordinate.
        schedule: How the step size falls to `final_share` of itself along a chain.
    """

    steps: int
    step_size: float
    leapfrog_steps: int = 5
    jitter: float = 0.2
    bounds: Bounds | None = None
    schedule: Schedule = "constant"
    final_share: float = 0.1

    def __post_init__(self) -> None:
        require_positive(step_size=self.step_size, leapfrog_steps=self.leapfrog_steps)
        check_schedule(self.schedule, self.final_share)
        if self.steps < 0 or not 0 <= self.jitter < 1:
            raise InputError("steps must not be negative, and jitter must be in [0, 1)")
        if self.bounds is not None and not -math.inf < self.bounds[0] < self.bounds[1] < math.inf:
            raise InputError(f"bounds must be finite (low, high) with low < high, not {self.bounds}")

    def run(
        self, energy: Energy, x: Tensor, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        shares = (step_share(self.schedule, self.final_share, i, self.steps) for i in range(self.steps))
        return self.run_with(energy, x, [self.step_size * share for share in shares], generator)

    # Lightning evaluates in inference mode, which enable_grad alone does not undo.
    @torch.inference_mode(False)
    def run_with(
        self, energy: Energy, x: Tensor, step_sizes: list[float], generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """As `run`, with one proposal for each of the given leapfrog step sizes."""
        generator = on_device(generator, x.device)
        x = x.detach().clone() if self.bounds is None else x.detach().clamp(*self.bounds)
        by_chain = (len(x), *[1] * (x.ndim - 1))
        value, gradient = value_and_gradient(energy, x)
        accepted = torch.zeros_like(value)
        for step_size in step_sizes:
            momentum = torch.empty_like(x).normal_(generator=generator)
            stretch, threshold = x.new_empty(2, len(x)).uniform_(generator=generator)
            length = (step_size * (1 + self.jitter * (2 * stretch - 1))).view(by_chain)
            new, new_momentum, new_value, new_gradient = self._path(energy, x, momentum, gradient, length)
            kinetic_drop = (momentum.square() - new_momentum.square()).unsqueeze(-1).flatten(1).sum(1) / 2
            accept = threshold.log() < value - new_value + kinetic_drop  # false for a NaN
            x = torch.where(accept.view(by_chain), new, x)
            gradient = torch.where(accept.view(by_chain), new_gradient, gradient)
            value = torch.where(accept, new_value, value)
            accepted += accept
        return x, accepted / max(len(step_sizes), 1)

    def _path(
        self, energy: Energy, x: Tensor, momentum: Tensor, gradient: Tensor, length: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        for _ in range(self.leapfrog_steps):
            momentum = momentum - length / 2 * gradient
            x = x + length * momentum
            if self.bounds is not None:
                low, high = self.bounds
                folded = (x - low).remainder(2 * (high - low)) - (high - low)
                x, momentum = high - folded.abs(), torch.where(folded > 0, -momentum, momentum)
            value, gradient = value_and_gradient(energy, x)
            momentum = momentum - length / 2 * gradient
        return x, momentum, value, gradient


@dataclass(frozen=True)
class Mala(_Adjusted):
    """The Metropolis-adjusted Langevin algorithm.

    It proposes x - step_size * gradient + sqrt(2 * step_size) * noise. The other settings are `Hmc`'s.
    """

    steps: int
    step_size: float
    bounds: Bounds | None = None
    schedule: Schedule = "constant"
    final_share: float = 0.1

    def __post_init__(self) -> None:
        self._one_leapfrog_step()

    def run(
        self, energy: Energy, x: Tensor, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        shares = (step_share(self.schedule, self.final_share, i, self.steps) for i in range(self.steps))
        lengths = [math.sqrt(2 * self.step_size * share) for share in shares]
        return self._one_leapfrog_step().run_with(energy, x, lengths, generator)

    def _one_leapfrog_step(self) -> Hmc:
        """Which is the same proposal and the same test, and stays exact when it bounces."""
        return Hmc(self.steps, self.step_size, 1, 0.0, self.bounds, self.schedule, self.final_share)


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
            log_weights -= (coldness - warmer) * energy_values(energy, x[PILOT_CHAINS:]).cpu().double()
        x, accepted = sampler.run_with(partial(_tempered, energy, coldness), x, [step_size], generator)
        surplus = float(accepted[:PILOT_CHAINS].mean()) - WANTED_ACCEPTANCE
        step_size = min(step_size * math.exp(surplus / 3), width / 2)
        acceptance += float(accepted[PILOT_CHAINS:].mean()) / levels
    if not log_weights.logsumexp(0).isfinite():
        raise DivergenceError("the energy is not finite everywhere in the box")
    return PartitionEstimate(log_weights, acceptance)


def _tempered(energy: Energy, coldness: float, x: Tensor) -> Tensor:
    return coldness * energy_values(energy, x)
