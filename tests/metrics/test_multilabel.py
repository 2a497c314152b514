"""Tests the multilabel metrics against scikit-learn, and against small cases with known answers."""

import numpy as np
import pytest
from sklearn import metrics

from ebmlab.errors import InputError
from ebmlab.metrics.multilabel import label_scores, multilabel_scores, row_accuracy


@pytest.mark.parametrize("density", [0, 0.02, 0.5])
def test_scores_match_scikit_learn(density):
    truth, predicted = np.random.default_rng(0).random((2, 30, 8)) < density
    expected = {
        "accuracy": 1 - metrics.hamming_loss(truth, predicted),
        "micro_f1": metrics.f1_score(truth, predicted, average="micro", zero_division=1),
        "macro_f1": metrics.f1_score(truth, predicted, average="macro", zero_division=1),
        "subset_accuracy": metrics.accuracy_score(truth, predicted),
    }
    assert multilabel_scores(truth, predicted) == pytest.approx({k: 100 * v for k, v in expected.items()})


def test_each_labels_scores():
    truth = [[1, 0, 1], [0, 0, 1], [1, 0, 0], [0, 0, 0]]
    p = [[0.9, 0, 0.4], [0.8, 0.1, 0.3], [0.2, 0, 0.2], [0.1, 0, 0.1]]
    expected = {
        "positives": [2, 0, 2],
        "accuracy": [50, 100, 50],
        "precision": [50, np.nan, np.nan],
        "recall": [50, np.nan, 0],
        "f1": [50, 100, 0],
        "average_precision": [(100 + 200 / 3) / 2, np.nan, 100],
    }
    assert {name: values.tolist() for name, values in label_scores(truth, p).items()} == {
        name: pytest.approx(values, nan_ok=True) for name, values in expected.items()
    }
    with pytest.raises(InputError, match="probabilities"):
        label_scores([[1]], [[np.nan]])


def test_row_accuracy():
    assert row_accuracy([[1, 0], [1, 1], [0, 0]], [[1, 0], [0, 1], [1, 1]]).tolist() == [100, 50, 0]


@pytest.mark.parametrize(("predicted", "message"), [([[0.3, 1]], "threshold"), ([[1]], "one shape")])
def test_bad_input(predicted, message):
    with pytest.raises(InputError, match=message):
        multilabel_scores([[0, 1]], predicted)
