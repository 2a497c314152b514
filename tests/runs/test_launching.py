import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from textwrap import dedent

import pytest
from rich.console import Console

from ebmlab.errors import InputError
from ebmlab.launch import engines as launch
from ebmlab.launch.engines import Engine, started
from ebmlab.launch.hydra_launcher import HydraLauncher
from ebmlab.launch.workers import Workers
from ebmlab.reports.console import make_console
from ebmlab.runs.checks import Checker
from ebmlab.runs.config import compose, plain, search_path
from ebmlab.runs.execute import execute
from ebmlab.runs.run import Run
from ebmlab.store.records import RunFolder

MOCK_TORCH = """
class cuda:
    sizes = {}
    is_available, device_count = lambda: True, lambda: len(cuda.sizes)
    get_device_properties = lambda i: type("", (), dict(total_memory=cuda.sizes[i] * 2**30))
"""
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


@pytest.mark.slow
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
    assert list(plan(*settings).folder.checkpoints.iterdir())


@pytest.mark.parametrize(
    ("visible", "expected"), [(None, ["0", "1", "2"]), ("4, 7,GPU-a", ["4", "7", "GPU-a"])]
)
def test_each_job_has_one_gpu_and_its_share_of_the_threads(workspace, monkeypatch, visible, expected):
    # Only the workers import this torch.
    (workspace / "torch.py").write_text(MOCK_TORCH.format([4, 4, 4]))
    monkeypatch.syspath_prepend(workspace)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if not visible:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setattr(
        launch, "Workers", lambda *given, **named: replace(Workers(*given, **named), preload="ebmlab")
    )

    def job():
        (workspace / f"{os.getpid()}.job").touch()
        for _ in range(3000):  # until all three run at once
            time.sleep(0.02 * (len(list(workspace.glob("*.job"))) < 3))
        return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"], os.environ["MINE"]

    with started(launcher("hydra/launcher=joblib", "+hydra.job.env_set.MINE=x"), "cuda", runs=9) as engine:
        with ThreadPoolExecutor(3) as threads:
            seen = threads.map(engine.call, [job] * 3)
        assert (engine.jobs, sorted(seen)) == (3, [(gpu, "4", "x") for gpu in expected])


@pytest.mark.parametrize(
    ("sizes", "cores", "seats"), [([80, 12], 16, "010100"), ([80, 80], 3, "010"), ([80, 4], 1, "01")]
)
def test_auto_puts_several_runs_on_every_gpu(workspace, monkeypatch, sizes, cores, seats):
    (workspace / "torch.py").write_text(MOCK_TORCH.format(sizes))
    monkeypatch.syspath_prepend(workspace)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("ctypes.CDLL", lambda name: name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(launch, "BYTES_PER_WORKER", 1)
    with started(launcher("hydra/launcher=submitit_local"), "auto", runs=9) as engine:
        assert ("".join(engine.gpus[: engine.jobs]), "2 GPUs" in engine.devices({})) == (seats, True)


@pytest.mark.slow
def test_a_local_submitit_job_sees_its_gpu(plan, user_module, workspace):
    user_module(
        "import os\nopen('seen', 'a').write(os.getenv('CUDA_VISIBLE_DEVICES', '') + ';')" + dedent(OWN_ENERGY)
    )
    runs = [plan("energy._target_=mine.Net", f"seed={seed}", "experiment.steps=1") for seed in (0, 1)]
    (workspace / "seen").unlink()
    Engine(launcher("hydra/launcher=submitit_local"), 2, ["5", "7"]).run(runs, Console(quiet=True))
    assert sorted((workspace / "seen").read_text().split(";")) == ["", "5", "7"]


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
    with pytest.raises(KeyboardInterrupt), Workers(2, threads=1) as workers:
        wait([workers.submit(partial(job, seconds)) for seconds in (0, 1, 2)])
    signal.signal(signal.SIGUSR1, usual)
    assert {path.name for path in tmp_path.iterdir()} == {"0.begun", "1.begun", "0.saved", "1.saved"}


class Recording:
    """Stands for a launcher, and starts nothing."""

    def __init__(self):
        self.batches = []

    def launch(self, runs, gpus):
        self.batches.append(runs)
        return ["launched"] * len(runs)


def made_up(name, **fields):
    values = dict.fromkeys(("evaluation", "data_name", "data_digest", "backend", "group"), "")
    values |= {"config": {"beta": 0}, "stands_in_for": None, "metrics": {}, "provenance_keys": frozenset()}
    return Run(id=name, folder=RunFolder(Path("runs", name)), preprocessing_digest="", **values | fields)


def test_needed_runs_go_first_and_a_second_scoring_last(workspace):
    need, other, rescoring = made_up("need"), made_up("other"), made_up("other", evaluation="finer")
    dependent = made_up("dependent", needs={"pretraining": need})
    Engine(recording := Recording()).run([dependent, other, rescoring, need], make_console())
    assert recording.batches == [[need], [other, dependent], [rescoring]]


def test_each_reason_is_given_once_and_before_any_launch(workspace, capsys):
    runs = [made_up(str(i), reason=f"{file} changed") for i, file in enumerate(["a.py", "b.py", "a.py"])]
    engine = Engine(Recording())
    for _ in range(2):
        engine.run([*runs, made_up("older", other_code=True)], make_console())
    before, _, after = capsys.readouterr().out.partition("launched")
    for words in ("a.py changed", "b.py changed", "older was made by other code"):
        assert (before.count(words), words in after) == (1, False)


@pytest.mark.slow
def test_submitit_runs_local_jobs_with_a_users_class(command, workspace, user_module):
    user_module(OWN_ENERGY)
    words = "train -m seed=0,1 budget=smoke data=digits logger=csv energy._target_=mine.Net runs_dir=(é)"
    result = command(words, "hydra/launcher=submitit_local")
    assert (result.code, result.err.count("finished: ")) == (0, 2)
    assert len(list(workspace.glob("(é)/sweeps/*/.submitit/*/*_result.pkl"))) == 2


@pytest.mark.parametrize(
    ("overrides", "device", "expected"),
    [
        ([], "cpu", {"max_num_timeout": 100, "timeout_min": 240, "mem_gb": 4, "gpus_per_node": None}),
        (["max_num_timeout=0", "timeout_min=60"], "cpu", {"max_num_timeout": 0, "timeout_min": 60}),
        ([], "auto", {"gpus_per_node": None}),
        (["gres=gpu:1"], "auto", {"gpus_per_node": None}),
        (["mem_per_cpu=8G"], "cuda", {"mem_gb": None, "gpus_per_node": 1, "cpus_per_task": 1}),
        (["gres=gpu:1", "cpus_per_gpu=4"], "cuda", {"gpus_per_node": None, "cpus_per_task": None}),
    ],
)
def test_slurm_defaults_give_way_to_the_users_settings(monkeypatch, overrides, device, expected):
    monkeypatch.setattr("shutil.which", lambda name: name)
    chosen = launcher("hydra/launcher=submitit_slurm", *(f"hydra.launcher.{line}" for line in overrides))
    with started(chosen, device, runs=1):
        assert {key: chosen.settings[key] for key in expected} == expected
        assert ("CUDA_VISIBLE_DEVICES=" in chosen.settings.setup[0]) == (device == "auto" and not overrides)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train -m hydra/launcher=submitit_slurm", "needs Slurm's commands"),
        ("train hydra/launcher=submitit_slurm", "add -m"),
        ("train -m hydra/launcher=joblib hydra.launcher.timeout=60", "timeout would be ignored"),
        ("train -m hydra/launcher=joblib +hydra.callbacks.mine._target_=a.B", "callbacks would be ignored"),
        ("reproduce table1 hydra.launcher.prefer=threads", "prefer would be ignored"),
        ("reproduce table1 hydra.launcher.n_jobs=2 --jobs 3", "conflicts"),
    ],
)
def test_a_launcher_that_cannot_work_is_bad_input(command, workspace, monkeypatch, words, cause):
    monkeypatch.setenv("PATH", "")
    result = command(words)
    assert (result.code, cause in result.err, list(workspace.iterdir())) == (2, True, [])


def test_a_run_for_another_machine_needs_no_gpu_and_is_checked_again_there(plan, user_module):
    user_module(OWN_ENERGY)

    def remote(*overrides):
        with search_path(None):
            words = ["budget=smoke", "data=digits", "logger=csv", "energy._target_=mine.Net", *overrides]
            return Checker(elsewhere=True).check(plain(compose(words)))

    on_gpu, queued = remote("device=cuda:99"), remote("seed=1")
    assert (on_gpu.config["device"], on_gpu.key) == ("cuda:99", plan("energy._target_=mine.Net").key)
    with pytest.raises(InputError, match="device must be"):
        remote("device=gpu")
    assert execute(remote()).provenance.backend == plan("energy._target_=mine.Net").backend
    user_module(OWN_ENERGY.replace("Linear(2, 1)", "Linear(2, 1, bias=False)"))
    assert "changed after" in execute(queued).message
