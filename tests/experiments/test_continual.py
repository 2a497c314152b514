import numpy as np
import pytest
import torch

from ebmlab.records import read_curve
from ebmlab.runs.execute import execute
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


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("experiment.tasks=4", "do not divide into 4"),
        ("experiment.class_order=[0,1]", "each of 0 to 5"),
        ("experiment.feature_layer=nope", "no layer 'nope'"),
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
