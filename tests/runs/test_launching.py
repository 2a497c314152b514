import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from joblib import Parallel, delayed

from ebmlab.errors import InputError
from ebmlab.runs import checkpoints, launching, slurm
from ebmlab.runs.config import compose, plain, search_path
from ebmlab.runs.execute import execute
from ebmlab.runs.hydra_launcher import HydraLauncher
from ebmlab.runs.joblib_backend import Workers
from ebmlab.runs.planning import Planner

OWN_ENERGY = """
    import os, pathlib
    from torch import nn

    class Net(nn.Sequential):
        def __init__(self, width: int):
            super().__init__(nn.Flatten(), nn.Linear(784, 2), nn.Linear(2, 1), nn.Flatten(0))

        def forward(self, x):
            if self.training and len(x) == 32 and not os.path.exists("training"):
                pathlib.Path("training").write_text(str(os.getpid()))
            return super().forward(x)
"""


def launcher(*overrides):
    with search_path(None):
        return HydraLauncher(overrides)


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def test_a_killed_sweep_leaves_a_checkpoint_and_no_orphan(plan, workspace, user_module):
    user_module(OWN_ENERGY)
    settings = ["energy._target_=mine.Net", "experiment.steps=1000000"]
    words = ["train", "-m", "hydra/launcher=joblib", "budget=smoke", "data=digits", "logger=csv", *settings]
    with subprocess.Popen([sys.executable, "-m", "ebmlab", *words], stderr=subprocess.DEVNULL) as parent:
        try:
            until((workspace / "training").exists)
        finally:
            parent.kill()
    until((workspace / "training").read_text)
    worker = (workspace / "training").read_text()
    assert worker != str(parent.pid)
    until(lambda: not is_running(worker))
    assert checkpoints.load(plan(*settings).folder.checkpoint("train"))["step"] > 0


@pytest.mark.parametrize(
    ("visible", "expected"), [(None, ["0", "1", "2"]), ("4, 7,GPU-a", ["4", "7", "GPU-a"])]
)
def test_each_job_has_one_gpu_and_its_share_of_the_threads(workspace, monkeypatch, visible, expected):
    # Only the workers import this torch.
    (workspace / "torch.py").write_text("class cuda: device_count = lambda: 3")
    monkeypatch.syspath_prepend(workspace)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if not visible:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(launching, "usable_cores", lambda: 12)
    monkeypatch.setattr(launching, "Workers", lambda *given, preload=None, **named: Workers(*given, **named))

    def job():
        (workspace / f"{os.getpid()}.job").touch()
        for _ in range(3000):  # until all three run at once
            time.sleep(0.02 * (len(list(workspace.glob("*.job"))) < 3))
        return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]

    with launching.started(launcher("hydra/launcher=joblib"), "cuda", runs=9) as engine:
        with engine.workers.installed():
            seen = Parallel(backend="loky")(delayed(job)() for _ in range(3))
        assert (engine.jobs, sorted(seen)) == (3, [(gpu, "4") for gpu in expected])


def test_an_interruption_waits_for_the_slowest_checkpoint(tmp_path):
    def job(seconds_to_save):
        try:
            (tmp_path / f"{seconds_to_save}.begun").touch()
            if seconds_to_save:
                while not (tmp_path / "0.begun").exists():
                    time.sleep(0.02)
                os.kill(os.getppid(), signal.SIGUSR1)
            time.sleep(120)
        except KeyboardInterrupt:
            time.sleep(seconds_to_save)
            (tmp_path / f"{seconds_to_save}.saved").touch()
            raise

    usual = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), Workers(2, threads=1) as workers, workers.installed():
        Parallel(backend="loky")(delayed(job)(seconds) for seconds in (0, 1, 2))
    signal.signal(signal.SIGUSR1, usual)
    assert {path.name for path in tmp_path.iterdir()} == {"0.begun", "1.begun", "0.saved", "1.saved"}


def test_needed_runs_go_first_and_a_second_scoring_last(plan):
    run = plan()
    need, other = replace(run, id="need"), replace(run, id="other")
    dependent, rescoring = replace(run, needs={"pretraining": need}), replace(other, evaluation="finer")
    batches = launching._batches([dependent, other, rescoring, need], size=1000)
    assert list(batches) == [[need], [dependent, other], [rescoring]]


@pytest.mark.parametrize(
    ("overrides", "device", "expected"),
    [
        ([], "cpu", {"max_num_timeout": 100, "timeout_min": 240, "mem_gb": 4, "gpus_per_node": None}),
        (["max_num_timeout=0", "timeout_min=60"], "cpu", {"max_num_timeout": 0, "timeout_min": 60}),
        (["mem_per_cpu=8G"], "cuda", {"mem_gb": None, "gpus_per_node": 1, "cpus_per_task": 1}),
        (["gres=gpu:1", "cpus_per_gpu=4"], "cuda", {"gpus_per_node": None, "cpus_per_task": None}),
    ],
)
def test_slurm_defaults_give_way_to_the_users_settings(monkeypatch, overrides, device, expected):
    monkeypatch.setattr(slurm.shutil, "which", lambda name: name)
    chosen = launcher("hydra/launcher=submitit_slurm", *(f"hydra.launcher.{line}" for line in overrides))
    slurm.prepare(chosen.settings, chosen.given, device)
    assert {key: chosen.settings[key] for key in expected} == expected


def test_a_launcher_that_cannot_work_is_bad_input(command, workspace, monkeypatch):
    monkeypatch.setenv("PATH", "")
    for words, cause in [("-m", "needs Slurm's commands"), ("", "add -m")]:
        result = command("train hydra/launcher=submitit_slurm", words)
        assert (result.code, cause in result.err) == (2, True)
    assert not list(workspace.iterdir())


def test_a_plan_for_another_machine_needs_no_gpu_and_is_checked_again_there(plan, user_module):
    user_module(OWN_ENERGY)

    def remote(*overrides):
        with search_path(None):
            words = ["budget=smoke", "data=digits", "logger=csv", "energy._target_=mine.Net", *overrides]
            return Planner(elsewhere=True).plan(plain(compose(words)))

    on_gpu, queued = remote("device=cuda:99"), remote("seed=1")
    assert (on_gpu.config["device"], on_gpu.key) == ("cuda:99", plan("energy._target_=mine.Net").key)
    with pytest.raises(InputError, match="device must be"):
        remote("device=gpu")
    assert execute(remote()).provenance.backend == plan("energy._target_=mine.Net").backend
    user_module(OWN_ENERGY.replace("Linear(2, 1)", "Linear(2, 1, bias=False)"))
    assert "changed after the run was planned" in execute(queued).message
