"""Choose the probability above which a label is predicted, so as to maximise F1 on held-out rows."""

import numpy as np
from numpy.typing import NDArray

F1_SCORES = ("micro_f1", "macro_f1")
CANDIDATES = np.arange(1, 100) / 100


def best_threshold(truth: NDArray[np.bool_], probabilities: NDArray[np.float64], score: str) -> float:
    """Return the one of 0.01, 0.02, ..., 0.99 that maximises an F1 score. A tie goes to the nearest to 0.5.

    All labels share the threshold, because a rare label has too few held-out positives to choose its own.

    Args:
        truth: The true labels, of shape `(N, labels)`.
        probabilities: The predicted probabilities, of the same shape.
        score: `micro_f1` or `macro_f1`, as `multilabel_scores` defines them.
    """
    if not truth.any():
        return 0.5
    labels = truth.shape[1]
    bins = len(CANDIDATES) + 1
    # An entry's cell holds its label, and the number of candidates that its probability exceeds.
    cells = np.searchsorted(CANDIDATES, probabilities) * labels + np.arange(labels)

    def count_above(entries: NDArray[np.int64]) -> NDArray[np.int64]:
        """Count, for each candidate and label, the entries whose probability exceeds that candidate."""
        counts = np.bincount(entries, minlength=bins * labels).reshape(bins, labels)
        return counts.sum(0) - counts.cumsum(0)[:-1]

    numerators = 2 * count_above(cells[truth])
    denominators = count_above(cells.ravel()) + truth.sum(0)
    if score == "micro_f1":
        f1 = numerators.sum(1) / denominators.sum(1)
    else:
        f1 = (numerators / denominators.clip(min=1)).sum(1) / (denominators > 0).sum(1)
    best = CANDIDATES[f1 == f1.max()]
    return float(best[np.abs(best - 0.5).argmin()])
