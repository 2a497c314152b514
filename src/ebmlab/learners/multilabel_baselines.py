"""Baselines for multilabel tables: `fit(x, y, seed)` returns a function from rows to 0/1 labels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize
from scipy.special import expit, logit

from ebmlab.errors import InputError
from ebmlab.learners.grid import holdout
from ebmlab.randomness import stream_seed

FOREST_ROWS = 128


class Predictor(ABC):
    """A fitted baseline. Its attributes are all arrays, so model.pt can keep it with no pickle."""

    @abstractmethod
    def probabilities(self, rows: ArrayLike) -> NDArray: ...

    def __call__(self, rows: ArrayLike) -> NDArray:
        return (self.probabilities(rows) > 0.5).astype(np.int64)

    @staticmethod
    def of(**arrays: NDArray) -> "Predictor":
        return _Linear(**arrays) if "weights" in arrays else _Forest(**arrays)


@dataclass(frozen=True)
class _Linear(Predictor):
    weights: NDArray  # with the biases in the last row

    def probabilities(self, rows: ArrayLike) -> NDArray:
        return expit(_logits(np.asarray(rows), self.weights))


@dataclass(frozen=True)
class _Forest(Predictor):
    """All trees' nodes end to end, depth first: a node's left child is the next one."""

    roots: NDArray
    right: NDArray  # a node's right child, or ~i for a leaf with the i-th of `leaves`
    feature: NDArray
    threshold: NDArray
    leaves: NDArray

    @classmethod
    def of_trees(cls, trees: Sequence[Any]) -> "_Forest":
        """From scikit-learn's."""
        roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
        distinct: dict[bytes, int] = {}
        right = []
        for root, tree in zip(roots, trees, strict=True):
            is_leaf, children = tree.children_right < 0, tree.children_right + root
            children[is_leaf] = [
                ~distinct.setdefault(v.tobytes(), len(distinct)) for v in tree.value[is_leaf]
            ]
            right.append(children)
        exact = np.concatenate([tree.threshold for tree in trees])
        near = exact.astype(np.float32)  # rounded down, it splits float32 rows in the same way
        return cls(
            roots,
            np.concatenate(right, dtype=np.int32),
            np.concatenate([tree.feature.clip(0) for tree in trees], dtype=np.int32),
            np.where(near > exact, np.nextafter(near, -np.inf), near),
            np.stack([np.frombuffer(leaf) for leaf in distinct]),
        )

    def probabilities(self, rows: ArrayLike) -> NDArray:
        x = np.asarray(rows, np.float32)
        return np.concatenate(
            [self._mean_leaf(x[i : i + FOREST_ROWS]) for i in range(0, len(x), FOREST_ROWS)]
        )

    def _mean_leaf(self, x: NDArray) -> NDArray:
        nodes = np.repeat(self.roots, len(x))
        inner = np.arange(len(nodes))
        while len(inner := inner[self.right[nodes[inner]] >= 0]):
            at = nodes[inner]
            left = x[inner % len(x), self.feature[at]] <= self.threshold[at]
            nodes[inner] = np.where(left, at + 1, self.right[at])
        return self.leaves[~self.right[nodes.reshape(-1, len(x))]].mean(0)


@dataclass(frozen=True)
class ConstantBaseline:
    """Each label's majority value in the training set. A tie is off."""

    kind: ClassVar[str] = "multilabel baseline"

    def fit(self, x: ArrayLike, y: ArrayLike, seed: int = 0) -> Predictor:
        x, y = _checked(x, y)
        return _Linear(np.vstack([np.zeros((x.shape[1], y.shape[1])), logit(y.mean(0))]))


@dataclass(frozen=True)
class LogisticBaseline:
    """A logistic regression for each label, on mean loss + (l2 / 2) ‖weights‖².

    One penalty serves all labels. It is chosen by accuracy on the split that `GridSearch` uses
    for that seed, and the model is then fitted again on every row.
    """

    kind: ClassVar[str] = "multilabel baseline"
    l2_penalties: Sequence[float] = (1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 10.0)
    validation_fraction: float = 0.25

    def __post_init__(self) -> None:
        if not self.l2_penalties or not all(0 < value < np.inf for value in self.l2_penalties):
            raise InputError(f"l2_penalties must list positive numbers, not {self.l2_penalties}")
        if not 0 < self.validation_fraction < 1:
            raise InputError(f"validation_fraction must be in (0, 1), not {self.validation_fraction}")

    def fit(self, x: ArrayLike, y: ArrayLike, seed: int = 0) -> Predictor:
        x, y = _checked(x, y)
        fit, held = (rows.numpy() for rows in holdout(len(x), self.validation_fraction, seed))
        solve = _logistic_solver(x[fit], y[fit])
        l2 = min(
            sorted(self.l2_penalties, reverse=True),
            key=lambda l2: np.mean((_logits(x[held], solve(l2)) > 0) != y[held]),
        )
        return _Linear(_logistic_solver(x, y)(l2))


@dataclass(frozen=True)
class ExtraTreesBaseline:
    """One forest of extremely randomised trees for all labels, untuned."""

    kind: ClassVar[str] = "multilabel baseline"
    trees: int = 200

    def __post_init__(self) -> None:
        if self.trees < 1:
            raise InputError(f"trees must be at least 1, not {self.trees}")

    def fit(self, x: ArrayLike, y: ArrayLike, seed: int = 0) -> Predictor:
        from sklearn.ensemble import ExtraTreesRegressor  # slow to import

        x, y = _checked(x, y)
        # On 0/1 targets variance is Gini impurity, so these are the classifier's trees at less cost.
        forest = ExtraTreesRegressor(
            self.trees, max_features="sqrt", random_state=stream_seed(seed, "trees") % 2**32
        ).fit(x, y if y.shape[1] > 1 else y[:, 0])
        return _Forest.of_trees([estimator.tree_ for estimator in forest.estimators_])


def _logits(x: NDArray, weights: NDArray) -> NDArray:
    return x @ weights[:-1] + weights[-1]


def _logistic_solver(x: NDArray, y: NDArray) -> Callable[[float], NDArray]:
    """l2 -> weights, with the biases in the last row. It copes with a label that never varies.

    All labels form one L-BFGS problem. In x's principal axes, and scaled by the curvature at the
    constant prediction, it takes tens of iterations where it would take hundreds.
    """
    mean, rows = x.mean(0), len(x)
    left, singular, axes = np.linalg.svd(x - mean, full_matrices=False)
    design = np.column_stack([left * singular, np.ones(rows)])
    prior = (y.sum(0) + 0.5) / (rows + 1)
    curvature = np.outer(np.square(design).mean(0), prior * (1 - prior))
    start = np.zeros_like(curvature)
    start[-1] = logit(prior)

    def solve(l2: float) -> NDArray:
        penalty = np.append(np.full(len(singular), l2), 0)[:, None]
        scale = (curvature + penalty) ** -0.5

        def objective(flat: NDArray) -> tuple[float, NDArray]:
            weights = start + scale * flat.reshape(start.shape)
            logits = design @ weights
            losses = np.log1p(np.exp(-np.abs(logits))) + np.maximum(logits, 0) - y * logits
            gradient = design.T @ (expit(logits) - y) / rows + penalty * weights
            return losses.sum() / rows + (penalty * weights**2).sum() / 2, (scale * gradient).ravel()

        result = minimize(
            objective, np.zeros(start.size), jac=True, method="L-BFGS-B", options={"gtol": 3e-4}
        )
        rotated = start + scale * result.x.reshape(start.shape)
        weights = axes.T @ rotated[:-1]
        return np.vstack([weights, rotated[-1] - mean @ weights])

    return solve


def _checked(x: ArrayLike, y: ArrayLike) -> tuple[NDArray, NDArray]:
    x, y = np.asarray(x, dtype=np.float64), np.asarray(y, dtype=np.float64)
    if x.ndim != 2 or y.ndim != 2 or len(x) != len(y) or not y.size:
        raise InputError(f"x and y must be matrices with the same rows, not {x.shape} and {y.shape}")
    if not np.isfinite(x).all() or not np.isin(y, (0, 1)).all():
        raise InputError("x must be finite, and y must hold only 0 and 1")
    return x, y
