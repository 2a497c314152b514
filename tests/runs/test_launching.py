"""Engines, workers and launchers, with mock GPUs and mock containers."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from textwrap import dedent

import pytest
from rich.console import Console

from ebmlab.errors import InputError
from ebmlab.launch import engines as launch
from ebmlab.launch import resources
from ebmlab.launch.engines import Engine, started
from ebmlab.launch.hydra_launcher import HydraLauncher
from ebmlab.launch.workers import Workers
from ebmlab.reports.console import make_console
from ebmlab.runs.checks import Checker
from ebmlab.runs.config import compose, plain, search_path
from ebmlab.runs.execute import execute
from ebmlab.runs.run import Run
from ebmlab.store.records import RunFolder
from ebmlab.store.reservations import reserved_folders

MOCK_TORCH = """
from unittest.mock import Mock

from ebmlab.accel import nvidia_driver

CARDS = {cards}
__version__ = "2.14.1"
version = Mock(cuda="13.0")
cuda = Mock(device_count=lambda: len(CARDS), mem_get_info=lambda index: (int(CARDS[index] * 2**30), 0))
nvidia_driver.cuda_version = lambda: (13, 0)
nvidia_driver.is_exclusive = lambda index: index in {exclusive}

def ones(size, device):
    card = CARDS[int(device.removeprefix("cuda:"))]
    if isinstance(card, str):
        raise RuntimeError(card)
    return Mock()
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


@pytest.fixture
def mock_cards(workspace, monkeypatch):
    """Give the workers a mock torch. Each card is its free GiB, or the error that a kernel raises on it."""

    def install(*cards, exclusive=()):
        (workspace / "torch.py").write_text(MOCK_TORCH.format(cards=cards, exclusive=exclusive))
        monkeypatch.syspath_prepend(workspace)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr("ebmlab.launch.seats.has_gpu_driver", lambda: True)

    return install


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Make up a machine with 256 GiB, some cores, and the files of this process's control groups."""

    def make_up(cores, groups="0::/", files=None):
        sysconf = os.sysconf
        pages = 256 * 2**30 // sysconf("SC_PAGE_SIZE")
        monkeypatch.setattr(os, "sysconf", lambda name: pages if name == "SC_PHYS_PAGES" else sysconf(name))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
        monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path / "cgroup")
        monkeypatch.setattr(resources, "OWN_CGROUPS", tmp_path / "cgroup/own")
        for name, text in ({"own": groups} | (files or {})).items():
            (tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "cgroup" / name).write_text(f"{text}\n")
        monkeypatch.setenv("OMP_NUM_THREADS", "")  # This also undoes whatever the test sets it to.
        monkeypatch.delenv("OMP_NUM_THREADS")

    return make_up


def launcher(*overrides):
    with search_path(None):
        return HydraLauncher(overrides)


def without_preloading(*given, **named):
    return replace(Workers(*given, **named), preload="ebmlab")


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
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
def test_each_job_has_one_gpu_and_its_share_of_the_threads(
    workspace, monkeypatch, mock_cards, container, visible, expected
):
    mock_cards(4, 4, 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if not visible:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    container(cores=12)
    monkeypatch.setattr(launch, "Workers", without_preloading)

    def job():
        (workspace / f"{os.getpid()}.job").touch()
        for _ in range(3000):
            if len(list(workspace.glob("*.job"))) < 3:  # It waits until all three run at once.
                time.sleep(0.02)
        return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"], os.environ["MINE"]

    with started(launcher("hydra/launcher=joblib", "+hydra.job.env_set.MINE=x"), "cuda", runs=9) as engine:
        with ThreadPoolExecutor(3) as threads:
            seen = threads.map(engine.call, [job] * 3)
        assert (engine.jobs, sorted(seen)) == (3, [(gpu, "4", "x") for gpu in expected])


@pytest.mark.parametrize(
    ("free", "cores", "seats"), [([80, 12], 16, "010100"), ([80, 80], 3, "010"), ([80, 4], 1, "01")]
)
def test_auto_puts_several_runs_on_every_gpu(mock_cards, container, free, cores, seats):
    mock_cards(*free)
    container(cores=cores)
    with started(launcher("hydra/launcher=submitit_local"), "auto", runs=9) as engine:
        assert ("".join(engine.gpus[: engine.jobs]), "2 GPUs" in engine.devices({})) == (seats, True)


def test_only_the_cards_that_work_and_have_room_are_seated(mock_cards, container):
    mock_cards("CUDA error: out of memory", 0.5, 13)
    container(cores=16)
    with (
        pytest.warns(UserWarning, match=r"cuda:0 cannot .* out of memory.*\ncuda:1 cannot .* 0.5 GiB"),
        started(launcher("hydra/launcher=submitit_local"), "auto", runs=9) as engine,
    ):
        assert (engine.jobs, engine.gpus) == (2, ("2", "2"))


def test_with_no_usable_card_auto_hides_them_all_and_cuda_is_refused(mock_cards, container, monkeypatch):
    mock_cards("CUDA error: unknown error")
    container(cores=2)
    monkeypatch.setattr(launch, "Workers", without_preloading)
    with (
        pytest.warns(UserWarning, match="device=auto takes the CPU, as cuda:0 .*unknown error"),
        started(launcher("hydra/launcher=joblib"), "auto", runs=1) as engine,
    ):
        assert engine.call(os.getenv, "CUDA_VISIBLE_DEVICES") == ""
    with (
        pytest.raises(InputError, match="unknown error"),
        started(launcher("hydra/launcher=joblib"), "cuda", 1),
    ):
        pass


def test_an_exclusive_card_gets_one_worker(mock_cards, container):
    mock_cards(80, 12, exclusive=[0])
    container(cores=16)
    with started(launcher("hydra/launcher=joblib"), "auto", runs=9) as engine:
        assert (engine.jobs, engine.gpus) == (3, ("0", "1", "1"))
    with (
        pytest.raises(InputError, match="at most 3"),
        started(launcher("hydra/launcher=joblib"), "auto", 9, 4),
    ):
        pass


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, (64, 1)),
        ("0::/", {"cpu.max": "350000 100000"}, (4, 1)),
        ("0::/job/step", {"job/memory.max": 8 * 2**30, "job/step/memory.max": "max"}, (4, 16)),
        (
            "2:cpu,cpuacct:/host/name",
            {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000},
            (2, 1),
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, (64, 1)),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": 2**30}, (1, 64)),
    ],
)
def test_the_workers_fit_a_containers_limits(container, groups, files, expected):
    container(cores=64, groups=groups, files=files)
    with started(launcher("hydra/launcher=joblib"), "cpu", runs=100) as engine:
        assert (engine.jobs, engine.workers.threads) == expected


@pytest.mark.parametrize(("asked", "expected"), [("1", "1"), ("3,1", "3"), ("64", "8"), ("", "8")])
def test_no_job_gets_more_threads_than_omp_num_threads(container, monkeypatch, asked, expected):
    container(cores=16)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    with started(launcher("hydra/launcher=joblib"), "cpu", runs=9, jobs=2) as engine:
        assert engine.workers.threads == int(expected)
    with started(launcher("hydra/launcher=submitit_local"), "cpu", runs=9, jobs=2):
        assert os.environ["OMP_NUM_THREADS"] == expected
    assert os.environ["OMP_NUM_THREADS"] == asked


@pytest.mark.parametrize(("quota", "expected"), [("200000", "2"), ("max", None)])
def test_a_commands_own_process_keeps_to_the_cpu_quota(command, container, quota, expected):
    container(cores=64, files={"cpu.max": f"{quota} 100000"})
    command("list")
    assert os.environ.get("OMP_NUM_THREADS") == expected


@pytest.mark.parametrize(
    ("method", "number"), [("fork", signal.SIGKILL), ("fork", signal.SIGTERM), ("spawn", signal.SIGTERM)]
)
def test_a_stopped_or_killed_worker_leaves_no_child(method, number, tmp_path):
    def job():
        child = multiprocessing.get_context(method).Process(target=time.sleep, args=(60,), daemon=True)
        child.start()
        (tmp_path / "child").write_text(str(child.pid))
        os.kill(os.getpid(), number)
        time.sleep(60)

    with Workers(1, threads=1) as workers, pytest.raises(BrokenProcessPool):
        workers.submit(job).result(timeout=30)
    until(lambda: not is_running((tmp_path / "child").read_text()), seconds=10)


@pytest.mark.slow
def test_a_worker_that_has_grown_is_replaced_without_a_warning(recwarn):
    def job():
        from joblib.externals.loky import process_executor as loky

        # This is what loky sees if psutil is installed and the worker's memory grows.
        loky._USE_PSUTIL, loky._MEMORY_LEAK_CHECK_DELAY, loky._MAX_MEMORY_LEAK_SIZE = True, -1, -1
        loky._get_memory_usage = lambda pid, force_gc=False: 0
        return os.getpid()

    with Workers(1, threads=1) as workers:
        futures = [workers.submit(job) for _ in range(4)]
        assert len({future.result(timeout=60) for future in futures}) == 2
    assert not [warning for warning in recwarn if "A worker stopped" in str(warning.message)]


@pytest.mark.slow
def test_a_killed_worker_leaves_no_loader_that_was_sending_a_batch(tmp_path):
    def job():
        from torch.utils.data import DataLoader

        # Each item is larger than a pipe holds, so the loader's workers wait for a reader that is gone.
        batches = iter(DataLoader([bytes(2**20)] * 50, batch_size=None, num_workers=2))
        next(batches)
        children = multiprocessing.active_children()
        (tmp_path / "children").write_text(" ".join(str(child.pid) for child in children))
        os.kill(os.getpid(), signal.SIGKILL)

    with Workers(1, threads=1) as workers, pytest.raises(BrokenProcessPool):
        workers.submit(job).result(timeout=120)
    children = (tmp_path / "children").read_text().split()
    assert len(children) == 2
    until(lambda: not any(map(is_running, children)), seconds=10)


@pytest.mark.slow
def test_a_local_submitit_job_sees_its_gpu(plan, user_module, workspace):
    user_module(
        "import os\nopen('seen', 'a').write(os.getenv('CUDA_VISIBLE_DEVICES', '') + ';')" + dedent(OWN_ENERGY)
    )
    runs = [plan("energy._target_=mine.Net", f"seed={seed}", "experiment.steps=1") for seed in (0, 1)]
    (workspace / "seen").unlink()
    with closing(Engine(launcher("hydra/launcher=submitit_local"), 2, ["5", "7"])) as engine:
        engine.run(runs, Console(quiet=True))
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


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_second_interruption_kills_the_workers_and_prints_no_traceback(tmp_path):
    def job():
        signal.signal(signal.SIGTERM, lambda *_: os.kill(os.getppid(), signal.SIGUSR1))
        memory = b"1" * 2**28  # A large process is slow to die, so the pool is closed before it notices.
        (tmp_path / "worker").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGUSR1)
        time.sleep(120)
        return len(memory)

    usual = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), Workers(1, threads=1) as workers:
        wait([workers.submit(job) for _ in range(10)])
    signal.signal(signal.SIGUSR1, usual)
    assert not is_running((tmp_path / "worker").read_text())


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
    with closing(Engine(Recording())) as engine:
        engine.run([dependent, other, rescoring, need], make_console())
    assert engine.launcher.batches == [[need], [other, dependent], [rescoring]]


def test_a_command_reserves_its_runs_and_what_they_build_on_until_it_ends(workspace):
    config = {"beta": 0, "init_from": "runs/start"}
    with closing(Engine(Recording())) as engine:
        engine.run([made_up("first")], make_console())
        engine.run([made_up("second", config=config, needs={"pretraining": made_up("need")})], make_console())
        assert reserved_folders(Path("runs")) == {"first", "second", "need", "start"}
    assert not list(Path("runs").iterdir())


def test_each_reason_is_given_once_and_before_any_launch(workspace, capsys):
    runs = [made_up(str(i), reason=f"{file} changed") for i, file in enumerate(["a.py", "b.py", "a.py"])]
    with closing(Engine(Recording())) as engine:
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
