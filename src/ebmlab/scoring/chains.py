"""This module runs Langevin chains on a trained energy, to draw new images or to restore a user's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise

import torch
from torch import Tensor

from ebmlab.conditions import AnyEnergy, conditioned
from ebmlab.data.images import PIXEL_RANGE, to_bytes, to_pixels
from ebmlab.energies import Energy, one_per_row
from ebmlab.errors import DivergenceError, InputError
from ebmlab.experiments.images import tile
from ebmlab.randomness import stream
from ebmlab.sampling import AnnealedLangevin, Langevin
from ebmlab.sampling.buffer import uniform_noise
from ebmlab.scoring import Picture

BATCH_SIZE = 512
STRIPS = 8  # the chains that are shown step by step
FRAMES = 8  # the intervals at which they are shown
DENOISING_DRAWS = 16
ANNEALED_CPU_BATCH = 64  # A U-Net's feature maps then stay in the CPU's cache.


@dataclass(frozen=True)
class Chains:
    """Runs fresh chains, and returns their ends as uint8 images shaped `(n, channels, height, width)`.

    Plain chains start from uniform noise. Annealed ones start around `centre`, which is the mean image,
    plus a Gaussian amount of each of the principal `components`.

    For a conditional energy, the chains take their class numbers from `labels` in turn. Its classifier
    guides them with the weight `guidance`, except in the final steps that denoise.
    """

    sampler: Langevin | AnnealedLangevin
    centre: Tensor
    seed: int
    device: torch.device
    components: Tensor | None = None
    labels: Tensor | None = None
    guidance: float = 0.0

    def labels_of(self, chains: range) -> Tensor:
        """Return the class numbers of the chains at these positions."""
        assert self.labels is not None
        return self.labels[torch.tensor(chains) % len(self.labels)]

    def draw(self, energy: Energy, count: int) -> Tensor:
        """Draw `count` images."""
        return self.at_lengths(energy, count, [self.sampler.steps], "fresh chains")[self.sampler.steps]

    def at_lengths(
        self, energy: Energy, count: int, lengths: Sequence[int], purpose: str
    ) -> dict[int, Tensor]:
        """Return the images of the same `count` chains after each of these numbers of steps."""
        anneals_on_cpu = isinstance(self.sampler, AnnealedLangevin) and self.device.type == "cpu"
        size = ANNEALED_CPU_BATCH if anneals_on_cpu else BATCH_SIZE
        lengths = sorted(set(lengths))
        batches = [
            list(
                self._follow(
                    energy, range(count)[first : first + size], lengths, stream(self.seed, purpose, first)
                )
            )
            for first in range(0, count, size)
        ]
        return dict(zip(lengths, map(torch.cat, zip(*batches, strict=True)), strict=True))

    def strips(self, energy: Energy) -> Picture:
        """Picture a few chains, one in each row, after their first step and then at even intervals."""
        shown = [1, *(max(1, self.sampler.steps * frame // FRAMES) for frame in range(1, FRAMES + 1))]
        frames = self.at_lengths(energy, STRIPS, shown, "strips")
        by_chain = torch.stack(list(frames.values()), 1).flatten(0, 1)
        return Picture(tile(by_chain, len(frames)), [str(steps) for steps in frames])

    def denoise(self, energy: Energy, images: Tensor) -> Tensor:
        """Denoise each uint8 image on its own.

        A file's noise is clipped, and may not be Gaussian. So this adds Gaussian noise of its own several
        times, and averages the results.
        """
        sampler = self._annealed("denoise")
        denoised = []
        noise = torch.randn(DENOISING_DRAWS // 2, *images.shape[1:], generator=stream(self.seed, "denoising"))
        for image in to_pixels(images):
            noisy = image + sampler.blur / 2 * torch.cat([noise, -noise])
            denoised.append(sampler.denoise(energy, noisy.to(self.device)).mean(0))
        return _images(torch.stack(denoised))

    def inpaint(self, energy: AnyEnergy, image: Tensor, missing: Tensor, count: int) -> Tensor:
        """Draw `count` images that equal `image` wherever the `(height, width)` mask `missing` is false."""
        blur = self._annealed("inpaint").blur
        missing = missing.to(self.device)
        known = torch.where(missing, self.centre.to(self.device), to_pixels(image).to(self.device))

        def given_the_rest(x: Tensor, *labels: Tensor, **guidance: float) -> Tensor:
            # The known pixels feel only a spring, which keeps them as noisy as the others.
            spring = ((x - known) * ~missing).square().sum((1, 2, 3)) / (2 * blur**2)
            return (
                one_per_row(energy(torch.where(missing, x, x.detach()), *labels, **guidance), len(x)) + spring
            )

        return replace(self, centre=known.cpu(), components=None).draw(given_the_rest, count)

    def describe(self, count: int, choices: Sequence[int] = ()) -> str:
        """Describe these chains for a note. `choices` are the lengths that validation chose from."""
        sampler = self.sampler
        size = f"steps of size {sampler.step_size:g}"
        steps = f"{sampler.steps} {size}"
        if choices:
            steps = f"{size}, and of {', '.join(map(str, choices))} steps the best on validation images"
        if self.guidance:
            steps += f", guided by the classifier with weight {self.guidance:g}"
        if isinstance(sampler, Langevin):
            return f"{count:,} chains from uniform noise, {steps}"
        cooling = (
            f"annealed from noise {sampler.first_blur:g} to {sampler.blur:g} over {sampler.annealing} steps"
        )
        start = "the mean image"
        if self.components is not None:
            start = f"a Gaussian fitted to {len(self.components)} principal components"
        return f"{count:,} chains from {start}, {steps}, {cooling} and denoised at the end"

    def _follow(
        self, energy: AnyEnergy, chains: range, lengths: Sequence[int], generator: torch.Generator
    ) -> Iterator[Tensor]:
        """Run one batch of chains, and yield its images at each of the rising `lengths`."""
        sampler = self.sampler
        count = len(chains)
        labels = None if self.labels is None else self.labels_of(chains).to(self.device)
        guided = conditioned(partial(energy, guidance=self.guidance) if self.guidance else energy, labels)
        gaps = [later - earlier for earlier, later in pairwise([0, *lengths])]
        if isinstance(sampler, Langevin):
            x = uniform_noise(count, self.centre.shape, PIXEL_RANGE, generator).to(self.device)
            for gap in gaps:
                x = replace(sampler, steps=gap)(guided, x, generator)
                yield _images(x)
            return
        x = self.centre + sampler.first_blur * torch.randn(count, *self.centre.shape, generator=generator)
        if self.components is not None:
            amounts = torch.randn(count, len(self.components), generator=generator)
            x = x + torch.tensordot(amounts, self.components, 1)
        states = islice(sampler.states(guided, x.to(self.device), generator), 1, None)
        for gap in gaps:
            x = next(islice(states, gap - 1, None))  # This advances by `gap` steps.
            yield _images(sampler.denoise(energy, x, condition=labels))

    def _annealed(self, action: str) -> AnnealedLangevin:
        if isinstance(self.sampler, Langevin):
            raise InputError(
                f"only an energy that was trained on noisy images can {action}: use recipe=stable"
            )
        return self.sampler


def _images(samples: Tensor) -> Tensor:
    if not samples.isfinite().all():
        raise DivergenceError("the trained energy gives samples that are not finite")
    return to_bytes(samples.clamp(*PIXEL_RANGE))
