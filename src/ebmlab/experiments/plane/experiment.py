"""The settings of the 2-D experiment, and how its parts fit together."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ebmlab.data.points import BOX
from ebmlab.errors import InputError
from ebmlab.experiments.contract import Checked, Driver, Scores, Setup, State
from ebmlab.experiments.density import DENSITY_PARTS, DensityExperiment, DensityLearner
from ebmlab.experiments.plane.scoring import PlaneScoring
from ebmlab.randomness import batch_indices
from ebmlab.records import Metric


class PointsLearner(DensityLearner):
    def __init__(self, settings: DensityExperiment, setup: Setup) -> None:
        super().__init__(settings, setup, BOX, len(setup.data.train))

    def _real_batch(self, step: int) -> Tensor:
        rows = batch_indices(len(self.data.train), self.settings.batch_size, self.seed, step)
        return self.data.train[rows].to(self.device)


@dataclass(frozen=True, kw_only=True)
class PlaneDensity(DensityExperiment):
    """configs/experiment/swiss_roll.yaml has the protocol."""

    revision: ClassVar = 1
    parts: ClassVar = {"data": ("points",), **DENSITY_PARTS}
    evaluation_settings: ClassVar = PlaneScoring

    def metrics(self, setup: Setup) -> dict[str, Metric]:
        return setup.evaluation.metrics(setup) | {"gradient_ratio": Metric()}

    def check(self, setup: Setup) -> Checked:
        learner = PointsLearner(self, setup).to(setup.device)
        if (bounds := tuple(getattr(learner.sampler, "bounds", BOX))) != BOX:
            raise InputError(
                f"sampler.bounds is {list(bounds)}, but the points lie in {list(BOX)}. "
                "For Langevin on the plane, use sampler=sgld"
            )
        return Checked(learner.try_parts(setup.data.train[:2].to(setup.device)))

    def fit(self, setup: Setup, driver: Driver) -> State:
        learner = PointsLearner(self, setup)
        driver.train(learner)
        return learner.facts() | {"energy": learner.averaged.state_dict()}

    def evaluate(self, setup: Setup, model: State) -> Scores:
        energy = self.trained_energy(setup, model["energy"])
        return self.with_training_facts(setup.evaluation.score(setup, energy, self.feature_layer), model)
