"""Carrying out many runs, in local workers or on a launcher of Hydra's. Torch stays out of this process."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig
from rich.console import Console

from ebmlab.errors import InputError
from ebmlab.launch import slurm
from ebmlab.launch.hydra_launcher import HydraLauncher, attempt
from ebmlab.launch.in_process import run_here
from ebmlab.launch.progress import Outcomes, announce, following
from ebmlab.launch.workers import Workers, gpu_seats, usable_cores
from ebmlab.runs.run import Run
from ebmlab.store.records import Config

BYTES_PER_WORKER = 2 * 2**30
FRUITLESS_LAUNCHES = 3

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Engine:
    """Any of Hydra's launchers, as it is. `jobs` is how many runs go at a time, where that is ours to say."""

    elsewhere = False  # whether jobs may run on other machines than this
    in_process = False

    def __init__(self, launcher: HydraLauncher, jobs: int | None = None, gpus: Sequence[str] = ()) -> None:
        self.launcher, self.jobs, self.gpus = launcher, jobs, gpus
        self._said: set[str] = set()

    def devices(self, config: Config) -> str:
        """Where the runs will go, as far as that is known without torch."""
        if self.gpus:
            return f"cuda ({len(set(self.gpus))} {'GPU' if len(set(self.gpus)) == 1 else 'GPUs'})"
        if config["device"] != "auto":
            return config["device"]
        if self.elsewhere:
            return "each job's GPU, or else its cpu"
        tested = Path(config["data_dir"], "passed-on-mps").expanduser().exists()
        return "mps if it has passed there, or else cpu" if tested else "cpu"

    def call(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Call a function that needs torch."""
        with Workers(1, threads=1) as worker:
            return worker.submit(partial(function, *arguments)).result()

    def run(self, runs: Sequence[Run], console: Console, counted: bool = True) -> None:
        """Give each run that is not settled one try. The records tell how that went."""
        announce(runs, console, self._said)
        pending = [run for run in runs if not run.is_done()]
        pace = f", {self.jobs} at a time" if self.jobs else ""
        if counted:
            console.print(f"{len(runs)} runs: {len(runs) - len(pending)} done, {len(pending)} to do{pace}")
        if not pending:
            return
        first, later, last = _stages(pending)
        later.sort(key=lambda run: bool(run.needs))  # so that few wait for another, while a core idles
        with following(first + later + last, console, self.jobs) as outcomes:
            self._launch_all(runs, outcomes)
            outcomes.record_deaths()
            for run in outcomes.remaining():
                outcomes.end(run)

    def _launch_all(self, runs: Sequence[Run], outcomes: Outcomes) -> None:
        # submitit shows a local job only the GPUs of `gpus_per_node`, and every job the same ones.
        hidden = self.gpus if self.gpus and self.launcher.kind == "LocalLauncher" else ()
        for batch in _batches(outcomes.remaining(), self.jobs or slurm.LARGEST_ARRAY):
            for run, line in zip(batch, self.launcher.launch(batch, hidden), strict=True):
                outcomes.end(run, line)


class _InProcess(Engine):
    """Runs everything in the command's own process. This is what `hydra/launcher=basic` stands for."""

    in_process = True

    def devices(self, config: Config) -> str:
        from ebmlab.runs.devices import device_of

        return str(device_of(config))

    def call(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        return function(*arguments)

    def _launch_all(self, runs: Sequence[Run], outcomes: Outcomes) -> None:
        ordered = [run for stage in _stages(outcomes.remaining()) for run in stage]
        for run, line in run_here(self.launcher, ordered):
            outcomes.end(run, line)


class _Pool(Engine):
    """What `hydra/launcher=joblib` stands for."""

    def __init__(self, launcher: HydraLauncher, workers: Workers) -> None:
        super().__init__(launcher, workers.jobs, workers.gpus)
        self.workers = workers

    def call(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        return self.workers.submit(partial(function, *arguments)).result()

    def _launch_all(self, runs: Sequence[Run], outcomes: Outcomes) -> None:
        fruitless = 0
        while (left := outcomes.remaining()) and fruitless < FRUITLESS_LAUNCHES:
            try:
                futures = {self.workers.submit(partial(attempt, run)): run for run in left}
                for future in as_completed(futures):
                    outcomes.end(futures[future], future.result())
            except BrokenProcessPool:
                self.workers.restart()
                outcomes.record_deaths()
                fruitless = fruitless + 1 if len(outcomes.remaining()) == len(left) else 0


class _Slurm(Engine):
    elsewhere = True

    def __init__(self, launcher: HydraLauncher) -> None:
        super().__init__(launcher)
        self.name = launcher.settings.name

    def _launch_all(self, runs: Sequence[Run], outcomes: Outcomes) -> None:
        # The same command has the same name, and so finds the jobs that outlived an earlier one.
        keys = repr(sorted(run.key for run in runs))
        self.launcher.settings.name = name = f"{self.name}-{hashlib.sha256(keys.encode()).hexdigest()[:8]}"
        queue = slurm.Queue(name)
        outcomes.console.print(f"Slurm jobs: {name}, with logs under {self.launcher.sweep_dir}")
        with queue.cancelled_if_interrupted():
            if queue.busy():
                outcomes.console.print("Some are in the queue already: waiting for those first")
                queue.wait()
                outcomes.poll()
            for batch in _batches(outcomes.remaining(), slurm.LARGEST_ARRAY):
                lines = queue.see_through(partial(self.launcher.launch, batch))
                for run, line in zip(batch, lines, strict=False):
                    outcomes.end(run, line)
                outcomes.record_deaths()


@contextmanager
def started(launcher: HydraLauncher, device: str, runs: int, jobs: int | None = None) -> Iterator[Engine]:
    """`runs` counts the finished ones too: it sets each run's threads, and so how its sums round."""
    settings = launcher.settings
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs must be positive, not {jobs}")
    if launcher.config.hydra.callbacks and launcher.kind != "BasicLauncher":
        raise InputError("hydra.callbacks would be ignored: only hydra/launcher=basic calls them")
    if launcher.kind == "JoblibLauncher":
        asked, gpus = _asked_jobs(settings, jobs), gpu_seats(device)
        jobs = asked or min(_default_jobs(device, gpus), runs)
        threads = max(1, usable_cores() // jobs)
        with Workers(jobs, threads, gpus, "ebmlab.runs.execute", launcher.environment) as workers:
            yield _Pool(launcher, workers)
    elif launcher.kind == "SlurmLauncher":
        settings.array_parallelism = jobs or settings.array_parallelism
        slurm.prepare(settings, launcher.given, device)
        yield _Slurm(launcher)
    elif launcher.kind == "LocalLauncher":  # it starts all that it is given at once
        gpus = gpu_seats(device)
        yield Engine(launcher, jobs or _default_jobs(device, gpus), gpus)
    elif jobs:
        raise InputError(f"{launcher.kind} takes no number of jobs, so --jobs would be ignored")
    elif launcher.kind == "BasicLauncher":
        yield _InProcess(launcher)
    else:
        yield Engine(launcher, gpus=gpu_seats(device)[:1])


def _asked_jobs(settings: DictConfig, jobs: int | None) -> int | None:
    """From joblib's settings. Its -1, for all cores, is also its default; -2 leaves a core free."""
    usual = ConfigStore.instance().load("hydra/launcher/joblib.yaml").node
    for key, value in settings.items():
        if key != "n_jobs" and value != usual.get(key):
            raise InputError(f"hydra.launcher.{key!s} would be ignored: with joblib, only n_jobs applies")
    if (n_jobs := settings.n_jobs) == 0:
        raise InputError("hydra.launcher.n_jobs must not be 0")
    asked = None if n_jobs == -1 else n_jobs if n_jobs > 0 else max(1, usable_cores() + 1 + n_jobs)
    if jobs and asked and jobs != asked:
        raise InputError(f"--jobs {jobs} conflicts with hydra.launcher.n_jobs={n_jobs}")
    return jobs or asked


def _default_jobs(device: str, gpus: Sequence[str]) -> int:
    """One run a core, as that is faster than sharing a run out. With GPUs, as many of those as they seat."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    jobs = max(1, min(usable_cores(), memory // BYTES_PER_WORKER))
    if gpus:
        return max(len(set(gpus)), min(jobs, len(gpus)))
    return jobs if device in ("auto", "cpu") else 1


def _stages(runs: Sequence[Run]) -> tuple[list[Run], list[Run], list[Run]]:
    """The runs that others need, the rest, and further scorings of runs that came before."""
    needed, seen = {need.id for run in runs for need in run.needs.values()}, set()
    stages: tuple[list[Run], list[Run], list[Run]] = [], [], []
    for run in runs:
        stages[2 if run.id in seen else 0 if run.id in needed else 1].append(run)
        seen.add(run.id)
    return stages


def _batches(runs: Sequence[Run], size: int) -> Iterator[list[Run]]:
    """One stage after another, so that no job holds an allocation only to wait for a lock."""
    return (stage[start : start + size] for stage in _stages(runs) for start in range(0, len(stage), size))
