"""Predict labels with a trained multilabel classifier."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.files.tables.unlabelled import Rows
from ebmlab.inference.models import Columns, RowModel
from ebmlab.learners.multilabel_baselines import Predictor


class MultilabelModel(RowModel):
    """Predict a set of labels for each row, with a structured energy or a baseline."""

    predict_options: ClassVar = ("decimal", "scores")

    def __post_init__(self) -> None:
        if self.module.is_baseline and "fitted" not in self.module.trained:
            self.module.trained["fitted"] = self._fitted_baseline()

    @property
    def label_names(self) -> list[str]:
        """Return the name of each column of a prediction."""
        return self.preprocessing["labels"]

    def predict_proba(self, rows: Any) -> NDArray[np.floating]:
        """Return each label's probability, shaped `(n, labels)`, for a file, a DataFrame or an array."""
        x = self.inputs(rows)
        if self.module.is_baseline:
            fitted = self.module.trained["fitted"]
            return np.asarray(getattr(fitted, "probabilities", fitted)(x), np.float64)
        return self.in_batches(self.module.energy.predict, x)

    def predict(self, rows: Any) -> NDArray[np.int64]:
        """Return 1 for each label whose probability is above 0.5, and otherwise 0, shaped `(n, labels)`."""
        return (self.predict_proba(rows) > 0.5).astype(np.int64)

    def columns(self, rows: Rows, scores: bool) -> Columns:
        values = self.predict_proba(rows.x) if scores else self.predict(rows.x)
        return list(zip(self.label_names, values.T, strict=True))

    def _fitted_baseline(self) -> Any:
        """Return the baseline's predictor. If model.pt holds only its predictions, it is fitted again."""
        module = self.module
        if arrays := module.trained.get("predictor"):
            return Predictor.of(**{name: array.numpy() for name, array in arrays.items()})
        data = module.splits(self.training_data())
        fitted = module.energy.fit(data.x_train, data.y_train, module.seed)
        if not np.array_equal(np.asarray(fitted(data.x_test), bool), module.trained["test_predictions"]):
            raise InputError("this baseline predicts other labels after being fitted again. Train it again.")
        return fitted
