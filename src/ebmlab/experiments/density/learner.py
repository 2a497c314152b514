"""The training step of an experiment that fits a density."""

import copy
import statistics
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from ebmlab.diversity import capture_features, regularise, require_bounded
from ebmlab.energies import average_into, sketch_weights
from ebmlab.errors import InputError
from ebmlab.experiments.contract import Setup, State
from ebmlab.experiments.density.experiment import DensityExperiment
from ebmlab.experiments.learner import Learner
from ebmlab.losses import SAMPLER_FREE
from ebmlab.randomness import stream
from ebmlab.sampling import ReplayBuffer

SKETCHES = 40


class DensityLearner(Learner):
    """Persistent contrastive divergence, or a sampler-free loss, with the diversity regulariser."""

    def __init__(
        self, settings: DensityExperiment, setup: Setup, bounds: tuple[float, float], examples: int
    ) -> None:
        super().__init__(settings.steps, settings.log_every, settings.clip_norm)
        if settings.batch_size > (available := len(setup.data.train)):
            raise InputError(f"experiment.batch_size is more than the {available} training examples")
        self.settings, self.data, self.seed, self.beta = settings, setup.data, setup.seed, setup.beta
        self.energy = settings.build_energy(setup)
        self.loss, self.sampler = setup.build("loss"), setup.build("sampler", bounds=bounds)
        self.contrastive = getattr(self.loss, "kind", None) != SAMPLER_FREE
        self.regulariser = setup.build("regulariser", dataset_size=examples)
        shape, generator = self.data.train.shape[1:], stream(self.seed, "buffer")
        self.buffer = ReplayBuffer(
            shape, settings.buffer_size, settings.restart_rate, settings.batch_size, bounds, generator
        )
        self.averaged = copy.deepcopy(self.energy).eval()
        self.kept: State = {"sketches": {0: sketch_weights(self.energy)}}

    @abstractmethod
    def _real_batch(self, step: int) -> Tensor: ...

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.energy.parameters(), betas=self.settings.adam_betas, fused=True)

    def training_step(self, step: int) -> Tensor:
        self.set_learning_rate(self.settings.rate_at(step))
        logs = self.logs_at(step)
        # A sampler-free loss runs chains only to show them.
        sampled = self._advance_chains(step) if self.contrastive or logs else None
        real = self._real_batch(step)
        with capture_features(self.energy.train(), self.settings.feature_layer) as captured:
            loss, energies = self._loss(real, sampled, stream(self.seed, "loss", step))
        features = captured[-1][: len(real)].flatten(1)
        require_bounded(features, energies)
        if sampled is not None:
            self.buffer.add(sampled)

        diagnosed = self.energy.parameters() if logs else None
        total, diagnosis = regularise(loss, features, self.regulariser, self.beta, diagnosed)
        if logs and sampled is not None:
            with torch.no_grad():
                energies = self.energy.eval()(torch.cat([real, sampled])) if energies is None else energies
                low, high = energies.view(2, -1).mean(1).tolist()
            self.report(step, loss=loss.item(), energy_real=low, energy_sampled=high, **diagnosis)
        return total

    def after_step(self, step: int) -> None:
        average_into(self.averaged, self.energy, self.settings.weight_averaging)
        if self.ends_a_part(step, SKETCHES):
            self.kept["sketches"][step + 1] = sketch_weights(self.energy)

    def ends_a_part(self, step: int, parts: int) -> bool:
        """Whether `step` is the last of one of that many equal parts of training."""
        return (step + 1) * parts // self.total_steps > step * parts // self.total_steps

    def facts(self) -> State:
        return {"gradient_ratio": statistics.median(self.reported("gradient_ratio")), **self.kept}

    def try_parts(self, x: Tensor) -> str:
        """Run each part once, so that one that does not fit is found early. Returns the sampler's backend."""
        with capture_features(self.energy.eval(), self.settings.feature_layer) as captured:
            energies = self.energy(x)
        if energies.shape != (len(x),):
            shapes = f"{tuple(x.shape)} to {tuple(energies.shape)}"
            raise InputError(f"the energy must give one number for each example, but maps {shapes}")
        if not captured:
            raise InputError("the energy never calls its feature layer: set experiment.feature_layer")
        self.regulariser(captured[-1].flatten(1))
        generator = stream(self.seed, "trial")
        self._loss(x, self.sampler(self.energy, x, generator), generator)
        starts = self.buffer.starts(self.settings.batch_size, generator)
        return getattr(self.sampler, "backend_for", lambda *_: "torch")(self.energy, starts)

    def _advance_chains(self, step: int) -> Tensor:
        starts = self.buffer.starts(self.settings.batch_size, stream(self.seed, "starts", step))
        # In evaluation mode, so that layers such as batch norm learn nothing from half-run chains.
        arguments = (self.energy.eval(), starts, stream(self.seed, "chains", step))
        if not (self.logs_at(step) and hasattr(self.sampler, "run")):
            return self.sampler(*arguments)
        sampled, accepted = self.sampler.run(*arguments)
        self.report(step, acceptance_rate=accepted.mean())
        return sampled

    def _loss(
        self, real: Tensor, sampled: Tensor | None, generator: torch.Generator
    ) -> tuple[Tensor, Tensor | None]:
        """The loss, and the energies of the real and the sampled rows if it needed them."""
        if not self.contrastive or sampled is None:
            return self.loss(self.energy, real, generator), None
        energies = self.energy(torch.cat([real, sampled]))
        return self.loss(*energies.chunk(2)), energies

    def get_extra_state(self) -> Any:
        return self.kept

    def set_extra_state(self, state: Any) -> None:
        self.kept = state

    def _load_from_state_dict(self, state: State, prefix: str, *others: Any) -> None:
        state.setdefault(f"{prefix}_extra_state", self.kept)  # a checkpoint need not have one
        super()._load_from_state_dict(state, prefix, *others)
