"""`experiment=tabular` on a user's file, from training to prediction and sampling."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

import ebmlab
from ebmlab.errors import InputError
from ebmlab.estimators import EnergyDensity
from ebmlab.runs.config import compose, search_path
from ebmlab.runs.execute import execute
from ebmlab.scoring.tabular import auroc_by_row, sample_detection
from ebmlab.tabular.baselines import GaussianMixtureBaseline, NeighboursBaseline

FILE = ("experiment=tabular", "data=file", "data.path=homes.csv")


@pytest.fixture
def homes(workspace):
    """Write 150 rows to homes.csv and 30 to new.csv, and return them all."""
    random = np.random.default_rng(0)
    size = random.integers(200, 2000, 180) / 8
    town = random.choice(["Ayr", "Ely", "=Rye"], 180)
    price = (3 * size + 200 * (town == "Ely") + 20 * random.normal(size=180)).astype(int)
    frame = pd.DataFrame({"price": price, "size": size, "town": town})
    frame.loc[::15, "size"] = np.nan
    frame.loc[::20, "town"] = None
    frame[:150].to_csv("homes.csv", index=False)
    frame[150:].to_csv("new.csv", index=False)
    return frame


def test_a_run_without_labels_gives_the_estimators_model(homes, plan, command):
    run = plan("data.test_path=new.csv", "experiment.steps=30", "seed=3", "beta=1e-6", base=FILE)
    metrics = execute(run).metrics
    estimator = EnergyDensity(3, width=8, steps=30, beta=1e-6).fit(homes[:150])
    model = ebmlab.load(run.folder.path)
    new = homes[150:]
    assert model.decision_function("new.csv") == pytest.approx(estimator.decision_function(new), abs=1e-9)
    pd.testing.assert_frame_equal(model.sample(9, seed=1), estimator.sample(9, 1), check_dtype=False)
    assert next(iter(run.metrics)) == "nll"
    assert metrics["nll"] == pytest.approx(-estimator.score(new))
    assert metrics["flagged"] == pytest.approx(100 * np.mean(estimator.predict(new) == -1))

    new.assign(id=range(30)).iloc[:, ::-1].to_csv("asked.csv", index=False)
    written = pd.read_csv(io.StringIO(command(f"predict {run.folder.path} asked.csv").out))
    assert list(written) == ["id", "outlier_score", "is_outlier"]
    assert written["outlier_score"].to_numpy() == pytest.approx(-estimator.score_samples(new))
    assert (written["is_outlier"] == (model.predict(new) == -1)).all()

    ely = model.preprocessing["categories"]["town"].index("Ely")
    as_frame = pd.DataFrame({"price": [500], "size": [99], "town": ["Ely"]})
    assert model.score_samples([[500, 99, ely]]) == model.score_samples(as_frame)
    with pytest.raises(InputError, match="'town' is 9"):
        model.score_samples([[500, 99, 9]])


@pytest.mark.parametrize(
    "energy", ["table_ensemble", "nearest_neighbours", "isolation_forest", "gaussian_mixture"]
)
def test_known_outliers_are_scored_truly(energy, homes, plan):
    is_odd = np.arange(180) % 9 == 0
    homes = homes.assign(price=homes["price"] + 900 * is_odd, odd=is_odd)
    homes[:150].to_csv("homes.csv", index=False)
    homes[150:].to_csv("new.csv", index=False)
    run = plan(f"energy={energy}", "data.label=odd", "data.test_path=new.csv", base=FILE)
    metrics = execute(run).metrics
    scores = ebmlab.load(run.folder.path).score_samples("new.csv")
    pairs = scores[is_odd[150:], None] - scores[~is_odd[150:]]
    assert next(iter(run.metrics)) == "auroc"
    assert 60 < metrics["auroc"] == pytest.approx(100 * np.mean((1 - np.sign(pairs)) / 2))


def test_sample_writes_the_models_rows_and_no_formula(homes, plan, command):
    homes.assign(tax=[f"{rate}%" for rate in homes.index % 3]).to_csv("homes.csv", index=False)
    execute(run := plan(base=FILE))
    assert command(f"sample {run.folder.path} evaluation.samples=40 evaluation.seed=2 -o drawn").code == 0
    expected = ebmlab.load(run.folder.path).sample(40, seed=2)
    as_written = expected.assign(
        town=expected["town"].replace("=Rye", "'=Rye"), tax=expected["tax"].astype(str) + "%"
    )
    pd.testing.assert_frame_equal(pd.read_csv("drawn/rows.csv"), as_written, check_dtype=False)
    assert "'=Rye" in set(as_written["town"])
    for extra, message in (("--label 7", "draws rows"), ("evaluation.split=validation", "no effect")):
        assert message in command(f"sample {run.folder.path} {extra}").err


def test_the_rows_values_give_the_auroc_and_its_spread_between_test_sets():
    is_outlier = np.arange(300) < 40
    draws = (np.random.default_rng(0).normal(size=(400, 300)) + is_outlier).round(1)
    values = np.array([auroc_by_row(is_outlier, scores) for scores in draws])
    assert values[0].mean() == pytest.approx(roc_auc_score(is_outlier, draws[0]))
    assert stats.sem(values, axis=1).mean() == pytest.approx(values.mean(1).std(), rel=0.1)


def test_the_neighbours_are_those_of_brute_force():
    x = torch.randn(60, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * torch.arange(
        1, 4
    )
    baseline = NeighboursBaseline([0, 0, 0])
    baseline.fit([x[:40]], [x[40:50]])
    standard = stats.zmap(x.numpy(), x[:50].numpy())
    expected = np.sort(cdist(standard[50:], standard[:50]))[:, :5].mean(1)
    assert baseline.outlier_energy(x[50:]).numpy() == pytest.approx(expected)


def test_the_mixture_draws_rows_like_its_own_and_the_classifier_sees_when_they_are_not():
    random = np.random.default_rng(0)
    kind = random.integers(1, 3, 1500)
    x = np.c_[kind, 10 * kind + random.normal(size=1500)]
    baseline = GaussianMixtureBaseline([3, 0], components=[1, 2])
    baseline.fit([torch.tensor(x[:900])], [torch.tensor(x[900:1000])])
    drawn = baseline.sample(500, torch.Generator().manual_seed(0)).numpy()
    real = x[1000:].copy()
    real[::4, 1] = np.nan
    assert sample_detection(real, drawn) == pytest.approx(50, abs=6)
    assert sample_detection(real, np.c_[3 - drawn[:, 0], drawn[:, 1]]) > 90


def test_the_estimator_has_the_experiments_defaults():
    with search_path(None):
        config = compose(["experiment=tabular"])
    settings = {**config.experiment, **config.energy, "beta": config.beta}
    defaults = EnergyDensity().get_params()
    del defaults["random_state"], defaults["regulariser"], defaults["contamination"]
    assert defaults == {name: settings[name] for name in defaults}


@pytest.mark.parametrize(
    "name", ["spread", "scale_free", "repelling", "decorrelation", "variance_covariance"]
)
def test_every_regulariser_acts(name, built):
    gradients = []
    for beta in (0, 0.1):
        _, data, module = built(f"regulariser={name}", f"beta={beta}", base=["experiment=tabular"])
        batch = module.datamodule(data, {}).batch(0)
        torch.manual_seed(0)
        gradients += torch.autograd.grad(module.loop.loss(batch)[0], module.energy.trunk.first.weight)
    assert not torch.equal(*gradients)


def test_tuning_never_sees_the_test_rows_and_takes_a_users_metric(homes, plan, user_module):
    user_module("def surprise(model, x):\n    return -model.score_samples(x)")
    homes.dropna().to_csv("homes.csv", index=False)
    overrides = ["data.test_path=new.csv", "evaluation.split=validation"]
    scores = []
    for factor in (1, 100):
        homes[150:].assign(price=factor * homes["price"]).to_csv("new.csv", index=False)
        scores.append(
            execute(plan(*overrides, "+evaluation.metrics.own._target_=mine.surprise", base=FILE)).metrics
        )
    assert scores[0] == scores[1]
    assert scores[0]["own"] == pytest.approx(scores[0]["nll"], rel=1e-5)
