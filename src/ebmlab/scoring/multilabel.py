"""Score a multilabel model's labels on test rows, or by cross-validation."""

from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from ebmlab.data.coupled_labels import CoupledData
from ebmlab.data.multilabel import MultilabelData
from ebmlab.errors import InputError
from ebmlab.experiments.multilabel import Multilabel
from ebmlab.fenchel_young import likeliest_labels
from ebmlab.metrics.multilabel import label_scores, multilabel_scores, row_accuracy
from ebmlab.randomness import stream_seed
from ebmlab.scoring import PERCENT, PREDICTOR_ARGUMENTS, Examples, Scores, Scoring
from ebmlab.scoring.structured import PREDICTION_ROWS, SEARCH_METRICS, predict, validation_error
from ebmlab.store.records import BY_FOLD, Metric

MAX_FOLDS = 100


@dataclass(frozen=True)
class MultilabelScoring(Scoring[Multilabel, MultilabelData]):
    """Measures accuracy and F1. configs/module/multilabel.yaml explains each setting."""

    model_class: ClassVar = "ebmlab.inference.multilabel.MultilabelModel"
    metric_arguments: ClassVar = (*PREDICTOR_ARGUMENTS, "y_score")

    folds: int | None = None
    mode: bool = False

    @property
    def trains_afresh(self) -> bool:
        return self.folds is not None

    def metrics(self, module: Multilabel, data: MultilabelData) -> dict[str, Metric]:
        metrics = dict.fromkeys(("accuracy", "micro_f1", "macro_f1", "subset_accuracy"), PERCENT)
        if self.mode:
            metrics["mode_subset_accuracy"] = PERCENT
        if isinstance(data, CoupledData):
            metrics |= dict.fromkeys(("bayes_accuracy", "bayes_subset_accuracy"), Metric(unit="%"))
        if self.folds:
            # The other metrics describe a single model, except for mAP, which a fold may lack.
            return metrics
        if data.y_test.any():
            metrics["mAP"] = PERCENT
        if not module.is_baseline:
            metrics |= {"validation_error": Metric(unit="%", better="lower")} | SEARCH_METRICS
        return metrics

    def check(self, module: Multilabel, data: MultilabelData) -> str:
        max_folds = min(MAX_FOLDS, (len(data.y_train) + len(data.y_test)) // 2)
        if self.folds is not None and not 2 <= self.folds <= max_folds:
            raise InputError(
                f"evaluation.folds must be from 2 to {max_folds} on {data.name}, not {self.folds}"
            )
        if self.mode and module.is_baseline:
            raise InputError(f"evaluation.mode needs an energy, and {type(module.energy).__name__} has none")
        if self.mode:
            _modes(module, data.x_test[:2])
        return ""

    def examples(self, module: Multilabel, data: MultilabelData, split: str) -> Examples:
        return Examples(data.x_train, data.x_test, data.y_test.astype(np.int64))

    def score(self, module: Multilabel, data: MultilabelData, cache_dir: Path) -> Scores:
        scores = self._cross_validated(module, data, self.folds) if self.folds else self._of_run(module, data)
        if module.split == "validation":
            scores.caveats.append("validation rows")
        if data.dropped_train or data.dropped_test:
            scores.notes.append(
                f"{data.name}: {data.dropped_train} training and {data.dropped_test} test rows with no label "
                f"were dropped, leaving {len(data.y_train)} and {len(data.y_test)}."
            )
        return scores

    def _of_run(self, module: Multilabel, data: MultilabelData) -> Scores:
        """Score the run's own model, over all labels and for each one."""
        probabilities = _probabilities(module, data)
        scores = self._of_labels(module, data, probabilities > 0.5)
        by_label = label_scores(data.y_test, probabilities)
        if probabilities.dtype == bool:
            del by_label["average_precision"]
        elif data.y_test.any():
            scores.metrics["mAP"] = float(np.nanmean(by_label["average_precision"]))
        scores.details = {
            name: {
                key: round(values[i].item(), 2) for key, values in by_label.items() if not np.isnan(values[i])
            }
            for i, name in enumerate(data.label_names)
        }
        scores.metrics |= validation_error(module, lambda share: 100 * share) | module.trained["metrics"]
        scores.notes += module.trained.get("notes", [])
        return scores

    def _cross_validated(self, module: Multilabel, data: MultilabelData, folds: int) -> Scores:
        """Average the scores of a new model for each fold."""
        by_fold: dict[str, list[float]] = {}
        has_f1 = []
        for number, fold in enumerate(data.folds(folds, module.seed)):
            fitted = module.fitted_afresh(fold, stream_seed(module.seed, "fold", number))
            labels = _probabilities(fitted, fold) > 0.5
            for name, value in self._of_labels(fitted, fold, labels).metrics.items():
                by_fold.setdefault(name, []).append(value)
            has_f1.append(bool(fold.y_test.any() or labels.any()))

        notes = [f"A seed's score is the mean of its own {folds}-fold cross-validation over all rows."]
        if any(has_f1) and not all(has_f1):
            for name in ("micro_f1", "macro_f1"):
                # The mean stands in for those folds, so that the others keep their places for pairing.
                mean = fmean(compress(by_fold[name], has_f1))
                by_fold[name] = np.where(has_f1, by_fold[name], mean).tolist()
            notes.append(
                "A fold in which no label is on or predicted has no F1, and is left out of its mean."
            )
        return Scores(
            {name: fmean(values) for name, values in by_fold.items()},
            notes=notes,
            caveats=["cross-validation"],
            details={BY_FOLD.format(name): values for name, values in by_fold.items()},
        )

    def _of_labels(self, module: Multilabel, data: MultilabelData, labels: NDArray[np.bool_]) -> Scores:
        """Compare predicted labels with those of the test rows."""
        truth = data.y_test
        scores = Scores(multilabel_scores(truth, labels))
        rows = {"accuracy": row_accuracy(truth, labels), "subset_accuracy": _matches(truth, labels)}
        if self.mode:
            rows["mode_subset_accuracy"] = _matches(truth, _modes(module, data.x_test))
            scores.metrics["mode_subset_accuracy"] = float(rows["mode_subset_accuracy"].mean())
        if isinstance(data, CoupledData):
            for_labels, for_sets = data.bayes_labels(data.x_test)
            scores.metrics["bayes_accuracy"] = float(row_accuracy(truth, for_labels).mean())
            scores.metrics["bayes_subset_accuracy"] = float(_matches(truth, for_sets).mean())
        scores.per_example = rows
        return scores


def _probabilities(module: Multilabel, data: MultilabelData) -> NDArray[Any]:
    """Predict the test rows. The result is boolean for a baseline that stored only its labels."""
    if not module.is_baseline:
        return predict(module, data.x_test)
    if "test_probabilities" in module.trained:
        return module.trained["test_probabilities"].numpy()
    return module.trained["test_predictions"].bool().numpy()


@torch.no_grad()
def _modes(module: Multilabel, x: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the likeliest label set of each row."""
    energy = module.energy
    batches = torch.from_numpy(x).split(PREDICTION_ROWS)
    modes = [likeliest_labels(energy.argmax, energy(batch.to(module.device))).cpu() for batch in batches]
    return torch.cat(modes).numpy()


def _matches(truth: NDArray[Any], labels: NDArray[Any]) -> NDArray[np.float64]:
    """Return 100 for each row whose labels are all right, and 0 for the others."""
    return 100.0 * (truth == labels).all(1)
