"""The settings of the generation experiment, and how its parts fit together."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np
import torch

from ebmlab.data.images import ImageSet, LabelledImages, to_bytes, to_pixels
from ebmlab.errors import InputError, require_positive
from ebmlab.experiments.contract import Checked, Driver, Scores, Setup, State
from ebmlab.experiments.density import DENSITY_PARTS, DensityExperiment
from ebmlab.experiments.generation.learner import ContrastiveLearner
from ebmlab.experiments.generation.scoring import Scoring
from ebmlab.records import Metric

MOST_SNAPSHOTS = 100


@dataclass(frozen=True, kw_only=True)
class Generation(DensityExperiment):
    """The defaults are the paper's protocol. configs/experiment/mnist.yaml explains each setting."""

    revision: ClassVar = 1
    parts: ClassVar = {"data": ("image data", "labelled images"), **DENSITY_PARTS}
    evaluation_settings: ClassVar = Scoring
    thorough: ClassVar = {"likelihood": True}
    sample_settings: ClassVar = ("samples", "steps", "step_size", "noise", "grad_clip", "seed")
    sample_defaults: ClassVar = {"samples": 64}

    decay: float = 0.97
    epoch_steps: int = 468
    data_noise: float = 0.005
    select: Literal["validation", "last"] = "validation"
    snapshots: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(epoch_steps=self.epoch_steps, decay=self.decay)
        if self.data_noise < 0:
            raise InputError(f"data_noise must not be negative, but is {self.data_noise}")
        if not 0 <= self.snapshots <= MOST_SNAPSHOTS:
            raise InputError(f"snapshots must be from 0 to {MOST_SNAPSHOTS}, not {self.snapshots}")

    def rate_at(self, step: int) -> float:
        return super().rate_at(step) * self.decay ** (step // self.epoch_steps)

    def metrics(self, setup: Setup) -> dict[str, Metric]:
        training = {"gradient_ratio": Metric(), "selected_step": Metric(unit="steps")}
        return setup.evaluation.metrics(setup) | training

    def check(self, setup: Setup) -> Checked:
        setup = _without_labels(setup)
        learner = ContrastiveLearner(self, setup).to(setup.device)
        backend = learner.try_parts(to_pixels(setup.data.train[:2]).to(setup.device))
        return Checked(backend, setup.evaluation.check(setup))

    def fit(self, setup: Setup, driver: Driver) -> State:
        learner = ContrastiveLearner(self, _without_labels(setup))
        driver.train(learner)
        return learner.facts() | {
            "energy": learner.selected.state_dict(),
            "buffer": to_bytes(learner.buffer.newest(self.buffer_size).clamp(-1, 1)),
            "selected_step": int(learner.selected_step),
        }

    def evaluate(self, setup: Setup, model: State) -> Scores:
        setup = _without_labels(setup)
        energy = self.trained_energy(setup, model["energy"])
        with torch.no_grad():
            scores = setup.evaluation.score(setup, energy, model["buffer"], self.feature_layer)
            if snapshots := model.get("snapshots"):
                energies = (self.trained_energy(setup, weights) for weights in snapshots.values())
                shares = {"share": np.array(list(snapshots)) / self.steps}
                scores.arrays["snapshots"] = shares | setup.evaluation.score_snapshots(setup, energies)
        scores.metrics["selected_step"] = model["selected_step"]
        return self.with_training_facts(scores, model)

    def sample(self, setup: Setup, model: State) -> Scores:
        # Only the images' shape matters here, and the buffer has it.
        setup = replace(setup, data=ImageSet("buffer", *[model["buffer"]] * 3))
        return setup.evaluation.sample(setup, self.trained_energy(setup, model["energy"]))


def _without_labels(setup: Setup) -> Setup:
    labelled = isinstance(setup.data, LabelledImages)
    return replace(setup, data=ImageSet.without_labels(setup.data)) if labelled else setup
