import numpy as np
import pytest
import torch

import ebmlab
from ebmlab.runs.execute import execute
from ebmlab.store.records import read_curve
from ebmlab.training import checkpoints

OWN = ("experiment=continual", "data=file", "data.path=tints.npz", "experiment.tasks=3")
pytestmark = pytest.mark.usefixtures("small_files")


@pytest.mark.parametrize("energy", ["gated_conv", "quadratic"])
def test_the_record_holds_the_matrix_the_order_and_figure_4s_curve(plan, energy):
    run = plan(f"energy={energy}", "experiment.class_order=[5,4,3,2,1,0]", base=OWN)
    record = execute(run)
    details = record.evaluations[run.evaluation].details
    curve = [np.mean(row) for row in details["accuracy_matrix"]]
    assert details["class_order"] == [5, 4, 3, 2, 1, 0]
    assert [len(row) for row in details["accuracy_matrix"]] == [1, 2, 3]
    assert read_curve(run.folder.curves, "accuracy", "tasks_seen") == pytest.approx(dict(enumerate(curve, 1)))
    assert record.metrics.keys() == run.metrics.keys()
    assert [record.metrics[n] for n in ("accuracy", "average_accuracy")] == pytest.approx(
        [curve[-1], np.mean(curve)]
    )


def test_pretraining_is_one_cached_run_that_others_need(plan):
    pretraining = "experiment.pretraining=['data=file','data.path=tints.npz']"
    first, second = (plan("energy=masked", f"seed={s}", pretraining, base=OWN) for s in (0, 1))
    need = first.needs["pretraining"]
    assert need.id == second.needs["pretraining"].id
    records = [execute(first), execute(second)]
    assert [record.needs for record in records] == [{"pretraining": need.name}] * 2
    assert need.folder.read().provenance.attempts == 1
    key = "trunk.layers.1.weight"
    trunk = checkpoints.load(need.folder.model)["classifier"][key]
    assert torch.equal(checkpoints.load(second.folder.model)["energy"][key], trunk)


def test_statistics_that_follow_the_stream_resume_and_are_saved(
    plan, hook, every_step_saved, assert_same_result
):
    settings = ["energy=masked", "energy.batch_norm=training", "experiment.aware_steps=6", hook.option]
    settings += [
        "experiment.pretraining=['data=file','data.path=tints.npz']",
        "experiment.learning_rate=0.02",
    ]
    whole, cut = (plan(*settings, f"runs_dir={folder}", base=OWN) for folder in "ab")
    matrix = execute(whole).evaluations[whole.evaluation].details["accuracy_matrix"]
    hook.actions[8] = lambda: 1 / 0
    assert [execute(cut).status for _ in range(2)] == ["failed", "finished"]
    assert hook.steps[18:] == [*range(9), *range(8, 18)]
    assert_same_result(whole, cut)

    batches = [checkpoints.load(run.folder.model) for run in (whole.needs["pretraining"], whole)]
    key = "trunk.layers.2.num_batches_tracked"
    assert batches[1]["energy"][key] == batches[0]["classifier"][key] + 18
    data = np.load("tints.npz")
    right = ebmlab.load(whole.folder.path).predict(data["x_test"]) == data["y_test"].astype(str)
    assert [100 * right[data["y_test"] // 2 == task].mean() for task in range(3)] == pytest.approx(matrix[-1])


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("experiment.tasks=4", "do not divide into 4"),
        ("experiment.class_order=[0,1]", "each of 0 to 5"),
        ("experiment.feature_layer=nope", "no layer 'nope'"),
        ("experiment.feature_layer=head.before_gate experiment.feature_labels=all", "would be ignored"),
        ("energy=quadratic beta=1e-12", "would be ignored"),
        ("energy=softmax_conv loss=online_ewc experiment.boundaries=agnostic", "needs task boundaries"),
        ("energy=masked", "cifar-10-python.tar.gz"),
        ("experiment.pretraining=['seed=1']", "would be ignored"),
    ],
)
def test_settings_that_do_not_fit_are_refused_before_training(command, workspace, overrides, cause):
    result = command("train budget=smoke", *OWN, overrides)
    assert result.code == 2
    assert cause in result.err
    assert not (workspace / "runs").exists()
