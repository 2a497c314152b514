"""Carrying out many runs, in local workers or on a launcher of Hydra's. Torch stays out of this process."""

import hashlib
import logging
import os
import pickle
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf
from rich.console import Console

from ebmlab.errors import InputError, plain_warnings
from ebmlab.launch import slurm
from ebmlab.launch.progress import Outcomes, announce, following, outcome
from ebmlab.launch.workers import Workers, gpu_seats, usable_cores
from ebmlab.runs.config import compose, explained, parse
from ebmlab.runs.run import Run
from ebmlab.store.records import Config

BYTES_PER_WORKER = 2 * 2**30
FRUITLESS_LAUNCHES = 3
_QUIET = ["hydra/hydra_logging=none", "hydra/job_logging=none"]

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class HydraLauncher:
    """The launcher that a command line chose. Make it within `search_path`, from any one job's overrides."""

    def __init__(self, overrides: Sequence[str]) -> None:
        self.config = config = compose(["hydra.job.name=ebmlab", *_QUIET, *overrides], with_hydra=True)
        self.settings: DictConfig = config.hydra.launcher
        with explained():
            OmegaConf.to_container(self.settings, resolve=True, throw_on_missing=True)
            self.sweep_dir = Path(config.hydra.sweep.dir).expanduser().absolute()
            self.environment: dict[str, str] = dict(config.hydra.job.env_set)
        # Such as BasicLauncher, JoblibLauncher, SlurmLauncher or submitit's LocalLauncher.
        self.kind = str(self.settings._target_).rpartition(".")[2]
        given = {override.key_or_group: str(override.input_line) for override in parse(overrides)}
        self.given = {
            key.removeprefix("hydra.launcher.") for key in given if key.startswith("hydra.launcher.")
        }
        logging.getLogger("hydra_plugins").setLevel(logging.WARNING)  # it lists jobs by number only
        loader, no_callbacks = GlobalHydra.instance().config_loader(), Callback()
        self._context = HydraContext(loader, no_callbacks)  # type: ignore[arg-type]
        # A run holds its whole config, so a job composes only Hydra's own.
        config.hydra.job.config_name = None
        config.hydra.overrides.hydra = [*_QUIET, "hydra.output_subdir=null", "hydra.sweep={dir:.,subdir:.}"]
        config.hydra.overrides.hydra += [line for key, line in given.items() if key.startswith("hydra.job.")]

    def launch(self, runs: Sequence[Run], gpus: Sequence[str] = ()) -> list[str]:
        """Start a job for each run, on the `gpus` in turn, and return a line on each outcome."""
        self.sweep_dir.mkdir(parents=True, exist_ok=True)
        self.config.hydra.sweep.dir = str(self.sweep_dir)
        stored = Path(tempfile.mkdtemp(prefix="runs-", dir=self.sweep_dir))
        for number, run in enumerate(runs):
            (stored / f"{number}.pickle").write_bytes(pickle.dumps(run))
        task = partial(_job, stored, str(Path.cwd()), gpus)
        try:
            launcher = Plugins.instance().instantiate_launcher(self._context, task, self.config)
        except (ImportError, RuntimeError) as error:
            raise InputError(f"hydra.launcher: {error}") from None
        jobs = launcher.launch([[f"+job={number}"] for number in range(len(runs))], initial_job_idx=0)
        if self.kind == "BasicLauncher":  # which keeps no logs there
            shutil.rmtree(stored)
            with suppress(OSError):
                self.sweep_dir.rmdir()
        return [job.return_value for job in jobs]


def _job(stored: Path, working_folder: str, gpus: Sequence[str], config: DictConfig) -> str:
    plain_warnings()
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[config.job % len(gpus)]
    if working_folder not in sys.path:  # for a user's own `_target_` classes
        sys.path.append(working_folder)
    return _attempt(pickle.loads((stored / f"{config.job}.pickle").read_bytes()))


def _attempt(run: Run) -> str:
    """Return a line on the outcome. It raises no error, which would end the whole launch."""
    try:
        from ebmlab.runs.execute import execute  # torch

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "ebmlab was installed without")  # the check has said so
            return outcome(run, execute(run))
    except Exception as error:
        return f"failed: {run.name}: {type(error).__name__}: {error}"


class Engine:
    """Any of Hydra's launchers, as it is. `jobs` is how many runs go at a time, where that is ours to say."""

    elsewhere = False  # whether jobs may run on other machines than this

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
        if self.launcher.kind == "BasicLauncher":  # whose runs are in this process anyway
            return function(*arguments)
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
                futures = {self.workers.submit(partial(_attempt, run)): run for run in left}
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
    if launcher.config.hydra.callbacks:
        raise InputError("hydra.callbacks would be ignored: only `ebmlab train` with no launcher calls them")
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
