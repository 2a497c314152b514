"""Regression with an energy E(x, y) that is normalised exactly over y."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from ebmlab.data.regression import RegressionData
from ebmlab.experiments.ensemble import EnsembleExperiment
from ebmlab.regression.boosting import NgboostBaseline
from ebmlab.regression.energy import RegressionEnergy
from ebmlab.training.checkpoints import State
from ebmlab.training.steps import Data


@dataclass(eq=False, repr=False, kw_only=True)
class Regression(EnsembleExperiment[RegressionData]):
    """Learns p(y | x) with the loop of `EnergyRegressor`. configs/module/regression.yaml has the settings."""

    kinds: ClassVar = {
        "data": ("regression data",),
        "energy": ("regression energy", "regression baseline"),
        "regulariser": ("regulariser",),
    }
    scoring: ClassVar = "ebmlab.scoring.regression.RegressionScoring"
    network_class: ClassVar = RegressionEnergy
    baseline_class: ClassVar = NgboostBaseline
    baseline_backend: ClassVar = "ngboost"

    @classmethod
    def sizes_of(cls, dataset: RegressionData) -> dict[str, Any]:
        return {"features": dataset.x_train.shape[1]}

    def datamodule(self, dataset: RegressionData, needed: Mapping[str, State]) -> Data:
        if self.is_baseline:
            self.energy.require_package()
        return super().datamodule(dataset, needed)

    def in_data_units(self, loss: float) -> float:
        return loss + math.log(self.dataset.preprocessing["target_scale"])
