"""Blondel et al.'s experiments: a structured energy, with a grid search and a refit inside each run."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self, TypeVar

import torch
from torch import Tensor, nn

from ebmlab.data.episodes import EpisodeData
from ebmlab.data.multilabel import MultilabelData
from ebmlab.errors import InputError
from ebmlab.experiments.base import Experiment, logged
from ebmlab.fenchel_young import FenchelYoungLoss, StructuredEnergy
from ebmlab.learners.grid import Grid, GridSearch
from ebmlab.learners.multilabel_baselines import Predictor
from ebmlab.store.records import CurveRow
from ebmlab.training.checkpoints import State
from ebmlab.training.steps import Data

Table = TypeVar("Table", MultilabelData, EpisodeData)
SEARCH_KINDS = {"loss": ("structured loss",), "regulariser": ("regulariser",)}


@dataclass(eq=False, repr=False, kw_only=True)
class Structured(Experiment[Table]):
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
    def sizes_of(cls, dataset: Table) -> dict[str, Any]:
        return {"features": dataset.x_train.shape[1], "outputs": dataset.y_train.shape[1]}

    def search_on(self, dataset: Table, validation: tuple[Tensor, Tensor] | None, **selection: Any) -> Data:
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


@dataclass(eq=False, repr=False, kw_only=True)
class Multilabel(Structured[MultilabelData]):
    """Multilabel classification. A scikit-learn baseline has no steps, and so needs no Trainer."""

    kinds: ClassVar = {
        "data": ("multilabel data",),
        "energy": ("structured energy", "multilabel baseline"),
        **SEARCH_KINDS,
    }
    scoring: ClassVar = "ebmlab.scoring.structured.MultilabelScoring"

    validation_fraction: float = 0.25
    split: Literal["test", "validation"] = "test"

    def examples(self, dataset: MultilabelData) -> MultilabelData:
        """The rows that it trains and is scored on."""
        return dataset.for_validation() if self.split == "validation" else dataset

    @property
    def is_baseline(self) -> bool:
        return getattr(self.energy, "kind", None) == "multilabel baseline"

    def datamodule(self, dataset: MultilabelData, needed: Mapping[str, State]) -> Data:
        dataset = self.examples(dataset)
        if not self.is_baseline:
            return self.search_on(dataset, None, validation_fraction=self.validation_fraction)
        if self.beta or self.build("loss") != FenchelYoungLoss():
            raise InputError(
                f"{type(self.energy).__name__} has no loss and no beta, so yours would be ignored"
            )
        self.dataset = dataset
        return Data(0, lambda step: step)

    def check(self, data: Data) -> str:
        return "scikit-learn" if self.is_baseline else "torch"

    def model(self, curves: Sequence[CurveRow]) -> State:
        if not self.is_baseline:
            return super().model(curves)
        predictor = self.energy.fit(self.dataset.x_train, self.dataset.y_train, self.seed)  # type: ignore[operator]
        if not isinstance(predictor, Predictor):  # a user's own may be any function
            return {"test_predictions": torch.as_tensor(predictor(self.dataset.x_test)).bool(), "metrics": {}}
        probabilities = torch.tensor(predictor.probabilities(self.dataset.x_test))
        return {
            "test_predictions": probabilities > 0.5,
            "metrics": {},
            "test_probabilities": probabilities,
            "predictor": {name: torch.tensor(array) for name, array in vars(predictor).items()},
        }

    def fitted_afresh(self, dataset: MultilabelData, seed: int) -> "Multilabel":
        """A new module with these settings, trained on other rows by the library's loop, with no Trainer."""
        module = replace(self, seed=seed, split="test").to(self.device)
        module.datamodule(dataset, {})
        if module.is_baseline:
            return module.load_model(module.model([]))
        module.search.fit()
        return module.eval()

    def start_from(self, model: State) -> None:
        if self.is_baseline:
            raise InputError(f"{type(self.energy).__name__} has no weights to start from")
        super().start_from(model)

    def load_model(self, model: State) -> Self:
        self.trained = model
        return self if self.is_baseline else super().load_model(model)


@dataclass(eq=False, repr=False, kw_only=True)
class Imitation(Structured[EpisodeData]):
    """Behaviour cloning, with actions in [0, 1]^k."""

    kinds: ClassVar = {"data": ("episode data",), "energy": ("structured energy",), **SEARCH_KINDS}
    scoring: ClassVar = "ebmlab.scoring.structured.ImitationScoring"

    def datamodule(self, dataset: EpisodeData, needed: Mapping[str, State]) -> Data:
        validation = torch.from_numpy(dataset.x_validation), torch.from_numpy(dataset.y_validation)
        return self.search_on(dataset, validation, select_by="squared_error")
