import gc
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from ebmlab.errors import InputError
from ebmlab.experiments import Generation
from ebmlab.files.atomic import write_text
from ebmlab.runs.execute import execute
from ebmlab.scoring.images import ImageScoring
from ebmlab.store.records import read_curve
from ebmlab.training import checkpoints

ROOT = Path(__file__).parents[2]
BRIEF = ("experiment.steps=6", "energy.width=2")
NOISY_ENERGY = """
    from torch import nn

    class Net(nn.Sequential):
        def __init__(self, width: int):
            hidden = nn.Linear(784, width), nn.BatchNorm1d(width), nn.Dropout(), nn.SiLU()
            super().__init__(nn.Flatten(), *hidden, nn.Linear(width, 1), nn.Flatten(0))
"""


@pytest.mark.parametrize(("number", "own_energy"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_a_signal_saves_the_step_and_the_resumed_run_is_identical(
    plan, user_module, hook, assert_same_result, number, own_energy
):
    user_module(NOISY_ENERGY)
    settings = [
        hook.option,
        "beta=1e-8",
        "experiment.weight_averaging=0.9",
        *["energy._target_=mine.Net"] * own_energy,
    ]
    whole, cut = plan(*settings, "runs_dir=whole"), plan(*settings, "runs_dir=cut")
    execute(whole)
    hook.actions[6] = lambda: os.kill(os.getpid(), number)
    with pytest.raises(KeyboardInterrupt):
        execute(cut)
    assert checkpoints.load(cut.folder.checkpoint)["global_step"] == 8
    assert cut.folder.read().status == "running"
    assert execute(cut).provenance.attempts == 2
    assert_same_result(whole, cut)


@pytest.mark.slow
def test_real_kills_races_and_full_disks_change_no_bit(tmp_path):
    script = [
        sys.executable,
        str(ROOT / "scripts/check_kills.py"),
        "--kills=9",
        "--cases",
        "replay",
        "quadratic",
    ]
    on_small_disk = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=16m none "$0" && "$@"',
        str(tmp_path),
    ]
    can_mount = shutil.which("unshare") and not subprocess.run([*on_small_disk, "true"]).returncode
    command = [*on_small_disk, *script, f"--full-disk={tmp_path}"] if can_mount else script
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"9 of 9 kills; 2 of 2 races; {4 if can_mount else 0} of" in result.stdout


def test_a_finished_run_leaves_a_whole_record_and_is_not_run_again(plan, hook, monkeypatch):
    run = plan(hook.option, "beta=1e-12")
    execute(run)
    stored = json.loads((run.folder.path / "record.json").read_text())
    assert (stored["format"], stored["status"], stored["config"]["beta"]) == (3, "finished", 1e-12)
    assert {"commit", "dirty", "versions", "hardware", "backend", "wall_seconds"} <= set(stored["provenance"])
    assert list(read_curve(run.folder.curves, "gradient_ratio")) == [0, 4, 8, 11]

    rescored = execute(plan(hook.option, "beta=1e-12", "evaluation.samples=70"))
    assert (len(rescored.evaluations), len(hook.steps)) == (2, 12)
    monkeypatch.setattr(ImageScoring, "score", None)
    assert execute(run) == rescored
    # Scoring that fails takes nothing from a finished run.
    failed = execute(plan(hook.option, "beta=1e-12", "evaluation.samples=71"))
    assert (failed.status, failed.evaluations) == ("finished", rescored.evaluations)


def test_an_error_does_not_swallow_a_request_to_stop(plan, hook):
    hook.actions[1] = lambda: (signal.raise_signal(signal.SIGINT), 1 / 0)
    with pytest.raises(KeyboardInterrupt):
        execute(plan(*BRIEF, hook.option))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def zero_a_block(path):
    """As a power cut may: the file keeps its size, and torch alone would load it."""
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2] + bytes(64) + content[len(content) // 2 + 64 :])


@pytest.mark.parametrize(
    ("damage", "files", "first_step"),
    [(cut_short, "train.pt", 4), (zero_a_block, "train.pt", 4), (cut_short, "*.pt", 0)],
)
@pytest.mark.slow
def test_a_torn_checkpoint_gives_way_to_the_one_before(
    plan, hook, every_step_saved, assert_same_result, damage, files, first_step
):
    whole, cut = (plan(*BRIEF, hook.option, f"runs_dir={name}") for name in ("whole", "cut"))
    execute(whole)
    hook.actions[5] = lambda: 1 / 0
    execute(cut)
    for path in cut.folder.checkpoints.glob(files):
        damage(path)
    hook.steps.clear()
    with pytest.warns(UserWarning, match="is damaged"):
        execute(cut)
    assert hook.steps == list(range(first_step, 6))
    assert_same_result(whole, cut)


def test_a_torn_model_is_made_again_from_the_last_checkpoint(
    plan, monkeypatch, hook, every_step_saved, assert_same_result
):
    whole, cut = (plan(*BRIEF, hook.option, f"runs_dir={name}") for name in ("whole", "cut"))
    execute(whole)
    with monkeypatch.context() as patch:
        patch.setattr(ImageScoring, "score", lambda *_: sys.exit())
        assert execute(cut).message.startswith("SystemExit")
    cut_short(cut.folder.model)
    hook.steps.clear()
    with pytest.warns(UserWarning, match="model.pt is damaged"):
        execute(cut)
    assert hook.steps == [5]
    assert_same_result(whole, cut)


def test_a_needed_run_whose_model_is_lost_trains_again(plan):
    need = plan(*BRIEF, "tag=needed")
    execute(need)
    expected = need.folder.model.read_bytes()
    need.folder.model.unlink()
    assert execute(replace(plan(*BRIEF), needs={"other": need})).status == "finished"
    assert need.folder.model.read_bytes() == expected


def test_a_write_that_does_not_fit_names_its_cause_and_keeps_the_checkpoint(plan, hook, every_step_saved):
    run, limits = plan(*BRIEF, hook.option), resource.getrlimit(resource.RLIMIT_FSIZE)
    hook.actions[3] = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        record = execute(run)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (record.status, record.message) == ("failed", "OSError: [Errno 27] File too large")
    assert run.folder.read().status == "running"  # the new record did not fit either
    assert checkpoints.load(run.folder.checkpoint)["global_step"] == 3
    assert not list(run.folder.path.rglob("*.part"))


def test_a_write_clears_abandoned_drafts_and_spares_live_ones(tmp_path):
    abandoned, live = (tmp_path / f".[a].txt.{writer}.part" for writer in ("1", "2"))
    abandoned.touch(), live.touch()
    os.utime(abandoned, (0, 0))
    write_text(tmp_path / "[a].txt", "")
    assert set(tmp_path.iterdir()) == {live, tmp_path / "[a].txt"}


def test_a_checkpoint_that_would_run_code_is_refused(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    checkpoints.save(tmp_path / "model.pt", {"energy": Payload()})
    with pytest.raises(InputError, match="more than tensors"):
        checkpoints.recover(tmp_path / "model.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]


def test_a_launchers_own_handler_is_called_after_the_checkpoint(plan, hook):
    run, seen = plan(*BRIEF, hook.option), []
    usual = signal.signal(signal.SIGUSR2, lambda *_: seen.append(checkpoints.load(run.folder.checkpoint)))
    hook.actions[1] = lambda: signal.raise_signal(signal.SIGUSR2)
    try:
        assert execute(run).status == "finished"
    finally:
        signal.signal(signal.SIGUSR2, usual)
    assert [saved["global_step"] for saved in seen] == [3]


def test_a_run_is_scored_with_the_threads_that_trained_it(plan, monkeypatch):
    run, usual, seen = plan(*BRIEF), torch.get_num_threads(), []
    monkeypatch.setattr(ImageScoring, "score", lambda *_: seen.append(torch.get_num_threads()))
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            execute(run)
        assert (seen, torch.get_num_threads()) == ([1, 1], 2)
    finally:
        torch.set_num_threads(usual)


def test_a_run_waits_for_whoever_holds_its_lock(plan):
    run = plan()
    record = execute(run)
    with ThreadPoolExecutor() as pool:
        with FileLock(run.folder.path / "lock"):
            waiting = pool.submit(execute, run)
            with pytest.raises(TimeoutError):
                waiting.result(0.3)
        assert waiting.result() == record


@pytest.mark.slow
def test_a_finite_runaway_is_stopped_and_leaves_a_clean_checkpoint(plan, every_step_saved):
    run = plan("beta=1e-5", "experiment.steps=600", "experiment.epoch_steps=600")
    record = execute(run)
    assert record.status == "diverged"
    assert "root mean square of the features" in record.message
    assert not record.metrics
    assert run.is_done()
    saved = checkpoints.load(run.folder.checkpoint)
    assert f"at step {saved['global_step']}," in record.message
    assert saved["state_dict"]["buffer.storage"].isfinite().all()


@pytest.mark.parametrize(("content", "cause"), [('{"format": 99}', "newer ebmlab"), ('{"form', "damaged")])
def test_an_unreadable_record_is_named_and_left_alone(plan, content, cause):
    run = plan()
    run.folder.path.mkdir(parents=True)
    (run.folder.path / "record.json").write_text(content)
    with pytest.raises(InputError, match=cause):
        execute(run)
    assert (run.folder.path / "record.json").read_text() == content


def test_only_the_check_tries_to_download(plan, server):
    run = plan(f"data.mirrors=['{server.url}']", base=())
    attempts = len(server.requests)
    assert execute(run).data["name"] == "scikit-learn digits"
    assert len(server.requests) == attempts > 0


def test_a_run_leaves_no_module_in_memory(plan):
    gc.collect()
    gc.disable()
    try:
        execute(plan())
        assert not [thing for thing in gc.get_objects() if type(thing) is Generation]
    finally:
        gc.enable()


def test_a_diverged_run_logs_the_losses_of_its_last_steps(plan):
    run = plan("experiment.learning_rate=3", "experiment.log_every=100", base=["experiment=toy"])
    record = execute(run)
    step = int(record.message.removeprefix("at step ").partition(",")[0])
    curve = read_curve(run.folder.curves, "loss_before_divergence")
    assert (record.status, list(curve)) == ("diverged", list(range(step)))
    assert curve[0] == pytest.approx(read_curve(run.folder.curves, "loss")[0])
