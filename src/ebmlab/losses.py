"""These losses fit an energy to data. There are three kinds, which each class names in its `kind`.

- A contrastive loss, `loss(real_energies, sampled_energies)`, compares the data with a sampler's output.
- A sampler-free loss, `loss(energy, x, generator=None)`, needs no chains. It calls the energy once, and the
  first B rows of that call are `x` or a noisy copy of it, so a regulariser can capture their features.
- A hybrid loss is called like a sampler-free loss, but also takes `sampled`, the output of as many chains as
  its attribute `chains` asks for. Its last call of the energy is the one on `x`.

Each returns a scalar to minimise. For E(x | c), give the last two kinds `condition=c`, with a row for each
example, and they call `energy(x, c)` with the rows aligned. A contrastive loss sees only energies, so it
needs no condition.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from ebmlab.conditions import AnyEnergy, check_batch, conditioned
from ebmlab.energies import Energy, energy_values, one_per_row
from ebmlab.errors import InputError, require_non_negative, require_positive
from ebmlab.randomness import on_device

__all__ = ["ContrastiveDivergence", "DenoisingScoreMatching", "EnergyDiscrepancy", "MultiscaleMatching"]

SAMPLER_FREE = "sampler-free loss"
HYBRID = "hybrid loss"
DATA_STD = 0.5  # the standard deviation of a typical pixel in [-1, 1]
# A chain has diverged if its energy exceeds the data's by this much, and by more than 1 per coordinate.
DIVERGED_ENERGY_GAP = 100
COARSE_PATCH_SIDES = (4, 16)  # in pixels


@dataclass(frozen=True)
class ContrastiveDivergence:
    """Computes the contrastive divergence loss, with an L2 penalty on the energies.

        mean E(real) - mean E(sampled) + alpha × (mean E(real)² + mean E(sampled)²)

    If the samples come from the model, the first two terms have the gradient of the negative
    log-likelihood. The penalty holds the energies near zero. Without it, training soon diverges.

    Args:
        alpha: The weight of the penalty.

    Example:
        >>> loss = ContrastiveDivergence(alpha=0.5)
        >>> loss(torch.tensor([1.0]), torch.tensor([3.0]))  # 1 - 3 + 0.5 × (1 + 9)
        tensor(3.)
    """

    kind: ClassVar = "contrastive loss"

    alpha: float = 0.1

    def __post_init__(self) -> None:
        require_non_negative(alpha=self.alpha)

    def __call__(self, real: Tensor, sampled: Tensor) -> Tensor:
        """Compute the loss from two batches of energies, which may differ in size.

        Args:
            real: The energies of the training examples, with shape `(B,)` or `(B, 1)`.
            sampled: The energies of the model's samples, with shape `(N,)` or `(N, 1)`.

        Returns:
            The loss, as a scalar.
        """
        real = one_per_row(real)
        sampled = one_per_row(sampled)
        return real.mean() - sampled.mean() + self.alpha * (real.square().mean() + sampled.square().mean())


@dataclass(frozen=True)
class DenoisingScoreMatching:
    """Trains the energy's gradient by denoising score matching (Vincent 2011), which needs no sampler.

        mean ‖noise × ∇E(x + noise × z) - z‖² / 2,  for standard normal z

    At its optimum, exp(-E) is the data blurred by Gaussian noise. It needs smooth activations, and it
    says little about the relative weights of modes that are far apart.

    Args:
        noise: The standard deviation of the noise that is added to the data.

    Example:
        >>> from ebmlab.energies import MlpEnergy
        >>> energy = MlpEnergy(width=16, activation="silu")
        >>> DenoisingScoreMatching(noise=0.1)(energy, torch.randn(8, 2)).backward()
    """

    kind: ClassVar = SAMPLER_FREE

    noise: float = 0.1

    def __post_init__(self) -> None:
        require_positive(noise=self.noise)

    def __call__(
        self,
        energy: AnyEnergy,
        x: Tensor,
        generator: torch.Generator | None = None,
        *,
        condition: Tensor | None = None,
    ) -> Tensor:
        """Estimate the loss on one batch.

        Args:
            energy: The energy to train. It is called once, on 2 B noisy examples.
            x: The training examples, with shape `(B, ...)`.
            generator: The source of the noise. By default it is PyTorch's global generator.
            condition: A tensor of shape `(B, ...)`. With it, the energy is called as `energy(x, condition)`.

        Returns:
            The loss, as a scalar.
        """
        check_batch(x, condition)
        # Pairing each z with its negative cancels the largest part of the gradient's variance.
        z = _standard_normal(x.shape, x, generator)
        z = torch.cat([z, -z])
        gradient = _input_gradient(
            conditioned(energy, condition, condition), torch.cat([x, x]) + self.noise * z
        )
        return (self.noise * gradient - z).square().sum() / (2 * len(z))


@dataclass(frozen=True)
class MultiscaleMatching:
    """Combines denoising score matching at many noise levels with a contrastive term at one level.

        denoising = mean w(σ) × (blur² ∇E(x + σ z) - σ z)²,  with w(σ) = 1 / σ² + 1 / 0.5²
        gap       = (mean E(x + blur × z) - mean E(sampled)) / coordinates
        loss      = denoising + contrast × gap

    Here z is standard normal, and the first mean runs over examples and coordinates. Each example gets its
    own noise level σ, which the energy is not told (Li et al. 2019). Denoising leads chains to the data, but
    hardly constrains the weights of the modes, so long chains drift. The contrastive term corrects those
    weights. The loss aims for an exp(-E) that is the data blurred by `blur`.

    Args:
        blur: The standard deviation of the noise in the data that exp(-E) models.
        least_blur: The lowest noise level σ.
        most_blur: The highest noise level σ.
        contrast: The weight of the contrastive term.
        chains: How many samples the training loop should pass as `sampled` at each step.
        coarse: The weight of an extra term for images, which penalises the denoising errors again after
            averaging them over patches of 4 × 4 and 16 × 16 pixels. An error in an image's overall colour
            is tiny in each pixel, but it adds up along a chain.

    Example:
        >>> from ebmlab.sampling import AnnealedLangevin
        >>> from ebmlab.unet import UNetEnergy
        >>> energy = UNetEnergy(input_shape=(1, 8, 8), width=4)
        >>> loss = MultiscaleMatching()
        >>> real = torch.rand(16, 1, 8, 8) * 2 - 1
        >>> sampled = AnnealedLangevin(steps=4, step_size=1, blur=1)(energy, loss.blurred(real))
        >>> loss(energy, real, sampled=sampled).backward()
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
        require_non_negative(contrast=self.contrast, coarse=self.coarse)

    def __call__(
        self,
        energy: AnyEnergy,
        x: Tensor,
        generator: torch.Generator | None = None,
        sampled: Tensor | None = None,
        *,
        condition: Tensor | None = None,
        sampled_condition: Tensor | None = None,
    ) -> Tensor:
        """Estimate the loss on one batch.

        Args:
            energy: The energy to train.
            x: The training examples, with shape `(B, ...)`. With `coarse`, they must be `(B, C, H, W)`.
            generator: The source of the noise. By default it is PyTorch's global generator.
            sampled: Samples from exp(-E), with shape `(N, ...)`. No gradient flows into them. If this is
                None, the contrastive term is left out.
            condition: A tensor of shape `(B, ...)`. With it, the energy is called as `energy(x, condition)`.
            sampled_condition: The conditions under which `sampled` was drawn, with shape `(N, ...)`.

        Returns:
            The loss, as a scalar.
        """
        check_batch(x, condition)
        if sampled is not None:
            check_batch(sampled, sampled_condition, "sampled")
            if (condition is None) != (sampled_condition is None):
                raise InputError("with sampled, give both condition and sampled_condition, or neither")
        generator = on_device(generator, x.device)
        levels = self._noise_levels(x, generator)
        noise = levels * _standard_normal(x.shape, x, generator)
        if sampled is not None and self.contrast:
            real_condition = None if condition is None else condition[: len(sampled)]
            of_both = conditioned(energy, real_condition, sampled_condition)
            gap = self._energy_gap(of_both, x[: len(sampled)], sampled, generator)
        else:
            gap = x.new_zeros(())
        errors = self.blur**2 * _input_gradient(conditioned(energy, condition), x + noise) - noise
        # The weight is the inverse of a Gaussian model's squared error, so that every level counts alike.
        weights = levels**-2 + DATA_STD**-2
        loss = (errors.square() * weights).mean() + self.contrast * gap
        if self.coarse:
            loss = loss + self.coarse * _coarse_error(errors, weights)
        return loss

    def blurred(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Add noise of standard deviation `blur`, which turns data into draws from the ideal exp(-E).

        Training chains start from these.

        Args:
            x: Clean examples, with shape `(B, ...)`.
            generator: The source of the noise. By default it is PyTorch's global generator.

        Returns:
            The noisy examples, with the shape of `x`.
        """
        return x + self.blur * _standard_normal(x.shape, x, generator)

    def _noise_levels(self, x: Tensor, generator: torch.Generator | None) -> Tensor:
        """Draw a noise level for each example, in a shape that broadcasts against `x`."""
        # The draws are stratified: example i gets a quantile between i / B and (i + 1) / B.
        offsets = torch.rand(len(x), generator=generator, device=x.device)
        quantiles = (torch.arange(len(x), device=x.device) + offsets) / len(x)
        quantiles = quantiles.view(-1, *[1] * (x.ndim - 1))
        # The levels are nearly log-uniform. The power of 0.8 makes high ones a little more common.
        return self.least_blur * (self.most_blur / self.least_blur) ** quantiles**0.8

    def _energy_gap(
        self, energy: Energy, x: Tensor, sampled: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        """Compute the mean energy of blurred data minus that of the samples, per coordinate."""
        coordinates = x[0].numel()
        real = self.blurred(x, generator)
        energies = energy_values(energy, torch.cat([real, sampled.detach()]))
        real_mean = energies[: len(real)].mean()
        sampled_energies = energies[len(real) :]
        # A diverged chain is left out, because raising its energy would lower the loss without limit.
        diverged = sampled_energies > real_mean + max(coordinates, DIVERGED_ENERGY_GAP)
        return (real_mean - torch.where(diverged, real_mean, sampled_energies).mean()) / coordinates


def _coarse_error(errors: Tensor, weights: Tensor) -> Tensor:
    """Average the denoising errors over patches of each size, and sum their weighted mean squares."""
    if errors.ndim != 4:
        raise InputError(
            f"coarse needs images, but each example has the shape {tuple(errors.shape[1:])}. Set coarse=0."
        )
    total = errors.new_zeros(())
    for side in COARSE_PATCH_SIDES:
        patch_means = avg_pool2d(errors, side, ceil_mode=True)
        total = total + side * (patch_means.square() * weights).mean()
    return total


@dataclass(frozen=True)
class EnergyDiscrepancy:
    """Computes the energy discrepancy (Schröder et al. 2023), which needs no sampler and no input gradient.

        mean log((w + Σⱼ exp(E(x) - E(x'ⱼ))) / M),  with x'ⱼ = x + noise × z + noise × zⱼ

    Each example x is perturbed once, by a standard normal z, and that point is perturbed again for each of
    the M contrast points x'ⱼ.

    Args:
        noise: The standard deviation of each of the two perturbations.
        contrasts: M, the number of contrast points for each example.
        stabiliser: w, which keeps the loss from falling below log(w / M).

    Example:
        >>> from ebmlab.energies import MlpEnergy
        >>> energy = MlpEnergy(width=16)
        >>> EnergyDiscrepancy(noise=1.0, contrasts=4)(energy, torch.randn(8, 2)).backward()
    """

    kind: ClassVar = SAMPLER_FREE

    noise: float = 1.0
    contrasts: int = 4
    stabiliser: float = 1.0

    def __post_init__(self) -> None:
        require_positive(noise=self.noise, contrasts=self.contrasts, stabiliser=self.stabiliser)

    def __call__(
        self,
        energy: AnyEnergy,
        x: Tensor,
        generator: torch.Generator | None = None,
        *,
        condition: Tensor | None = None,
    ) -> Tensor:
        """Estimate the loss on one batch.

        Args:
            energy: The energy to train. It is called once, on (1 + M) B rows, of which `x` is the first B.
            x: The training examples, with shape `(B, ...)`.
            generator: The source of the noise. By default it is PyTorch's global generator.
            condition: A tensor of shape `(B, ...)`. With it, the energy is called as `energy(x, condition)`.

        Returns:
            The loss, as a scalar.
        """
        check_batch(x, condition)
        perturbations = self.noise * _standard_normal((1 + self.contrasts, *x.shape), x, generator)
        contrast_points = x + perturbations[0] + perturbations[1:]
        energy = conditioned(energy, *[condition] * (1 + self.contrasts))
        # Row 0 has the energies of x, and row j those of the j-th contrast points.
        energies = energy_values(energy, torch.cat([x, *contrast_points])).view(1 + self.contrasts, len(x))
        log_stabiliser = torch.full_like(energies[:1], math.log(self.stabiliser))
        log_terms = torch.cat([log_stabiliser, energies[0] - energies[1:]])
        return log_terms.logsumexp(0).mean() - math.log(self.contrasts)


def _input_gradient(energy: Energy, x: Tensor) -> Tensor:
    """Compute ∇E(x), with a graph that lets a loss on it be differentiated with respect to the weights."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(energy_values(energy, x).sum(), x, create_graph=True)[0]


def _standard_normal(shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Draw standard normal noise with the device and dtype of `like`."""
    return torch.randn(shape, generator=on_device(generator, like.device), device=like.device).to(like)
