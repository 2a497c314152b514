"""Annealed Langevin dynamics samples from an energy that has learnt to denoise."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import ClassVar

import torch
from torch import Tensor

from ebmlab.conditions import AnyEnergy, check_batch, conditioned
from ebmlab.energies import Energy
from ebmlab.errors import InputError, require_non_negative, require_positive
from ebmlab.randomness import on_device
from ebmlab.sampling.langevin_step import value_and_gradient
from ebmlab.sampling.limits import Bounds, checked_bounds, walls_for

BOUNDS_MARGIN = 6  # how far a chain may go beyond the bounds, in standard deviations of the noise


@dataclass(frozen=True)
class AnnealedLangevin:
    """Samples from an energy whose exp(-E) is the data blurred by Gaussian noise.

    `MultiscaleMatching` trains such an energy. Calling the sampler gives blurred samples, and `denoise` then
    removes the blur. After any annealing, step t is

        x ← x - step_size × ∇E(x) + √(step_size / 2) × (zₜ + zₜ₊₁),  for standard normal z

    So each step shares half of its noise with the next (Leimkuhler and Matthews 2013). This samples a
    Gaussian exactly at any stable step size, whereas the usual Langevin step would double its variance at
    a step size of blur².

    Args:
        steps: The length of a chain, including the steps that anneal.
        step_size: The factor on the gradient after annealing. A size of blur² is a full denoising step, and
            the size must be under 2 × blur².
        blur: The standard deviation of the noise in exp(-E).
        annealing: The number of steps that cool the chain. During them, the noise level falls geometrically
            from `first_blur` to `blur`, and the step size from blur² to `step_size`. Later steps keep
            those final values.
        first_blur: The standard deviation of the noise in the starting points. Only annealing uses it.
        denoising: The number of steps that `denoise` takes.
        bounds: The (low, high) limits of the clean data, each a number or one for each column. Chains are
            clamped to within 6 noise levels of them, which only affects a chain that diverges.

    Example:
        >>> def energy(x):  # that of data at the origin, blurred by 0.5
        ...     return x.square().sum(1) / (2 * 0.5**2)
        >>> sampler = AnnealedLangevin(steps=20, step_size=0.25, blur=0.5, annealing=10)
        >>> blurred = sampler(energy, 4 * torch.randn(1000, 2))
        >>> round(blurred.std().item(), 1)
        0.5
        >>> sampler.denoise(energy, blurred).abs().max()
        tensor(0.)
    """

    kind: ClassVar = "sampler"

    steps: int
    step_size: float
    blur: float
    annealing: int = 0
    first_blur: float = 4.0
    denoising: int = 1
    bounds: Bounds | None = None

    def __post_init__(self) -> None:
        require_positive(
            step_size=self.step_size, blur=self.blur, first_blur=self.first_blur, denoising=self.denoising
        )
        require_non_negative(steps=self.steps, annealing=self.annealing)
        if self.bounds is not None:
            object.__setattr__(self, "bounds", checked_bounds(self.bounds))
        if self.step_size >= 2 * self.blur**2:
            raise InputError(
                f"chains run away unless step_size is under 2 × blur² = {2 * self.blur**2:.3g}, "
                f"but it is {self.step_size:g}. Lower step_size, or raise blur."
            )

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
            x: The starting points, with shape `(B, ...)`.
            generator: The source of the noise. By default it is PyTorch's global generator.
            condition: A tensor of shape `(B, ...)`. With it, the energy is called as `energy(x, condition)`.

        Returns:
            The chains' final states, with the shape of `x` and no gradient. They are still blurred.
        """
        return next(islice(self.states(energy, x, generator, condition=condition), self.steps, None))

    def states(
        self,
        energy: AnyEnergy,
        x: Tensor,
        generator: torch.Generator | None = None,
        *,
        condition: Tensor | None = None,
    ) -> Iterator[Tensor]:
        """Yield `x` and then the chains' states after each step, without ever stopping.

        The arguments are those of calling the sampler. The setting `steps` is ignored.
        """
        check_batch(x, condition)
        energy = conditioned(energy, condition)
        walls = None if self.bounds is None else walls_for(self.bounds, x)
        x = x.detach()
        generator = on_device(generator, x.device)
        previous_noise = None
        for step in count(1):
            yield x
            step_size, noise_level = self._schedule(step)
            noise_scale = math.sqrt(step_size / 2) * noise_level / self.blur
            if previous_noise is None:
                previous_noise = torch.empty_like(x).normal_(generator=generator)
                # Without annealing, x continues an earlier chain, whose last noise is no longer known. The
                # first step expects x to contain the noise that it shares, so add that here.
                if not self.annealing:
                    x = x + noise_scale * previous_noise
            noise = torch.empty_like(x).normal_(generator=generator)
            x = x - step_size * _gradient(energy, x) + noise_scale * (previous_noise + noise)
            previous_noise = noise
            if walls is not None:
                margin = BOUNDS_MARGIN * noise_level
                x = x.clamp(walls[0] - margin, walls[1] + margin)

    def denoise(self, energy: AnyEnergy, x: Tensor, *, condition: Tensor | None = None) -> Tensor:
        """Remove the blur from samples, by `denoising` steps of x ← x - blur² × ∇E(x).

        One step gives the expected clean example, given `x` (Tweedie's formula). More steps sharpen it.

        Args:
            energy: The energy from which the samples came.
            x: Blurred samples, with shape `(B, ...)`.
            condition: A tensor of shape `(B, ...)`. With it, the energy is called as `energy(x, condition)`.

        Returns:
            The denoised samples, with the shape of `x`.
        """
        check_batch(x, condition)
        energy = conditioned(energy, condition)
        for _ in range(self.denoising):
            x = x - self.blur**2 * _gradient(energy, x)
        return x

    def _schedule(self, step: int) -> tuple[float, float]:
        """Return the step size and the noise level at `step`, which counts from 1."""
        annealing_left = max(0, 1 - step / self.annealing) if self.annealing else 0
        step_size = self.step_size * (self.blur**2 / self.step_size) ** annealing_left
        noise_level = self.blur * (self.first_blur / self.blur) ** annealing_left
        return step_size, noise_level


# Lightning evaluates in inference mode, in which autograd is off, and whose tensors must be cloned first.
@torch.inference_mode(False)
def _gradient(energy: Energy, x: Tensor) -> Tensor:
    _, gradient = value_and_gradient(energy, x.clone())
    return gradient
