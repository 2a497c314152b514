"""`experiment=regression` on a user's file, from training to prediction."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import ebmlab
from ebmlab.data import BranchingCurve
from ebmlab.errors import InputError, MissingDataError
from ebmlab.estimators import EnergyRegressor
from ebmlab.regression import NgboostBaseline
from ebmlab.runs.config import compose, search_path
from ebmlab.runs.execute import execute

FILE = ("experiment=regression", "data=file", "data.path=homes.csv", "data.target=price")


@pytest.fixture
def homes(workspace):
    """Write 150 rows to homes.csv and 30 to new.csv, and return them all."""
    random = np.random.default_rng(0)
    size = random.integers(200, 2000, 180) / 8
    town = random.choice(["Ayr", "Ely", "Rye"], 180)
    price = (3 * size + 200 * (town == "Ely") + 20 * random.normal(size=180)).round()
    frame = pd.DataFrame({"price": price, "size": size, "town": town})
    frame.loc[::15, "size"] = np.nan
    frame.loc[::20, "town"] = None
    frame[:150].to_csv("homes.csv", index=False)
    frame[150:].to_csv("new.csv", index=False)
    return frame


def test_a_run_gives_the_estimators_model_and_scores_it_truly(homes, plan, command):
    run = plan("data.test_path=new.csv", "experiment.steps=30", "seed=3", "beta=1e-6", base=FILE)
    metrics = execute(run).metrics
    x = homes.drop(columns="price")
    y = homes["price"][150:]
    estimator = EnergyRegressor(3, width=8, steps=30, beta=1e-6).fit(x[:150], homes["price"][:150])
    model = ebmlab.load(run.folder.path)
    assert (model.predict("new.csv") == estimator.predict(x[150:])).all()
    assert (model.sample(x, 2, seed=1) == estimator.sample(x, 2, random_state=1)).all()

    quantiles = estimator.predict_quantiles(x[150:])
    assert metrics["nll"] == pytest.approx(-model.log_density(x[150:], y).mean())
    assert metrics["rmse"] == pytest.approx(np.sqrt(np.mean((estimator.predict(x[150:]) - y) ** 2)))
    assert metrics["coverage_90"] == pytest.approx(100 * y.between(quantiles[:, 0], quantiles[:, 2]).mean())

    homes[150:].assign(id=range(30)).iloc[:, ::-1].to_csv("asked.csv", index=False)
    written = pd.read_csv(io.StringIO(command(f"predict {run.folder.path} asked.csv").out))
    assert list(written) == ["id", "price", "price_q05", "price_q50", "price_q95"]
    assert written.iloc[:, 2:].to_numpy() == pytest.approx(quantiles)


def test_the_estimator_has_the_experiments_defaults():
    with search_path(None):
        config = compose(["experiment=regression"])
    settings = {**config.experiment, **config.energy, "beta": config.beta}
    defaults = EnergyRegressor().get_params()
    del defaults["random_state"], defaults["regulariser"]
    assert defaults == {name: settings[name] for name in defaults}


@pytest.mark.parametrize(
    "name", ["spread", "scale_free", "repelling", "decorrelation", "variance_covariance"]
)
def test_every_regulariser_acts(name, built):
    gradients = []
    for beta in (0, 0.1):
        _, data, module = built(f"regulariser={name}", f"beta={beta}", base=["experiment=regression"])
        batch = module.datamodule(data, {}).batch(0)
        loss, _ = module.eval().loop.loss(batch)
        gradients += torch.autograd.grad(loss, module.energy.trunk.first.weight)
    assert not torch.equal(*gradients)


def test_tuning_never_sees_the_test_rows_and_takes_a_users_metric(homes, plan):
    metric = "+evaluation.metrics.mse._target_=sklearn.metrics.mean_squared_error"
    scores = []
    for factor in (1, 100):
        homes[150:].assign(price=factor * homes["price"]).to_csv("new.csv", index=False)
        scores.append(
            execute(plan("data.test_path=new.csv", "evaluation.split=validation", metric, base=FILE)).metrics
        )
    assert scores[0] == scores[1]
    assert scores[0]["mse"] == pytest.approx(scores[0]["rmse"] ** 2, rel=1e-4)


def test_init_from_leaves_out_the_rows_that_it_trained_on(homes, plan):
    homes.loc[3, "price"] = np.nan
    homes.to_csv("homes.csv", index=False)
    execute(first := plan(base=FILE))
    record = execute(plan(f"init_from={first.folder.path}", "data.test_share=0.5", base=FILE))
    (evaluation,) = record.evaluations.values()
    assert "init_from was trained on them" in " ".join(evaluation.notes)
    assert "1 rows without a target" in " ".join(evaluation.notes)


@pytest.mark.parametrize("setting", ["optimizer=sgd", "trainer.precision=bf16-mixed", "energy=small_mlp"])
def test_what_cannot_work_is_refused(setting, plan):
    with pytest.raises(InputError, match=setting.partition("=")[0]):
        plan(setting, base=["experiment=regression"])


def test_the_kept_trees_predict_as_ngboost_does():
    pytest.importorskip("ngboost", reason="needs the ngboost extra")
    data = BranchingCurve(samples=300, test_samples=100).load(".")
    baseline = NgboostBaseline(rounds=40, learning_rate=0.3, patience=5)
    booster = baseline.fit(data.tensors("train"), data.tensors("validation"))
    x, y = data.tensors("test")
    theirs = booster.pred_dist(x.numpy(), max_iter=booster.best_val_loss_itr + 1).params
    expected = stats.norm.logpdf(y, theirs["loc"], theirs["scale"])
    assert baseline.predictive(x).log_density(y[:, None])[:, 0].numpy() == pytest.approx(expected, abs=1e-4)


def test_an_ngboost_run_loads_without_the_package(homes, plan, monkeypatch):
    pytest.importorskip("ngboost", reason="needs the ngboost extra")
    run = plan("energy=ngboost", "energy.rounds=40", "data.test_path=new.csv", base=FILE)
    metrics = execute(run).metrics
    assert metrics["rmse"] < 0.7 * homes["price"].std()
    monkeypatch.setattr("ebmlab.regression.boosting.find_spec", lambda _: None)
    log_density = ebmlab.load(run.folder.path).log_density("new.csv", homes["price"][150:])
    assert -log_density.mean() == pytest.approx(metrics["nll"])
    with pytest.raises(MissingDataError, match=r"ebmlab\[ngboost\]"):
        plan("energy=ngboost", base=FILE)


def test_a_model_is_kept_if_a_callback_stops_training_before_any_validation(plan, user_module):
    user_module(
        """
        from pytorch_lightning import Callback

        class Stop(Callback):
            def on_train_batch_end(self, trainer, *_):
                trainer.should_stop = True
        """
    )
    run = plan("experiment.steps=150", "+callbacks.stop._target_=mine.Stop", base=["experiment=regression"])
    assert execute(run).metrics["selected_step"] == 1
