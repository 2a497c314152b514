"""Losses for energies that are minimised.

A sampler-free loss, `loss(energy, x, generator=None) -> scalar`, runs no chains. It calls the energy once,
with the rows that stand for `x` first, so their features can be captured.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ebmlab.energies import Energy, energy_values, one_per_row
from ebmlab.errors import InputError, require_positive
from ebmlab.randomness import on_device

__all__ = ["ContrastiveDivergence", "DenoisingScoreMatching", "EnergyDiscrepancy"]

SAMPLER_FREE = "sampler-free loss"


@dataclass(frozen=True)
class ContrastiveDivergence:
    """mean E(real) - mean E(sampled) + alpha * (mean E(real)² + mean E(sampled)²).

    The penalty holds the energies near zero; without it training soon runs away.
    """

    kind: ClassVar = "contrastive loss"

    alpha: float = 0.1

    def __post_init__(self) -> None:
        if not self.alpha >= 0:
            raise InputError(f"alpha must not be negative, but is {self.alpha}")

    def __call__(self, real: Tensor, sampled: Tensor) -> Tensor:
        """The loss of two batches of energies."""
        real, sampled = one_per_row(real), one_per_row(sampled)
        return real.mean() - sampled.mean() + self.alpha * (real.square().mean() + sampled.square().mean())


@dataclass(frozen=True)
class DenoisingScoreMatching:
    """Half the mean of ‖noise × ∇E(x + noise × z) - z‖² over standard normal z (Vincent 2011).

    Its optimum is the data blurred by `noise`. It trains the energy's slope, so it needs smooth
    activations, and says little about the weights of modes that are far apart.
    """

    kind: ClassVar = SAMPLER_FREE

    noise: float = 0.1

    def __post_init__(self) -> None:
        require_positive(noise=self.noise)

    def __call__(self, energy: Energy, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        # Each z with its negative: the largest part of the gradient's variance cancels.
        z = _normal(x.shape, x, generator)
        z = torch.cat([z, -z])
        noisy = (torch.cat([x, x]).detach() + self.noise * z).requires_grad_()
        with torch.enable_grad():
            (slope,) = torch.autograd.grad(energy_values(energy, noisy).sum(), noisy, create_graph=True)
        return (self.noise * slope - z).square().sum() / (2 * len(z))


@dataclass(frozen=True)
class EnergyDiscrepancy:
    """The mean of log((w + Σ exp(E(x) - E(x'))) / M) (Schröder et al. 2023).

    x is perturbed once by Gaussian `noise`, and that point again for each of the M `contrasts` x'.
    `stabiliser` is w, which bounds the loss below.
    """

    kind: ClassVar = SAMPLER_FREE

    noise: float = 1.0
    contrasts: int = 4
    stabiliser: float = 1.0

    def __post_init__(self) -> None:
        require_positive(noise=self.noise, contrasts=self.contrasts, stabiliser=self.stabiliser)

    def __call__(self, energy: Energy, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        z = self.noise * _normal((1 + self.contrasts, *x.shape), x, generator)
        energies = energy_values(energy, torch.cat([x, *(x + z[0] + z[1:])])).view(len(z), len(x))
        floor = torch.full_like(energies[:1], math.log(self.stabiliser))
        return torch.cat([floor, energies[0] - energies[1:]]).logsumexp(0).mean() - math.log(self.contrasts)


def _normal(shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    return torch.randn(shape, generator=on_device(generator, like.device), device=like.device).to(like)
