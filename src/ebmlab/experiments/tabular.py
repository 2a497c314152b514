"""An energy for the rows of a table, which finds outliers and draws new rows."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ebmlab.data.table_coding import category_counts, log_scales
from ebmlab.data.tabular import TabularData
from ebmlab.experiments.ensemble import EnsembleExperiment
from ebmlab.learners.ensemble import MAX_VALIDATION_ROWS
from ebmlab.tabular.baselines import TableBaseline
from ebmlab.tabular.energy import TableEnergy


@dataclass(eq=False, repr=False, kw_only=True)
class Tabular(EnsembleExperiment[TabularData]):
    """Learns p(x) with the loop of `EnergyDensity`. configs/module/tabular.yaml has the settings."""

    kinds: ClassVar = {
        "data": ("tabular data",),
        "energy": ("table energy", "table baseline"),
        "regulariser": ("regulariser",),
    }
    scoring: ClassVar = "ebmlab.scoring.tabular.TabularScoring"
    network_class: ClassVar = TableEnergy
    baseline_class: ClassVar = TableBaseline
    baseline_backend: ClassVar = "scikit-learn"

    @classmethod
    def sizes_of(cls, dataset: TabularData) -> dict[str, Any]:
        return {"categories": category_counts(dataset.preprocessing)}

    def in_data_units(self, loss: float) -> float:
        is_present = ~np.isnan(self.dataset.x_validation[:MAX_VALIDATION_ROWS])
        return loss + float(is_present.mean(0) @ log_scales(self.dataset.preprocessing))
