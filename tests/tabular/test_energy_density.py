"""`EnergyDensity` learns densities, and works wherever a scikit-learn outlier detector does."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from ebmlab.errors import InputError
from ebmlab.estimators import EnergyDensity

TRUTH = stats.multivariate_normal([100, 0], [[400, 0.18], [0.18, 1e-4]], seed=0)
X = TRUTH.rvs(2000)


def small(**changes):
    return EnergyDensity(**{"members": 2, "width": 16, "steps": 15, "random_state": 0} | changes)


@pytest.fixture(autouse=True)
def _few_validations(monkeypatch):
    monkeypatch.setattr("ebmlab.learners.ensemble.VALIDATIONS", 2)  # They would take most of a tiny fit.


@pytest.fixture(scope="module")
def gaussian():
    return small(steps=300).fit(X)


@pytest.fixture(scope="module")
def orders():
    random = np.random.default_rng(0)
    town = random.choice(["Ayr", "Ely"], 1000)
    frame = pd.DataFrame(
        {
            "town": town,
            "price": (20 * (town == "Ely") + random.normal(50, 3, 1000)).round(2),
            "refund": random.exponential(5, 1000) * (random.random(1000) < 0.5),
            "size": pd.Categorical(random.choice([8, 12], 1000)),
            "items": random.choice([1, 2, 6], 1000),
            "paid": random.random(1000) < 0.7,
            "fee": 2.5,
            "empty": np.nan,
        }
    )
    frame.loc[::10, "price"] = np.nan
    frame.loc[::15, "town"] = None
    return frame, small(steps=400, width=32, learning_rate=0.02).fit(frame)


@parametrize_with_checks([small(steps=5)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_scores_are_the_log_density_in_the_tables_units(gaussian):
    new = TRUTH.rvs(3000)
    assert gaussian.score(new) == pytest.approx(TRUTH.logpdf(new).mean(), abs=0.06)
    assert gaussian.score(new) == pytest.approx(gaussian.score_samples(new).mean())
    first, second = np.linspace(-50, 250, 101), np.linspace(-0.08, 0.08, 101)
    density = np.exp(gaussian.score_samples(np.stack(np.meshgrid(first, second), -1).reshape(-1, 2)))
    assert integrate.simpson(
        integrate.simpson(density.reshape(101, 101), x=first), x=second
    ) == pytest.approx(1, abs=1e-3)
    assert np.cov(gaussian.sample(3000, random_state=0).T) == pytest.approx(TRUTH.cov, rel=0.2)
    assert np.mean(gaussian.predict(new) == -1) == pytest.approx(0.05, abs=0.03)


def test_a_missing_cell_is_marginalised_and_does_not_shift_the_scores(gaussian):
    new = TRUTH.rvs(3000)
    for column, marginal in ((0, stats.norm(0, 0.01)), (1, stats.norm(100, 20))):
        partial = new.copy()
        partial[:, column] = np.nan
        assert gaussian.score(partial) == pytest.approx(marginal.logpdf(new[:, 1 - column]).mean(), abs=0.2)
        assert gaussian.score_samples(partial).mean() == pytest.approx(gaussian.score(new), abs=0.7)


def test_samples_look_like_the_frame(orders):
    frame, model = orders
    drawn = model.sample(1000, random_state=1)
    assert drawn.equals(model.sample(1000, random_state=1))
    assert not drawn.equals(model.sample(1000))
    assert drawn.dtypes.equals(frame.dtypes)
    for name in ("town", "size", "items", "paid", "fee"):
        assert set(drawn[name]) == set(frame[name].dropna())
    assert drawn["empty"].isna().all()
    assert drawn["price"].equals(drawn["price"].round(2))
    assert drawn.groupby("town")["price"].median().tolist() == pytest.approx([50, 70], abs=1.5)
    assert drawn["refund"].min() == 0
    assert np.mean(drawn["refund"] == 0) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    "change", [{"town": "Ayr"}, {"town": "Rye"}, {"size": 9}, {"fee": 3.0}, {"price": 1e300}]
)
def test_an_unusual_cell_lowers_the_score(orders, change):
    _, model = orders
    row = {
        "town": "Ely",
        "price": 70,
        "refund": 0,
        "size": 8,
        "items": 2,
        "paid": True,
        "fee": 2.5,
        "empty": 1,
    }
    usual, unusual = model.score_samples(pd.DataFrame([row, row | change]))
    assert -np.inf < unusual < usual - 3


def test_it_pickles_without_its_training_rows_and_works_in_a_search(gaussian):
    assert (pickle.loads(pickle.dumps(gaussian)).score_samples(X) == gaussian.score_samples(X)).all()
    sizes = [len(pickle.dumps(small().fit(rows))) for rows in (X[:200], X)]
    assert sizes[1] == pytest.approx(sizes[0], abs=100)
    search = GridSearchCV(make_pipeline(StandardScaler(), small()), {"energydensity__steps": [1, 30]}, cv=2)
    assert search.fit(X).best_params_ == {"energydensity__steps": 30}


@pytest.mark.parametrize(
    "rows",
    [
        [[1.0], [2.0]],
        np.ones((30, 2)),
        np.r_[X[:50], [[1e300, -1e300]]],
        1e-300 * X[:50],
        pd.DataFrame({"only": ["a", "b", "a"] * 10, "same": "c"}),
        np.random.default_rng(0).normal(size=(20, 520)),
    ],
    ids=["two rows", "constant", "far out", "tiny", "no numbers", "wide"],
)
def test_unusual_tables_give_finite_answers(rows):
    model = small(steps=3, members=1).fit(rows)
    assert np.isfinite(model.decision_function(rows)).all()
    assert np.isfinite(model.score_samples(model.sample(3))).all()


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (X[:1], {}, "1 sample"),
        (np.full((30, 2), np.nan), {}, "only missing values"),
        ([[1.0], [np.inf]], {}, "infinity"),
        (X, {"contamination": 0.7}, "contamination"),
        (np.eye(2, 10_001), {}, "past the limit"),
        (X, {"noise": 0}, "noise"),
    ],
)
def test_what_cannot_be_fitted_is_refused(rows, settings, message):
    with pytest.raises((InputError, ValueError), match=message):
        small(**settings).fit(rows)
