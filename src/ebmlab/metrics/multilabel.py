"""Scores of label matrices, all in %."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ebmlab.errors import InputError


def row_accuracy(truth: ArrayLike, predicted: ArrayLike) -> NDArray[np.float64]:
    """The share of each row's labels that are right: `(n, k) -> (n,)`. Its mean is `accuracy`."""
    truth, predicted = _labels(truth, predicted)
    return 100 * (truth == predicted).mean(1)


def multilabel_scores(truth: ArrayLike, predicted: ArrayLike) -> dict[str, float]:
    """`accuracy` (per label), `micro_f1`, `macro_f1` and `subset_accuracy` (whole rows).

    An F1 of 0/0, where nothing is on and nothing is predicted, is 100: no mistake was made. So a
    label that is absent from the truth adds 100 to `macro_f1`'s mean unless it is predicted.
    """
    truth, predicted = _labels(truth, predicted)
    right = truth == predicted
    hits, sizes = 2 * (truth & predicted).sum(0), truth.sum(0) + predicted.sum(0)
    shares = {
        "accuracy": right.mean(),
        "micro_f1": hits.sum() / sizes.sum() if sizes.any() else 1,
        "macro_f1": _share(hits, sizes).mean(),
        "subset_accuracy": right.all(1).mean(),
    }
    return {name: 100 * float(share) for name, share in shares.items()}


def label_scores(truth: ArrayLike, probabilities: ArrayLike) -> dict[str, NDArray[np.float64]]:
    """For each label: its count of `positives`, and `accuracy`, `precision`, `recall` and `f1` at p > 0.5.

    `average_precision` is scikit-learn's, and its mean is mAP. What is undefined is NaN, as it is for a
    label with no positives, but an F1 of 0/0 is 100.
    """
    from sklearn.metrics import average_precision_score  # slow to import

    p = np.asarray(probabilities, np.float64)
    if not ((p >= 0) & (p <= 1)).all():
        raise InputError("probabilities must lie in [0, 1]")
    truth, predicted = _labels(truth, p > 0.5)
    hits, positives, guesses = (truth & predicted).sum(0), truth.sum(0), predicted.sum(0)
    columns = zip(truth.T, p.T, strict=True)
    shares = {
        "accuracy": (truth == predicted).mean(0),
        "precision": _share(hits, guesses, np.nan),
        "recall": _share(hits, positives, np.nan),
        "f1": _share(2 * hits, positives + guesses),
        "average_precision": np.array(
            [average_precision_score(y, q) if y.any() else np.nan for y, q in columns]
        ),
    }
    return {"positives": positives} | {name: 100 * share for name, share in shares.items()}


def _share(parts: NDArray[np.int64], wholes: NDArray[np.int64], empty: float = 1.0) -> NDArray[np.float64]:
    return np.divide(parts, wholes, out=np.full(len(wholes), empty), where=wholes > 0)


def _labels(truth: ArrayLike, predicted: ArrayLike) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    truth, predicted = np.asarray(truth), np.asarray(predicted)
    if truth.ndim != 2 or truth.shape != predicted.shape or not truth.size:
        raise InputError(f"need two non-empty matrices of one shape, not {truth.shape} and {predicted.shape}")
    if not (np.isin(truth, (0, 1)).all() and np.isin(predicted, (0, 1)).all()):
        raise InputError("labels must be 0 or 1: threshold probabilities first, as in p > 0.5")
    return truth.astype(bool), predicted.astype(bool)
