"""Run folders that the first release wrote. Never regenerate them."""

import shutil
from pathlib import Path

import pytest
import torch

from ebmlab.runs.checks import Checker
from ebmlab.runs.config import search_path
from ebmlab.runs.execute import execute
from ebmlab.store.records import RunFolder, read_curve

HERE = Path(__file__).parent
STREAM = "experiment=continual data=file data.path=tints.npz experiment.tasks=3 data.split_by=position"
TRUNK = "experiment.pretraining=['data=file','data.path=tints.npz','data.split_by=position']"
INTERRUPTED = {
    "experiment=toy beta=1e-8 evaluation.samples=100 experiment.buffer_size=128": 6,
    "experiment=bounds beta=1e-6": 5,  # at its last step
    f"{STREAM} energy=softmax_mlp energy.width=4 loss=replay loss.capacity=4": 2,  # at a task's end
    f"{STREAM} energy=quadratic energy.ridge=0.005": 1,
    f"{STREAM} energy=masked energy.width=4 {TRUNK}": 3,
    # Before the grid's selection, and with what were then a file's defaults.
    "experiment=multilabel data=file data.path=tags.npz beta=1e-6 experiment.hidden=null "
    "data.standardise_sparse=true data.split_by=position": 10,
}


@pytest.fixture
def steps(monkeypatch):
    """Those that are taken. A callback of our own would make it another run."""
    taken = []
    monkeypatch.setattr(
        "pytorch_lightning.LightningModule.on_train_batch_start", lambda _, batch, step: taken.append(step)
    )
    return taken


@pytest.mark.parametrize("settings", INTERRUPTED)
def test_an_interrupted_run_goes_on_to_where_a_new_one_gets(plan, workspace, small_files, steps, settings):
    shutil.copytree(HERE / "interrupted", workspace / "runs")
    old, new = (plan(*settings.split(), f"reuse={reuse}", base=()) for reuse in ("any_code", "same_code"))
    assert (old.other_code, new.folder.path.exists(), "any_code" in new.reason) == (True, False, True)
    record = execute(old)
    assert (record.status, record.provenance.attempts) == ("finished", 2)
    resumed = list(steps)
    steps.clear()
    execute(new)
    assert resumed == list(range(INTERRUPTED[settings], steps[-1] + 1))
    # Up to the rounding of another type of CPU.
    weights = [torch.load(run.folder.model)["energy"] for run in (old, new)]
    torch.testing.assert_close(*weights, rtol=0.01, atol=1e-3)
    assert read_curve(old.folder.curves, "loss") == pytest.approx(
        read_curve(new.folder.curves, "loss"), rel=0.01
    )


@pytest.fixture
def study(workspace):
    """A finished run of images, and one that was interrupted."""
    runs = shutil.copytree(HERE / "stored", workspace / "runs")
    return [RunFolder(path) for path in sorted(runs.glob("mnist_*"))]


def taken(folder):
    with search_path(None):
        return Checker().check(folder.read().config | {"runs_dir": "runs", "reuse": "any_code"})


@pytest.mark.filterwarnings("ignore:ebmlab has changed")
def test_a_finished_run_reports_scores_and_samples(command, study):
    done = study[0]
    before = done.read()
    assert f"{before.metrics['fid_digits']:.4g}" in command("report").out
    assert (taken(done).folder, taken(done).is_done()) == (done, True)
    assert command(f"sample {done.path}").code == 0
    assert command(f"evaluate {done.path} evaluation.likelihood=false").code == 0
    after = done.read()
    assert all(after.evaluations[name] == kept for name, kept in before.evaluations.items())
    assert after.metrics["diversity"] == pytest.approx(before.metrics["diversity"], rel=1e-3)
    assert (after.config, after.revision, after.provenance) == (before.config, 1, before.provenance)


def test_a_published_record_is_taken_without_its_model(study):
    study[0].model.unlink()
    assert (taken(study[0]).folder, taken(study[0]).is_done()) == (study[0], True)


@pytest.mark.slow
def test_an_interrupted_run_of_images_follows_its_pair(study, steps):
    done, cut = study
    first, earlier = torch.load(cut.checkpoint)["step"], read_curve(cut.curves, "loss")
    assert (execute(taken(cut)).status, steps) == ("finished", list(range(first, 300)))
    curve = read_curve(cut.curves, "loss")
    assert earlier.items() < curve.items()
    assert curve[160] == pytest.approx(read_curve(done.curves, "loss")[160], rel=0.02)
