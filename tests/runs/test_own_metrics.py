import csv
import sys
from pathlib import Path

import numpy as np
import pytest

import ebmlab
from ebmlab.errors import InputError
from ebmlab.runs.execute import execute
from ebmlab.store.records import Metric, RunFolder

SOURCE = """
    import numpy as np

    def right(y_true, y_pred, scale=100):
        return scale * (y_true == y_pred).reshape(len(y_true), -1).mean(1)

    def distance(y_true, y_pred):
        return np.abs(y_true - y_pred).mean()

    def unit_error(model, x, y_true):
        width = np.subtract(model.preprocessing["action_high"], model.preprocessing["action_low"])
        return np.sqrt(np.square((model.predict(x) - y_true) / width).mean())

    def likelihood(model, x):
        return -model.energy(x)

    def pixel(model, x, x_train):
        assert model.sample(2).shape[1:] == x.shape[1:] == x_train.shape[1:]
        assert len(model.energy(x)) == len(x)
        return x.mean()

    def first(x, x_train):
        return np.r_[x, x_train][:, 0].sum()

    def spoil(model, x, y_true):
        x[:], y_true[:] = 0, 0
        for weight in model.module.energy.parameters():
            weight.data.zero_()
        return np.random.rand()

    def given(x, value):
        return eval(value)

    def from_file(x, path):
        return float(open(path).read())
"""
TAGS = ("experiment=multilabel", "data=file", "data.path=tags.npz", "data.split_by=position")
TINTS = ("data=file", "data.path=tints.npz")


def metric(function, name="own", **more):
    arguments = "".join(f",{key}:{value}" for key, value in more.items())
    return f"+evaluation.metrics.{name}={{_target_:{function}{arguments}}}"


@pytest.fixture(autouse=True)
def mine(user_module, small_files):
    user_module(SOURCE)
    np.savetxt("points.csv", np.random.default_rng(0).normal(50, 9, (800, 2)), delimiter=",")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "group", "function", "ours"),
    [
        (TAGS, "experiment", "right", "accuracy"),
        ((*TAGS, "energy=extra_trees"), "experiment", "right", "accuracy"),
        # Our accuracy is a mean over tasks, which equals that over images only if the shares are exact.
        (
            ("experiment=continual", *TINTS, "experiment.tasks=2", "data.split_by=position"),
            "experiment",
            "right",
            "accuracy",
        ),
        (("experiment=pretraining", *TINTS), "experiment", "right", "accuracy"),
        (
            ("experiment=imitation", "data=file", "data.path=walks.npz"),
            "evaluation",
            "unit_error",
            "action_error",
        ),
        (("experiment=bounds",), "evaluation", "distance", "error"),
        (
            ("experiment=toy", "data=file", "data.path=points.csv"),
            "evaluation",
            "likelihood",
            "log_likelihood",
        ),
    ],
)
def test_a_function_of_the_users_values_gives_our_own_metric_on_each_split(
    plan, settings, group, function, ours
):
    found = []
    for split in ("test", "validation"):
        record = execute(plan(*settings, f"{group}.split={split}", metric(f"mine.{function}"), base=()))
        assert record.metrics.get("own") == pytest.approx(record.metrics.get(ours), rel=1e-4), record.message
        found.append(record.metrics[ours])
    assert found[0] != found[1] or ours == "accuracy"


@pytest.mark.slow
def test_inputs_come_as_the_file_has_them_and_the_model_loads_without_the_function(plan):
    record = execute(plan(*TINTS, "energy=mlp", "evaluation.split=test", metric("mine.pixel"), base=()))
    assert record.metrics["own"] == pytest.approx(np.load("tints.npz")["x_test"].mean()), record.message
    tags = dict(np.load("tags.npz"))
    np.savez("tags.npz", **tags | {"X": 7 * tags["X"] + 100})
    record = execute(run := plan(*TAGS, metric("mine.first"), base=()))
    assert record.metrics["own"] == pytest.approx(7 * tags["X"][:, 0].sum() + 100 * 300)
    Path("mine.py").unlink()
    del sys.modules["mine"]
    assert ebmlab.load(run.folder.path).predict(tags["X"]).shape == (300, 3)


def test_a_metric_scores_a_finished_run_again_and_changes_no_other_score(plan, user_module):
    plain = execute(first := plan(*TAGS, base=()))
    written = first.folder.model.stat().st_mtime_ns
    words = (
        metric("mine.spoil", "spoilt"),
        metric("mine.right", scale=1, better="higher", unit="share"),
        metric("sklearn.metrics.f1_score", "f1", average="micro"),
        metric("sklearn.metrics.roc_auc_score", "auc"),
    )
    scores = execute(run := plan(*TAGS, *words, base=())).evaluations[run.evaluation]
    assert scores.metrics.items() > plain.metrics.items()
    assert (scores.metrics["own"], scores.metrics["f1"]) == pytest.approx(
        (plain.metrics["accuracy"] / 100, plain.metrics["micro_f1"] / 100)
    )
    assert scores.declared["own"] == Metric(better="higher", unit="share")
    assert np.load(run.folder.example_scores(run.evaluation, "own")).shape == (60,)

    user_module(SOURCE.replace("scale * ", "-scale * "))
    edited = plan(*TAGS, *words, base=())
    assert edited.reason == "scoring again, as mine.py changed"
    again = execute(edited).metrics
    assert (again["own"], again["spoilt"]) == (-scores.metrics["own"], scores.metrics["spoilt"])
    assert (edited.folder, first.folder.model.stat().st_mtime_ns) == (first.folder, written)
    assert plan(*TAGS, "+evaluation.metrics.own=null", base=()).evaluation == first.evaluation


@pytest.mark.slow
def test_a_faulty_function_costs_no_training_and_a_file_that_it_names_counts(plan):
    faults = {"np.nan": "not finite", "x": "shape (60, 12)", "None": "NoneType", "1/0": "ZeroDivisionError"}
    for value, cause in faults.items():
        record = execute(run := plan(*TAGS, metric("mine.given", value=value), base=()))
        assert (record.status, cause in record.message, run.folder.model.exists()) == ("failed", True, True)
    for value in (1, 2):
        Path("number").write_text(str(value))
        assert execute(plan(*TAGS, metric("mine.from_file", path="number"), base=())).metrics["own"] == value


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([metric("mine.absent")], "cannot import mine.absent"),
        ([metric("mine.right")], "needs y_true. A metric of toy takes any of model, x, x_train"),
        ([metric("mine.first", "diversity")], "the name is taken"),
        ([metric("mine.first", better="more")], "own.better: Input should be 'higher' or 'lower'"),
        ([metric("mine.first", typo=1)], "unknown key evaluation.metrics.own.typo"),
        (["+evaluation.metrics.own=mine.first"], "must be a mapping with a _target_"),
        ([metric("both.size"), "+callbacks.c._target_=both.Hook"], "Move the function to a file of its own"),
    ],
)
def test_a_metric_that_cannot_work_is_refused_before_training(plan, user_module, words, cause):
    user_module("import pytorch_lightning as pl\nclass Hook(pl.Callback): ...\ndef size(x): return 1", "both")
    with pytest.raises(InputError) as caught:
        plan("experiment=toy", *words, base=())
    assert cause in str(caught.value)


@pytest.mark.slow
def test_it_shows_in_sweeps_studies_searches_and_evaluate(command, monkeypatch):
    monkeypatch.setattr("ebmlab.reports.figures.draw_figures", lambda *_: [])  # they take most of the time
    base, own = [*TAGS, "budget=smoke", "logger=csv"], metric("mine.right", better="lower")
    sweep = ("train -m", *base, "energy=unary,constant seed=0,1")
    assert command(*sweep).code == 0
    assert command(*sweep, own).err.count(", own ") == 4
    assert command("report").code == 0
    (table,) = Path("runs/reports").glob("sweep-*-contrasts.csv")
    gains = {row["column"]: float(row["effect"]) for row in csv.DictReader(table.read_text().splitlines())}
    assert gains == pytest.approx({"accuracy": gains["accuracy"], "own": -gains["accuracy"]})
    assert len(table.read_text().splitlines()) == 3  # the scorings without it are no rows of their own

    Path("study").mkdir()
    Path("study/own.yaml").write_text(
        f"title: Mine\nbase: {[*TAGS, own]}\nseeds: {{smoke: 2}}\ncolumns: [{{name: Own, metric: own}}]\n"
        "rows: [{name: A, overrides: [energy=unary]}, {name: B, overrides: [energy=constant]}]\n"
        "claims: [{row: A, baseline: B, column: Own, by: 1}]\n"
    )
    assert (
        "4 done, 0 to do" in command("reproduce own budget=smoke logger=csv hydra/launcher=basic -cd .").err
    )

    folder = next(Path("runs").glob("multilabel*"))
    result = command("evaluate", str(folder), metric("mine.right", "half", scale=50))
    record = RunFolder(folder).read()
    assert (result.code, record.metrics["half"]) == (0, pytest.approx(record.metrics["accuracy"] / 2))

    pytest.importorskip("optuna", reason="needs the tune extra")
    result = command(
        "train -m hydra/sweeper=optuna hydra.sweeper.metric=own energy=unary,constant", own, *base
    )
    assert (result.code, "the lowest own on validation data" in result.err) == (0, True)
