"""Test the classifier's single training run, and the threshold that it chooses on held-out rows."""

import pickle

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.metrics import f1_score

from ebmlab import fenchel_young as fy
from ebmlab.errors import DivergenceError
from ebmlab.estimators import EnergyMultilabelClassifier
from ebmlab.learners import adaptive
from ebmlab.learners.threshold import CANDIDATES, best_threshold
from ebmlab.randomness import batch_indices

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(600, 8))
CLEAN = (X[:, :3] > 0).astype(int)
# Each of these labels is on in about a fifth of the rows, and is seldom likelier than not.
NOISY = (0.7 * X[:, :6] + RANDOM.logistic(size=(600, 6)) > 1.5).astype(int)


def fitted(y, x=X, **settings):
    return EnergyMultilabelClassifier(**{"random_state": 0, "steps": 60} | settings).fit(x[:400], y[:400])


def test_training_equals_a_plain_loop_that_solves_for_the_error(monkeypatch):
    monkeypatch.setattr(adaptive, "DROPOUT", 0.0)
    x, y = torch.tensor(X[:100]).float(), torch.tensor(NOISY[:100]).float()
    ours, plain = fy.PairwiseEnergy(8, 6, hidden=5), fy.PairwiseEnergy(8, 6, hidden=5)
    plain.load_state_dict(ours.state_dict())
    last_l2 = adaptive.AdaptiveTraining(0.02, steps=10, batch_size=32).fit(ours, x, y, 8.0, seed=3)

    plain.unary[2].bias.data = 2 * y.mean(0) - 1
    error = variance = float(y.var(0, correction=0).sum())
    squared_noise = 8.0 * variance / (100 * 6)
    first_l2 = min(4 * squared_noise, squared_noise**0.5 / 2)
    optimiser = torch.optim.Adam(plain.parameters(), betas=(0.9, 0.99))
    for step in range(10):
        rows = batch_indices(100, 32, 3, step)
        error = 0.9 * error + 0.1 * float((plain.predict(x[rows]) - y[rows]).square().sum(1).mean())
        l2 = first_l2 * error / variance
        penalty = sum(value.square().sum() for value in plain.parameters() if value.dim() == 2)
        loss = fy.FenchelYoungLoss()(plain.argmax, plain(x[rows]), y[rows]).mean() + l2 / 2 * penalty
        optimiser.param_groups[0]["lr"] = 0.02 * (1 - step / 10)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert last_l2 == pytest.approx(l2, rel=1e-3)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("energy", ["pairwise", "unary", "spen", "concave_spen"])
def test_it_learns_and_leaves_no_dropout_behind(energy):
    state = torch.get_rng_state()
    model = fitted(CLEAN, energy=energy)
    assert torch.equal(state, torch.get_rng_state())
    assert (model.predict(X[400:]) == CLEAN[400:]).mean() > 0.94
    assert (pickle.loads(pickle.dumps(model)).predict_proba(X) == model.predict_proba(X)).all()


def test_the_penalty_is_larger_for_noisy_labels():
    shuffled = CLEAN[np.random.default_rng(0).permutation(600)]
    assert fitted(shuffled).best_params_["l2"] > 3 * fitted(CLEAN).best_params_["l2"]


def test_a_sparse_matrix_with_repeated_entries_gives_the_dense_model():
    x = X.clip(min=0)
    single = sparse.csr_array(x)
    halves = sparse.csr_array((single.data.repeat(2) / 2, single.indices.repeat(2), 2 * single.indptr))
    expected = fitted(CLEAN, x, steps=10).predict_proba(x)
    assert fitted(CLEAN, halves, steps=10).predict_proba(halves) == pytest.approx(expected, abs=1e-4)
    assert halves.nnz == 2 * single.nnz


@pytest.mark.parametrize("value", [0, 1])
def test_constant_labels_and_features_are_learnt(value):
    y = np.full((600, 3), value)
    assert (fitted(y, np.ones_like(X), steps=10, threshold="macro_f1").predict(X[:5] * 0 + 1) == value).all()


def test_divergence_is_reported():
    with pytest.raises(DivergenceError, match="learning rate"):
        fitted(CLEAN, learning_rate=1e30)


@pytest.mark.parametrize("average", ["micro", "macro"])
def test_the_threshold_is_the_best_by_scikit_learn(average):
    random = np.random.default_rng(1)
    p = (random.random((80, 4)) * [1, 0.6, 0.3, 0.1]).round(2)  # Many lie exactly on a candidate.
    truth = random.random(p.shape) < p * [1, 1, 1, 0]
    scores = [f1_score(truth, p > value, average=average, zero_division=np.nan) for value in CANDIDATES]
    assert best_threshold(truth, p, f"{average}_f1") == CANDIDATES[np.argmax(scores)]


@pytest.mark.parametrize("l2", [None, (0.01, 0.1)])
def test_a_chosen_threshold_raises_f1_and_changes_no_probability(l2):
    usual, tuned = fitted(NOISY, l2=l2), fitted(NOISY, l2=l2, threshold="micro_f1")
    p = usual.predict_proba(X[400:])
    assert (tuned.predict_proba(X[400:]) == p).all()
    assert (tuned.predict(X[400:]) == (p > tuned.threshold_)).all()
    before, after = (f1_score(NOISY[400:], m.predict(X[400:]), average="micro") for m in (usual, tuned))
    assert after > before + 0.1


def test_the_threshold_is_chosen_on_rows_that_its_model_has_not_seen():
    # The network can memorise these random labels, so its training rows would give a threshold near 0.5.
    random = np.random.default_rng(0)
    x, y = random.normal(size=(120, 100)), (random.random((120, 5)) < 0.3).astype(int)
    model = fitted(y, x, l2=0.0, learning_rate=0.01, threshold="micro_f1")
    assert (model.predict_proba(x).round() == y).mean() > 0.99
    assert model.threshold_ < 0.25


def test_a_classifier_that_was_pickled_without_a_threshold_predicts_at_a_half():
    model = fitted(NOISY, steps=10)
    expected = model.predict(X)
    del model.threshold, model.threshold_
    restored = pickle.loads(pickle.dumps(model))
    assert (restored.predict(X) == expected).all()
    assert restored.get_params()["threshold"] == 0.5
