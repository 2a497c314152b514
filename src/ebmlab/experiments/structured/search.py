"""What the structured experiments share: the grid's settings, and training it under the driver."""

import statistics
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.errors import InputError, require_positive
from ebmlab.experiments.contract import Driver, Experiment, Setup, State
from ebmlab.experiments.learner import Learner
from ebmlab.fenchel_young import StructuredEnergy
from ebmlab.learners import Grid, GridSearch
from ebmlab.randomness import seeded
from ebmlab.records import Metric

PREDICTION_ROWS = 256
SEARCH_METRICS = {
    "learning_rate": Metric(),
    "l2": Metric(),
    "diversity": Metric(),
    "gradient_ratio": Metric(),
    "unconverged_steps": Metric(unit="%"),
}


class SearchLearner(Learner):
    unconverged_steps: Tensor

    def __init__(self, search: GridSearch, log_every: int) -> None:
        super().__init__(search.steps, log_every)
        self.search = search
        self.register_buffer("unconverged_steps", torch.tensor(0))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.search.optimiser()

    def training_step(self, step: int) -> Tensor:
        argmax = self.search.model.argmax
        misses = argmax.unconverged_calls
        loss, diagnosis = self.search.loss(step, diagnose=self.logs_at(step))
        self.unconverged_steps += argmax.unconverged_calls > misses
        if diagnosis:
            self.report(step, loss=loss.item(), **diagnosis)
        return loss

    def weights_are_finite(self) -> bool:
        # A wild setting of the grid may blow up; it then loses the selection.
        return all(parameter.isfinite().all() for parameter in self.search.model.parameters())


@dataclass(frozen=True, kw_only=True)
class GridExperiment(Experiment):
    """configs/experiment/multilabel.yaml explains each setting."""

    select_by: ClassVar[Literal["accuracy", "squared_error"]]

    learning_rates: tuple[float, ...]
    l2_penalties: tuple[float, ...]
    steps: int
    batch_size: int = 64
    decay: bool = True
    log_every: int = 50

    def __post_init__(self) -> None:
        require_positive(log_every=self.log_every)

    @abstractmethod
    def validation(self, setup: Setup) -> float | tuple[Tensor, Tensor]:
        """The share of the training rows to choose settings on, or separate rows for that."""

    def build_energy(self, setup: Setup) -> StructuredEnergy:
        with seeded(setup.seed, "initialisation"):
            sizes = {"features": setup.data.x_train.shape[1], "outputs": setup.data.y_train.shape[1]}
            return setup.build("energy", **sizes)

    def build_search(self, setup: Setup) -> GridSearch:
        energy, held_out = self.build_energy(setup), self.validation(setup)
        if not isinstance(energy, StructuredEnergy):
            raise InputError(
                f"the energy must subclass StructuredEnergy, and {type(energy).__name__} does not"
            )
        x, y = torch.from_numpy(setup.data.x_train), torch.from_numpy(setup.data.y_train)
        grid = Grid(self.learning_rates, self.l2_penalties, self.steps, self.batch_size, self.decay)
        share, validation = (
            (grid.validation_fraction, held_out) if isinstance(held_out, tuple) else (held_out, None)
        )
        return GridSearch(
            energy,
            setup.build("loss"),
            x,
            y,
            replace(grid, select_by=self.select_by, validation_fraction=share),
            seed=setup.seed,
            validation=validation,
            beta=setup.beta,
            regulariser=setup.build("regulariser", dataset_size=len(y)),
        )

    def fit(self, setup: Setup, driver: Driver) -> State:
        learner = SearchLearner(self.build_search(setup), self.log_every)
        driver.train(learner)
        search = learner.search
        return {
            "energy": search.model.state_dict(),
            "validation_errors": search.validation_errors,
            "metrics": {
                "learning_rate": search.best[0],
                "l2": search.best[1],
                "diversity": learner.reported("diversity")[-1],
                "gradient_ratio": statistics.median(learner.reported("gradient_ratio")),
                "unconverged_steps": 100 * int(learner.unconverged_steps) / self.steps,
            },
        }

    def trained_energy(self, setup: Setup, model: State) -> StructuredEnergy:
        energy = self.build_energy(setup)
        energy.load_state_dict(model["energy"])
        return energy.to(setup.device).eval()


def predict(energy: StructuredEnergy, x: NDArray[np.float32], device: torch.device) -> NDArray[np.float32]:
    batches = torch.from_numpy(x).split(PREDICTION_ROWS)
    return torch.cat([energy.predict(batch.to(device)).cpu() for batch in batches]).numpy()
