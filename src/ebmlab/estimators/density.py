"""A scikit-learn estimator that learns the density of a table's rows, to find outliers and draw new rows."""

from collections.abc import Callable
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, OutlierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ebmlab.data.columns import Examples, hash_table
from ebmlab.data.table_coding import OTHER, category_counts, encode
from ebmlab.data.tabular import TabularData
from ebmlab.errors import InputError
from ebmlab.estimators.tables import RandomState, find_categories, read_table, seed_of
from ebmlab.learners.ensemble import EnsembleTraining, TrainingSettings
from ebmlab.randomness import seeded
from ebmlab.tabular.energy import TableEnergy
from ebmlab.tabular.predictor import TablePredictor


class EnergyDensity(OutlierMixin, BaseEstimator):
    """Learns an energy E(x) for rows of numbers and categories, any of which may be missing.

        p(x) = exp(-E(x))

    Each member of a small ensemble adds up one energy for each column, given the columns before it. Those are
    normalised exactly, so training maximises the likelihood, and sampling needs no chain. A tenth of the rows
    is held out to choose the best of 15 checkpoints. The fitted model keeps no training rows.

    In a DataFrame, a column of text or of the dtype `category` is categorical, and a category that `fit` did
    not see is unlikely. With an integer `random_state`, the model is the one that `experiment=tabular` trains
    on these rows with that seed.

    Args:
        random_state: The seed of the initial weights, the batches and the noise.
        contamination: The share of the rows given to `fit` that `predict` calls outliers, up to 0.5. With
            "auto", it calls 5% of the held-out rows outliers instead, and so about 5% of new normal rows.
        members: The number of networks in the ensemble. Each has its own order of the columns.
        width: The number of units in each layer.
        blocks: The number of residual blocks.
        components: The number of components in the density of each number.
        dropout: The share of each block's hidden units that is dropped in training.
        noise: The finest detail that is resolved, in standard deviations of a column.
        steps: The number of AdamW steps.
        batch_size: The number of rows in each step.
        learning_rate: The peak learning rate.
        weight_decay: AdamW's weight decay.
        beta: The weight of the diversity regulariser.
        regulariser: One from `ebmlab.diversity`, or your own. By default it is that of Laakom et al.

    Attributes:
        model_: The trained ensemble, in float64. It takes standardised numbers and indices of categories.
        offset_: The score below which a row is an outlier.
        best_step_: The number of steps behind the checkpoint that was kept.
        n_features_in_: The number of columns.
        feature_names_in_: The names of the columns, if X was a DataFrame.

    Example:
        >>> import numpy as np
        >>> from ebmlab.estimators import EnergyDensity
        >>> X = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.95], [0.95, 1]], 500)
        >>> density = EnergyDensity(random_state=0, steps=100).fit(X)
        >>> density.predict([[1, 1], [1, -1]]).tolist()
        [1, -1]
        >>> density.sample(3, random_state=0).shape
        (3, 2)
    """

    def __init__(
        self,
        random_state: RandomState = None,
        *,
        contamination: float | Literal["auto"] = "auto",
        members: int = 4,
        width: int = 128,
        blocks: int = 1,
        components: int = 2,
        dropout: float = 0.1,
        noise: float = 0.01,
        steps: int = 1000,
        batch_size: int = 128,
        learning_rate: float = 0.025,
        weight_decay: float = 0.05,
        beta: float = 0.0,
        regulariser: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.random_state = random_state
        self.contamination = contamination
        self.members = members
        self.width = width
        self.blocks = blocks
        self.components = components
        self.dropout = dropout
        self.noise = noise
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.beta = beta
        self.regulariser = regulariser

    def fit(self, X: ArrayLike, y: None = None) -> Self:
        """Train the ensemble.

        Args:
            X: An array or a DataFrame of shape `(N, columns)`, with at least two rows. NaN is missing.
            y: Unused.

        Returns:
            The fitted estimator itself.

        Raises:
            DivergenceError: Training diverged, as it can with a large `beta` or `learning_rate`.
        """
        settings = TrainingSettings(self.steps, self.batch_size, self.learning_rate, self.weight_decay)
        share: Any = self.contamination
        if share != "auto" and not (isinstance(share, Real) and 0 < float(share) <= 0.5):
            raise InputError(f'contamination must be "auto" or in (0, 0.5], not {share!r}')
        categories = {position: [OTHER, *values] for position, values in find_categories(X).items()}
        table = read_table(self, X, categories, fitting=True)
        rows = Examples(table.values, np.zeros(len(table.values)), hash_table(table))
        no_rows = rows.select(np.arange(0))
        data = TabularData.prepare("X", table, rows, test=no_rows, reserved=no_rows)

        seed = seed_of(self.random_state)
        with seeded(seed, "initialisation"):
            model = TableEnergy(
                categories=category_counts(data.preprocessing),
                members=self.members,
                width=self.width,
                blocks=self.blocks,
                components=self.components,
                dropout=self.dropout,
                noise=self.noise,
            )
        train, validation = data.tensors("train"), data.tensors("validation")
        training = EnsembleTraining(model, train, validation, settings, seed, self.beta, self.regulariser)
        self._predictor = TablePredictor(training.fit(), data.preprocessing)
        self._categories = categories
        self._dtypes = X.dtypes if isinstance(X, pd.DataFrame) else None
        self.model_ = self._predictor.model
        self.best_step_ = int(training.best_step)
        self.offset_ = self._predictor.offset
        if share != "auto":
            self.offset_ = float(np.quantile(self.score_samples(X), share))
        return self

    def score_samples(self, X: ArrayLike) -> NDArray[np.float64]:
        """Compute each row's log density, in the table's own units. It is lower for outliers.

        A missing cell counts at its column's mean log density, so that all rows have scores on one scale.

        Args:
            X: Rows, of shape `(N, columns)`.

        Returns:
            An array of shape `(N,)`.
        """
        x = self._inputs(X)
        return self._predictor.scores(x)

    def score(self, X: ArrayLike, y: None = None) -> float:
        """Compute the mean log density of the cells that are present, which a search can maximise.

        Args:
            X: Rows, of shape `(N, columns)`.
            y: Unused.

        Returns:
            The mean over the rows, in nats.
        """
        x = self._inputs(X)
        return float(self._predictor.log_density(x).mean())

    def decision_function(self, X: ArrayLike) -> NDArray[np.float64]:
        """Compute `score_samples` less `offset_`, which is negative for outliers.

        Args:
            X: Rows, of shape `(N, columns)`.

        Returns:
            An array of shape `(N,)`.
        """
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> NDArray[np.int64]:
        """Tell which rows are outliers.

        Args:
            X: Rows, of shape `(N, columns)`.

        Returns:
            An array of shape `(N,)`, with -1 for an outlier and 1 for any other row.
        """
        return np.where(self.decision_function(X) < 0, -1, 1)

    def sample(self, n_samples: int = 1, random_state: RandomState = None) -> Any:
        """Draw independent, complete rows. Numbers get the range and the decimals that their column had.

        Args:
            n_samples: The number of rows.
            random_state: The seed of the draws. Without one, each call gives new draws.

        Returns:
            An array of shape `(n_samples, columns)`, or a DataFrame with the dtypes that `fit` got.
        """
        check_is_fitted(self, "model_")
        cells = self._predictor.sample(n_samples, seed_of(random_state))
        if self._dtypes is None:
            return cells
        frame = pd.DataFrame(cells)
        for position, values in self._categories.items():
            frame[position] = frame[position].map(dict(enumerate(values)))
        return frame.astype(dict(enumerate(self._dtypes))).set_axis(self._dtypes.index, axis=1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _inputs(self, X: Any) -> NDArray[np.float32]:
        """Check that the estimator is fitted, and encode new rows as its training rows were."""
        check_is_fitted(self, "model_")
        table = read_table(self, X, self._categories, fitting=False, unknown=0)
        return encode(table.values, self._predictor.coding)
