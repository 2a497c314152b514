"""Blondel et al.'s experiments: a structured energy, with a grid search and a refit inside each run."""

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


class Examples(Protocol):
    """What the grid search needs of a data set."""

    @property
    def x_train(self) -> NDArray[Any]: ...

    @property
    def y_train(self) -> NDArray[Any]: ...


Dataset = TypeVar("Dataset", bound=Examples)


@dataclass(eq=False, repr=False, kw_only=True)
class Structured(Experiment[Dataset]):
    """The first half of the steps trains every setting of the grid at once, and validation picks one.

    The second half fits that one on all rows. configs/module/multilabel.yaml explains each setting.
    """

    may_stop_early: ClassVar = False
    takes_optimizer: ClassVar = False

    learning_rates: tuple[float, ...]
    l2_penalties: tuple[float, ...]
    steps: int
    batch_size: int = 64
    decay: bool = True
    hidden: int | Literal["auto"] | None = None  # read by the YAML of the energies that have such a width

    def __post_init__(self) -> None:
        super().__post_init__()
        self.energy: StructuredEnergy = self.build_energy(**self.sizes)
        self.unconverged_steps: Tensor = nn.Buffer(torch.tensor(0))

    @classmethod
    def sizes_of(cls, dataset: Dataset) -> dict[str, Any]:
        return {"features": dataset.x_train.shape[1], "outputs": dataset.y_train.shape[1]}

    def search_on(self, dataset: Dataset, validation: tuple[Tensor, Tensor] | None, **selection: Any) -> Data:
        if not isinstance(self.energy, StructuredEnergy):
            found = type(self.energy).__name__
            raise InputError(f"the energy must subclass StructuredEnergy, and {found} does not")
        self.search = GridSearch(
            self.energy,
            self.build("loss"),
            torch.from_numpy(dataset.x_train),
            torch.from_numpy(dataset.y_train),
            Grid(
                self.learning_rates, self.l2_penalties, self.steps, self.batch_size, self.decay, **selection
            ),
            seed=self.seed,
            validation=validation,
            beta=self.beta,  # it returns loss + β * regulariser(features)
            regulariser=self.build("regulariser", dataset_size=len(dataset.y_train)),
        )
        return Data(self.search.steps, self.search.batch, ["the held-out rows"])

    def training_step(self, batch: Sequence[Tensor], step: int) -> Tensor:
        misses = self.energy.argmax.unconverged_calls
        loss, diagnosis = self.search.loss(step, self.logs_at(step), batch)
        self.unconverged_steps += self.energy.argmax.unconverged_calls > misses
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
        return self.energy.parameters()  # a wild setting of the grid may blow up, and then loses

    def refusals(self) -> dict[str, str]:
        own_adam = "the grid has its own Adam, with a rate for each setting: see experiment.learning_rates"
        return {
            "optimizer": own_adam,
            "scheduler": own_adam,
            "trainer.gradient_clip_val": "one norm over all settings of the grid would tie them together",
            "trainer.precision": "the argmax is solved to a tolerance that half precision cannot reach",
        }

    def check(self, data: Data) -> str:
        return "torch"  # `GridSearch` has tried each part

    def model(self, curves: Sequence[CurveRow]) -> State:
        return {
            "energy": self.energy.state_dict(),
            "validation_errors": self.search.held_out_errors(),
            "metrics": {
                "learning_rate": self.search.best[0],
                "l2": self.search.best[1],
                "diversity": logged(curves, "diversity")[-1],
                "gradient_ratio": statistics.median(logged(curves, "gradient_ratio")),
                "unconverged_steps": 100 * int(self.unconverged_steps) / self.steps,
            },
        }
