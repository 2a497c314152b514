"""`EnergyRegressor` learns densities, and works wherever a scikit-learn regressor does."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from ebmlab.errors import DivergenceError, InputError
from ebmlab.estimators import EnergyRegressor

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(200, 2))
Y = 3 * X[:, 0] + RANDOM.normal(size=200)


def small(**changes):
    settings = {"members": 1, "width": 16, "blocks": 1, "steps": 40, "learning_rate": 0.03, "random_state": 0}
    return EnergyRegressor(**settings | changes)


@pytest.fixture(autouse=True)
def _few_validations(monkeypatch):
    monkeypatch.setattr("ebmlab.learners.ensemble.VALIDATIONS", 2)  # They would take most of a tiny fit.


@parametrize_with_checks([small(steps=25)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_it_learns_two_modes_and_skew_from_one_categorical_column():
    random = np.random.default_rng(1)
    kinds = np.repeat(["modes", "skewed"], 1000)
    modes = random.choice([-2, 2], 1000, p=[0.3, 0.7]) + 0.3 * random.normal(size=1000)
    y = 1000 + 10 * np.concatenate([modes, random.lognormal(0, 0.6, 1000)])
    model = small(steps=300, dropout=0).fit(pd.DataFrame({"kind": kinds}), y)
    rows = pd.DataFrame({"kind": ["modes", "skewed"]})

    low, between, high = model.log_density(rows, [[980, 1000, 1020]] * 2)[0]
    assert [low, high] == pytest.approx(np.log([0.3, 0.7]) + stats.norm.logpdf(0, scale=3), abs=0.3)
    assert between < low - 2
    quantiles = model.predict_quantiles(rows, [0.1, 0.5, 0.9])
    assert quantiles[1] - 1000 == pytest.approx(10 * stats.lognorm(0.6).ppf([0.1, 0.5, 0.9]), rel=0.2)

    # In the target's own units, all four methods describe one density.
    grid = np.linspace(700, 1300, 6001)
    density = np.exp(model.log_density(rows, [grid, grid]))
    cdf = integrate.cumulative_trapezoid(density, grid, initial=0)
    assert cdf[:, -1] == pytest.approx(1, abs=1e-3)
    assert model.predict(rows) - 1000 == pytest.approx(
        integrate.trapezoid(density * (grid - 1000), grid), abs=0.05
    )
    assert np.interp(quantiles[0], grid, cdf[0]) == pytest.approx([0.1, 0.5, 0.9], abs=1e-3)
    samples = model.sample(rows, 5000, random_state=0)
    assert stats.kstest(samples[0], lambda y: np.interp(y, grid, cdf[0])).pvalue > 0.01
    assert (model.sample(rows, 5000, random_state=0) == samples).all()


def test_a_data_frame_may_have_categories_and_gaps_and_that_a_value_is_missing_is_information():
    colours = np.resize(["red", "green", None], 200)
    frame = pd.DataFrame({"size": pd.array(X[:, 0], "Float64"), "colour": colours, "flag": X[:, 1] > 0})
    frame["site"] = pd.Categorical(np.resize([7, 30], 200))
    frame.loc[::4, "size"] = pd.NA
    y = np.where(frame["size"].isna(), 20, Y) + 10 * (colours == "red")
    model = pickle.loads(pickle.dumps(small(steps=150).fit(frame, y)))
    assert model.score(frame, y) > 0.9
    unseen = model.predict(frame.assign(colour="mauve"))
    assert (unseen == model.predict(frame.assign(colour=None))).all()
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame.iloc[:, ::-1])


def test_it_works_in_a_pipeline():
    assert cross_val_score(make_pipeline(StandardScaler(), small()), X, Y, cv=2).min() > 0.7


def test_the_order_of_the_rows_has_no_effect():
    assert (small().fit(X[::-1], Y[::-1]).predict(X) == small().fit(X, Y).predict(X)).all()


def test_constant_columns_and_far_values_give_finite_answers():
    model = small().fit(np.c_[X, np.full(200, 0.1), np.full(200, np.nan)], Y)
    far = [[1e300, -1e300, 0.1, np.nan], [np.nan] * 4]
    answers = [model.predict(far), model.predict_quantiles(far), model.sample(far, 3)]
    assert all(np.isfinite(answer).all() for answer in [*answers, model.log_density(far, [1e300, -1e308])])
    same, changed = model.predict([[1, 1, 0.1, np.nan], [1, 1, 500, 3]])
    assert same == pytest.approx(changed, abs=1e-12)


def test_one_wild_training_row_does_not_spoil_the_others():
    model = small(steps=80).fit(np.r_[X, [[1e30, 0]]], np.r_[Y, 1e40])
    assert model.score(X, Y) > 0.8


@pytest.mark.parametrize("constant", [0, 1e9])
def test_a_constant_target_is_predicted(constant):
    model = small().fit(X, np.full(200, constant))
    assert model.predict_quantiles(X[:3]) == pytest.approx(constant, rel=1e-5, abs=1e-5)


def test_two_rows_give_a_finite_answer_and_one_an_error():
    assert np.isfinite(small().fit(X[:2], Y[:2]).log_density(X, Y)).all()
    with pytest.raises(ValueError, match="1 sample"):
        small().fit(X[:1], Y[:1])


def test_bad_input_is_named():
    model = small(steps=2).fit(X, Y)
    calls = {
        "strictly between": lambda: model.predict_quantiles(X, [5, 95]),
        "y must have shape": lambda: model.log_density(X, Y[:3]),
        "missing or infinite": lambda: model.log_density(X[:1], [np.nan]),
        "n_samples": lambda: model.sample(X, 0),
        "members": lambda: small(members=1.5).fit(X, Y),
        "identifier": lambda: small().fit(pd.DataFrame({"id": [f"row{i}" for i in range(200)]}), Y),
        "dates": lambda: small().fit(pd.DataFrame({"day": pd.date_range("2020", periods=200)}), Y),
    }
    for cause, call in calls.items():
        with pytest.raises(InputError, match=cause):
            call()
    with pytest.raises(DivergenceError):
        small(beta=1, learning_rate=10).fit(X, Y)
