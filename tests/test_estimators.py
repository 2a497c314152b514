"""Tests that the estimator learns, and that it works wherever a scikit-learn classifier does."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import metrics
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from ebmlab.data.mulan import Mulan
from ebmlab.data.scaling import sparse_aware_scales
from ebmlab.errors import InputError
from ebmlab.estimators import ENERGIES, EnergyMultilabelClassifier
from ebmlab.learners import LogisticBaseline

X = np.random.default_rng(0).normal(size=(120, 5)).clip(min=0) * [1, 1e4, 1e-4, 1, 0]
Y = (X[:, :3] > 0).astype(int)


def small(**changes):
    settings = {"hidden": 16, "learning_rate": 0.1, "l2": 1e-3, "steps": 25, "random_state": 0}
    return EnergyMultilabelClassifier(**settings | changes)


@parametrize_with_checks([small(steps=8), small(steps=8, l2=None)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize("energy", ENERGIES)
def test_each_energy_learns_and_pickles(energy):
    model = small(energy=energy, l2=(1e-3, 10)).fit(X, Y)
    assert model.best_params_ == {"learning_rate": 0.1, "l2": 1e-3}
    assert (model.predict(X) == Y).mean() > 0.88
    assert (pickle.loads(pickle.dumps(model)).predict_proba(X) == model.predict_proba(X)).all()


def test_sparse_matrices_and_data_frames_give_the_same_model():
    expected = small().fit(X, Y).predict_proba(X)
    frame = pd.DataFrame(X, columns=list("abcde"))
    for x, y in [(sparse.csc_matrix(X), sparse.csr_array(Y)), (frame, pd.DataFrame(Y == 1))]:
        model = small().fit(x, y)
        assert model.predict_proba(x) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[list("edcba")])


@pytest.mark.parametrize("kind", [np.array, sparse.csr_matrix])
def test_sparse_columns_are_scaled_by_their_nonzero_values(kind):
    columns = [[0] * 8 + [1], [1] * 8 + [0], [0] * 7 + [1, -7], [0] * 6 + [1, 2, 3], [0] * 9]
    x = kind(np.transpose(columns).astype(float))
    assert sparse_aware_scales(x, np.full(5, 9.0)).tolist() == [1, 1, 5, 9, 9]


def test_missing_values_do_not_count_towards_a_scale():
    x = np.transpose([[1] * 4 + [0, np.nan], [0] * 4 + [3, np.nan], [2] + [np.nan] * 5])
    assert sparse_aware_scales(x, np.full(3, 9.0)).tolist() == [1, 3, 9]


@pytest.mark.slow
def test_it_keeps_up_with_logistic_regression_on_rare_words_and_labels():
    random = np.random.default_rng(0)
    y = random.random((900, 20)) < 0.3 / np.arange(1, 21)
    x = random.random((900, 1000)) < 1.5 / np.arange(10, 1010)
    x[:, 500:540] |= y.repeat(2, axis=1) & (random.random((900, 40)) < 0.8)
    ours = EnergyMultilabelClassifier(random_state=0, learning_rate=0.02, l2=(1e-3, 1e-2), steps=150)
    errors = [
        (model.fit(sparse.csr_array(x[:300]), y[:300]).predict(x[300:]) != y[300:]).mean()
        for model in (ours, OneVsRestClassifier(LogisticRegression(C=10)))
    ]
    assert errors[0] < 1.2 * errors[1]


@pytest.mark.parametrize("l2", [1e-3, None])
def test_a_sparse_matrix_is_never_dense_as_a_whole(l2):
    x = sparse.eye_array(5000, format="csr")
    small(steps=1).fit(X, Y)
    tracemalloc.start()
    small(steps=2, l2=l2).fit(x, np.resize(Y, (5000, 3)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 5000**2 / 10


def test_grid_search_over_a_pipeline():
    x = X.copy()
    x[::7, 3] = np.nan
    losses = {"energymultilabelclassifier__loss": ["energy", "fenchel_young"]}
    search = GridSearchCV(make_pipeline(SimpleImputer(), small()), losses, scoring="f1_micro", cv=2).fit(x, Y)
    assert search.best_estimator_[-1].loss == "fenchel_young"
    assert search.best_score_ > 0.85


@pytest.mark.filterwarnings("ignore:.*(sum to one|column-vector)")
@pytest.mark.parametrize("y", [Y[:, 0], Y[:, :1], Y[:, :2], Y], ids=["vector", "one", "two", "three"])
def test_scorers_get_the_probabilities_of_every_label(y):
    model = make_pipeline(SimpleImputer(), small(steps=3)).fit(X, y)
    p = model.predict_proba(X)
    if y.size == len(y):  # A single label is a binary task, which is scored on the positive class.
        p = p[:, 1]
    expected = {
        "roc_auc": metrics.roc_auc_score(y, p),
        "average_precision": metrics.average_precision_score(y, p),
        "neg_log_loss": -metrics.log_loss(y, p),
        "neg_brier_score": -metrics.brier_score_loss(y, p),
        "f1_macro": metrics.f1_score(y, p > 0.5, average="macro"),
        "accuracy": metrics.accuracy_score(y, p > 0.5),
    }
    assert metrics.check_scoring(model, list(expected))(model, X, y) == pytest.approx(expected)


def test_a_ranking_scorer_works_with_two_labels():
    y = Y[:, :2]
    model = small(steps=3).fit(X, y)
    scorer = metrics.make_scorer(
        metrics.label_ranking_loss, response_method=("decision_function", "predict_proba")
    )
    assert scorer(model, X, y) == metrics.label_ranking_loss(y, model.predict_proba(X))


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
@pytest.mark.parametrize("y", [Y[:, 0], Y[:, :2], Y], ids=["vector", "two", "three"])
def test_cross_val_predict_equals_fitting_each_fold(y, method):
    folds = [getattr(small(steps=3).fit(X[fit], y[fit]), method)(X[held]) for fit, held in KFold(2).split(X)]
    found = cross_val_predict(small(steps=3), X, y, cv=KFold(2), method=method)
    np.testing.assert_array_equal(found, np.concatenate(folds))


@pytest.mark.parametrize(
    ("changes", "y", "message"),
    [
        ({"energy": "crf"}, Y, "one of linear"),
        ({"loss": None}, Y, "one of fenchel_young"),
        ({"steps": 2.5}, Y, "steps"),
        ({"l2": -1}, Y, "l2"),
        ({"l2": None, "learning_rate": 0}, Y, "learning_rate must be positive"),
        ({"l2": None, "validation_fraction": 1}, Y, "validation_fraction"),
        ({"threshold": "f1"}, Y, "micro_f1 or macro_f1"),
        ({"threshold": 1}, Y, "a number in"),
        ({"threshold": "micro_f1"}, Y[:, 0], "TunedThresholdClassifierCV"),
        ({}, 2 * Y - 1, "only 0 and 1, but it has -1"),
    ],
)
def test_bad_input_names_its_cause(changes, y, message):
    with pytest.raises(InputError, match=message):
        small(**changes).fit(X, y)


def test_defaults_keep_up_with_tuned_logistic_regression(real_data):
    data = Mulan("emotions").load(real_data("multilabel/emotions"))
    ours = EnergyMultilabelClassifier(random_state=0).fit(data.x_train, data.y_train).predict
    theirs = LogisticBaseline().fit(data.x_train, data.y_train)
    assert (ours(data.x_test) == data.y_test).mean() > (theirs(data.x_test) == data.y_test).mean() - 0.01
