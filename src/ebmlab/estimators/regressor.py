"""A scikit-learn regressor that learns the whole density of its target."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from ebmlab.data.columns import Examples
from ebmlab.data.regression import RegressionData
from ebmlab.errors import InputError
from ebmlab.estimators.tables import RandomState, find_categories, read_table, seed_of
from ebmlab.files.preprocessing import rescale
from ebmlab.learners.ensemble import EnsembleTraining, TrainingSettings
from ebmlab.randomness import seeded
from ebmlab.regression.energy import RegressionEnergy
from ebmlab.regression.predictor import DensityPredictor


class EnergyRegressor(RegressorMixin, BaseEstimator):
    """Learns an energy E(x, y) for a numeric target, which gives a density that can be skewed or multimodal.

        p(y | x) = exp(-E(x, y)) / Z(x)

    Z(x) has a closed form, so training maximises the exact likelihood and needs no sampler. The density is
    the mean of a small ensemble. A tenth of the rows is held out, to choose the best of 15 checkpoints and
    to calibrate the density's width. The `score` method gives R², as elsewhere in scikit-learn.

    Features are standardised, and may be missing. In a DataFrame, a column of text or of the dtype
    `category` is categorical, and a category that `fit` did not see counts as missing. With an integer
    `random_state`, the model is the one that `experiment=regression` trains on these rows with that seed.

    Args:
        random_state: The seed of the initial weights, the batches and the dropout.
        members: The number of networks in the ensemble.
        width: The number of units in each layer.
        blocks: The number of residual blocks.
        components: The number of components in each member's density.
        bins: The number of linear pieces in each component's energy.
        dropout: The share of each block's hidden units that is dropped in training.
        steps: The number of AdamW steps.
        batch_size: The number of rows in each step.
        learning_rate: The peak learning rate.
        weight_decay: AdamW's weight decay.
        beta: The weight of the diversity regulariser.
        regulariser: One from `ebmlab.diversity`, or your own. By default it is that of Laakom et al.

    Attributes:
        model_: The trained ensemble, in float64. It takes standardised features and targets.
        best_step_: The number of steps behind the checkpoint that was kept.
        n_features_in_: The number of features.
        feature_names_in_: The names of the features, if X was a DataFrame.

    Example:
        >>> import numpy as np
        >>> from ebmlab.estimators import EnergyRegressor
        >>> random = np.random.default_rng(0)
        >>> X = random.normal(size=(500, 1))
        >>> y = 10 * X[:, 0] + random.normal(size=500)
        >>> regressor = EnergyRegressor(random_state=0, steps=100).fit(X, y)
        >>> low, high = regressor.predict_quantiles([[1.0]], [0.05, 0.95])[0]
        >>> bool(5 < low < 10 < high < 15)
        True
    """

    def __init__(
        self,
        random_state: RandomState = None,
        *,
        members: int = 4,
        width: int = 64,
        blocks: int = 2,
        components: int = 2,
        bins: int = 8,
        dropout: float = 0.3,
        steps: int = 1500,
        batch_size: int = 128,
        learning_rate: float = 0.005,
        weight_decay: float = 0.05,
        beta: float = 0.0,
        regulariser: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.random_state = random_state
        self.members = members
        self.width = width
        self.blocks = blocks
        self.components = components
        self.bins = bins
        self.dropout = dropout
        self.steps = steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.beta = beta
        self.regulariser = regulariser

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Train the ensemble.

        Args:
            X: An array or a DataFrame of shape `(N, features)`, with at least two rows. NaN is missing.
            y: Finite targets, of shape `(N,)`.

        Returns:
            The fitted regressor itself.

        Raises:
            DivergenceError: Training diverged, as it can with a large `beta` or `learning_rate`.
        """
        settings = TrainingSettings(self.steps, self.batch_size, self.learning_rate, self.weight_decay)
        if y is None:
            raise InputError("EnergyRegressor requires y to be passed, but the target y is None")
        categories = find_categories(X)
        table = read_table(self, X, categories, fitting=True)
        targets = column_or_1d(check_array(y, ensure_2d=False, dtype=np.float64, input_name="y"), warn=True)
        check_consistent_length(table.values, targets)
        examples = Examples.of(table, targets)
        data = RegressionData.prepare("X", table, examples, test=examples.select(np.arange(0)))

        seed = seed_of(self.random_state)
        with seeded(seed, "initialisation"):
            model = RegressionEnergy(
                features=data.x_train.shape[1],
                members=self.members,
                width=self.width,
                blocks=self.blocks,
                components=self.components,
                bins=self.bins,
                dropout=self.dropout,
            )
        training = EnsembleTraining(
            model,
            data.tensors("train"),
            data.tensors("validation"),
            settings,
            seed,
            self.beta,
            self.regulariser,
        )
        self._predictor = DensityPredictor(training.fit(), data.preprocessing)
        self._categories = categories
        self.model_ = self._predictor.model
        self.best_step_ = int(training.best_step)
        return self

    def predict(self, X: ArrayLike) -> NDArray[np.float64]:
        """Predict the mean of p(y | x). With several modes, it may lie between them.

        Args:
            X: Features, of shape `(N, features)`.

        Returns:
            An array of shape `(N,)`.
        """
        x = self._inputs(X)
        return self._predictor.mean(x)

    def predict_quantiles(
        self, X: ArrayLike, quantiles: ArrayLike = (0.05, 0.5, 0.95)
    ) -> NDArray[np.float64]:
        """Predict quantiles of p(y | x). They never cross.

        Args:
            X: Features, of shape `(N, features)`.
            quantiles: Q levels between 0 and 1, or a single one.

        Returns:
            An array of shape `(N, Q)`, or `(N,)` for a single level.
        """
        x = self._inputs(X)
        return self._predictor.quantiles(x, quantiles)

    def log_density(self, X: ArrayLike, y: ArrayLike) -> NDArray[np.float64]:
        """Compute log p(y | x), in the target's own units.

        Args:
            X: Features, of shape `(N, features)`.
            y: A target for each row, of shape `(N,)`, or K of them, of shape `(N, K)`.

        Returns:
            An array with the shape of `y`.
        """
        x = self._inputs(X)
        return self._predictor.log_density(x, y)

    def sample(
        self, X: ArrayLike, n_samples: int = 1, random_state: RandomState = None
    ) -> NDArray[np.float64]:
        """Draw independent targets from p(y | x).

        Args:
            X: Features, of shape `(N, features)`.
            n_samples: The number of draws for each row.
            random_state: The seed of the draws. Without one, each call gives new draws.

        Returns:
            An array of shape `(N, n_samples)`.
        """
        x = self._inputs(X)
        return self._predictor.sample(x, n_samples, seed_of(random_state))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _inputs(self, X: Any) -> NDArray[np.float32]:
        """Check that the regressor is fitted, and standardise new rows as its training rows were."""
        check_is_fitted(self, "model_")
        table = read_table(self, X, self._categories, fitting=False)
        return rescale(table.feature_array(), self._predictor.preprocessing)
