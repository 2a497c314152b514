"""Tests the multilabel baselines on a small synthetic task, and against scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from ebmlab.errors import InputError
from ebmlab.learners import ConstantBaseline, ExtraTreesBaseline, LogisticBaseline

RANDOM = np.random.default_rng(0)
X, FRESH = RANDOM.normal(size=(2, 300, 4))
Y = (X[:, :3] + 0.3 * RANDOM.normal(size=(300, 3)) > [-0.7, 0.3, 0.7]).astype(int)


def test_constant_is_the_majority():
    assert ConstantBaseline().fit(X, Y)(FRESH[:2]).tolist() == [[1, 0, 0]] * 2


def test_logistic_chooses_the_better_penalty_and_matches_scikit_learn():
    expected = [LogisticRegression(C=1 / (300 * 0.05), tol=1e-8).fit(X, y).predict(FRESH) for y in Y.T]
    assert (LogisticBaseline((0.05, 100)).fit(X, Y)(FRESH) != np.transpose(expected)).sum() <= 1


@pytest.mark.parametrize("baseline", [LogisticBaseline(), ExtraTreesBaseline(20)])
def test_baselines_learn_and_cope_with_an_absent_label(baseline):
    y = np.column_stack([Y, np.zeros(300)])
    predicted = baseline.fit(X, y, seed=1)(FRESH)
    assert (predicted == ([-0.7, 0.3, 0.7, np.inf] < FRESH)).mean() > 0.93
    assert (predicted == baseline.fit(X, y, seed=1)(FRESH)).all()
    with pytest.raises(InputError, match="only 0 and 1"):
        baseline.fit(X, 2 * Y)
