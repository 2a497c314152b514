"""Scoring the density that a regression model predicts for each test row."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from ebmlab.data.branching_curve import BranchingCurveData
from ebmlab.data.regression import RegressionData
from ebmlab.experiments.regression import Regression
from ebmlab.files.preprocessing import rescale
from ebmlab.regression.predictor import DensityPredictor
from ebmlab.scoring import LOWER, PREDICTOR_ARGUMENTS, Examples, Scores, Scoring
from ebmlab.store.records import Metric

INTERVAL = (0.05, 0.95)
NATS = Metric(unit="nats", better="lower")


@dataclass(frozen=True)
class RegressionScoring(Scoring[Regression, RegressionData]):
    """Measures the likelihood, the error of the mean, and the central 90% intervals."""

    model_class: ClassVar = "ebmlab.inference.regression.RegressionModel"
    metric_arguments: ClassVar = PREDICTOR_ARGUMENTS

    def metrics(self, module: Regression, data: RegressionData) -> dict[str, Metric]:
        metrics = {"nll": NATS, "rmse": LOWER, "coverage_90": Metric(unit="%"), "interval_width_90": Metric()}
        if isinstance(data, BranchingCurveData):
            metrics["kl_divergence"] = NATS
        if not module.is_baseline:
            metrics |= dict.fromkeys(("selected_step", "diversity", "gradient_ratio"), Metric())
        return metrics

    def examples(self, module: Regression, data: RegressionData, split: str) -> Examples:
        return Examples(data.x_train, data.x_test, data.y_test)

    def score(self, module: Regression, data: RegressionData, cache_dir: Path) -> Scores:
        predictor = DensityPredictor(module.energy, data.preprocessing)
        x = data.x_test
        y = data.y_test
        nll = -predictor.log_density(x, y)
        low, high = predictor.quantiles(x, INTERVAL).T
        covered = 100.0 * ((low <= y) & (y <= high))
        error_norm = math.hypot(*(predictor.mean(x) - y))  # A huge error's square may overflow.
        metrics = {
            "nll": float(nll.mean()),
            "rmse": error_norm / math.sqrt(len(y)),
            "coverage_90": float(covered.mean()),
            "interval_width_90": float(np.mean(high - low)),
        }
        if isinstance(data, BranchingCurveData):
            metrics["kl_divergence"] = data.kl_divergence(
                lambda x, y: predictor.log_density(rescale(x.copy(), data.preprocessing), y)
            )
        scores = Scores(metrics | module.trained["metrics"], per_example={"nll": nll})
        if module.split == "validation":
            scores.caveats.append("validation rows")
        if data.dropped:
            scores.notes.append(f"{data.name}: {data.dropped:,} rows without a target were left out.")
        return scores
