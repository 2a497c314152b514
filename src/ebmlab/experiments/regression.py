"""Regression with an energy E(x, y) that is normalised exactly over y."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor

from ebmlab.data.regression import RegressionData
from ebmlab.diversity import apply_regulariser
from ebmlab.errors import InputError
from ebmlab.experiments.base import Experiment, logged
from ebmlab.learners.ensemble import EnsembleTraining, TrainingSettings
from ebmlab.regression.boosting import NgboostBaseline
from ebmlab.regression.energy import RegressionEnergy
from ebmlab.store.records import CurveRow
from ebmlab.training.checkpoints import State
from ebmlab.training.steps import Data, RateSchedule


@dataclass(eq=False, repr=False, kw_only=True)
class Regression(Experiment[RegressionData]):
    """Learns p(y | x) with the loop of `EnergyRegressor`. configs/module/regression.yaml has the settings.

    The NGBoost baseline is fitted within a single step, so that a run times it as it times a network.
    """

    kinds: ClassVar = {
        "data": ("regression data",),
        "energy": ("regression energy", "regression baseline"),
        "regulariser": ("regulariser",),
    }
    scoring: ClassVar = "ebmlab.scoring.regression.RegressionScoring"
    takes_optimizer: ClassVar = False

    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    split: Literal["test", "validation"] = "test"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.settings = TrainingSettings(self.steps, self.batch_size, self.learning_rate, self.weight_decay)
        self.energy: RegressionEnergy | NgboostBaseline = self.build_energy(**self.sizes)
        if not isinstance(self.energy, RegressionEnergy | NgboostBaseline):
            found = type(self.energy).__name__
            raise InputError(
                f"the energy must subclass ebmlab.regression.RegressionEnergy, and {found} does not"
            )

    @property
    def is_baseline(self) -> bool:
        return isinstance(self.energy, NgboostBaseline)

    @property
    def total_steps(self) -> int:
        return 1 if self.is_baseline else self.steps

    @classmethod
    def sizes_of(cls, dataset: RegressionData) -> dict[str, Any]:
        return {"features": dataset.x_train.shape[1]}

    def start_from(self, model: State) -> None:
        if self.is_baseline:
            raise InputError("NGBoost has no weights to start from")
        super().start_from(model)

    def splits(self, dataset: RegressionData) -> RegressionData:
        return dataset.for_tuning() if self.split == "validation" else dataset

    def datamodule(self, dataset: RegressionData, needed: Mapping[str, State]) -> Data:
        self.dataset = dataset
        if isinstance(self.energy, NgboostBaseline):
            self.energy.require_package()
            return Data(1, lambda step: step)
        self.loop = EnsembleTraining(
            self.energy,
            dataset.tensors("train"),
            dataset.tensors("validation"),
            self.settings,
            self.seed,
            self.beta,  # The loop adds β * regulariser(features) to the loss.
            self.build("regulariser", dataset_size=len(dataset.y_train)),
        ).to(self.device)
        # The loop holds the validation rows, so Lightning needs only a placeholder batch.
        return Data(self.steps, self.loop.batch, ["the held-out rows"])

    def check(self, data: Data) -> str:
        if self.is_baseline:
            return "ngboost"
        _, features = self.loop.model.losses(*data.batch(0))
        apply_regulariser(self.loop.regulariser, features)
        return "torch"

    def refusals(self) -> dict[str, str]:
        own_optimiser = (
            "it shares its AdamW with EnergyRegressor: see experiment.learning_rate and weight_decay"
        )
        refusals = {
            "optimizer": own_optimiser,
            "scheduler": own_optimiser,
            "trainer.precision": "half precision is too coarse for the location of a narrow density",
        }
        if self.is_baseline:
            refusals |= dict.fromkeys(("beta", "trainer.gradient_clip_val"), "NGBoost trains no network")
        return refusals

    def configure_optimizers(self) -> OptimizerLRScheduler:
        if self.is_baseline:
            return None
        optimiser = self.loop.optimiser()
        scheduler = RateSchedule(optimiser, self.settings.rate_at)
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def training_step(self, batch: Sequence[Tensor], step: int) -> Tensor | None:
        if isinstance(self.energy, NgboostBaseline):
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
        self.log("validation_nll", loss + math.log(self.dataset.preprocessing["target_scale"]), batch_size=1)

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
