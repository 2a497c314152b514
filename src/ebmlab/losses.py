"""Losses for energies that are minimised.

A sampler-free loss, `loss(energy, x, generator=None) -> scalar`, runs no chains. It calls the energy once,
with the rows that stand for `x` first, so their features can be captured. A hybrid loss also takes
`sampled`, the ends of its `chains`, and its last call of the energy is the one for `x`.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from ebmlab.energies import Energy, energy_values, one_per_row
from ebmlab.errors import InputError, require_positive
from ebmlab.randomness import on_device

__all__ = ["ContrastiveDivergence", "DenoisingScoreMatching", "EnergyDiscrepancy", "MultiscaleMatching"]

SAMPLER_FREE, HYBRID = "sampler-free loss", "hybrid loss"
DATA_SPREAD = 0.5  # of a typical pixel in [-1, 1]
LOST_NATS = 100  # above the data's energy; or one for each coordinate, if that is more
COARSE_SIDES = (4, 16)  # in pixels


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
        slope = _slope(energy, torch.cat([x, x]) + self.noise * z)
        return (self.noise * slope - z).square().sum() / (2 * len(z))


@dataclass(frozen=True)
class MultiscaleMatching:
    """Denoising at every noise level from `least_blur` to `most_blur`, with a contrast at `blur`.

    blur² ∇E is fitted to the noise in its input, whose level the energy is not told (Li et al. 2019). That
    leads chains to the data, but leaves the modes' weights loose, so long chains drift. The contrast holds
    them: the mean energy of the data blurred by `blur`, less that of `sampled`, times `contrast`. Both terms
    are per coordinate. `chains` is how many samples it wants at each step.

    An error in an image's overall colour is tiny in each pixel, but a chain adds it up. `coarse` weighs the
    errors again, averaged over patches.
    """

    kind: ClassVar = HYBRID

    blur: float = 1.0
    least_blur: float = 0.2
    most_blur: float = 4.0
    contrast: float = 2.0
    chains: int = 16
    coarse: float = 0.0

    def __post_init__(self) -> None:
        require_positive(least_blur=self.least_blur, chains=self.chains)
        if not self.least_blur <= self.blur <= self.most_blur:
            raise InputError(f"blur must be from {self.least_blur} to {self.most_blur}, not {self.blur}")
        for name, weight in {"contrast": self.contrast, "coarse": self.coarse}.items():
            if not weight >= 0:
                raise InputError(f"{name} must not be negative, but is {weight}")

    def __call__(
        self,
        energy: Energy,
        x: Tensor,
        generator: torch.Generator | None = None,
        sampled: Tensor | None = None,
    ) -> Tensor:
        generator = on_device(generator, x.device)
        # One row in each stratum of the levels, which lean a little towards the high ones.
        offsets = torch.rand(len(x), generator=generator, device=x.device)
        along = ((torch.arange(len(x), device=x.device) + offsets) / len(x)).view(-1, *[1] * (x.ndim - 1))
        level = self.least_blur * (self.most_blur / self.least_blur) ** along**0.8
        noise, gap = level * _normal(x.shape, x, generator), x.new_zeros(())
        if sampled is not None and self.contrast:
            real = self.blurred(x[: len(sampled)], generator)
            energies = energy_values(energy, torch.cat([real, sampled.detach()]))
            usual, drawn = energies[: len(real)].mean(), energies[len(real) :]
            # A chain that has run away is no sample. Raising its energy would pay without limit.
            lost = drawn > usual + max(x[0].numel(), LOST_NATS)
            gap = (usual - torch.where(lost, usual, drawn).mean()) / x[0].numel()
        # Weighted by the inverse of a Gaussian model's error, so that every level counts alike.
        errors, weights = self.blur**2 * _slope(energy, x + noise) - noise, level**-2 + DATA_SPREAD**-2
        loss = (errors.square() * weights).mean() + self.contrast * gap
        if not self.coarse:
            return loss
        if x.ndim != 4:
            raise InputError(f"coarse needs images, and these rows have the shape {tuple(x.shape[1:])}")
        means = {side: avg_pool2d(errors, side, ceil_mode=True) for side in COARSE_SIDES}
        return loss + self.coarse * sum(side * (means[side].square() * weights).mean() for side in means)

    def blurred(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Draws from what exp(-E) should be. Training chains start from these."""
        return x + self.blur * _normal(x.shape, x, generator)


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


def _slope(energy: Energy, x: Tensor) -> Tensor:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(energy_values(energy, x).sum(), x, create_graph=True)[0]


def _normal(shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    return torch.randn(shape, generator=on_device(generator, like.device), device=like.device).to(like)
