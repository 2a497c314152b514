"""The settings of the generation experiment, and how its parts fit together."""

import statistics
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch

from ebmlab.data.images import to_bytes, to_pixels
from ebmlab.errors import InputError, require_positive
from ebmlab.experiments.contract import Checked, Driver, Experiment, Scores, Setup, State
from ebmlab.experiments.generation.learner import ContrastiveLearner, build_energy
from ebmlab.experiments.generation.scoring import Scoring
from ebmlab.records.record import Metric


@dataclass(frozen=True, kw_only=True)
class Generation(Experiment):
    """The defaults are the paper's protocol. configs/experiment/mnist.yaml explains each setting."""

    revision: ClassVar = 1
    parts: ClassVar = {
        "data": ("image data",),
        "energy": ("energy",),
        "loss": ("contrastive loss",),
        "sampler": ("sampler",),
        "regulariser": ("regulariser",),
    }
    evaluation_settings: ClassVar = Scoring

    steps: int = 28080
    batch_size: int = 128
    learning_rate: float = 1e-4
    adam_betas: tuple[float, float] = (0.0, 0.999)
    decay: float = 0.97
    epoch_steps: int = 468
    clip_norm: float | None = 0.1
    data_noise: float = 0.005
    buffer_size: int = 8192
    restart_rate: float = 0.05
    weight_averaging: float = 0.0
    select: Literal["validation", "last"] = "validation"
    feature_layer: str | None = None
    log_every: int = 50

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, epoch_steps=self.epoch_steps, log_every=self.log_every)
        require_positive(batch_size=self.batch_size, learning_rate=self.learning_rate, decay=self.decay)
        if self.clip_norm is not None:
            require_positive(clip_norm=self.clip_norm)
        if not all(0 <= share < 1 for share in (self.weight_averaging, *self.adam_betas)):
            raise InputError("weight_averaging and adam_betas must be in [0, 1)")
        if self.data_noise < 0:
            raise InputError(f"data_noise must not be negative, but is {self.data_noise}")

    def metrics(self, setup: Setup) -> dict[str, Metric]:
        training = {"gradient_ratio": Metric(), "selected_step": Metric(unit="steps")}
        return setup.evaluation.metrics() | training

    def check(self, setup: Setup) -> Checked:
        if self.batch_size > len(setup.data.train):
            raise InputError(
                f"experiment.batch_size is more than the {len(setup.data.train)} training images"
            )
        learner = ContrastiveLearner(self, setup).to(setup.device)
        images = to_pixels(setup.data.train[:2]).to(setup.device)
        learner.try_parts(images)
        describe = getattr(learner.sampler, "backend_for", lambda *_: "torch")
        return Checked(describe(learner.energy, images), setup.evaluation.check(setup))

    def fit(self, setup: Setup, driver: Driver) -> State:
        learner = ContrastiveLearner(self, setup)
        driver.train(learner)
        return {
            "energy": learner.selected.state_dict(),
            "buffer": to_bytes(learner.buffer.newest(self.buffer_size).clamp(-1, 1)),
            "selected_step": int(learner.selected_step),
            "gradient_ratio": statistics.median(learner.reported("gradient_ratio")),
        }

    def evaluate(self, setup: Setup, model: State) -> Scores:
        energy = build_energy(setup)
        energy.load_state_dict(model["energy"])
        with torch.no_grad():
            energy = energy.to(setup.device).eval()
            scores = setup.evaluation.score(setup, energy, model["buffer"], self.feature_layer)
        scores.metrics |= {name: model[name] for name in ("gradient_ratio", "selected_step")}
        return scores
