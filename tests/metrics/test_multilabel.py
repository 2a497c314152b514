"""Tests the multilabel metrics against scikit-learn, and against small cases with known answers."""

import numpy as np
import pytest
from sklearn import metrics

from ebmlab.errors import InputError
from ebmlab.metrics.multilabel import label_scores, multilabel_scores, row_accuracy


def draw_labels(density):
    """Draw true and predicted labels. The first three are never on, never predicted, and neither."""
    truth, predicted = np.random.default_rng(0).random((2, 30, 8)) < density
    truth[:, [0, 2]] = False
    predicted[:, [1, 2]] = False
    return truth, predicted


@pytest.mark.parametrize("density", [0.02, 0.5, 1])
def test_scores_match_scikit_learn(density):
    truth, predicted = draw_labels(density)
    expected = {
        "accuracy": 1 - metrics.hamming_loss(truth, predicted),
        "micro_f1": metrics.f1_score(truth, predicted, average="micro", zero_division=np.nan),
        "macro_f1": metrics.f1_score(truth, predicted, average="macro", zero_division=np.nan),
        "subset_accuracy": metrics.accuracy_score(truth, predicted),
    }
    assert multilabel_scores(truth, predicted) == pytest.approx({k: 100 * v for k, v in expected.items()})


@pytest.mark.parametrize("density", [0, 0.02, 0.5, 1])
def test_each_labels_scores_match_scikit_learn(density):
    truth, predicted = draw_labels(density)
    p = 0.6 * predicted + 0.4 * np.random.default_rng(1).random(truth.shape)
    precision, recall, f1, positives = metrics.precision_recall_fscore_support(
        truth, predicted, zero_division=np.nan
    )
    found = label_scores(truth, p)
    np.testing.assert_array_equal(found["positives"], positives)
    np.testing.assert_allclose(found["precision"], 100 * precision)
    np.testing.assert_allclose(found["recall"], 100 * recall)
    np.testing.assert_allclose(found["f1"], 100 * f1)
    assert np.isnan(found["average_precision"]).tolist() == (positives == 0).tolist()


def test_a_model_that_predicts_nothing_gets_no_f1_from_absent_labels():
    truth = np.zeros((20, 50), dtype=int)
    truth[0, 0] = 1
    scores = multilabel_scores(truth, np.zeros_like(truth))
    assert (scores["micro_f1"], scores["macro_f1"]) == (0, 0)


def test_without_any_label_only_an_empty_prediction_is_right():
    nothing = np.zeros((3, 3))
    assert set(multilabel_scores(nothing, nothing).values()) == {100}
    scores = multilabel_scores(nothing, np.diag([1, 0, 0]))
    assert (scores["micro_f1"], scores["macro_f1"]) == (0, 0)


def test_each_labels_scores():
    truth = [[1, 0, 1], [0, 0, 1], [1, 0, 0], [0, 0, 0]]
    p = [[0.9, 0, 0.4], [0.8, 0.1, 0.3], [0.2, 0, 0.2], [0.1, 0, 0.1]]
    expected = {
        "positives": [2, 0, 2],
        "accuracy": [50, 100, 50],
        "precision": [50, np.nan, np.nan],
        "recall": [50, np.nan, 0],
        "f1": [50, np.nan, 0],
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
