"""These Metropolis samplers target exp(-E) exactly, and annealed importance sampling is built on them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from ebmlab.conditions import AnyEnergy, check_batch, conditioned
from ebmlab.energies import Energy, energy_values
from ebmlab.errors import DivergenceError, InputError, require_non_negative, require_positive
from ebmlab.randomness import on_device
from ebmlab.sampling.buffer import uniform_noise
from ebmlab.sampling.langevin_step import (
    Schedule,
    check_schedule,
    offset_from_upper_wall,
    step_share,
    value_and_gradient,
)
from ebmlab.sampling.limits import Bounds, Walls, checked_bounds, walls_for, widths

# Annealed importance sampling tunes its step size on a few extra chains, towards this acceptance rate.
PILOT_CHAINS = 8
TARGET_ACCEPTANCE = 0.65


class _MetropolisSampler(ABC):
    """This is the base class of samplers that accept or reject each proposal."""

    kind: ClassVar = "sampler"

    def __call__(
        self,
        energy: AnyEnergy,
        x: Tensor,
        generator: torch.Generator | None = None,
        *,
        condition: Tensor | None = None,
    ) -> Tensor:
        """Run one chain from each row of `x`.

        Args:
            energy: A function from a batch of shape `(B, ...)` to energies of shape `(B,)` or `(B, 1)`.
            x: The starting points, with shape `(B, ...)`. They are not changed.
            generator: The source of randomness. By default it is PyTorch's global generator.
            condition: A tensor of shape `(B, ...)`. With it, the energy is called as `energy(x, condition)`.

        Returns:
            The chains' final states, with the shape of `x` and no gradient.
        """
        samples, _ = self.run(energy, x, generator, condition=condition)
        return samples

    @abstractmethod
    def run(
        self,
        energy: AnyEnergy,
        x: Tensor,
        generator: torch.Generator | None = None,
        *,
        condition: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Run one chain from each row of `x`, and also report how many proposals were accepted.

        Args:
            energy: A function from a batch of shape `(B, ...)` to energies of shape `(B,)` or `(B, 1)`.
            x: The starting points, with shape `(B, ...)`. They are not changed.
            generator: The source of randomness. By default it is PyTorch's global generator.
            condition: A tensor of shape `(B, ...)`. With it, the energy is called as `energy(x, condition)`.

        Returns:
            The chains' final states, with the shape of `x`, and each chain's acceptance rate, with shape
            `(B,)`.
        """


@dataclass(frozen=True)
class Hmc(_MetropolisSampler):
    """Samples by Hamiltonian Monte Carlo with unit masses.

    Each proposal draws a standard normal momentum p, and follows H = E(x) + ‖p‖² / 2 with the leapfrog
    integrator. It is accepted with probability min(1, exp(H before - H after)), so the chains target
    exp(-E) at any step size. A proposal whose energy is NaN is rejected.

    Args:
        steps: The number of proposals in a chain.
        step_size: The length of one leapfrog step.
        leapfrog_steps: The number of leapfrog steps in a proposal. Each costs one gradient.
        jitter: The share by which each proposal's step size varies at random, so that no path is periodic.
        bounds: The finite (low, high) limits, each a number or one for each column, or None. A path bounces
            off them.
        schedule: How the step size falls along the chain: "constant", "linear" or "geometric".
        final_share: The last step size as a share of `step_size`. A constant schedule ignores it.

    Example:
        >>> def energy(x):  # that of a standard normal distribution
        ...     return x.square().sum(1) / 2
        >>> generator = torch.Generator().manual_seed(0)
        >>> samples, acceptance = Hmc(steps=10, step_size=0.3).run(energy, torch.zeros(2000, 2), generator)
        >>> round(samples.std().item(), 1), bool(acceptance.mean() > 0.9)
        (1.0, True)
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
        require_non_negative(steps=self.steps)
        if not 0 <= self.jitter < 1:
            raise InputError(f"jitter must be in [0, 1), not {self.jitter}")
        if self.bounds is not None:
            object.__setattr__(self, "bounds", checked_bounds(self.bounds, finite=True))

    def run(
        self,
        energy: AnyEnergy,
        x: Tensor,
        generator: torch.Generator | None = None,
        *,
        condition: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        check_batch(x, condition)
        energy = conditioned(energy, condition)
        shares = _step_shares(self.schedule, self.final_share, self.steps)
        return self.run_with(energy, x, [self.step_size * share for share in shares], generator)

    # Lightning evaluates in inference mode, which enable_grad alone does not undo.
    @torch.inference_mode(False)
    def run_with(
        self, energy: Energy, x: Tensor, step_sizes: list[float], generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """Do what `run` does, but make one proposal for each of the given leapfrog step sizes."""
        generator = on_device(generator, x.device)
        walls = None if self.bounds is None else walls_for(self.bounds, x)
        x = x.detach().clone() if walls is None else x.detach().clamp(*walls)
        per_chain = (len(x), *[1] * (x.ndim - 1))  # a number for each chain broadcasts over x in this shape
        value, gradient = value_and_gradient(energy, x)
        accepted_count = torch.zeros_like(value)
        for step_size in step_sizes:
            momentum = torch.empty_like(x).normal_(generator=generator)
            jitter_draw, acceptance_draw = x.new_empty(2, len(x)).uniform_(generator=generator)
            jittered_size = (step_size * (1 + self.jitter * (2 * jitter_draw - 1))).view(per_chain)
            proposal, new_momentum, new_value, new_gradient = self._leapfrog(
                energy, x, momentum, gradient, jittered_size, walls
            )
            # The extra axis lets this flatten chains of a single number too.
            kinetic_drop = (momentum.square() - new_momentum.square()).unsqueeze(-1).flatten(1).sum(1) / 2
            accept = acceptance_draw.log() < value - new_value + kinetic_drop  # this is false for a NaN
            x = torch.where(accept.view(per_chain), proposal, x)
            gradient = torch.where(accept.view(per_chain), new_gradient, gradient)
            value = torch.where(accept, new_value, value)
            accepted_count += accept
        return x, accepted_count / max(len(step_sizes), 1)

    def _leapfrog(
        self,
        energy: Energy,
        x: Tensor,
        momentum: Tensor,
        gradient: Tensor,
        step_size: Tensor,
        walls: Walls | None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Integrate one path, and return the position, momentum, energy and gradient at its end."""
        for _ in range(self.leapfrog_steps):
            momentum = momentum - step_size / 2 * gradient
            x = x + step_size * momentum
            if walls is not None:
                low, high = walls
                offset = offset_from_upper_wall(x, low, high)
                x = high - offset.abs()
                momentum = torch.where(offset > 0, -momentum, momentum)  # each bounce reverses it
            value, gradient = value_and_gradient(energy, x)
            momentum = momentum - step_size / 2 * gradient
        return x, momentum, value, gradient


@dataclass(frozen=True)
class Mala(_MetropolisSampler):
    """Samples by the Metropolis-adjusted Langevin algorithm.

    Each step proposes x - step_size × ∇E(x) + √(2 × step_size) × z, for standard normal z. A Metropolis test
    then accepts or rejects it, so the chains target exp(-E) at any step size, unlike those of `Langevin`.

    Args:
        steps: The number of proposals in a chain.
        step_size: The factor on the gradient.
        bounds: The finite (low, high) limits, each a number or one for each column, or None. A proposal
            bounces off them.
        schedule: How the step size falls along the chain: "constant", "linear" or "geometric".
        final_share: The last step size as a share of `step_size`. A constant schedule ignores it.

    Example:
        >>> def energy(x):  # that of a standard normal distribution
        ...     return x.square().sum(1) / 2
        >>> generator = torch.Generator().manual_seed(0)
        >>> samples = Mala(steps=50, step_size=1.0)(energy, torch.zeros(2000, 2), generator)
        >>> round(samples.std().item(), 1)
        1.0
    """

    steps: int
    step_size: float
    bounds: Bounds | None = None
    schedule: Schedule = "constant"
    final_share: float = 0.1

    def __post_init__(self) -> None:
        object.__setattr__(self, "bounds", self._as_hmc().bounds)  # Its constructor checks the settings.

    def run(
        self,
        energy: AnyEnergy,
        x: Tensor,
        generator: torch.Generator | None = None,
        *,
        condition: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        check_batch(x, condition)
        energy = conditioned(energy, condition)
        shares = _step_shares(self.schedule, self.final_share, self.steps)
        leapfrog_sizes = [math.sqrt(2 * self.step_size * share) for share in shares]
        return self._as_hmc().run_with(energy, x, leapfrog_sizes, generator)

    def _as_hmc(self) -> Hmc:
        """Return HMC with one leapfrog step, which has MALA's proposal and test, and can bounce exactly."""
        return Hmc(
            self.steps,
            self.step_size,
            leapfrog_steps=1,
            jitter=0.0,
            bounds=self.bounds,
            schedule=self.schedule,
            final_share=self.final_share,
        )


def _step_shares(schedule: Schedule, final_share: float, steps: int) -> list[float]:
    return [step_share(schedule, final_share, step, steps) for step in range(steps)]


@dataclass(frozen=True)
class PartitionEstimate:
    """Holds the result of `estimate_log_partition`.

    The mean of the importance weights is an unbiased estimate of the partition function Z. Its logarithm
    is therefore too low on average, and a likelihood that is computed from it is too high.

    Args:
        log_weights: The logarithm of each chain's importance weight, with shape `(chains,)`, in float64.
        acceptance_rate: The share of all HMC proposals that were accepted.

    Example:
        >>> estimate = PartitionEstimate(torch.zeros(4, dtype=torch.float64), acceptance_rate=0.7)
        >>> estimate.log_partition, estimate.effective_sample_size
        (0.0, 4.0)
    """

    log_weights: Tensor
    acceptance_rate: float

    @property
    def log_partition(self) -> float:
        """Return the estimate of log Z, which is the logarithm of the mean weight."""
        return float(self.log_weights.logsumexp(0)) - math.log(len(self.log_weights))

    @property
    def effective_sample_size(self) -> float:
        """Return (Σ w)² / Σ w², which lies between 1 and the number of chains.

        A low value means that the estimate is unreliable. A high value does not prove that it is right,
        because all of the chains can miss the same mode.
        """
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
    """Estimate log Z = log ∫ exp(-E(x)) dx over a box, by annealed importance sampling.

    The chains start from the uniform distribution on the box. They pass through the densities exp(-t² E),
    for t evenly spaced up to 1, and make one HMC move at each. An example's log-likelihood is -E(x) - log Z.

    Args:
        energy: A function from a batch of shape `(B, *shape)` to energies of shape `(B,)` or `(B, 1)`.
        shape: The shape of one example.
        bounds: The finite (low, high) limits, each a number or one for each column.
        chains: The number of chains, each of which gives one importance weight.
        levels: The number of temperatures. Raise it if the effective sample size is far below `chains`.
        leapfrog_steps: The number of leapfrog steps in each HMC move.
        generator: The source of randomness. It should be a CPU generator, whatever the device.
        device: The device that the energy is on.

    Returns:
        The estimate, with its `log_partition` and its `effective_sample_size`.

    Example:
        >>> def energy(x):  # a standard normal in two dimensions has log Z = log 2π = 1.84
        ...     return x.square().sum(1) / 2
        >>> generator = torch.Generator().manual_seed(0)
        >>> estimate = estimate_log_partition(energy, (2,), bounds=(-5, 5), levels=100, generator=generator)
        >>> abs(estimate.log_partition - 1.84) < 0.1
        True
    """
    require_positive(chains=chains, levels=levels)
    bounds = checked_bounds(bounds, finite=True)
    sides = widths(bounds)
    width = min(sides)
    # `run_with` is given each step size, so the sampler's own steps and step_size are not used.
    sampler = Hmc(steps=1, step_size=1.0, leapfrog_steps=leapfrog_steps, bounds=bounds)
    step_size = width / 20
    # The first rows are pilot chains, which tune the step size. Tuning on the others would bias the weights.
    x = uniform_noise(PILOT_CHAINS + chains, shape, bounds, generator).to(device)
    log_volume = math.prod(shape) // len(sides) * sum(map(math.log, sides))
    log_weights = torch.full((chains,), log_volume, dtype=torch.float64)
    previous_inverse_temperature = 0.0
    acceptance_rate = 0.0
    for level in range(1, levels + 1):
        inverse_temperature = (level / levels) ** 2
        with torch.no_grad():
            energies = energy_values(energy, x[PILOT_CHAINS:]).cpu().double()
            log_weights -= (inverse_temperature - previous_inverse_temperature) * energies
        previous_inverse_temperature = inverse_temperature
        tempered = partial(_tempered_energy, energy, inverse_temperature)
        x, accepted = sampler.run_with(tempered, x, [step_size], generator)
        excess_acceptance = float(accepted[:PILOT_CHAINS].mean()) - TARGET_ACCEPTANCE
        step_size = min(step_size * math.exp(excess_acceptance / 3), width / 2)
        acceptance_rate += float(accepted[PILOT_CHAINS:].mean()) / levels
    if not log_weights.logsumexp(0).isfinite():
        raise DivergenceError("log Z cannot be estimated, as the energy is not finite everywhere in the box")
    return PartitionEstimate(log_weights, acceptance_rate)


def _tempered_energy(energy: Energy, inverse_temperature: float, x: Tensor) -> Tensor:
    return inverse_temperature * energy_values(energy, x)
