"""Run folders that the second release wrote. Never regenerate them.

Seed 0 of each finished, and seed 1 was interrupted.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import ebmlab
from ebmlab.runs.execute import execute
from ebmlab.store.records import RunFolder

STORED = Path(__file__).with_name("format_2")
SETTINGS = {
    "multilabel": "experiment=multilabel data=file data.path=tags.npz experiment.hidden=4 "
    "data.split_by=position",
    "bounds": "experiment=bounds beta=1e-6",
    "Net": "experiment=lightning experiment._target_=mine.Net data._target_=mine.Data trainer.max_epochs=3",
}
pytestmark = pytest.mark.filterwarnings("ignore:.* has changed since")


@pytest.fixture(autouse=True)
def runs(workspace, small_files, user_module):
    user_module((STORED / "mine.py").read_text())
    return shutil.copytree(STORED, workspace / "runs")


@pytest.mark.parametrize("name", SETTINGS)
def test_a_finished_run_is_found_loaded_and_scored_as_it_was(name, runs, plan, command):
    (path,) = runs.glob(f"{name}_*_seed0_*")
    before = RunFolder(path).read()
    taken = plan(*SETTINGS[name].split(), "reuse=any_code", base=())
    assert (taken.folder.path, taken.is_done()) == (path, True)
    model = ebmlab.load(path)
    stored = torch.load(path / "model.pt")
    module = model if name == "Net" else model.module.energy
    torch.testing.assert_close(module.state_dict(), stored["state_dict" if name == "Net" else "energy"])

    assert command(f"evaluate {path}").code == 0
    after = RunFolder(path).read()
    assert all(after.evaluations[key] == kept for key, kept in before.evaluations.items())
    first = next(iter(before.metrics))
    assert (after.config, after.metrics[first]) == (
        before.config,
        pytest.approx(before.metrics[first], rel=1e-3),
    )


@pytest.mark.parametrize("name", SETTINGS)
def test_an_interrupted_run_resumes_to_where_a_new_one_gets(name, plan, monkeypatch):
    steps = []
    monkeypatch.setattr(
        "pytorch_lightning.LightningModule.on_train_batch_start",
        lambda module, *_: steps.append(module.trainer.fit_loop.total_batch_idx),
    )
    old, new = (
        plan(*SETTINGS[name].split(), "seed=1", f"reuse={reuse}", base=())
        for reuse in ("any_code", "same_code")
    )
    resumed = execute(old)
    assert (old.other_code, resumed.status, steps[0] > 0) == (True, "finished", True)
    assert resumed.metrics == pytest.approx(execute(new).metrics, rel=0.01, abs=1e-4)


def test_the_runs_are_listed_by_their_options_and_reported(command):
    table = ebmlab.runs_table().query("status == 'finished'")
    assert set(table["energy"].dropna()) == {"pairwise", "joint_squared"}
    assert f"{np.nanmax(table['test_loss']):.4g}" in command("report").out
