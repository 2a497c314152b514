"""Samplers with a Metropolis test, which target exp(-E) exactly at any step size."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ebmlab.errors import InputError, require_positive
from ebmlab.randomness import on_device
from ebmlab.sampling.langevin_step import Energy
from ebmlab.sampling.schedule import Schedule, check_schedule, step_share

Bounds = tuple[float, float]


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
        value, gradient = _value_and_gradient(energy, x)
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
            value, gradient = _value_and_gradient(energy, x)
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


def _value_and_gradient(energy: Energy, x: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        value = energy(x := x.detach().requires_grad_())
        (gradient,) = torch.autograd.grad(value.sum(), x, materialize_grads=True)
    return value.detach(), gradient
