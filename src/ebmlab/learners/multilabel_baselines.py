"""Fit baselines for multilabel data. Each has a method `fit(x, y, seed)`, which returns a `Predictor`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize
from scipy.special import expit, logit

from ebmlab.errors import InputError
from ebmlab.learners.holdout import holdout
from ebmlab.randomness import stream_seed

# A forest predicts this many rows at a time, because it holds every tree's leaf for each of them.
FOREST_BATCH_SIZE = 128


class Predictor(ABC):
    """Predicts labels with a fitted baseline.

    All its attributes are arrays, so a run can store it in model.pt without pickling any code.
    """

    @abstractmethod
    def probabilities(self, rows: ArrayLike) -> NDArray:
        """Map features of shape `(N, features)` to the probability of each label, of shape `(N, k)`."""

    def __call__(self, rows: ArrayLike) -> NDArray:
        """Map features of shape `(N, features)` to labels of 0 and 1, of shape `(N, k)`, at p > 0.5."""
        return (self.probabilities(rows) > 0.5).astype(np.int64)

    @staticmethod
    def of(**arrays: NDArray) -> "Predictor":
        """Rebuild a predictor from its stored attributes, as `vars(predictor)` gives them."""
        return _Linear(**arrays) if "weights" in arrays else _Forest(**arrays)


@dataclass(frozen=True)
class _Linear(Predictor):
    """Holds a logistic regression for each label."""

    weights: NDArray  # The shape is (features + 1, k), with the biases in the last row.

    def probabilities(self, rows: ArrayLike) -> NDArray:
        return expit(_logits(np.asarray(rows), self.weights))


@dataclass(frozen=True)
class _Forest(Predictor):
    """Holds a forest in flat arrays, with the nodes of all trees one after another.

    Each tree is in depth-first order, so the left child of a node is the next node.

    Attributes:
        roots: The index of each tree's first node.
        right: For an inner node, the index of its right child. For a leaf, the negative number ~i, where i is
            its row of `leaves`.
        feature: The feature that each node tests.
        threshold: The value of that feature up to which a row goes left.
        leaves: The distinct vectors of label probabilities that occur in any leaf.
    """

    roots: NDArray
    right: NDArray
    feature: NDArray
    threshold: NDArray
    leaves: NDArray

    @classmethod
    def from_scikit_learn(cls, trees: Sequence[Any]) -> "_Forest":
        """Convert the `tree_` attributes of a scikit-learn forest."""
        roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
        leaf_numbers: dict[bytes, int] = {}  # Most leaves are equal to others, so each is stored only once.
        right = []
        for root, tree in zip(roots, trees, strict=True):
            is_leaf = tree.children_right < 0
            children = tree.children_right + root
            children[is_leaf] = [
                ~leaf_numbers.setdefault(leaf.tobytes(), len(leaf_numbers)) for leaf in tree.value[is_leaf]
            ]
            right.append(children)
        # A threshold that is rounded down to float32 splits float32 rows exactly as the original does.
        exact = np.concatenate([tree.threshold for tree in trees])
        nearest = exact.astype(np.float32)
        return cls(
            roots=roots,
            right=np.concatenate(right, dtype=np.int32),
            feature=np.concatenate([tree.feature.clip(0) for tree in trees], dtype=np.int32),
            threshold=np.where(nearest > exact, np.nextafter(nearest, -np.inf), nearest),
            leaves=np.stack([np.frombuffer(leaf) for leaf in leaf_numbers]),
        )

    def probabilities(self, rows: ArrayLike) -> NDArray:
        x = np.asarray(rows, np.float32)
        starts = range(0, len(x), FOREST_BATCH_SIZE)
        return np.concatenate([self._average_trees(x[start : start + FOREST_BATCH_SIZE]) for start in starts])

    def _average_trees(self, x: NDArray) -> NDArray:
        """Walk every row down every tree at once, and average the leaves that each row reaches."""
        # Walk number i takes row i % len(x) down tree i // len(x), and is now at nodes[i].
        nodes = np.repeat(self.roots, len(x))
        walking = np.flatnonzero(self.right[nodes] >= 0)
        while len(walking):
            current = nodes[walking]
            goes_left = x[walking % len(x), self.feature[current]] <= self.threshold[current]
            nodes[walking] = np.where(goes_left, current + 1, self.right[current])
            walking = walking[self.right[nodes[walking]] >= 0]
        leaf_numbers = ~self.right[nodes.reshape(-1, len(x))]
        return self.leaves[leaf_numbers].mean(0)


@dataclass(frozen=True)
class ConstantBaseline:
    """Ignores the features, and predicts each label's majority value in the training set. A tie gives 0.

    Example:
        >>> from ebmlab.learners import ConstantBaseline
        >>> predict = ConstantBaseline().fit([[0.1], [0.2], [0.3]], [[1, 0], [1, 0], [0, 1]])
        >>> predict([[5.0]])
        array([[1, 0]])
    """

    kind: ClassVar[str] = "multilabel baseline"

    def fit(self, x: ArrayLike, y: ArrayLike, seed: int = 0) -> Predictor:
        """Count how often each label is on.

        Args:
            x: Features, of shape `(N, features)`. Only their number is used.
            y: Labels of 0 and 1, of shape `(N, k)`.
            seed: This is not used. It is accepted so that all baselines take the same arguments.

        Returns:
            A function from features of shape `(M, features)` to labels of shape `(M, k)`. Its method
            `probabilities` gives each label's frequency in y.
        """
        x, y = _as_checked_arrays(x, y)
        return _Linear(np.vstack([np.zeros((x.shape[1], y.shape[1])), logit(y.mean(0))]))


@dataclass(frozen=True)
class LogisticBaseline:
    """Fits a logistic regression for each label, with an L2 penalty that is chosen on held-out rows.

    Each regression minimises its mean logistic loss + (l2 / 2) ‖weights‖². One penalty serves all labels. It
    is chosen by accuracy, on the same split that `GridSearch` uses for that seed, and the largest wins a tie.
    The model is then fitted again on every row.

    Args:
        l2_penalties: The positive values of l2 to try.
        validation_fraction: The fraction of the rows that is held out to choose among them.
    """

    kind: ClassVar[str] = "multilabel baseline"
    l2_penalties: Sequence[float] = (1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 10.0)
    validation_fraction: float = 0.25

    def __post_init__(self) -> None:
        if not self.l2_penalties or not all(0 < value < np.inf for value in self.l2_penalties):
            raise InputError(f"l2_penalties must be a list of positive numbers, not {self.l2_penalties}")
        if not 0 < self.validation_fraction < 1:
            raise InputError(f"validation_fraction must be in (0, 1), not {self.validation_fraction}")

    def fit(self, x: ArrayLike, y: ArrayLike, seed: int = 0) -> Predictor:
        """Choose the penalty, and fit on all rows.

        Args:
            x: Features, of shape `(N, features)`. They are not standardised here.
            y: Labels of 0 and 1, of shape `(N, k)`.
            seed: The seed of the split.

        Returns:
            A function from features of shape `(M, features)` to labels of shape `(M, k)`. Its method
            `probabilities` gives the probabilities instead.
        """
        x, y = _as_checked_arrays(x, y)
        fit_rows, held_rows = (rows.numpy() for rows in holdout(len(x), self.validation_fraction, seed))
        solve = _logistic_solver(x[fit_rows], y[fit_rows])

        def validation_error(l2: float) -> float:
            predicted = _logits(x[held_rows], solve(l2)) > 0
            return np.mean(predicted != y[held_rows])

        best_l2 = min(sorted(self.l2_penalties, reverse=True), key=validation_error)
        return _Linear(_logistic_solver(x, y)(best_l2))


@dataclass(frozen=True)
class ExtraTreesBaseline:
    """Fits one forest of extremely randomised trees for all labels together, without tuning.

    Args:
        trees: The number of trees.
    """

    kind: ClassVar[str] = "multilabel baseline"
    trees: int = 200

    def __post_init__(self) -> None:
        if self.trees < 1:
            raise InputError(f"trees must be at least 1, not {self.trees}")

    def fit(self, x: ArrayLike, y: ArrayLike, seed: int = 0) -> Predictor:
        """Grow the forest with scikit-learn.

        Args:
            x: Features, of shape `(N, features)`.
            y: Labels of 0 and 1, of shape `(N, k)`.
            seed: The seed of the trees' random splits.

        Returns:
            A function from features of shape `(M, features)` to labels of shape `(M, k)`. Its method
            `probabilities` gives the mean over the trees instead.
        """
        from sklearn.ensemble import ExtraTreesRegressor  # This is slow to import, and rarely needed.

        x, y = _as_checked_arrays(x, y)
        # On targets of 0 and 1, splitting by variance is the same as by Gini impurity. The regressor
        # therefore grows the classifier's trees, at less cost.
        forest = ExtraTreesRegressor(
            self.trees, max_features="sqrt", random_state=stream_seed(seed, "trees") % 2**32
        )
        forest.fit(x, y if y.shape[1] > 1 else y[:, 0])
        return _Forest.from_scikit_learn([estimator.tree_ for estimator in forest.estimators_])


def _logits(x: NDArray, weights: NDArray) -> NDArray:
    return x @ weights[:-1] + weights[-1]


def _logistic_solver(x: NDArray, y: NDArray) -> Callable[[float], NDArray]:
    """Return a function that fits all labels for a given l2, and gives the weights of a `_Linear`.

    All labels form one L-BFGS problem. We solve it in the principal axes of x, scaled by the curvature at the
    constant prediction, where it takes tens of iterations instead of hundreds. Unlike scikit-learn, this also
    accepts a label that never varies.
    """
    rows = len(x)
    mean = x.mean(0)
    left_vectors, singular_values, axes = np.linalg.svd(x - mean, full_matrices=False)
    design = np.column_stack([left_vectors * singular_values, np.ones(rows)])
    frequencies = (y.sum(0) + 0.5) / (rows + 1)  # The smoothing keeps their logits finite.
    curvature = np.outer(np.square(design).mean(0), frequencies * (1 - frequencies))
    start = np.zeros_like(curvature)
    start[-1] = logit(frequencies)

    def solve(l2: float) -> NDArray:
        penalty = np.append(np.full(len(singular_values), l2), 0)[:, None]  # The biases have no penalty.
        scale = (curvature + penalty) ** -0.5

        def loss_and_gradient(flat: NDArray) -> tuple[float, NDArray]:
            weights = start + scale * flat.reshape(start.shape)
            logits = design @ weights
            losses = np.log1p(np.exp(-np.abs(logits))) + np.maximum(logits, 0) - y * logits
            gradient = design.T @ (expit(logits) - y) / rows + penalty * weights
            return losses.sum() / rows + (penalty * weights**2).sum() / 2, (scale * gradient).ravel()

        result = minimize(
            loss_and_gradient, np.zeros(start.size), jac=True, method="L-BFGS-B", options={"gtol": 3e-4}
        )
        # Undo the scaling, and then the rotation and the centring.
        rotated = start + scale * result.x.reshape(start.shape)
        weights = axes.T @ rotated[:-1]
        return np.vstack([weights, rotated[-1] - mean @ weights])

    return solve


def _as_checked_arrays(x: ArrayLike, y: ArrayLike) -> tuple[NDArray, NDArray]:
    """Convert features and labels to float64 matrices, and raise `InputError` if they cannot be fitted."""
    x = np.asarray(x, dtype=np.float64)
    y = np.asarray(y, dtype=np.float64)
    if x.ndim != 2 or y.ndim != 2 or len(x) != len(y) or not y.size:
        raise InputError(
            f"x and y must be matrices with the same, nonzero number of rows, not {x.shape} and {y.shape}"
        )
    if not np.isfinite(x).all():
        raise InputError("x has missing or infinite values. Impute or drop them first")
    if not np.isin(y, (0, 1)).all():
        raise InputError("y must hold only 0 and 1")
    return x, y
