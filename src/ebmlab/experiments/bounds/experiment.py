"""The settings of the bounds experiment, and how its parts fit together."""

import statistics
from dataclasses import dataclass
from typing import ClassVar

from ebmlab.errors import InputError, require_positive
from ebmlab.experiments.bounds.learner import JointLearner, build_energy
from ebmlab.experiments.bounds.scoring import METRICS, Scoring
from ebmlab.experiments.contract import Checked, Driver, Experiment, Scores, Setup, State
from ebmlab.records import Metric


@dataclass(frozen=True, kw_only=True)
class Bounds(Experiment):
    """configs/experiment/bounds.yaml explains each setting."""

    revision: ClassVar = 1
    parts: ClassVar = {"data": ("joint data",), "energy": ("joint energy",), "regulariser": ("regulariser",)}
    evaluation_settings: ClassVar = Scoring

    steps: int = 4000
    batch_size: int = 128
    learning_rate: float = 0.05
    log_every: int = 50

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, learning_rate=self.learning_rate, log_every=self.log_every)
        if self.batch_size < 2:
            raise InputError(f"batch_size must be at least 2, not {self.batch_size}")

    def metrics(self, setup: Setup) -> dict[str, Metric]:
        return dict(METRICS)

    def check(self, setup: Setup) -> Checked:
        learner = JointLearner(self, setup).to(setup.device)
        if learner.energy.needs_labels and (setup.data.train[1].abs() != 1).any():
            raise InputError(
                f"{type(learner.energy).__name__} needs labels of -1 and 1, which the {setup.data.name} "
                "lacks. Use data=synthetic_classification."
            )
        learner.regulariser(learner.loss_and_features(0)[1])
        return Checked()

    def fit(self, setup: Setup, driver: Driver) -> State:
        learner = JointLearner(self, setup)
        driver.train(learner)
        ratio = statistics.median(learner.reported("gradient_ratio"))
        return {"energy": learner.energy.state_dict(), "gradient_ratio": ratio}

    def evaluate(self, setup: Setup, model: State) -> Scores:
        energy = build_energy(setup)
        energy.load_state_dict(model["energy"])
        scores = setup.evaluation.score(setup, energy.to(setup.device).eval())
        scores.metrics["gradient_ratio"] = model["gradient_ratio"]
        return scores
