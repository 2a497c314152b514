import gc
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from filelock import FileLock

from ebmlab.errors import InputError
from ebmlab.experiments import Generation
from ebmlab.experiments.generation.learner import ContrastiveLearner
from ebmlab.records.curves import read_curve
from ebmlab.runs import checkpoints, driver
from ebmlab.runs.execution import execute

NOISY_ENERGY = """
    from torch import nn

    class Net(nn.Sequential):
        def __init__(self, width: int):
            hidden = nn.Linear(784, width), nn.BatchNorm1d(width), nn.Dropout(), nn.SiLU()
            super().__init__(nn.Flatten(), *hidden, nn.Linear(width, 1), nn.Flatten(0))
"""


def assert_same_result(first, second):
    models = [checkpoints.load(plan.folder.model) for plan in (first, second)]
    torch.testing.assert_close(*models, rtol=0, atol=0)
    assert first.folder.curves.read_text() == second.folder.curves.read_text()
    assert first.folder.read().metrics == second.folder.read().metrics


def at_step(monkeypatch, step, action):
    """Do `action` once, in the middle of that step."""
    original, pending = ContrastiveLearner._real_batch, [action]

    def batch(learner, current):
        if current == step and pending:
            pending.pop()()
        return original(learner, current)

    monkeypatch.setattr(ContrastiveLearner, "_real_batch", batch)


def test_a_finished_run_leaves_a_whole_record_and_is_not_run_again(plan, monkeypatch):
    run = plan("beta=1e-12")
    execute(run)
    stored = json.loads((run.folder.path / "record.json").read_text())
    assert (stored["format"], stored["status"], stored["config"]["beta"]) == (1, "finished", 1e-12)
    assert stored["metrics"].keys() == run.metrics.keys()
    assert {"commit", "dirty", "versions", "hardware", "backend", "wall_seconds"} <= stored[
        "provenance"
    ].keys()
    assert list(read_curve(run.folder.curves, "gradient_ratio")) == [0, 4, 8, 11]

    monkeypatch.setattr(Generation, "fit", None)
    rescored = execute(plan("beta=1e-12", "evaluation.samples=70"))
    assert len(rescored.evaluations) == 2
    monkeypatch.setattr(Generation, "evaluate", None)
    assert execute(run) == rescored
    # Scoring that fails takes nothing from a finished run.
    failed = execute(plan("beta=1e-12", "evaluation.samples=71"))
    assert (failed.status, failed.evaluations) == ("finished", rescored.evaluations)


@pytest.mark.parametrize(("number", "own_energy"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_a_signal_saves_the_step_and_the_resumed_run_is_identical(
    plan, user_module, monkeypatch, number, own_energy
):
    user_module(NOISY_ENERGY)
    settings = ["beta=1e-8", "experiment.weight_averaging=0.9", *["energy._target_=mine.Net"] * own_energy]
    whole, cut = plan(*settings, "runs_dir=whole"), plan(*settings, "runs_dir=cut")
    execute(whole)
    at_step(monkeypatch, 6, lambda: os.kill(os.getpid(), number))
    with pytest.raises(KeyboardInterrupt):
        execute(cut)
    assert checkpoints.load(cut.folder.checkpoint("train"))["step"] == 7
    assert cut.folder.read().status == "running"
    assert execute(cut).provenance.attempts == 2
    assert_same_result(whole, cut)


def test_a_killed_process_resumes_identically_and_its_lock_does_not_block(plan):
    settings = ["experiment.steps=150", "experiment.epoch_steps=70", "energy.width=4"]
    whole, cut = plan(*settings, "runs_dir=whole"), plan(*settings, "runs_dir=cut")
    script = (
        "from ebmlab.runs import driver; driver.CHECKPOINT_SECONDS = 0; from ebmlab.cli import main; main()"
    )
    words = ["train", "budget=smoke", "data=digits", "logger=csv", "runs_dir=cut", *settings]
    with subprocess.Popen([sys.executable, "-c", script, *words]) as process:
        while process.poll() is None and len(read_curve(cut.folder.curves, "loss")) < 3:
            time.sleep(0.01)
        process.kill()
    assert 0 < checkpoints.load(cut.folder.checkpoint("train"))["step"] < 150
    execute(whole)
    execute(cut)
    assert_same_result(whole, cut)


def test_a_run_waits_for_whoever_holds_its_lock(plan):
    run = plan()
    record = execute(run)
    with ThreadPoolExecutor() as pool:
        with FileLock(run.folder.path / "lock"):
            waiting = pool.submit(execute, run)
            with pytest.raises(TimeoutError):
                waiting.result(0.3)
        assert waiting.result() == record


def test_a_failure_is_recorded_keeps_the_checkpoint_and_is_retried(plan, monkeypatch):
    monkeypatch.setattr(driver, "CHECKPOINT_SECONDS", 0)
    at_step(monkeypatch, 5, lambda: 1 / 0)
    run = plan()
    record = execute(run)
    assert (record.status, record.message) == ("failed", "ZeroDivisionError: division by zero")
    assert checkpoints.load(run.folder.checkpoint("train"))["step"] == 5
    assert execute(run).status == "finished"


def test_a_finite_runaway_is_stopped_and_leaves_a_clean_checkpoint(plan, monkeypatch):
    monkeypatch.setattr(driver, "CHECKPOINT_SECONDS", 0)
    run = plan("beta=1e-5", "experiment.steps=600", "experiment.epoch_steps=600")
    record = execute(run)
    assert record.status == "diverged"
    assert "root mean square of the features" in record.message
    assert not record.metrics
    assert run.settled()
    saved = checkpoints.load(run.folder.checkpoint("train"))
    assert f"at step {saved['step']}," in record.message
    assert saved["learner"]["buffer.storage"].isfinite().all()


@pytest.mark.parametrize(("content", "cause"), [('{"format": 99}', "newer ebmlab"), ('{"form', "damaged")])
def test_an_unreadable_record_is_named_and_left_alone(plan, content, cause):
    run = plan()
    run.folder.path.mkdir(parents=True)
    (run.folder.path / "record.json").write_text(content)
    with pytest.raises(InputError, match=cause):
        execute(run)
    assert (run.folder.path / "record.json").read_text() == content


def test_only_planning_tries_to_download(plan, server):
    run = plan(f"data.mirrors=['{server.url}']", base=())
    attempts = len(server.requests)
    assert execute(run).data["name"] == "scikit-learn digits"
    assert len(server.requests) == attempts > 0


def test_a_run_leaves_no_learner_in_memory(plan):
    gc.collect()
    gc.disable()
    try:
        execute(plan())
        assert not [thing for thing in gc.get_objects() if type(thing) is ContrastiveLearner]
    finally:
        gc.enable()
