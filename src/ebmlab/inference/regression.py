"""A trained regression model, which predicts the whole density of its target."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ebmlab.files.preprocessing import rescale
from ebmlab.files.tables.unlabelled import Rows, read_rows
from ebmlab.inference.models import Columns, RowModel
from ebmlab.regression.predictor import DensityPredictor

QUANTILES = (0.05, 0.5, 0.95)


class RegressionModel(RowModel):
    """Has the methods of a fitted `EnergyRegressor`. Rows are a file, a DataFrame or an array."""

    @property
    def target_name(self) -> str:
        """Return the name of the column that the model predicts."""
        return self.preprocessing["labels"][0]

    def predict(self, rows: Any) -> NDArray[np.float64]:
        """Return the mean of each row's target, shaped `(n,)`."""
        return self._predictor.mean(self.inputs(rows))

    def predict_quantiles(self, rows: Any, quantiles: ArrayLike = QUANTILES) -> NDArray[np.float64]:
        """Return quantiles of each row's target, shaped `(n, levels)`, or `(n,)` for a single level."""
        return self._predictor.quantiles(self.inputs(rows), quantiles)

    def log_density(self, rows: Any, y: ArrayLike) -> NDArray[np.float64]:
        """Return log p(y | x) for targets shaped `(n,)` or `(n, K)`, in that shape."""
        return self._predictor.log_density(self.inputs(rows), y)

    def sample(self, rows: Any, n_samples: int = 1, seed: int = 0) -> NDArray[np.float64]:
        """Draw independent targets for each row, shaped `(n, n_samples)`."""
        return self._predictor.sample(self.inputs(rows), n_samples, seed)

    def inputs(self, rows: Any) -> NDArray[np.float32]:
        """Read and standardise rows. Missing values stay NaN, because the model takes them."""
        return rescale(read_rows(rows, self.preprocessing).x, self.preprocessing)

    def columns(self, rows: Rows, scores: bool) -> Columns:
        headings = [
            self.target_name,
            *(f"{self.target_name}_q{round(100 * level):02}" for level in QUANTILES),
        ]
        values = [self.predict(rows.x), *self.predict_quantiles(rows.x).T]
        return [(heading, column.tolist()) for heading, column in zip(headings, values, strict=True)]

    @cached_property
    def _predictor(self) -> DensityPredictor:
        return DensityPredictor(self.module.energy, self.preprocessing)
