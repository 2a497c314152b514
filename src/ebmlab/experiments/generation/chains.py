"""Fresh Langevin chains from uniform noise, as images."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ebmlab.data.images import PIXEL_RANGE, to_bytes
from ebmlab.errors import DivergenceError
from ebmlab.experiments.contract import Picture
from ebmlab.experiments.generation.tiles import tile
from ebmlab.randomness import stream
from ebmlab.sampling import Langevin
from ebmlab.sampling.buffer import uniform_noise

BATCH_SIZE = 512
STRIPS, FRAMES = 8, 8


@dataclass(frozen=True)
class Chains:
    sampler: Langevin
    shape: tuple[int, ...]
    seed: int
    device: torch.device

    def draw(self, energy: nn.Module, count: int) -> Tensor:
        """Where that many chains end, as uint8 images."""
        batches = []
        for first in range(0, count, BATCH_SIZE):
            generator = stream(self.seed, "fresh chains", first)
            starts = self._noise(min(BATCH_SIZE, count - first), generator)
            batches.append(_images(self.sampler(energy, starts, generator)))
        return torch.cat(batches)

    def strips(self, energy: nn.Module) -> Picture:
        """A few chains, one a row: after their first step, then at even intervals."""
        shown = sorted({1, *(max(1, self.sampler.steps * frame // FRAMES) for frame in range(1, FRAMES + 1))})
        generator = stream(self.seed, "strips")
        x, frames = self._noise(STRIPS, generator), []
        for done, wanted in zip([0, *shown], shown, strict=False):
            x = replace(self.sampler, steps=wanted - done)(energy, x, generator)
            frames.append(_images(x))
        return Picture(tile(torch.stack(frames, 1).flatten(0, 1), len(shown)), list(map(str, shown)))

    def describe(self, count: int) -> str:
        steps = f"{self.sampler.steps} steps of size {self.sampler.step_size:g}"
        return f"{count:,} chains from uniform noise, {steps}"

    def _noise(self, count: int, generator: torch.Generator) -> Tensor:
        return uniform_noise(count, self.shape, PIXEL_RANGE, generator).to(self.device)


def _images(samples: Tensor) -> Tensor:
    if not samples.isfinite().all():
        raise DivergenceError("the trained energy gives samples that are not finite")
    return to_bytes(samples)
