"""Carry out many runs: in this process, in local workers, or through one of Hydra's launchers.

Unless the runs are in this process, it never imports torch, whose memory is better left to the workers.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar, TypeVarTuple

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig
from rich.console import Console

from ebmlab.errors import InputError
from ebmlab.launch import slurm
from ebmlab.launch.forks import end_forks_with_their_parent
from ebmlab.launch.hydra_launcher import HydraLauncher, attempt
from ebmlab.launch.in_process import environment_set, run_here
from ebmlab.launch.progress import Outcomes, announce, following
from ebmlab.launch.resources import threads_per_run, usable_cores, usable_memory
from ebmlab.launch.seats import seating_for
from ebmlab.launch.workers import Workers, thread_limits
from ebmlab.runs.run import Run
from ebmlab.store.records import Config
from ebmlab.store.reservations import Reservations

BYTES_PER_WORKER = 2 * 2**30
MAX_FRUITLESS_LAUNCHES = 3  # how often in a row a pool may break with no run ended

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Engine:
    """Carry out runs through any of Hydra's launchers. Subclasses replace the ones that we know better.

    Args:
        launcher: The launcher that the command line chose.
        jobs: How many runs go at a time, or None if the launcher decides that.
        gpus: A name for CUDA_VISIBLE_DEVICES for each run that the local GPUs have room for.
    """

    elsewhere = False  # whether jobs may run on other machines than this one
    in_process = False

    def __init__(self, launcher: HydraLauncher, jobs: int | None = None, gpus: Sequence[str] = ()) -> None:
        self.launcher = launcher
        self.jobs = jobs
        self.gpus = gpus
        self._announced: set[str] = set()
        self._reservations = Reservations()

    def devices(self, config: Config) -> str:
        """Say where the runs will go, as far as that is known without torch."""
        if self.gpus:
            count = len(set(self.gpus))
            return "cuda (1 GPU)" if count == 1 else f"cuda ({count} GPUs)"
        if config["device"] != "auto":
            return config["device"]
        if self.elsewhere:
            return "each job's GPU, or else its cpu"
        tested = Path(config["data_dir"], "passed-on-mps").expanduser().exists()
        return "mps if it has passed there, or else cpu" if tested else "cpu"

    def call(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Call a function that needs torch, in a process that sees the devices that a job would."""
        with Workers(1, threads=1, gpus=self._gpus_for_jobs()) as worker:
            return worker.submit(partial(function, *arguments)).result()

    def run(self, runs: Sequence[Run], console: Console, counted: bool = True) -> None:
        """Attempt each run that is not done, once. The records tell how that went.

        If `counted`, first print how many runs are done and how many are left.
        """
        for run in runs:
            self._reservations.add(run.runs_dir, _folders_used_by(run))
        announce(runs, console, self._announced)
        pending = [run for run in runs if not run.is_done()]
        if counted:
            console.print(count_line(len(runs), len(pending), self.jobs))
        if not pending:
            return
        stages = _stages(pending)
        # Runs that wait for another go last, so that no core idles while there is other work.
        stages.others.sort(key=lambda run: bool(run.needs))
        with following(stages.in_order(), console, self.jobs) as outcomes:
            self._launch_all(runs, outcomes)
            outcomes.record_deaths()
            for run in outcomes.remaining():
                outcomes.end(run)

    def close(self) -> None:
        """Tell `ebmlab clean` that this command no longer needs its runs."""
        self._reservations.close()

    def _launch_all(self, runs: Sequence[Run], outcomes: Outcomes) -> None:
        """Launch what remains in `outcomes`, and wait for it. `runs` also has the runs that were done."""
        for batch in _batches(outcomes.remaining(), self.jobs or slurm.LARGEST_ARRAY):
            for run, line in zip(batch, self.launcher.launch(batch, self._gpus_for_jobs()), strict=True):
                outcomes.end(run, line)

    def _gpus_for_jobs(self) -> Sequence[str]:
        """Return the GPUs that we hand out. submitit's local launcher would give every job the same ones."""
        return self.gpus if self.gpus and self.launcher.kind == "LocalLauncher" else ()


class _InProcess(Engine):
    """Run everything in the command's own process. This is what `hydra/launcher=basic` stands for."""

    in_process = True

    def devices(self, config: Config) -> str:
        from ebmlab.runs.devices import device_of

        return str(device_of(config))

    def call(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        return function(*arguments)

    def _launch_all(self, runs: Sequence[Run], outcomes: Outcomes) -> None:
        for run, line in run_here(self.launcher, _stages(outcomes.remaining()).in_order()):
            outcomes.end(run, line)


class _Pool(Engine):
    """Run everything in local workers. This is what `hydra/launcher=joblib` stands for."""

    def __init__(self, launcher: HydraLauncher, workers: Workers) -> None:
        super().__init__(launcher, workers.jobs, workers.gpus)
        self.workers = workers

    def call(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        return self.workers.submit(partial(function, *arguments)).result()

    def _launch_all(self, runs: Sequence[Run], outcomes: Outcomes) -> None:
        fruitless_launches = 0
        while outcomes.remaining() and fruitless_launches < MAX_FRUITLESS_LAUNCHES:
            remaining = outcomes.remaining()
            try:
                futures = {self.workers.submit(partial(attempt, run)): run for run in remaining}
                for future in as_completed(futures):
                    outcomes.end(futures[future], future.result())
            except BrokenProcessPool:
                self.workers.restart()
                outcomes.record_deaths()
                if len(outcomes.remaining()) == len(remaining):
                    fruitless_launches += 1
                else:
                    fruitless_launches = 0


class _Slurm(Engine):
    """Submit the runs as Slurm job arrays. This is what `hydra/launcher=submitit_slurm` stands for."""

    elsewhere = True

    def __init__(self, launcher: HydraLauncher) -> None:
        super().__init__(launcher)
        self._name_prefix = launcher.settings.name

    def _launch_all(self, runs: Sequence[Run], outcomes: Outcomes) -> None:
        # The same command gives its jobs the same name, and so finds those that outlived an earlier call.
        keys = repr(sorted(run.key for run in runs))
        name = f"{self._name_prefix}-{hashlib.sha256(keys.encode()).hexdigest()[:8]}"
        self.launcher.settings.name = name
        queue = slurm.Queue(name)
        outcomes.console.print(f"Slurm jobs: {name}, with logs under {self.launcher.sweep_dir}")
        with queue.cancelled_if_interrupted():
            if queue.is_busy():
                outcomes.console.print("Some are in the queue already: waiting for those first")
                queue.wait_until_empty()
                outcomes.poll()
            for batch in _batches(outcomes.remaining(), slurm.LARGEST_ARRAY):
                lines = queue.launch_and_wait(partial(self.launcher.launch, batch))
                for run, line in zip(batch, lines, strict=False):
                    outcomes.end(run, line)
                outcomes.record_deaths()


def count_line(runs: int, pending: int = 0, jobs: int | None = None) -> str:
    """Say how many runs are done and how many are left."""
    pace = f", {jobs} at a time" if jobs else ""
    return f"{runs} runs: {runs - pending} done, {pending} to do{pace}"


@contextmanager
def started(launcher: HydraLauncher, device: str, runs: int, jobs: int | None = None) -> Iterator[Engine]:
    """Start the engine that stands for the launcher, and stop it on exit.

    Args:
        launcher: The launcher that the command line chose.
        device: The runs' `device` setting.
        runs: The number of runs, with the finished ones. It sets each run's threads, and so how sums round.
        jobs: The value of `--jobs`, if it was given.
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs must be positive, not {jobs}")
    if launcher.config.hydra.callbacks and launcher.kind != "BasicLauncher":
        raise InputError("hydra.callbacks would be ignored: only hydra/launcher=basic calls them")
    with _engine_for(launcher, device, runs, jobs) as engine, closing(engine):
        yield engine


@contextmanager
def _engine_for(launcher: HydraLauncher, device: str, runs: int, jobs: int | None) -> Iterator[Engine]:
    settings = launcher.settings
    if launcher.kind == "JoblibLauncher":
        asked = _jobs_asked_of_joblib(settings, jobs)
        seating = seating_for(device)
        jobs = asked or min(_default_jobs(device, seating.gpus), runs)
        seating.require_room(jobs)
        environment = seating.environment | launcher.environment
        with Workers(jobs, threads_per_run(jobs), seating.gpus, "ebmlab.runs.execute", environment) as pool:
            yield _Pool(launcher, pool)
    elif launcher.kind == "SlurmLauncher":
        settings.array_parallelism = jobs or settings.array_parallelism
        slurm.prepare(settings, launcher.given, device)
        yield _Slurm(launcher)
    elif launcher.kind == "LocalLauncher":  # It starts all the jobs that it is given at once.
        seating = seating_for(device)
        jobs = jobs or _default_jobs(device, seating.gpus)
        seating.require_room(jobs)
        with environment_set(thread_limits(threads_per_run(min(jobs, runs))) | seating.environment):
            yield Engine(launcher, jobs, seating.gpus)
    elif jobs:
        raise InputError(f"{launcher.kind} takes no number of jobs, so --jobs would be ignored")
    elif launcher.kind == "BasicLauncher":
        end_forks_with_their_parent()
        yield _InProcess(launcher)
    else:
        seating = seating_for(device)
        with environment_set(seating.environment):
            yield Engine(launcher, gpus=seating.gpus[:1])


def _jobs_asked_of_joblib(settings: DictConfig, jobs: int | None) -> int | None:
    """Return the number of workers that `--jobs` or joblib's `n_jobs` asks for, or None if neither does."""
    defaults = ConfigStore.instance().load("hydra/launcher/joblib.yaml").node
    for key, value in settings.items():
        if key != "n_jobs" and value != defaults.get(key):
            raise InputError(f"hydra.launcher.{key!s} would be ignored: with joblib, only n_jobs applies")
    n_jobs: int = settings.n_jobs
    if n_jobs == 0:
        raise InputError("hydra.launcher.n_jobs must not be 0")
    if n_jobs == -1:  # It means all cores, but is also the default.
        return jobs
    asked = n_jobs if n_jobs > 0 else max(1, usable_cores() + 1 + n_jobs)  # -2 leaves one core free.
    if jobs and jobs != asked:
        raise InputError(f"--jobs {jobs} conflicts with hydra.launcher.n_jobs={n_jobs}")
    return asked


def _default_jobs(device: str, gpus: Sequence[str]) -> int:
    """Return how many runs go at a time if nobody says.

    That is one for each core, as far as memory allows, which is faster than sharing a run among cores.
    With GPUs it is at most as many as they seat, and at least one for each.
    """
    jobs = max(1, min(usable_cores(), usable_memory() // BYTES_PER_WORKER))
    if gpus:
        return max(len(set(gpus)), min(jobs, len(gpus)))
    return jobs if device in ("auto", "cpu") else 1


def _folders_used_by(run: Run) -> list[Path]:
    """Return the run's own folder, and those of the runs that it needs, starts from or takes its β from."""
    folders = [run.folder.path, *(need.folder.path for need in run.needs.values())]
    if run.pilot:
        folders.append(run.pilot.folder.path)
    if run.config.get("init_from"):
        folders.append(Path(run.config["init_from"]))
    return folders


class _Stages(NamedTuple):
    """Hold runs in the order in which they are launched."""

    prerequisites: list[Run]
    others: list[Run]
    rescorings: list[Run]  # further scorings of runs that are in an earlier stage

    def in_order(self) -> list[Run]:
        return [*self.prerequisites, *self.others, *self.rescorings]


def _stages(runs: Sequence[Run]) -> _Stages:
    needed = {need.id for run in runs for need in run.needs.values()}
    seen = set()
    stages = _Stages([], [], [])
    for run in runs:
        if run.id in seen:
            stages.rescorings.append(run)
        elif run.id in needed:
            stages.prerequisites.append(run)
        else:
            stages.others.append(run)
        seen.add(run.id)
    return stages


def _batches(runs: Sequence[Run], size: int) -> Iterator[list[Run]]:
    """Split the runs into batches of one stage each, so that no job holds a node only to wait for a lock."""
    for stage in _stages(runs):
        for start in range(0, len(stage), size):
            yield stage[start : start + size]
