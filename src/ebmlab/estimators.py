"""Structured energies as a scikit-learn classifier."""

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

__all__ = ["EnergyMultilabelClassifier"]

PREDICTION_ROWS = 256
MIN_STEPS, MIN_EPOCHS = 300, 10
# A sparse argmax gives exact zeros and ones, which would make a log loss infinite.
PROBABILITY_FLOOR = 1e-6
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
    """An energy network that standardises its features and tunes its own learning rate and L2.

    Columns of 0 and 1 are only centred, and others that are mostly zero are scaled by their nonzero values.

    `learning_rate` and `l2` are each a number or a list. All pairs train as one batched model,
    and the best on `validation_fraction` of the rows is fitted again on all of them. y is a 0/1
    matrix with a column a label, or a vector of classes. `rank` is the pairwise energy's, and
    `hidden` is the width of every energy but the linear one. `steps` defaults to 300, or to 10
    epochs if that is more.

    Fitted attributes: `model_`, `best_params_`, `classes_`, `n_features_in_`, `feature_names_in_`.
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
        self._check_parameters()
        x, y = validate_data(
            self, X, y, accept_sparse="csr", dtype=(np.float64, np.float32), multi_output=True
        )
        targets = self._encode(y)
        grid = self._grid(len(targets))
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        scaler = StandardScaler(with_mean=False).fit(x)
        scaler.scale_ = sparse_aware_scales(x, scaler.scale_)
        with seeded(seed, "initialisation"):
            model = ENERGIES[self.energy](x.shape[1], targets.shape[1], int(self.hidden), int(self.rank))
        search = GridSearch(model, LOSSES[self.loss], _StandardRows(x, scaler), targets, grid, seed=seed)
        # In float32, a row's prediction would change in its last digits with the size of its batch.
        self.model_ = search.fit().double().eval()
        self._scaler = scaler
        self.best_params_ = dict(zip(("learning_rate", "l2"), search.best, strict=True))
        return self

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """The argmax p, kept just inside (0, 1): a column for each label, or for each class."""
        check_is_fitted(self, "model_")
        x = validate_data(self, X, accept_sparse="csr", dtype=(np.float64, np.float32), reset=False)
        rows = _StandardRows(x, self._scaler)
        batches = torch.arange(len(rows)).split(PREDICTION_ROWS)
        p = torch.cat([self.model_.predict(rows[batch]) for batch in batches]).numpy()
        p = p.clip(PROBABILITY_FLOOR, 1 - PROBABILITY_FLOOR)
        return p if self._multilabel else p / p.sum(1, keepdims=True)

    def predict(self, X: ArrayLike) -> NDArray:
        """A 0/1 matrix of the labels with p > 0.5, or the likeliest class."""
        p = self.predict_proba(X)
        return (p > 0.5).astype(self._label_dtype) if self._multilabel else self.classes_[p.argmax(1)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.classifier_tags.multi_label = True
        return tags

    def _check_parameters(self) -> None:
        for name, choices in (("energy", ENERGIES), ("loss", LOSSES)):
            if getattr(self, name) not in list(choices):
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        for name in ("hidden", "rank", "batch_size", *(() if self.steps is None else ("steps",))):
            if not isinstance(value := getattr(self, name), Integral) or value < 1:
                raise InputError(f"{name} must be a positive integer, not {value!r}")

    def _grid(self, rows: int) -> Grid:
        return Grid(
            _listed(self.learning_rate),
            _listed(self.l2),
            int(self.steps or max(MIN_STEPS, MIN_EPOCHS * rows // self.batch_size)),
            int(self.batch_size),
            validation_fraction=self.validation_fraction,
            select_by="squared_error" if self.loss in ("fenchel_young", "cross_entropy") else "accuracy",
        )

    def _encode(self, y: Any) -> Tensor:
        y = y.toarray() if sparse.issparse(y) else y
        self._multilabel, self._label_dtype = y.ndim == 2 and y.shape[1] > 1, y.dtype
        if self._multilabel:
            if not (binary := np.isin(y, (0, 1))).all():
                raise InputError(f"a matrix y must hold only 0 and 1, but it has {y[~binary].tolist()[0]!r}")
            self.classes_ = np.arange(y.shape[1])
            return torch.from_numpy(y.astype(bool))
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        self.classes_, members = np.unique(y, return_inverse=True)
        return torch.from_numpy(members[:, None] == np.arange(len(self.classes_)))


class _StandardRows:
    """Standardises a batch at a time, so that a sparse matrix is never dense as a whole."""

    def __init__(self, x: Any, scaler: StandardScaler) -> None:
        self.x, self.scaler = x, scaler

    def __len__(self) -> int:
        return self.x.shape[0]

    def __getitem__(self, rows: Tensor) -> Tensor:
        batch = self.x[rows.numpy()]
        batch = batch.toarray() if sparse.issparse(batch) else batch
        return torch.from_numpy((batch - self.scaler.mean_) / self.scaler.scale_)


def _listed(values: Any) -> Sequence[float]:
    return (float(values),) if isinstance(values, Real) else values
