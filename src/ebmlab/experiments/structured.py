"""Define the base class of Blondel et al.'s experiments, which search a grid and refit within each run."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ebmlab.errors import InputError
from ebmlab.experiments.base import Experiment, logged
from ebmlab.fenchel_young import StructuredEnergy
from ebmlab.learners.grid import Grid, GridSearch
from ebmlab.store.records import CurveRow
from ebmlab.training.checkpoints import State
from ebmlab.training.steps import Data

SEARCH_KINDS = {"loss": ("structured loss",), "regulariser": ("regulariser",)}


class TrainingRows(Protocol):
    """Describes what the grid search needs from a data set."""

    @property
    def x_train(self) -> NDArray[Any]: ...

    @property
    def y_train(self) -> NDArray[Any]: ...


Dataset = TypeVar("Dataset", bound=TrainingRows)


@dataclass(eq=False, repr=False, kw_only=True)
class Structured(Experiment[Dataset]):
    """Trains a structured energy, with the learning rate and the L2 penalty chosen by a grid search.

    The first half of the steps trains every setting of the grid at once, and validation picks one. The
    second half fits that one on all training rows. configs/module/multilabel.yaml explains each setting.
    """

    may_stop_early: ClassVar = False
    takes_optimizer: ClassVar = False

    learning_rates: tuple[float, ...]
    l2_penalties: tuple[float, ...]
    steps: int
    batch_size: int = 64
    decay: bool = True
    hidden: int | Literal["auto"] | None = None  # Only the energies' YAML files read this.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.energy: StructuredEnergy = self.build_energy(**self.sizes)
        self.unconverged_steps: Tensor = nn.Buffer(torch.tensor(0))

    @classmethod
    def sizes_of(cls, dataset: Dataset) -> dict[str, Any]:
        return {"features": dataset.x_train.shape[1], "outputs": dataset.y_train.shape[1]}

    def grid(self) -> Grid:
        """Return the settings to search."""
        return Grid(self.learning_rates, self.l2_penalties, self.steps, self.batch_size, self.decay)

    def search_on(
        self, dataset: Dataset, grid: Grid, validation: tuple[Tensor, Tensor] | None = None
    ) -> Data:
        """Set up the search, and return its batches. Without `validation`, it holds out training rows."""
        if not isinstance(self.energy, StructuredEnergy):
            found = type(self.energy).__name__
            raise InputError(f"the energy must subclass StructuredEnergy, and {found} does not")
        self.search = GridSearch(
            self.energy,
            self.build("loss"),
            torch.from_numpy(dataset.x_train),
            torch.from_numpy(dataset.y_train),
            grid,
            seed=self.seed,
            validation=validation,
            beta=self.beta,  # The search adds β * regulariser(features) to the loss.
            regulariser=self.build("regulariser", dataset_size=len(dataset.y_train)),
        )
        # The search holds the validation rows, so Lightning needs only a placeholder batch.
        return Data(self.search.steps, self.search.batch, ["the held-out rows"])

    def training_step(self, batch: Sequence[Tensor], step: int) -> Tensor:
        unconverged_before = self.energy.argmax.unconverged_calls
        loss, diagnosis = self.search.loss(step, self.logs_at(step), batch)
        self.unconverged_steps += self.energy.argmax.unconverged_calls > unconverged_before
        if diagnosis:
            self.log_dict({"loss": loss, **diagnosis})
        return loss

    def validation_steps(self) -> list[int]:
        return [self.steps] if self.total_steps > self.steps else []

    def validation_step(self, _: object) -> None:
        if self.trainer.fit_loop.batch_idx + 1 == self.search.search_steps:
            self.log("validation_error", self.search.validate().min(), logger=False, batch_size=1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.search.optimiser()

    @property
    def total_steps(self) -> int:
        return self.search.steps if hasattr(self, "search") else 0

    def kept_parameters(self) -> Iterable[Tensor]:
        """Leave out the grid's copies. One of them may diverge, and then it simply is not chosen."""
        return self.energy.parameters()

    def refusals(self) -> dict[str, str]:
        own_adam = "the grid has its own Adam, with a rate for each setting: see experiment.learning_rates"
        return {
            "optimizer": own_adam,
            "scheduler": own_adam,
            "trainer.gradient_clip_val": "one norm over all settings of the grid would tie them together",
            "trainer.precision": "the argmax is solved to a tolerance that half precision cannot reach",
        }

    def check(self, data: Data) -> str:
        return "torch"  # The constructor of `GridSearch` has already tried each part.

    def validation_errors(self) -> Tensor:
        """Return the validation error of each setting, after training."""
        return self.search.held_out_errors()

    def model(self, curves: Sequence[CurveRow]) -> State:
        learning_rate, l2 = self.search.best
        return {
            "energy": self.energy.state_dict(),
            "validation_errors": self.validation_errors(),
            "metrics": {
                "learning_rate": learning_rate,
                "l2": l2,
                "diversity": logged(curves, "diversity")[-1],
                "gradient_ratio": statistics.median(logged(curves, "gradient_ratio")),
                "unconverged_steps": 100 * int(self.unconverged_steps) / self.steps,
            },
        }
