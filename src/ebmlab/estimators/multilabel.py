"""Offer the structured energies as a scikit-learn classifier."""

import math
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from ebmlab import fenchel_young as fy
from ebmlab.data.scaling import sparse_aware_scales
from ebmlab.errors import InputError
from ebmlab.learners import Grid, GridSearch
from ebmlab.learners.adaptive import AdaptiveTraining
from ebmlab.learners.holdout import holdout
from ebmlab.learners.threshold import F1_SCORES, best_threshold
from ebmlab.randomness import seeded

# A batch for prediction has about this many features, hidden units and labels in all its rows together.
PREDICTION_BATCH_VALUES = 2**19
# A single run trains with these defaults.
LEARNING_RATE = 0.015
WIDE_VARIANCE = 200  # Beyond this total variance of the scaled features, the learning rate falls.
BATCH_SIZE = 128
MIN_STEPS = 100
MIN_EPOCHS = 15
# A grid search trains with these.
GRID_LEARNING_RATES = (3e-3, 2e-2)
GRID_L2_PENALTIES = (1e-3, 1e-2, 3e-2, 1e-1, 3e-1)
GRID_BATCH_SIZE = 64
GRID_HIDDEN = 128
GRID_MIN_STEPS = 300
GRID_MIN_EPOCHS = 10
# A sparse argmax gives exact zeros and ones, which would make a log loss infinite.
PROBABILITY_FLOOR = 1e-6
# Each entry builds a model from the numbers of features and labels, the hidden width and the rank.
ENERGIES: dict[str, Callable[[int, int, int, int], fy.StructuredEnergy]] = {
    "linear": lambda features, labels, hidden, rank: fy.LinearEnergy(features, labels),
    "unary": lambda features, labels, hidden, rank: fy.UnaryEnergy(features, labels, hidden),
    "pairwise": fy.PairwiseEnergy,
    "spen": lambda features, labels, hidden, rank: fy.SpenEnergy(features, labels, hidden),
    "concave_spen": lambda features, labels, hidden, rank: fy.ConcaveSpenEnergy(features, labels, hidden),
}
LOSSES: dict[str, Callable[..., Tensor]] = {
    "fenchel_young": fy.FenchelYoungLoss(),
    "perceptron": fy.PerceptronLoss(),
    "energy": fy.EnergyLoss(),
    "cross_entropy": fy.CrossEntropyLoss(),
}


class EnergyMultilabelClassifier(ClassifierMixin, BaseEstimator):
    """Predicts a set of labels, or one class, with an energy network.

    By default it trains once, on all rows, with dropout and an L2 penalty that follows the training error.
    If you give `l2`, a list of learning rates, another loss or the linear energy, it runs a `GridSearch`
    without dropout instead: all pairs of `learning_rate` and `l2` train as one batched model, and the pair
    that does best on held-out rows is fitted again on all rows. The `score` method gives subset accuracy, as
    elsewhere in scikit-learn.

    Features are standardised, with two exceptions that stop the network from memorising rare ones. A column
    of 0 and 1 is only centred, and another column that is mostly zero is scaled by its nonzero values.

    Args:
        energy: `pairwise`, `linear`, `unary`, `spen` or `concave_spen`.
        loss: `fenchel_young`, `cross_entropy`, `perceptron` or `energy`.
        random_state: The seed of the initial weights, the split and the batches.
        threshold: The probability above which `predict` turns a label on. 0.5 suits accuracy. With
            `"micro_f1"` or `"macro_f1"`, a second model trains without the held-out rows, and the threshold
            is the one that maximises that score on them. It needs a matrix y.
        hidden: The width of the hidden layer, which every energy but the linear one has. The default is twice
            the number of labels, but at least 128 and at most 512. In a grid search it is 128.
        rank: The rank of the pairwise energy's interactions.
        learning_rate: Adam's learning rate, or a list of them to try. The default is 0.015, or less with
            hundreds of dense features. A grid search tries 0.003 and 0.02.
        l2: The L2 penalty on the weights, or a list of them to try. By default it adapts during training, and
            a grid search tries 0.001, 0.01, 0.03, 0.1 and 0.3.
        steps: The number of steps. The default is 100, or 15 epochs if that is more. A grid search and its
            refit each take 300 steps, or 10 epochs if that is more.
        batch_size: The number of rows in each step. The default is 128, or 64 in a grid search.
        validation_fraction: The fraction of the rows that is held out to choose a pair or a threshold.

    Attributes:
        model_: The trained `StructuredEnergy`, in float64. It takes scaled features.
        best_params_: The `learning_rate` and `l2` that were used. An adaptive `l2` is that of the last step.
        threshold_: The threshold that `predict` applies.
        classes_: The classes of a vector y, or the column numbers of a matrix y. With exactly two labels it
            is `[[0, 1], [0, 1]]`, the values of each label, which tells scikit-learn that y is not binary.
        n_features_in_: The number of features.
        feature_names_in_: The names of the features, if X was a data frame.

    Example:
        >>> import numpy as np
        >>> from ebmlab.estimators import EnergyMultilabelClassifier
        >>> X = np.random.default_rng(0).normal(size=(100, 5))
        >>> y = (X[:, :3] > 0).astype(int)
        >>> classifier = EnergyMultilabelClassifier(random_state=0, steps=20).fit(X, y)
        >>> classifier.predict([[2, -2, 2, 0, 0]])
        array([[1, 0, 1]])
    """

    def __init__(
        self,
        energy: str = "pairwise",
        loss: str = "fenchel_young",
        random_state: int | np.random.RandomState | None = None,
        *,
        hidden: int | None = None,
        rank: int = 1,
        learning_rate: float | Sequence[float] | None = None,
        l2: float | Sequence[float] | None = None,
        steps: int | None = None,
        batch_size: int | None = None,
        validation_fraction: float = 0.25,
        threshold: float | str = 0.5,
    ) -> None:
        self.energy = energy
        self.loss = loss
        self.random_state = random_state
        self.hidden = hidden
        self.rank = rank
        self.learning_rate = learning_rate
        self.l2 = l2
        self.steps = steps
        self.batch_size = batch_size
        self.validation_fraction = validation_fraction
        self.threshold = threshold

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Train on all rows, and choose on held-out rows whatever the arguments leave open.

        Args:
            X: Features without missing values, of shape `(N, features)`. It may be an array, a data frame or
                a sparse matrix.
            y: A matrix of 0 and 1 with shape `(N, labels)`, or a vector of classes with shape `(N,)`. As
                elsewhere in scikit-learn, a matrix with one column is taken for a vector.

        Returns:
            The fitted classifier itself.
        """
        self._check_parameters()
        x, y = validate_data(
            self, X, y, accept_sparse="csr", dtype=(np.float64, np.float32), multi_output=True
        )
        x = _without_repeated_entries(x)
        targets = self._encode_targets(y)
        if not self._multilabel and self.threshold != 0.5:
            raise InputError(
                "threshold needs a matrix y with two labels or more. For two classes, wrap the classifier "
                "in scikit-learn's TunedThresholdClassifierCV or FixedThresholdClassifier"
            )
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        scaler = StandardScaler(with_mean=False).fit(x)
        scaler.scale_ = sparse_aware_scales(x, scaler.scale_)
        model, chosen = self._train(x, targets, scaler, seed, self.learning_rate, self.l2)
        if isinstance(self.threshold, str):
            self.threshold_ = self._choose_threshold(x, targets, scaler, seed, chosen)
        else:
            self.threshold_ = float(self.threshold)
        self.model_ = model
        self._scaler = scaler
        self.best_params_ = chosen
        return self

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Predict the probability of each label or class. It is the argmax p, kept just inside (0, 1).

        Args:
            X: Features, of shape `(N, features)`.

        Returns:
            An array of shape `(N, labels)`. If y was a vector of classes, it has a column for each of
            `classes_`, and each row sums to one.
        """
        check_is_fitted(self, "model_")
        x = validate_data(self, X, accept_sparse="csr", dtype=(np.float64, np.float32), reset=False)
        p = _probabilities(self.model_, _without_repeated_entries(x), self._scaler)
        p = p.clip(PROBABILITY_FLOOR, 1 - PROBABILITY_FLOOR)
        return p if self._multilabel else p / p.sum(1, keepdims=True)

    def predict(self, X: ArrayLike) -> NDArray:
        """Predict the labels whose probability is above `threshold_`, or the likeliest class.

        Args:
            X: Features, of shape `(N, features)`.

        Returns:
            A matrix of 0 and 1 with shape `(N, labels)`. If y was a vector, a vector of N classes.
        """
        p = self.predict_proba(X)
        if self._multilabel:
            return (p > self.threshold_).astype(self._label_dtype)
        return self.classes_[p.argmax(1)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.multi_label = True
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickled classifier. One that was stored without a threshold predicted at 0.5."""
        defaults = {"threshold": 0.5} | ({"threshold_": 0.5} if "model_" in state else {})
        super().__setstate__(defaults | state)

    @property
    def _trains_once(self) -> bool:
        """Return whether the arguments ask for a single run with an adaptive penalty, and no grid search."""
        has_one_rate = self.learning_rate is None or isinstance(self.learning_rate, Real)
        return self.l2 is None and has_one_rate and self.loss == "fenchel_young" and self.energy != "linear"

    def _train(
        self, x: Any, y: Tensor, scaler: StandardScaler, seed: int, learning_rate: Any, l2: Any
    ) -> tuple[fy.StructuredEnergy, dict[str, float]]:
        """Train a new model, and return it with the learning rate and the L2 penalty that it used."""
        size, labels = y.shape
        default_hidden = min(max(2 * labels, 128), 512) if self._trains_once else GRID_HIDDEN
        hidden = int(self.hidden or default_hidden)
        with seeded(seed, "initialisation"):
            model = ENERGIES[self.energy](x.shape[1], labels, hidden, int(self.rank))
        rows = _StandardisedRows(x, scaler, np.float32)
        if self._trains_once:
            batch_size = int(self.batch_size or BATCH_SIZE)
            steps = int(self.steps or max(MIN_STEPS, MIN_EPOCHS * size // batch_size))
            variance = float((scaler.var_ / scaler.scale_**2).sum())
            # Adam moves every weight by about the rate, so its effect on a score grows with the features.
            learning_rate = float(learning_rate or LEARNING_RATE / max(variance / WIDE_VARIANCE, 1))
            training = AdaptiveTraining(learning_rate, steps, batch_size)
            l2 = training.fit(model.float(), rows, y, variance, seed)
        else:
            grid = self._build_grid(size, learning_rate, l2)
            search = GridSearch(model, LOSSES[self.loss], rows, y, grid, seed=seed)
            search.fit()
            learning_rate, l2 = search.best
        # In float32, a row's prediction would change in its last digits with the size of its batch.
        return model.double().eval(), {"learning_rate": learning_rate, "l2": l2}

    def _choose_threshold(
        self, x: Any, y: Tensor, scaler: StandardScaler, seed: int, chosen: dict[str, float]
    ) -> float:
        """Train again without the held-out rows, and return the threshold that scores best on them."""
        fit_rows, held_rows = (rows.numpy() for rows in holdout(len(y), self.validation_fraction, seed))
        model, _ = self._train(x[fit_rows], y[fit_rows], scaler, seed, **chosen)
        probabilities = _probabilities(model, x[held_rows], scaler)
        return best_threshold(y[held_rows].numpy(), probabilities, str(self.threshold))

    def _check_parameters(self) -> None:
        # The names are put in a list so that an unhashable value also gets our message.
        if self.energy not in list(ENERGIES):
            raise InputError(f"energy must be one of {', '.join(ENERGIES)}, not {self.energy!r}")
        if self.loss not in list(LOSSES):
            raise InputError(f"loss must be one of {', '.join(LOSSES)}, not {self.loss!r}")
        optional_counts = {"hidden": self.hidden, "steps": self.steps, "batch_size": self.batch_size}
        given_counts = {name: value for name, value in optional_counts.items() if value is not None}
        for name, value in ({"rank": self.rank} | given_counts).items():
            if not isinstance(value, Integral) or value < 1:
                raise InputError(f"{name} must be a positive integer, not {value!r}")
        if isinstance(self.learning_rate, Real) and not _is_between(self.learning_rate, 0, math.inf):
            raise InputError(f"learning_rate must be positive and finite, not {self.learning_rate}")
        if not _is_between(self.validation_fraction, 0, 1):
            raise InputError(f"validation_fraction must be in (0, 1), not {self.validation_fraction!r}")
        names_a_score = isinstance(self.threshold, str) and self.threshold in F1_SCORES
        if not (names_a_score or _is_between(self.threshold, 0, 1)):
            raise InputError(
                f"threshold must be a number in (0, 1), {' or '.join(F1_SCORES)}, not {self.threshold!r}"
            )

    def _build_grid(self, rows: int, learning_rate: Any, l2: Any) -> Grid:
        batch_size = int(self.batch_size or GRID_BATCH_SIZE)
        # Only these losses train p as a probability, for which the squared error is the finer measure.
        trains_probabilities = self.loss in ("fenchel_young", "cross_entropy")
        return Grid(
            learning_rates=_as_sequence(learning_rate, GRID_LEARNING_RATES),
            l2_penalties=_as_sequence(l2, GRID_L2_PENALTIES),
            steps=int(self.steps or max(GRID_MIN_STEPS, GRID_MIN_EPOCHS * rows // batch_size)),
            batch_size=batch_size,
            validation_fraction=self.validation_fraction,
            select_by="squared_error" if trains_probabilities else "accuracy",
        )

    def _encode_targets(self, y: Any) -> Tensor:
        """Return y as a boolean matrix, one-hot for classes, and record how to decode predictions."""
        if sparse.issparse(y):
            y = y.toarray()
        self._multilabel = y.ndim == 2 and y.shape[1] > 1
        self._label_dtype = y.dtype
        if self._multilabel:
            is_binary = np.isin(y, (0, 1))
            if not is_binary.all():
                raise InputError(
                    f"a matrix y must hold only 0 and 1, but it has {y[~is_binary].tolist()[0]!r}"
                )
            # scikit-learn's scorers infer the kind of task from `classes_`. They would take [0, 1] for a
            # binary task, and score only the last column of the probabilities.
            self.classes_ = np.array([[0, 1], [0, 1]]) if y.shape[1] == 2 else np.arange(y.shape[1])
            return torch.from_numpy(y.astype(bool))
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        self.classes_, class_of_row = np.unique(y, return_inverse=True)
        return torch.from_numpy(class_of_row[:, None] == np.arange(len(self.classes_)))


class _StandardisedRows:
    """Standardises the rows one batch at a time, so that a sparse matrix is never dense as a whole."""

    def __init__(self, x: Any, scaler: StandardScaler, dtype: type[np.floating]) -> None:
        self.scaler = scaler
        self.dtype = dtype
        if sparse.issparse(x):
            # Only the stored entries need arithmetic. All the others of a column become the same number.
            entries = (x.data - scaler.mean_[x.indices]) / scaler.scale_[x.indices]
            x = sparse.csr_array((entries.astype(dtype), x.indices, x.indptr), x.shape)
            self.empty_row = (-scaler.mean_ / scaler.scale_).astype(dtype)
        self.x = x

    def __len__(self) -> int:
        return self.x.shape[0]

    def __getitem__(self, rows: Tensor) -> Tensor:
        batch = self.x[rows.numpy()]
        if not sparse.issparse(batch):
            standardised = batch - self.scaler.mean_
            standardised /= self.scaler.scale_
            return torch.from_numpy(standardised.astype(self.dtype, copy=False))
        dense = np.tile(self.empty_row, (len(rows), 1))
        dense[np.arange(len(rows)).repeat(np.diff(batch.indptr)), batch.indices] = batch.data
        return torch.from_numpy(dense)


def _without_repeated_entries(x: Any) -> Any:
    """Add up the entries that a sparse matrix stores for one cell, which scaling would take for several."""
    if sparse.issparse(x) and not x.has_canonical_format:
        x = x.copy()
        x.sum_duplicates()
    return x


def _probabilities(model: fy.StructuredEnergy, x: Any, scaler: StandardScaler) -> NDArray[np.float64]:
    """Return the argmax of a float64 model for each row of x, which is not yet standardised."""
    rows = _StandardisedRows(x, scaler, np.float64)
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    values_per_row = x.shape[1] + sum(layer.out_features for layer in layers)
    batches = torch.arange(len(rows)).split(max(PREDICTION_BATCH_VALUES // values_per_row, 64))
    return torch.cat([model.predict(rows[batch]) for batch in batches]).numpy()


def _as_sequence(values: Any, default: Sequence[float]) -> Sequence[float]:
    """Wrap a single number in a tuple, and replace None by the default. `Grid` checks anything else."""
    if values is None:
        return default
    return (float(values),) if isinstance(values, Real) else values


def _is_between(value: Any, low: float, high: float) -> bool:
    return isinstance(value, Real) and low < float(value) < high
