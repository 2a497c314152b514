"""The base class of the experiments that share `EnsembleTraining` with a scikit-learn estimator."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, Self, TypeVar

from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor

from ebmlab.diversity import apply_regulariser
from ebmlab.errors import InputError
from ebmlab.experiments.base import Experiment, logged
from ebmlab.learners.ensemble import Ensemble, EnsembleTraining, TrainingSettings
from ebmlab.store.records import CurveRow
from ebmlab.training.checkpoints import State
from ebmlab.training.steps import Data, RateSchedule


class Table(Protocol):
    """These are the methods that the experiment's data must have."""

    def for_tuning(self) -> Self: ...

    def tensors(self, split: str) -> Sequence[Tensor]: ...


Dataset = TypeVar("Dataset", bound=Table)


@dataclass(eq=False, repr=False, kw_only=True)
class EnsembleExperiment(Experiment[Dataset]):
    """Trains an ensemble on a table with its estimator's loop, or fits a baseline to the same rows.

    A baseline has `fit(train, validation, seed)`. It is fitted within a single step, so that a run times it
    as it times a network.

    Attributes:
        network_class: The class that the energy must have, unless it is a baseline.
        baseline_class: The class of the baselines.
        baseline_backend: The library that fits them.
    """

    network_class: ClassVar[type[Ensemble]]
    baseline_class: ClassVar[type]
    baseline_backend: ClassVar[str]
    takes_optimizer: ClassVar = False

    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    split: Literal["test", "validation"] = "test"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settings = TrainingSettings(self.steps, self.batch_size, self.learning_rate, self.weight_decay)
        self.energy: Any = self.build_energy(**self.sizes)
        if not isinstance(self.energy, self.network_class | self.baseline_class):
            wanted = f"{self.network_class.__module__}.{self.network_class.__name__}"
            raise InputError(f"the energy must subclass {wanted}, and {type(self.energy).__name__} does not")

    @property
    def is_baseline(self) -> bool:
        return isinstance(self.energy, self.baseline_class)

    @property
    def total_steps(self) -> int:
        return 1 if self.is_baseline else self.steps

    def in_data_units(self, loss: float) -> float:
        """Convert the NLL of the standardised validation rows to the units of `self.dataset`."""
        raise NotImplementedError

    def start_from(self, model: State) -> None:
        if self.is_baseline:
            raise InputError("a baseline has no weights to start from")
        super().start_from(model)

    def splits(self, dataset: Dataset) -> Dataset:
        return dataset.for_tuning() if self.split == "validation" else dataset

    def datamodule(self, dataset: Dataset, needed: Mapping[str, State]) -> Data:
        self.dataset = dataset
        if self.is_baseline:
            return Data(1, lambda step: step)
        train = dataset.tensors("train")
        self.loop = EnsembleTraining(
            self.energy,
            train,
            dataset.tensors("validation"),
            self.settings,
            self.seed,
            self.beta,  # The loop adds β * regulariser(features) to the loss.
            self.build("regulariser", dataset_size=len(train[0])),
        ).to(self.device)
        # The loop holds the validation rows, so Lightning needs only a placeholder batch.
        return Data(self.steps, self.loop.batch, ["the held-out rows"])

    def check(self, data: Data) -> str:
        if self.is_baseline:
            return self.baseline_backend
        _, features = self.loop.model.losses(*data.batch(0))
        apply_regulariser(self.loop.regulariser, features)
        return "torch"

    def refusals(self) -> dict[str, str]:
        own_optimiser = (
            "it shares its AdamW with its estimator: see experiment.learning_rate and weight_decay"
        )
        refusals = {
            "optimizer": own_optimiser,
            "scheduler": own_optimiser,
            "trainer.precision": "half precision is too coarse for the location of a narrow density",
        }
        if self.is_baseline:
            refusals |= dict.fromkeys(("beta", "trainer.gradient_clip_val"), "a baseline trains no network")
        return refusals

    def configure_optimizers(self) -> OptimizerLRScheduler:
        if self.is_baseline:
            return None
        optimiser = self.loop.optimiser()
        scheduler = RateSchedule(optimiser, self.settings.rate_at)
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def training_step(self, batch: Sequence[Tensor], step: int) -> Tensor | None:
        if self.is_baseline:
            self.energy.fit(self.dataset.tensors("train"), self.dataset.tensors("validation"), self.seed)
            return None
        loss, diagnosis = self.loop.loss(batch, self.logs_at(step))
        if diagnosis:
            self.log_dict(diagnosis)
        return loss

    def validation_steps(self) -> set[int]:
        return set() if self.is_baseline else self.settings.validation_steps()

    def validation_step(self, _: object) -> None:
        loss = self.loop.validate(self.trainer.fit_loop.batch_idx + 1)
        self.log("validation_nll", self.in_data_units(loss), batch_size=1)

    def model(self, curves: Sequence[CurveRow]) -> State:
        if self.is_baseline:
            return {"energy": self.energy.state_dict(), "metrics": {}}
        if not self.loop.best_step:  # A callback stopped training before the first validation.
            self.loop.validate(self.trainer.global_step)
        return {
            "energy": self.loop.best.state_dict(),
            "metrics": {
                "selected_step": int(self.loop.best_step),
                "diversity": logged(curves, "diversity")[-1],
                "gradient_ratio": statistics.median(logged(curves, "gradient_ratio")),
            },
        }
