"""Compare predicted labels with the true ones. All scores are percentages."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ebmlab.errors import InputError


def row_accuracy(truth: ArrayLike, predicted: ArrayLike) -> NDArray[np.float64]:
    """Return the percentage of each row's labels that are right.

    Args:
        truth: The true labels, as a matrix of 0 and 1 with shape `(N, k)`.
        predicted: The predicted labels, in the same form.

    Returns:
        An array of shape `(N,)`. Its mean is the `accuracy` of `multilabel_scores`.

    Example:
        >>> from ebmlab.metrics import row_accuracy
        >>> row_accuracy([[1, 0], [1, 1]], [[1, 0], [0, 1]])
        array([100.,  50.])
    """
    truth, predicted = _as_boolean_matrices(truth, predicted)
    return 100 * (truth == predicted).mean(1)


def multilabel_scores(truth: ArrayLike, predicted: ArrayLike) -> dict[str, float]:
    """Score predicted labels by accuracy and F1, in %.

        F1 = 2 · true positives / (labels that are on + labels that are predicted)

    A label that is neither on nor predicted in any row has no F1, and `macro_f1` leaves it out, as
    scikit-learn does with `zero_division=np.nan`. If that is true of every label, the prediction is exactly
    right, and both F1 scores are 100.

    Args:
        truth: The true labels, as a matrix of 0 and 1 with shape `(N, k)`.
        predicted: The predicted labels, in the same form.

    Returns:
        A dict of four scores. `accuracy` counts the entries that are right, and `subset_accuracy` the rows
        that are wholly right. `micro_f1` is the F1 of all entries together, and `macro_f1` is the mean of
        the labels' own F1.

    Example:
        >>> from ebmlab.metrics import multilabel_scores
        >>> multilabel_scores([[1, 0], [1, 1]], [[1, 0], [1, 0]])
        {'accuracy': 75.0, 'micro_f1': 80.0, 'macro_f1': 50.0, 'subset_accuracy': 50.0}
    """
    truth, predicted = _as_boolean_matrices(truth, predicted)
    correct = truth == predicted
    numerators = 2 * (truth & predicted).sum(0)
    denominators = truth.sum(0) + predicted.sum(0)
    if denominators.any():
        micro_f1 = numerators.sum() / denominators.sum()
        macro_f1 = float(np.nanmean(_divide(numerators, denominators)))
    else:
        micro_f1 = macro_f1 = 1.0
    fractions = {
        "accuracy": correct.mean(),
        "micro_f1": micro_f1,
        "macro_f1": macro_f1,
        "subset_accuracy": correct.all(1).mean(),
    }
    return {name: 100 * float(fraction) for name, fraction in fractions.items()}


def label_scores(truth: ArrayLike, probabilities: ArrayLike) -> dict[str, NDArray[np.float64]]:
    """Score each label on its own, in %. A label is predicted where its probability is above 0.5.

    Args:
        truth: The true labels, as a matrix of 0 and 1 with shape `(N, k)`.
        probabilities: The predicted probabilities, in [0, 1] and of shape `(N, k)`.

    Returns:
        A dict of arrays of shape `(k,)`. `positives` counts the rows in which the label is on. The others are
        `accuracy`, `precision`, `recall`, `f1` and scikit-learn's `average_precision`, whose mean is mAP.
        An undefined score is NaN: the precision of a label that is never predicted, the recall and average
        precision of one that is never on, and the F1 of one that is neither predicted nor on.

    Example:
        >>> from ebmlab.metrics import label_scores
        >>> label_scores([[1, 0], [1, 0]], [[0.9, 0.1], [0.2, 0.3]])["recall"]
        array([50., nan])
    """
    from sklearn.metrics import average_precision_score  # This is slow to import.

    p = np.asarray(probabilities, np.float64)
    if not ((p >= 0) & (p <= 1)).all():
        raise InputError("probabilities must lie in [0, 1], and must not be NaN")
    truth, predicted = _as_boolean_matrices(truth, p > 0.5)
    true_positives = (truth & predicted).sum(0)
    positives = truth.sum(0)
    predicted_positives = predicted.sum(0)
    average_precision = np.full(len(positives), np.nan)
    for label in np.flatnonzero(positives):
        average_precision[label] = average_precision_score(truth[:, label], p[:, label])
    fractions = {
        "accuracy": (truth == predicted).mean(0),
        "precision": _divide(true_positives, predicted_positives),
        "recall": _divide(true_positives, positives),
        "f1": _divide(2 * true_positives, positives + predicted_positives),
        "average_precision": average_precision,
    }
    return {"positives": positives} | {name: 100 * fraction for name, fraction in fractions.items()}


def _divide(numerators: NDArray[np.int64], denominators: NDArray[np.int64]) -> NDArray[np.float64]:
    """Divide counts, and give NaN without a warning wherever the denominator is zero."""
    return np.divide(numerators, denominators, out=np.full(len(denominators), np.nan), where=denominators > 0)


def _as_boolean_matrices(
    truth: ArrayLike, predicted: ArrayLike
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Convert both arguments, and raise `InputError` unless they are matrices of 0 and 1 with one shape."""
    truth = np.asarray(truth)
    predicted = np.asarray(predicted)
    if truth.ndim != 2 or truth.shape != predicted.shape or not truth.size:
        raise InputError(
            "the true and the predicted labels must be non-empty matrices of one shape, "
            f"but their shapes are {truth.shape} and {predicted.shape}"
        )
    if not (np.isin(truth, (0, 1)).all() and np.isin(predicted, (0, 1)).all()):
        raise InputError("labels must be 0 or 1: threshold probabilities first, as in p > 0.5")
    return truth.astype(bool), predicted.astype(bool)
