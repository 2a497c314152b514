"""Multilabel classification, by a structured energy or by a baseline."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch

from ebmlab.errors import InputError
from ebmlab.experiments.contract import Checked, Driver, Scores, Setup, State
from ebmlab.experiments.structured.search import SEARCH_METRICS, GridExperiment, predict
from ebmlab.fenchel_young import FenchelYoungLoss
from ebmlab.metrics.multilabel import multilabel_scores, row_accuracy
from ebmlab.records import Metric

SCORES = ("accuracy", "micro_f1", "macro_f1", "subset_accuracy")


@dataclass(frozen=True, kw_only=True)
class Multilabel(GridExperiment):
    revision: ClassVar = 1
    parts: ClassVar = {
        "data": ("multilabel data",),
        "energy": ("structured energy", "multilabel baseline"),
        "loss": ("structured loss",),
        "regulariser": ("regulariser",),
    }
    select_by: ClassVar[Literal["accuracy"]] = "accuracy"

    validation_fraction: float = 0.25

    def validation(self, setup: Setup) -> float:
        return self.validation_fraction

    def metrics(self, setup: Setup) -> dict[str, Metric]:
        scores = dict.fromkeys(SCORES, Metric(unit="%", better="higher"))
        return scores if self._baseline(setup) else scores | SEARCH_METRICS

    def check(self, setup: Setup) -> Checked:
        if not (baseline := self._baseline(setup)):
            self.build_search(setup)
            return Checked()
        if setup.beta or setup.build("loss") != FenchelYoungLoss():
            raise InputError(f"{type(baseline).__name__} has no loss and no beta, so yours would be ignored")
        return Checked("scikit-learn")

    def fit(self, setup: Setup, driver: Driver) -> State:
        if not (baseline := self._baseline(setup)):
            return super().fit(setup, driver)
        # A forest is no set of tensors, and is quick to grow again: keep only what it predicts.
        predictor = baseline.fit(setup.data.x_train, setup.data.y_train, setup.seed)
        return {"test_predictions": torch.as_tensor(predictor(setup.data.x_test)).bool(), "metrics": {}}

    def evaluate(self, setup: Setup, model: State) -> Scores:
        data = setup.data
        if "test_predictions" in model:
            labels = model["test_predictions"].numpy()
        else:
            labels = predict(self.trained_energy(setup, model), data.x_test, setup.device) > 0.5
        scores = Scores(multilabel_scores(data.y_test, labels) | model["metrics"])
        scores.per_example["accuracy"] = row_accuracy(data.y_test, labels)
        if data.dropped_train or data.dropped_test:
            scores.notes.append(
                f"{data.name}: {data.dropped_train} training and {data.dropped_test} test rows with no label "
                f"were dropped, leaving {len(data.y_train)} and {len(data.y_test)}."
            )
        return scores

    def _baseline(self, setup: Setup) -> Any:
        option = self.build_energy(setup)
        return option if getattr(option, "kind", None) == "multilabel baseline" else None
