"""The plane and image experiments share this base class, which fits a density proportional to exp(-E)."""

import copy
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, ClassVar, NamedTuple

import torch
from pytorch_lightning.utilities import move_data_to_device
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from ebmlab.conditions import conditioned
from ebmlab.diversity import capture_features, regularise, require_bounded
from ebmlab.energies import average_into, energy_values, flat_weights, sketch_weights, spectrally_normalise
from ebmlab.errors import InputError, require_positive
from ebmlab.experiments.base import Dataset, Experiment, logged
from ebmlab.losses import HYBRID, SAMPLER_FREE
from ebmlab.randomness import stream
from ebmlab.sampling.buffer import ReplayBuffer, uniform_noise
from ebmlab.store.records import CurveRow
from ebmlab.training.checkpoints import State
from ebmlab.training.steps import Data

SKETCHES = 40  # how many times the weights are sketched, to plot the distance between paired runs
VALIDATION_BATCH = 256
DENSITY_KINDS = {
    "energy": ("energy",),
    "loss": ("contrastive loss", SAMPLER_FREE, HYBRID),
    "sampler": ("sampler",),
    "regulariser": ("regulariser",),
}
Batch = Tensor | Sequence[Tensor]  # the examples, or the examples and their class numbers


class Rows(NamedTuple):
    """Holds real or sampled examples, with their class numbers if the energy is conditional."""

    x: Tensor
    labels: Tensor | None = None

    @classmethod
    def of(cls, batch: Batch) -> "Rows":
        return cls(batch) if isinstance(batch, Tensor) else cls(*batch)

    def select(self, rows: slice) -> "Rows":
        return Rows(self.x[rows], None if self.labels is None else self.labels[rows])

    def keyword(self, name: str = "condition") -> dict[str, Tensor]:
        """Return the labels as a keyword argument. Without labels, a user's part need not accept one."""
        return {} if self.labels is None else {name: self.labels}


@dataclass(eq=False, repr=False, kw_only=True)
class Density(Experiment[Dataset]):
    """Trains an energy by contrastive divergence, by a sampler-free loss, or by a hybrid of the two.

    configs/module/images.yaml explains each setting. If `sizes` has `classes`, the energy is E(x | c), and
    each batch holds the examples and their class numbers.

    Attributes:
        bounds: The least and the greatest value of an input.
        averaged: A moving average of `energy`. It is the one that is validated and saved.
        history: The sketches and snapshots of the weights so far, by step.
    """

    bounds: ClassVar[tuple[float, float]]

    steps: int = 28080
    batch_size: int = 128
    learning_rate: float = 1e-4
    cooldown: float = 0.0
    adam_betas: tuple[float, float] = (0.0, 0.999)
    clip_norm: float | None = 0.1
    buffer_size: int = 8192
    restart_rate: float = 0.05
    chains_from: float = 0.0
    weight_averaging: float = 0.0
    spectral_norm: bool | float = False
    feature_layer: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(steps=self.steps, batch_size=self.batch_size, learning_rate=self.learning_rate)
        if self.clip_norm is not None:
            require_positive(clip_norm=self.clip_norm)
        if self.spectral_norm:
            require_positive(spectral_norm=self.spectral_norm)
        if not all(0 <= share < 1 for share in (self.weight_averaging, self.chains_from, *self.adam_betas)):
            raise InputError("weight_averaging, chains_from and adam_betas must be in [0, 1)")
        if not 0 <= self.cooldown <= 1:
            raise InputError(f"cooldown must be in [0, 1], not {self.cooldown}")

        shape = self.sizes["input_shape"]
        classes = {"classes": self.sizes["classes"]} if "classes" in self.sizes else {}
        self.energy: nn.Module = self.build_energy(input_shape=shape, **classes)
        self.loss = self.build("loss")
        self.sampler = self.build("sampler", bounds=self.bounds)
        kind = getattr(self.loss, "kind", None)
        self.contrastive = kind not in (SAMPLER_FREE, HYBRID)
        self.hybrid = kind == HYBRID
        if self.chains_from and not self.hybrid:
            raise InputError(
                "chains_from needs a loss that trains both with and without chains, such as multiscale"
            )
        if self.hybrid and self.loss.chains > min(self.batch_size, self.buffer_size):
            raise InputError(f"loss.chains, {self.loss.chains}, is more than batch_size or buffer_size")
        self.regulariser = self.build("regulariser", dataset_size=self.sizes["dataset_size"])
        self.buffer = ReplayBuffer(
            shape,
            self.buffer_size,
            self.restart_rate,
            self.batch_size,
            self.bounds,
            stream(self.seed, "buffer"),
            condition_shape=() if classes else None,
            condition_dtype=torch.long,
        )
        # These weights stay on the device until a step that has to wait for the device anyway.
        self._unsketched: dict[int, Tensor] = {}
        self._restart_averaging()

    def start_from(self, model: State) -> None:
        super().start_from(model)
        self._restart_averaging()

    def _restart_averaging(self) -> None:
        """Start the moving average and the history from the present weights."""
        self.averaged = copy.deepcopy(self.energy).eval()
        self.history: State = {"sketches": {0: sketch_weights(flat_weights(self.energy))}}

    def training_step(self, batch: Batch, step: int) -> Tensor:
        logs = self.logs_at(step)
        real = Rows.of(batch)
        sampled = self._advance_chains(real, step) if self._runs_chains(step) else None
        with capture_features(self.energy.train(), self.feature_layer) as captured:
            loss, energies = self._loss(real, sampled, stream(self.seed, "loss", step))
        features = captured[-1][: len(real.x)].flatten(1).float()
        require_bounded(features, energies)
        if sampled is not None:
            self.buffer.add(sampled.x, condition=sampled.labels)

        # This is where β meets the loss: total = loss + β * regulariser(features).
        diagnosed = self.energy.parameters() if logs else None
        total, diagnosis = regularise(loss, features, self.regulariser, self.beta, diagnosed)
        if logs:
            means = {} if sampled is None else self._mean_energies(real, sampled, energies, step)
            self.log_dict({"loss": loss, **means, **diagnosis})
        return total

    def on_train_batch_end(self, outputs: object, batch: object, step: int) -> None:
        average_into(self.averaged, self.energy, self.weight_averaging)
        if self.ends_a_part(step, SKETCHES):
            self._unsketched[step + 1] = flat_weights(self.energy)
        if self.logs_at(step) or self.device.type == "cpu":
            self._sketch()
        super().on_train_batch_end(outputs, batch, step)

    def on_validation_epoch_start(self) -> None:
        self._noise = stream(self.seed, "validation", device=self.device)
        self._examples = 0
        self._gaps: list[Tensor] = []

    def validation_step(self, real: Tensor) -> None:
        """Add to the validation gap, the mean energy of uniform noise minus that of real examples."""
        noise = uniform_noise(len(real), real.shape[1:], self.bounds, self._noise)
        self._gaps.append(self.averaged(noise).float().sum() - self.averaged(real).float().sum())
        self._examples += len(real)

    def on_validation_epoch_end(self) -> None:
        # The built-in `sum` rounds differently from one version of Python to the next.
        self._gap = reduce(add, torch.stack(self._gaps).tolist()) / self._examples
        self.log("validation_gap", self._gap)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return self.optimise(self.energy.parameters(), lr=self.learning_rate, betas=self.adam_betas)

    def rate_at(self, initial: float, step: int) -> float:
        left = 1 - step / self.steps
        return initial * (left / self.cooldown if left < self.cooldown else 1)

    def initialise(self, energy: Any) -> nn.Module:
        if not isinstance(energy, nn.Module):
            raise InputError(f"the energy must be a torch module, not {type(energy).__name__}")
        super().initialise(energy)
        return spectrally_normalise(energy, float(self.spectral_norm)) if self.spectral_norm else energy

    def rows_of(self, train: Tensor) -> Callable[[int], Tensor]:
        """Return a function from a step to its batch. Tensors of one length give the same rows."""
        if self.batch_size > len(train):
            raise InputError(f"experiment.batch_size is more than the {len(train)} training examples")
        batch = self.batches(self.batch_size, train)
        return lambda step: batch(step)[0]

    def ends_a_part(self, step: int, parts: int) -> bool:
        """Divide training into equal `parts`, and return whether `step` is the last of one of them."""
        return (step + 1) * parts // self.steps > step * parts // self.steps

    def check(self, data: Data) -> str:
        real = Rows.of(move_data_to_device(data.batch(0), self.device)).select(slice(2))
        generator = stream(self.seed, "trial")
        with capture_features(self.energy.eval(), self.feature_layer) as captured:
            energy_values(conditioned(self.energy, real.labels), real.x)
        if not captured:
            raise InputError("the energy never calls its feature layer: set experiment.feature_layer")
        self.regulariser(captured[-1].flatten(1))
        sampled = self.sampler(self.energy, real.x, generator, **real.keyword())
        self._loss(real, Rows(sampled, real.labels), generator)
        if not hasattr(self.sampler, "backend_for"):
            return "torch"
        if real.labels is not None:
            return self.sampler.backend_for(self.energy, real.x, condition=real.labels)
        return self.sampler.backend_for(self.energy, self.buffer.starts(self.batch_size, generator))

    def model(self, curves: Sequence[CurveRow]) -> State:
        ratio = statistics.median(logged(curves, "gradient_ratio"))
        return {"gradient_ratio": ratio, **self.get_extra_state(), "energy": self.averaged.state_dict()}

    def get_extra_state(self) -> State:
        self._sketch()
        return self.history

    def set_extra_state(self, state: State) -> None:
        self.history = state
        self._unsketched = {}

    def _sketch(self) -> None:
        self.history["sketches"] |= {step: sketch_weights(flat) for step, flat in self._unsketched.items()}
        self._unsketched = {}

    @torch.no_grad()
    def _mean_energies(self, real: Rows, sampled: Rows, energies: Tensor | None, step: int) -> CurveRow:
        """Return the mean energies to log. They are computed here unless the loss has done that."""
        if self.hybrid:
            real = real.select(slice(len(sampled.x)))
            real = real._replace(x=self.loss.blurred(real.x, stream(self.seed, "logged energies", step)))
        if energies is None:
            energies = _energies_of_both(self.energy.eval(), real, sampled)
        of_real, of_sampled = energies.reshape(2, -1).mean(1).tolist()
        return {"energy_real": of_real, "energy_sampled": of_sampled}

    def _runs_chains(self, step: int) -> bool:
        if self.hybrid:
            return step >= int(self.chains_from * self.steps)
        # A sampler-free loss runs chains only in order to show them.
        return self.contrastive or self.logs_at(step)

    def _advance_chains(self, real: Rows, step: int) -> Rows:
        """Run the sampler from starts in the replay buffer, and return the chains' ends."""
        starts = self._starts(real, stream(self.seed, "starts", step))
        # Evaluation mode keeps layers such as batch norm from learning from half-run chains.
        arguments = (self.energy.eval(), starts.x, stream(self.seed, "chains", step))
        if not (self.logs_at(step) and hasattr(self.sampler, "run")):
            return Rows(self.sampler(*arguments, **starts.keyword()), starts.labels)
        sampled, accepted = self.sampler.run(*arguments, **starts.keyword())
        self.log("acceptance_rate", accepted.mean())
        return Rows(sampled, starts.labels)

    def _starts(self, real: Rows, generator: torch.Generator) -> Rows:
        """Choose where the chains start. A chain that continues keeps its class."""
        if not self.hybrid:
            return Rows(self.buffer.starts(self.batch_size, generator, condition=real.labels), real.labels)
        x, labels = real.select(slice(-self.loss.chains, None))
        fresh = self.loss.blurred(x, generator)
        if labels is None:
            return Rows(self.buffer.take_turns(fresh, generator))
        return Rows(*self.buffer.take_turns_with_conditions(fresh, labels, generator))

    def _loss(
        self, real: Rows, sampled: Rows | None, generator: torch.Generator
    ) -> tuple[Tensor, Tensor | None]:
        """Return the loss, and for a contrastive one the energies of the real and the sampled rows."""
        if self.hybrid and sampled is None:
            return self.loss(self.energy, real.x, generator, None, **real.keyword()), None
        if sampled is None or not (self.hybrid or self.contrastive):
            return self.loss(self.energy, real.x, generator, **real.keyword()), None
        if self.hybrid:
            conditions = real.keyword() | sampled.keyword("sampled_condition")
            return self.loss(self.energy, real.x, generator, sampled.x, **conditions), None
        energies = _energies_of_both(self.energy, real, sampled).float()
        return self.loss(*energies.chunk(2)), energies


def _energies_of_both(energy: nn.Module, real: Rows, sampled: Rows) -> Tensor:
    """Compute the energies of the real rows and then of the sampled ones, in one call."""
    return energy_values(conditioned(energy, real.labels, sampled.labels), torch.cat([real.x, sampled.x]))
