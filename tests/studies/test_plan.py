"""The plan's estimates are compared with whole runs, on a clock that counts arithmetic and so is exact."""

import shlex
import signal
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ebmlab.runs.execute import execute
from ebmlab.studies import image_timing, stopwatch, timing
from ebmlab.studies.forecast import Cost, State, wall_seconds
from ebmlab.studies.plan import plan_sweep
from ebmlab.studies.timing import time_run

TOY = "experiment=toy budget=smoke logger=csv"
OWN = ("experiment=lightning", "experiment._target_=mine.Net")
SOURCE = """
    import pytorch_lightning as pl
    import torch
    from torch.utils.data import DataLoader

    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, x, _):
            return self.layer(x).square().mean()

        def validation_step(self, x, _):
            self.log("val_loss", self.layer(x).square().mean())

        def test_step(self, x, _):
            self.log("test_loss", self.layer(x).square().mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

        def train_dataloader(self):
            return DataLoader(torch.ones(80, 2), 4)

        def val_dataloader(self):
            return DataLoader(torch.zeros(240, 2), 8)

        def test_dataloader(self):
            return DataLoader(-torch.ones(320, 2), 8)
"""
STUDY = """
title: Mine
base: [experiment=toy, experiment.steps=4, evaluation.grid=20, evaluation.samples=100]
seeds: {quick: 8}
rows: [{name: "[b]EBM", overrides: [beta=0]}, {name: Ours, overrides: [beta=1e-3]}]
columns: [{name: Likelihood, metric: log_likelihood}]
claims: [{row: Ours, baseline: "[b]EBM", column: Likelihood, by: 0.001}]
"""


@pytest.fixture
def work(monkeypatch):
    """Replace the clock by one that counts the outputs of layers, and keep each rehearsal short."""
    counter = SimpleNamespace(seconds=0.0)

    def count(layer, _, output):
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            counter.seconds += 1e-12 * output.numel()

    monkeypatch.setattr(stopwatch, "clock", lambda: counter.seconds)
    for module in (stopwatch, timing, image_timing):
        monkeypatch.setattr(module, "TIMED_SECONDS", 0)
    with torch.nn.modules.module.register_module_forward_hook(count):
        yield counter


@pytest.fixture
def estimate_and_truth(work, workspace):
    """Return a run's estimated and true work, and the work that its estimate took."""

    def compare(run):
        (workspace / "scratch").mkdir()
        before = work.seconds
        cost = time_run(run, workspace / "scratch")
        planned = work.seconds
        assert not run.runs_dir.exists()
        assert not cost.caveats
        assert execute(run).status == "finished"
        return cost.total + cost.once, work.seconds - planned, planned - before

    return compare


def words_of(text):
    return " ".join(text.split())


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(
            "experiment=toy experiment.steps=150 experiment.log_every=50 evaluation.grid=20 "
            "loss=multiscale_plane sampler.backend=torch experiment.chains_from=0.5",
            id="chains from the middle",
        ),
        pytest.param(
            "experiment=toy experiment.steps=150 experiment.log_every=25 evaluation.grid=20 "
            "loss=denoising_score_matching sampler.backend=torch +trainer.val_check_interval=50",
            id="chains at logged steps, and validation",
        ),
        pytest.param(
            "experiment=multilabel data=synthetic_count experiment.steps=80", id="a search and a refit"
        ),
        pytest.param(
            "experiment=continual data=file data.path=tints.npz experiment.tasks=2 energy=gated_mlp "
            "experiment.aware_steps=60",
            id="tasks",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "data=digits experiment.steps=60 experiment.epoch_steps=20 sampler.backend=torch "
            "evaluation.samples=128 evaluation.steps=20 evaluation.long_samples=32",
            id="scoring that outweighs training",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_few_steps_give_the_work_of_the_whole_run(settings, plan, small_files, estimate_and_truth):
    estimate, truth, spent = estimate_and_truth(plan(*settings.split(), base=()))
    assert estimate == pytest.approx(truth, rel=0.1, abs=0)
    assert spent < truth


@pytest.mark.parametrize(
    "settings",
    [
        "trainer.max_epochs=6",
        "trainer.max_epochs=8 +trainer.check_val_every_n_epoch=4 +trainer.min_epochs=8",
        "trainer.max_steps=50 +trainer.accumulate_grad_batches=2 +trainer.limit_test_batches=0.5",
    ],
)
def test_a_few_steps_give_the_work_of_a_users_module(settings, plan, user_module, estimate_and_truth):
    user_module(SOURCE)
    settings = ["++" + setting.lstrip("+") for setting in settings.split()]
    estimate, truth, spent = estimate_and_truth(plan(*settings, base=OWN))
    assert estimate == pytest.approx(truth, rel=0.05, abs=0)
    assert spent < truth


def test_a_rehearsal_writes_nothing_where_a_users_logger_or_checkpoint_points(
    command, user_module, workspace
):
    user_module(SOURCE)
    saver = "+callbacks.saver={_target_:pytorch_lightning.callbacks.ModelCheckpoint,dirpath:kept}"
    result = command("plan -m", *OWN, "trainer.max_epochs=1 logger=tensorboard logger.save_dir=logs", saver)
    assert "1 of 1 runs is left. The command will take about" in result.out
    assert "warning" not in result.out
    assert {path.name for path in workspace.iterdir()} <= {"mine.py", "__pycache__"}


def test_a_rehearsal_that_takes_too_long_is_stopped_and_said_to_be(plan, hook, workspace, monkeypatch):
    run = plan(hook.option, "experiment.steps=1000", base=("experiment=toy",))
    hook.actions[5] = lambda: signal.raise_signal(signal.SIGALRM)
    cost = time_run(run, workspace)
    assert hook.steps == [0, 1, 2, 3, 4, 5]
    assert cost.caveats == ("its time may be far off, as its rehearsal was stopped after 60 s",)
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_what_is_left_of_a_run_depends_on_its_stage():
    cost = Cost(start=1, training=(10, 100), scoring=5, steps=200)
    assert [cost.left(state, 150) for state in State][:3] == [0, 6, 56]
    assert cost.left(State.NEW) == 116


def test_runs_wait_for_a_worker_and_for_the_runs_that_they_need(plan):
    first, second, third = (plan(f"seed={seed}", base=("experiment=toy",)) for seed in range(3))
    seconds = {first.key: 10, second.key: 3, third.key: 4}
    assert wall_seconds([first, second, third], seconds, jobs=1) == 17
    assert wall_seconds([first, second, third], seconds, jobs=2) == 10
    assert wall_seconds([first, second, replace(third, needs={"trunk": first})], seconds, jobs=2) == 14
    assert wall_seconds([], {}, jobs=2) == 0


def test_a_sweep_is_counted_by_row_and_its_folder_is_left_as_it_was(
    command, hook, every_step_saved, workspace, monkeypatch
):
    toy = f"{TOY} {hook.option}"
    assert command("train", toy, "seed=0").code == 0
    assert command("train", toy, "seed=1 evaluation.grid=30").code == 0
    hook.actions[3] = lambda: signal.raise_signal(signal.SIGINT)
    assert command("train", toy, "seed=2").code != 0
    before = {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*")}
    (scratch := workspace / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    out = words_of(command("plan -m", toy, "beta=1e-3,0 seed=0,1,2,3").out)
    assert "Done To score To resume To train" in out
    assert "beta=0 1 1 1 1 " in out
    assert "beta=0.001 0 0 0 4 " in out
    assert "7 of 8 runs are left" in out
    assert "beta=0.001 against beta=0, in log_likelihood No stored runs" in out
    assert out.endswith("beta=1e-3,0 seed=0,1,2")
    assert {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*")} == before
    assert not list(scratch.glob("ebmlab-*"))


def test_finished_runs_give_their_times_only_if_this_machine_made_them(plan, hook):
    def forecast():
        return plan_sweep([*TOY.split(), hook.option, "seed=0,1,2"], None, began=0).forecast

    run = plan(hook.option, base=("experiment=toy",))
    record = execute(run)
    record.provenance.wall_seconds = 500
    run.folder.write(record)
    hook.steps.clear()
    assert forecast().running == 1000
    assert not hook.steps
    record.provenance.hardware = "another CPU"
    run.folder.write(record)
    assert forecast().running < 100
    assert hook.steps


@pytest.mark.slow
def test_pilots_are_counted_and_not_kept(command):
    sweep = "gradient_ratio=0,1e-4,1e-2 regulariser=spread,decorrelation seed=0,1"
    out = words_of(command("plan -m", TOY, sweep).out)
    assert "Pilots, which choose β 0 0 0 2 " in out
    assert "14 of 14 runs are left" in out
    assert out.count(" against ") == 4
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_run_is_timed_before_the_run_that_it_needs_exists(command, small_files):
    own = "data=file data.path=tints.npz"
    trunk = f"experiment.pretraining=[{','.join(repr(word) for word in own.split())}]"
    settings = "experiment=continual energy=masked experiment.tasks=2 budget=smoke logger=csv seed=0,1"
    result = command("plan -m", settings, own, trunk)
    assert "Runs that others need 0 0 0 1 " in words_of(result.out), result.err
    assert "3 of 3 runs are left" in result.out
    assert "warning" not in result.out
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_studys_pilot_gives_the_spread_and_keeps_the_plan(command, workspace):
    (workspace / "study").mkdir()
    (workspace / "study/mine.yaml").write_text(STUDY)
    arguments = "mine logger=csv hydra/launcher=basic -cd ."
    out = command("plan", arguments).out
    assert "[b]EBM 0 0 0 8 " in words_of(out)
    assert not Path("runs").exists()

    assert command(*shlex.split(out.splitlines()[-1])[1:]).code == 0
    out = words_of(command("plan", arguments).out)
    assert "10 of 16 runs are left" in out
    assert "8 seeds detect a gain of" in out
    assert "The claimed gain of 0.001 nats has a chance of" in out
    assert "in 3 pairs of your runs" in out


@pytest.mark.slow
def test_a_sweep_takes_its_spread_from_other_seeds_and_other_rows(command):
    assert command("train -m", TOY, "beta=0,1e-3 seed=0,1,2").code == 0
    out = words_of(command("plan -m", TOY, "beta=0,1e-3,1e-4 seed=10,11,12,13 --effect 50").out)
    assert "A gain of 50 nats has a chance of over 99%. It needs 2 seeds." in out
    assert "in 3 pairs of your runs. " in out
    assert "in 3 pairs of your runs of beta=0.001. " in out
    assert "the times of 6 finished runs on this machine" in out


@pytest.mark.slow
def test_a_shipped_study_is_planned_by_workers_with_its_published_spread(command):
    result = command("plan figure2 -j 2")
    out = words_of(result.out)
    assert "2 runs at a time" in out
    assert "6 of 6 runs are left" in out
    assert "in 3 pairs of ebmlab's published runs" in out
    assert "warning" not in out
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "name a study first"),
        ("beta=0,1", "name a study first"),
        ("tabel1", "there is no study 'tabel1'"),
        ("-m table1", "drop -m"),
        ("-m seed=0,1 -j 2", "a sweep takes no --jobs"),
        ("table1 --effect 0", "must be positive"),
        ("table1 --effect nan", "must be positive"),
        ("-m hydra/sweeper=optuna beta=interval(0,1)", "a search cannot be planned"),
    ],
)
def test_bad_input_is_refused(command, words, message):
    result = command("plan", words)
    assert result.code == 2
    assert message in result.err
