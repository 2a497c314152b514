"""Scoring a model of a table's rows by its likelihood, its outliers and its samples."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import cross_val_score

from ebmlab.data.table_coding import encode
from ebmlab.data.tabular import TabularData
from ebmlab.experiments.tabular import Tabular
from ebmlab.learners.ensemble import require_counts
from ebmlab.scoring import DENSITY_ARGUMENTS, PERCENT, Examples, Scores, Scoring
from ebmlab.store.records import Metric
from ebmlab.tabular.predictor import TablePredictor

MIN_CLASSIFIED_ROWS = 50  # With fewer real rows, the classifier's trees could hardly split.
CLASSIFIER_FOLDS = 3
CLASSIFIER_ROUNDS = 50


@dataclass(frozen=True)
class TabularScoring(Scoring[Tabular, TabularData]):
    """Measures how well known outliers are found, how likely normal rows are, and how real samples look.

    Attributes:
        samples: How many rows to draw. The classifier gets no more of them than there are normal test rows.
        seed: The seed of those draws. By default it is the run's.
    """

    model_class: ClassVar = "ebmlab.inference.tabular.TabularModel"
    metric_arguments: ClassVar = (*DENSITY_ARGUMENTS, "y_true")
    sample_settings: ClassVar = ("samples", "seed")

    samples: int = 2000
    seed: int | None = None

    def __post_init__(self) -> None:
        require_counts(samples=self.samples)

    def metrics(self, module: Tabular, data: TabularData) -> dict[str, Metric]:
        metrics: dict[str, Metric] = {}
        if data.y_test.any():
            metrics |= dict.fromkeys(("auroc", "average_precision"), PERCENT)
        if not module.is_baseline:
            metrics["nll"] = Metric(unit="nats", better="lower")
        classified = min(self.samples, (data.y_test == 0).sum())
        if hasattr(module.energy, "sample") and classified >= MIN_CLASSIFIED_ROWS:
            metrics["sample_detection"] = Metric(unit="%", better="lower")
        metrics["flagged"] = Metric(unit="%")
        if not module.is_baseline:
            metrics |= dict.fromkeys(("selected_step", "diversity", "gradient_ratio"), Metric())
        return metrics

    def seed_of(self, module: Tabular) -> int:
        """Return the seed of the draws."""
        return module.seed if self.seed is None else self.seed

    def examples(self, module: Tabular, data: TabularData, split: str) -> Examples:
        return Examples(data.x_train, data.x_test, data.y_test)

    def score(self, module: Tabular, data: TabularData, cache_dir: Path) -> Scores:
        predictor = TablePredictor(module.energy, data.preprocessing)
        wanted = self.metrics(module, data)
        is_normal = data.y_test == 0
        row_scores = predictor.scores(data.x_test)
        flagged = 100 * float(np.mean(row_scores[is_normal] < predictor.offset))
        scores = Scores({"flagged": flagged} | module.trained["metrics"])
        if "auroc" in wanted:
            scores.metrics["auroc"] = 100 * float(roc_auc_score(data.y_test, -row_scores))
            scores.per_example["auroc"] = 100 * auroc_by_row(~is_normal, -row_scores)
            scores.metrics["average_precision"] = 100 * float(
                average_precision_score(data.y_test, -row_scores)
            )
        if "nll" in wanted:
            scores.per_example["nll"] = -predictor.log_density(data.x_test[is_normal])
            scores.metrics["nll"] = float(scores.per_example["nll"].mean())
        if "sample_detection" in wanted:
            real = data.x_test[is_normal][: self.samples]
            drawn = encode(predictor.sample(len(real), self.seed_of(module)), data.preprocessing)
            scores.metrics["sample_detection"] = sample_detection(real, drawn)
        scores.metrics = {name: scores.metrics[name] for name in wanted}  # The main metric is shown first.
        if module.split == "validation":
            scores.caveats.append("validation rows")
        return scores


def auroc_by_row(is_outlier: NDArray[np.bool_], scores: NDArray) -> NDArray[np.float64]:
    """Return a value for each row, whose mean is the AUROC, with the standard error of DeLong et al.

    Scores are higher for outliers. Reports use these values for intervals that cover the sampling of rows.
    """
    ranks = rankdata(scores)
    values = np.empty(len(scores))
    for group in (is_outlier, ~is_outlier):
        # This is the share of the other group that lies below each row.
        below = (ranks[group] - rankdata(scores[group])) / (~group).sum()
        correct = np.where(is_outlier[group], below, 1 - below)
        values[group] = correct.mean() + (correct - correct.mean()) / group.mean()
    return values


def sample_detection(real: NDArray, drawn: NDArray) -> float:
    """Return the cross-validated AUROC, in percent, of boosted trees that tell samples from real rows.

    Both arrays have shape `(rows, columns)`. Samples are complete, so they first lose the cells that the real
    rows lack.
    """
    x = np.concatenate([real, np.where(np.isnan(real), np.nan, drawn)])
    # scikit-learn cannot bin a column that has no value in a fold, so missing cells get a value of their own.
    x = np.nan_to_num(x, nan=float(np.finfo(np.float32).min))
    is_drawn = np.repeat([0, 1], len(real))
    classifier = HistGradientBoostingClassifier(max_iter=CLASSIFIER_ROUNDS, random_state=0)
    return 100 * float(
        cross_val_score(classifier, x, is_drawn, cv=CLASSIFIER_FOLDS, scoring="roc_auc").mean()
    )
