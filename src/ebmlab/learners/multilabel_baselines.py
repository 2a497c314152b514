"""Baselines for multilabel tables: `fit(x, y, seed)` returns a function from rows to 0/1 labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import minimize
from scipy.special import expit, logit
from sklearn.ensemble import ExtraTreesRegressor

from ebmlab.errors import InputError
from ebmlab.learners.grid import holdout
from ebmlab.randomness import stream_seed

Predictor = Callable[[NDArray], NDArray]


@dataclass(frozen=True)
class ConstantBaseline:
    """Each label's majority value in the training set. A tie is off."""

    kind: ClassVar[str] = "multilabel baseline"

    def fit(self, x: ArrayLike, y: ArrayLike, seed: int = 0) -> Predictor:
        majority = (_checked(x, y)[1].mean(0) > 0.5).astype(np.int64)
        return lambda rows: np.tile(majority, (len(rows), 1))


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
        weights = _logistic_solver(x, y)(l2)
        return lambda rows: (_logits(np.asarray(rows), weights) > 0).astype(np.int64)


@dataclass(frozen=True)
class ExtraTreesBaseline:
    """One forest of extremely randomised trees for all labels, untuned."""

    kind: ClassVar[str] = "multilabel baseline"
    trees: int = 200

    def __post_init__(self) -> None:
        if self.trees < 1:
            raise InputError(f"trees must be at least 1, not {self.trees}")

    def fit(self, x: ArrayLike, y: ArrayLike, seed: int = 0) -> Predictor:
        x, y = _checked(x, y)
        # On 0/1 targets variance is Gini impurity, so these are the classifier's trees at less cost.
        forest = ExtraTreesRegressor(
            self.trees, max_features="sqrt", random_state=stream_seed(seed, "trees") % 2**32
        ).fit(x, y if y.shape[1] > 1 else y[:, 0])
        return lambda rows: (forest.predict(rows).reshape(len(rows), -1) > 0.5).astype(np.int64)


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
