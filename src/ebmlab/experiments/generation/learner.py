"""Training an energy on images, with validation after each epoch."""

import copy
import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ebmlab.data.images import PIXEL_RANGE, to_bytes, to_pixels
from ebmlab.experiments.contract import Setup
from ebmlab.experiments.density import DensityLearner
from ebmlab.experiments.generation.tiles import tile
from ebmlab.randomness import batch_indices, stream
from ebmlab.sampling.buffer import uniform_noise

if TYPE_CHECKING:
    from ebmlab.experiments.generation.experiment import Generation


class ContrastiveLearner(DensityLearner):
    settings: "Generation"
    selected_step: Tensor
    best_gap: Tensor

    def __init__(self, settings: "Generation", setup: Setup) -> None:
        # The paper sums over its whole training set, from which we hold out the validation split.
        super().__init__(settings, setup, PIXEL_RANGE, len(setup.data.train) + len(setup.data.validation))
        self.selected = copy.deepcopy(self.energy)
        self.register_buffer("selected_step", torch.tensor(0))
        self.register_buffer("best_gap", torch.tensor(-math.inf))

    def after_step(self, step: int) -> None:
        super().after_step(step)
        if self.ends_a_part(step, self.settings.snapshots):
            self.kept.setdefault("snapshots", {})[step + 1] = copy.deepcopy(self.averaged.state_dict())
        if (step + 1) % self.settings.epoch_steps and step + 1 < self.total_steps:
            return
        gap = self._validation_gap()
        if self.settings.select == "last" or gap > self.best_gap:
            self.selected.load_state_dict(self.averaged.state_dict())
            self.best_gap.fill_(gap)
            self.selected_step.fill_(step + 1)
        self.report(step, validation_gap=gap)
        if hasattr(self.sampler, "temperature"):
            self.report(step, temperature=self.sampler.temperature)
        self.pictures["buffer"] = tile(to_bytes(self.buffer.newest(64).clamp(-1, 1)), 8)

    def _real_batch(self, step: int) -> Tensor:
        rows = batch_indices(len(self.data.train), self.settings.batch_size, self.seed, step)
        images = to_pixels(self.data.train[rows])
        noise = torch.randn(images.shape, generator=stream(self.seed, "data noise", step))
        return (images + self.settings.data_noise * noise).clamp(*PIXEL_RANGE).to(self.device)

    @torch.no_grad()
    def _validation_gap(self) -> float:
        """The mean energy of uniform noise less that of the validation images."""
        generator, gap = stream(self.seed, "validation"), 0.0
        for images in self.data.validation.split(256):
            noise = uniform_noise(len(images), images.shape[1:], PIXEL_RANGE, generator)
            high, low = (self.averaged(x.to(self.device)).sum() for x in (noise, to_pixels(images)))
            gap += float(high - low)
        return gap / len(self.data.validation)
