"""A scikit-learn classifier that trains a structured energy, and tunes it by a grid search."""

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
from ebmlab.randomness import seeded

PREDICTION_BATCH_SIZE = 256
# By default, training lasts for whichever of these two is longer.
MIN_STEPS = 300
MIN_EPOCHS = 10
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
    """Classifies with an energy network, and tunes its learning rate and L2 penalty on held-out rows.

    All pairs of `learning_rate` and `l2` train as one batched model. The pair that does best on held-out rows
    is then fitted again on all rows. The `score` method gives subset accuracy, as elsewhere in scikit-learn.

    Features are standardised, with two exceptions that stop the network from memorising rare ones. A column
    of 0 and 1 is only centred, and another column that is mostly zero is scaled by its nonzero values.

    Args:
        energy: `pairwise`, `linear`, `unary`, `spen` or `concave_spen`.
        loss: `fenchel_young`, `cross_entropy`, `perceptron` or `energy`.
        random_state: The seed of the initial weights, the split and the batches.
        hidden: The width of the hidden layer, which every energy but the linear one has.
        rank: The rank of the pairwise energy's interactions.
        learning_rate: Adam's learning rate, or a list of them to try.
        l2: The L2 penalty on the weights, or a list of them to try.
        steps: The number of steps in the search, and again in the refit. The default is 300, or 10 epochs if
            that is more.
        batch_size: The number of rows in each step.
        validation_fraction: The fraction of the rows that is held out to choose the pair.

    Attributes:
        model_: The trained `StructuredEnergy`, in float64. It takes scaled features.
        best_params_: The chosen `learning_rate` and `l2`.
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
        hidden: int = 128,
        rank: int = 1,
        learning_rate: float | Sequence[float] = (3e-3, 2e-2),
        l2: float | Sequence[float] = (1e-3, 1e-2, 3e-2, 1e-1, 3e-1),
        steps: int | None = None,
        batch_size: int = 64,
        validation_fraction: float = 0.25,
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

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Choose the learning rate and the L2 penalty, and train on all rows.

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
        targets = self._encode_targets(y)
        grid = self._build_grid(len(targets))
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        scaler = StandardScaler(with_mean=False).fit(x)
        scaler.scale_ = sparse_aware_scales(x, scaler.scale_)
        with seeded(seed, "initialisation"):
            model = ENERGIES[self.energy](x.shape[1], targets.shape[1], int(self.hidden), int(self.rank))
        search = GridSearch(model, LOSSES[self.loss], _StandardisedRows(x, scaler), targets, grid, seed=seed)
        # In float32, a row's prediction would change in its last digits with the size of its batch.
        self.model_ = search.fit().double().eval()
        self._scaler = scaler
        self.best_params_ = dict(zip(("learning_rate", "l2"), search.best, strict=True))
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
        rows = _StandardisedRows(x, self._scaler)
        batches = torch.arange(len(rows)).split(PREDICTION_BATCH_SIZE)
        p = torch.cat([self.model_.predict(rows[batch]) for batch in batches]).numpy()
        p = p.clip(PROBABILITY_FLOOR, 1 - PROBABILITY_FLOOR)
        return p if self._multilabel else p / p.sum(1, keepdims=True)

    def predict(self, X: ArrayLike) -> NDArray:
        """Predict the labels whose probability is above 0.5, or the likeliest class.

        Args:
            X: Features, of shape `(N, features)`.

        Returns:
            A matrix of 0 and 1 with shape `(N, labels)`. If y was a vector, a vector of N classes.
        """
        p = self.predict_proba(X)
        if self._multilabel:
            return (p > 0.5).astype(self._label_dtype)
        return self.classes_[p.argmax(1)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.multi_label = True
        return tags

    def _check_parameters(self) -> None:
        # The names are put in a list so that an unhashable value also gets our message.
        if self.energy not in list(ENERGIES):
            raise InputError(f"energy must be one of {', '.join(ENERGIES)}, not {self.energy!r}")
        if self.loss not in list(LOSSES):
            raise InputError(f"loss must be one of {', '.join(LOSSES)}, not {self.loss!r}")
        counts = {"hidden": self.hidden, "rank": self.rank, "batch_size": self.batch_size}
        if self.steps is not None:
            counts["steps"] = self.steps
        for name, value in counts.items():
            if not isinstance(value, Integral) or value < 1:
                raise InputError(f"{name} must be a positive integer, not {value!r}")

    def _build_grid(self, rows: int) -> Grid:
        # Only these losses train p as a probability, for which the squared error is the finer measure.
        trains_probabilities = self.loss in ("fenchel_young", "cross_entropy")
        return Grid(
            learning_rates=_as_sequence(self.learning_rate),
            l2_penalties=_as_sequence(self.l2),
            steps=int(self.steps or max(MIN_STEPS, MIN_EPOCHS * rows // self.batch_size)),
            batch_size=int(self.batch_size),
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

    def __init__(self, x: Any, scaler: StandardScaler) -> None:
        self.x = x
        self.scaler = scaler

    def __len__(self) -> int:
        return self.x.shape[0]

    def __getitem__(self, rows: Tensor) -> Tensor:
        batch = self.x[rows.numpy()]
        if sparse.issparse(batch):
            batch = batch.toarray()
        return torch.from_numpy((batch - self.scaler.mean_) / self.scaler.scale_)


def _as_sequence(values: Any) -> Sequence[float]:
    """Wrap a single number in a tuple. `Grid` checks anything else."""
    return (float(values),) if isinstance(values, Real) else values
