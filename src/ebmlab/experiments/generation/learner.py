"""Persistent contrastive divergence with the diversity regulariser."""

import copy
import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ebmlab.data.images import PIXEL_RANGE, to_bytes, to_pixels
from ebmlab.diversity import capture_features, regularise
from ebmlab.diversity.runaway import require_bounded
from ebmlab.energies.averaging import average_into
from ebmlab.errors import InputError
from ebmlab.experiments.contract import Setup
from ebmlab.experiments.generation.tiles import tile
from ebmlab.experiments.learner import Learner
from ebmlab.randomness import batch_indices, seeded, stream
from ebmlab.sampling.buffer import ReplayBuffer, uniform_noise

if TYPE_CHECKING:
    from ebmlab.experiments.generation.experiment import Generation


def build_energy(setup: Setup) -> nn.Module:
    with seeded(setup.seed, "initialisation"):
        energy = setup.build("energy", input_shape=tuple(setup.data.train.shape[1:]))
    if not isinstance(energy, nn.Module):
        raise InputError(f"the energy must be a torch module, not {type(energy).__name__}")
    return energy


class ContrastiveLearner(Learner):
    selected_step: Tensor
    best_gap: Tensor

    def __init__(self, settings: "Generation", setup: Setup) -> None:
        super().__init__(settings.steps, settings.log_every, settings.clip_norm)
        self.settings, self.data, self.seed, self.beta = settings, setup.data, setup.seed, setup.beta
        self.energy = build_energy(setup)
        self.loss, self.sampler = setup.build("loss"), setup.build("sampler")
        # The paper sums over its whole training set, from which we hold out the validation split.
        examples = len(self.data.train) + len(self.data.validation)
        self.regulariser = setup.build("regulariser", dataset_size=examples)
        self.buffer = ReplayBuffer(
            self.data.train.shape[1:],
            settings.buffer_size,
            settings.restart_rate,
            initial=settings.batch_size,
            generator=stream(self.seed, "buffer"),
        )
        self.averaged, self.selected = copy.deepcopy(self.energy).eval(), copy.deepcopy(self.energy)
        self.register_buffer("selected_step", torch.tensor(0))
        self.register_buffer("best_gap", torch.tensor(-math.inf))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.energy.parameters(), betas=self.settings.adam_betas, fused=True)

    def training_step(self, step: int) -> Tensor:
        settings = self.settings
        self.set_learning_rate(settings.learning_rate * settings.decay ** (step // settings.epoch_steps))
        starts = self.buffer.starts(settings.batch_size, stream(self.seed, "starts", step))
        # In evaluation mode, so that layers such as batch norm learn nothing from half-run chains.
        sampled = self.sampler(self.energy.eval(), starts, stream(self.seed, "chains", step))
        with capture_features(self.energy.train(), settings.feature_layer) as captured:
            energies = self.energy(torch.cat([self._real_batch(step), sampled]))
        features = captured[-1][: settings.batch_size].flatten(1)
        require_bounded(features, energies)
        self.buffer.add(sampled)

        loss = self.loss(*energies.chunk(2))
        diagnosed = self.energy.parameters() if self.logs_at(step) else None
        total, diagnosis = regularise(loss, features, self.regulariser, self.beta, diagnosed)
        if diagnosis:
            real, fake = energies.detach().view(2, -1).mean(1).tolist()
            self.report(step, loss=loss.item(), energy_real=real, energy_sampled=fake, **diagnosis)
        return total

    def after_step(self, step: int) -> None:
        average_into(self.averaged, self.energy, self.settings.weight_averaging)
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

    def try_parts(self, images: Tensor) -> None:
        """Run each part once, so that one that does not fit is found before training."""
        with capture_features(self.energy.eval(), self.settings.feature_layer) as captured:
            energies = self.energy(images)
        if energies.shape != (len(images),):
            shapes = f"{tuple(images.shape)} to {tuple(energies.shape)}"
            raise InputError(f"the energy must give one number for each image, but maps {shapes}")
        if not captured:
            raise InputError("the energy never calls its feature layer: set experiment.feature_layer")
        self.regulariser(captured[-1].flatten(1))
        self.loss(energies, self.energy(self.sampler(self.energy, images, stream(self.seed, "trial"))))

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
