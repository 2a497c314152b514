"""A trained model of a table's rows, which scores new rows and draws its own."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from ebmlab.data.table_coding import TableCoding, category_counts, encode, from_indicators
from ebmlab.errors import InputError
from ebmlab.files.tables.unlabelled import Rows, read_rows
from ebmlab.inference.models import Columns, RowModel
from ebmlab.tabular.predictor import TablePredictor

if TYPE_CHECKING:
    import pandas as pd

MAX_EXACT_INTEGER = 2**53


class TabularModel(RowModel):
    """Has the methods of a fitted `EnergyDensity`. Rows are a file, a DataFrame or an array.

    In an array, a category is its index in `preprocessing["categories"][name]`.
    """

    @property
    def offset(self) -> float:
        """Return the score below which a row is an outlier. Of the validation rows, 5% are."""
        return self._predictor.offset

    def score_samples(self, rows: Any) -> NDArray[np.float64]:
        """Return each row's score, shaped `(n,)`. For an energy and a complete row, it is the log density."""
        return self._predictor.scores(self.inputs(rows))

    def decision_function(self, rows: Any) -> NDArray[np.float64]:
        """Return each row's score less `offset`, shaped `(n,)`. It is negative for an outlier."""
        return self.score_samples(rows) - self.offset

    def predict(self, rows: Any) -> NDArray[np.int64]:
        """Return -1 for each outlier and 1 for each other row, as scikit-learn does, shaped `(n,)`."""
        return np.where(self.decision_function(rows) < 0, -1, 1)

    def sample(self, n_samples: int = 1, seed: int = 0) -> "pd.DataFrame":
        """Draw independent, complete rows, as a DataFrame with the training table's features."""
        import pandas as pd

        columns = []
        cells = self._predictor.sample(n_samples, seed)
        for name, form, values in zip(self.feature_names, self._coding["forms"], cells.T, strict=True):
            if words := self._coding["categories"].get(name):
                values = np.array([*words, None], object)[np.nan_to_num(values, nan=-1).astype(int)]
            elif form and form["decimals"] == 0 and np.abs(values).max() < MAX_EXACT_INTEGER:
                values = values.astype(np.int64)
            columns.append(pd.Series(values, name=name))
        return pd.concat(columns, axis=1)

    def inputs(self, rows: Any) -> NDArray[np.float32]:
        """Read and encode rows. Missing values stay NaN, because the model takes them."""
        return encode(self._cells(read_rows(rows, self.preprocessing).x), self._coding)

    def columns(self, rows: Rows, scores: bool) -> Columns:
        found = self.score_samples(self._cells(rows.x))
        return [
            ("outlier_score", (-found).tolist()),
            ("is_outlier", (found < self.offset).astype(int).tolist()),
        ]

    def _cells(self, x: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return one checked entry for each column. The readers give indicators, except for an array."""
        cells = x if x.shape[1] == len(self.feature_names) else from_indicators(x, self._coding)
        for name, count, values in zip(
            self.feature_names, category_counts(self._coding), cells.T, strict=True
        ):
            is_valid = np.isin(values, np.arange(count)) if count else np.isfinite(values)
            if len(wrong := np.flatnonzero(~is_valid & ~np.isnan(values))):
                needed = f"the index of one of its {count} categories" if count else "finite"
                raise InputError(
                    f"row {wrong[0] + 1}: {name!r} is {values[wrong[0]]:g}, but must be {needed}"
                )
        return cells

    @property
    def _coding(self) -> TableCoding:
        return cast(TableCoding, self.preprocessing)

    @cached_property
    def _predictor(self) -> TablePredictor:
        return TablePredictor(self.module.energy, self._coding)
