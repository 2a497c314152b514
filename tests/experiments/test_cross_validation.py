import numpy as np
import pytest
import torch

from ebmlab.data import CoupledLabels
from ebmlab.fenchel_young import FenchelYoungLoss, PairwiseEnergy
from ebmlab.learners import Grid, GridSearch
from ebmlab.randomness import seeded, stream_seed
from ebmlab.runs.execute import execute
from ebmlab.runs.ours.fit import load_data

TASK = ("experiment=multilabel", "data=synthetic_count", "data.samples=80", "data.test_samples=22")


def rows(*arrays):
    return sorted(map(tuple, np.concatenate(arrays)))


def test_each_row_is_tested_once_and_never_by_a_model_that_saw_it(tmp_path):
    data = CoupledLabels("count", 6, samples=80, test_samples=22).load(tmp_path)
    everything = rows(np.c_[data.x_train, data.y_train], np.c_[data.x_test, data.y_test])
    folds = list(data.folds(4, seed=0))
    assert [len(fold.x_test) for fold in folds] == [26, 26, 25, 25]
    assert rows(*(np.c_[fold.x_test, fold.y_test] for fold in folds)) == everything
    for fold in folds:
        assert rows(np.c_[fold.x_train, fold.y_train], np.c_[fold.x_test, fold.y_test]) == everything
    assert rows(next(data.folds(4, seed=1)).x_test) != rows(folds[0].x_test)


def test_a_folds_score_is_that_of_a_new_search_on_its_rows(plan):
    run = plan("evaluation.folds=3", "seed=2", base=TASK)
    assert run.id == plan("seed=2", base=TASK).id
    record, expected = execute(run), []
    for number, fold in enumerate(load_data(run.config).folds(3, 2)):
        with seeded(seed := stream_seed(2, "fold", number), "initialisation"):
            model = PairwiseEnergy(12, 6, hidden=32)
        x, y, test = map(torch.from_numpy, (fold.x_train, fold.y_train, fold.x_test))
        GridSearch(model, FenchelYoungLoss(), x, y, Grid([1e-2], [1e-3, 1e-1], 10), seed=seed).fit()
        expected.append(100 * np.mean((model.predict(test).numpy() > 0.5) == fold.y_test))
    assert record.evaluations[run.evaluation].details["accuracy by fold"] == pytest.approx(expected)
    assert record.metrics["accuracy"] == pytest.approx(np.mean(expected))
    assert record.metrics.keys() == run.metrics.keys()


def test_a_fold_with_no_label_and_no_prediction_is_left_out_of_f1(plan):
    labels = np.zeros((40, 2), int)
    labels[7] = 1  # Only one fold has a positive row, and the constant baseline misses it.
    np.savez("rare.npz", X=np.random.default_rng(0).normal(size=(40, 3)), Y=labels)
    settings = ("experiment=multilabel", "data=file", "data.path=rare.npz")
    metrics = execute(plan("energy=constant", "evaluation.folds=4", base=settings)).metrics
    assert (metrics["micro_f1"], metrics["macro_f1"]) == (0, 0)
    assert metrics["accuracy"] == pytest.approx(100 * 39 / 40)


def test_a_baseline_is_cross_validated_and_tuning_keeps_away_from_the_test_rows(plan):
    settings = ("energy=logistic_regression", "evaluation.folds=2", "experiment.split=validation")
    runs = [plan(*settings, f"data.test_samples={count}", base=TASK) for count in (22, 50)]
    few, many = (execute(run).metrics for run in runs)
    assert few == many
    assert 60 < few["accuracy"] < few["bayes_accuracy"]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("evaluation.folds=1", "from 2 to 51"),
        ("evaluation.folds=0", "from 2 to 51"),
        ("evaluation.folds=52", "from 2 to 51"),
        ("evaluation.mode=true energy=constant", "needs an energy"),
        ("evaluation.folds=2 +evaluation.metrics.mine._target_=sklearn.metrics.hamming_loss", "would ignore"),
        ("data.temperature=0", "temperature must be positive"),
    ],
)
def test_what_cannot_be_scored_is_refused(command, overrides, cause):
    result = command("train budget=smoke", *TASK, overrides)
    assert (result.code, cause in result.err) == (2, True)


def test_a_warm_start_is_not_silently_dropped(plan, command):
    execute(first := plan(base=TASK))
    result = command("train budget=smoke", *TASK, f"init_from={first.folder.path} evaluation.folds=2")
    assert (result.code, "would ignore init_from" in result.err) == (2, True)
