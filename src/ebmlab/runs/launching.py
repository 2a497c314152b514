"""Carrying out many plans on one of Hydra's launchers. Torch stays out of this process."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from ebmlab.errors import InputError
from ebmlab.runs import slurm
from ebmlab.runs.hydra_launcher import HydraLauncher
from ebmlab.runs.joblib_backend import Workers
from ebmlab.runs.outcomes import Outcomes
from ebmlab.runs.progress import showing_progress
from ebmlab.runs.run import Run

BYTES_PER_WORKER = 2 * 2**30
FRUITLESS_LAUNCHES = 3


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def visible_gpus() -> list[str]:
    """The names by which CUDA_VISIBLE_DEVICES selects each GPU that torch can use."""
    with Workers(1, threads=1) as probe:
        count = probe.call(_gpu_count)
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in names.split(",")[:count]] if names else list(map(str, range(count)))


def _gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


class Engine:
    """Any launcher, as it is. `jobs` is how many runs go at a time, where that is ours to say."""

    elsewhere = False  # whether jobs may run on other machines than this

    def __init__(self, launcher: HydraLauncher, jobs: int | None = None) -> None:
        self.launcher, self.jobs = launcher, jobs

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that needs torch."""
        if self.launcher.kind == "BasicLauncher":  # whose runs are in this process anyway
            return function(*arguments)
        with Workers(1, threads=1) as worker:
            return worker.call(function, *arguments)

    def run(self, plans: Sequence[Run], console: Console) -> None:
        """Give each plan that is not settled one try. The records tell how that went."""
        pending = [plan for plan in plans if not plan.settled()]
        pace = f", {self.jobs} at a time" if self.jobs else ""
        console.print(f"{len(plans)} runs: {len(plans) - len(pending)} done, {len(pending)} to do{pace}")
        if not pending:
            return
        with showing_progress(pending, console) as progress:
            outcomes = Outcomes(pending, console, progress.end)
            progress.on_poll = outcomes.poll
            self._launch_all(plans, outcomes)
            outcomes.record_deaths()
            for plan in outcomes.remaining():
                outcomes.end(plan)

    def _launch_all(self, plans: Sequence[Run], outcomes: Outcomes) -> None:
        for batch in _batches(outcomes.remaining(), self.jobs or slurm.LARGEST_ARRAY):
            _note(outcomes, batch, self.launcher.launch(batch, self.launcher.sweep_dir))


class _Joblib(Engine):
    def __init__(self, launcher: HydraLauncher, workers: Workers) -> None:
        super().__init__(launcher, workers.jobs)
        self.workers = workers
        launcher.settings.batch_size = "1"

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.workers.call(function, *arguments)

    def _launch_all(self, plans: Sequence[Run], outcomes: Outcomes) -> None:
        fruitless = 0
        while (left := outcomes.remaining()) and fruitless < FRUITLESS_LAUNCHES:
            # One launch, so that no core idles; a run that has to wait for another comes late in it.
            first, later, last = _stages(left)
            batch = first + sorted(later, key=lambda plan: bool(plan.needs)) + last
            try:
                with tempfile.TemporaryDirectory(prefix="ebmlab-") as folder, self.workers.installed():
                    _note(outcomes, batch, self.launcher.launch(batch, Path(folder)))
            except BrokenProcessPool:
                self.workers.restart()
                outcomes.record_deaths()
                fruitless = fruitless + 1 if len(outcomes.remaining()) == len(left) else 0


class _Slurm(Engine):
    elsewhere = True

    def __init__(self, launcher: HydraLauncher) -> None:
        super().__init__(launcher)
        self.name = launcher.settings.name

    def _launch_all(self, plans: Sequence[Run], outcomes: Outcomes) -> None:
        # The same command has the same name, and so finds the jobs that outlived an earlier session.
        runs = repr(sorted(plan.key for plan in plans))
        self.launcher.settings.name = name = f"{self.name}-{hashlib.sha256(runs.encode()).hexdigest()[:8]}"
        queue, folder = slurm.Queue(name), self.launcher.sweep_dir
        outcomes.console.print(f"Slurm jobs: {name}, with logs under {folder}")
        with queue.cancelled_if_interrupted():
            if queue.busy():
                outcomes.console.print("Some are in the queue already: waiting for those first")
                queue.wait()
                outcomes.poll()
            for batch in _batches(outcomes.remaining(), slurm.LARGEST_ARRAY):
                _note(outcomes, batch, queue.see_through(partial(self.launcher.launch, batch, folder)))
                outcomes.record_deaths()


@contextmanager
def started(launcher: HydraLauncher, device: str, runs: int, jobs: int | None = None) -> Iterator[Engine]:
    """`runs` counts the finished ones too: it sets each run's threads, and so how its sums round."""
    settings = launcher.settings
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs must be positive, not {jobs}")
    with ExitStack() as stack:
        if launcher.kind == "JoblibLauncher":
            gpus = visible_gpus() if device == "cuda" else []
            jobs = jobs or _asked_jobs(settings.n_jobs) or min(len(gpus) or _default_jobs(device), runs)
            workers = Workers(jobs, max(1, usable_cores() // jobs), gpus, preload="ebmlab.runs.execute")
            yield _Joblib(launcher, stack.enter_context(workers))
        elif launcher.kind == "SlurmLauncher":
            settings.array_parallelism = jobs or settings.array_parallelism
            slurm.prepare(settings, launcher.given, device)
            yield _Slurm(launcher)
        elif launcher.kind == "LocalLauncher":  # it starts all that it is given at once
            yield Engine(launcher, jobs or _default_jobs(device))
        elif jobs:
            raise InputError(f"{launcher.kind} takes no number of jobs, so --jobs would be ignored")
        else:
            yield Engine(launcher)


def _asked_jobs(n_jobs: int) -> int | None:
    """joblib's -1, for all cores, is also its default; -2 leaves a core free."""
    if n_jobs == 0:
        raise InputError("hydra.launcher.n_jobs must not be 0")
    return None if n_jobs == -1 else n_jobs if n_jobs > 0 else max(1, usable_cores() + 1 + n_jobs)


def _default_jobs(device: str) -> int:
    """One run a core, as that is faster than sharing a run out; but one run an accelerator."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(usable_cores(), memory // BYTES_PER_WORKER)) if device == "cpu" else 1


def _stages(plans: Sequence[Run]) -> tuple[list[Run], list[Run], list[Run]]:
    """The runs that others need, the rest, and further scorings of runs that came before."""
    needed, seen = {need.id for plan in plans for need in plan.needs.values()}, set()
    stages: tuple[list[Run], list[Run], list[Run]] = [], [], []
    for plan in plans:
        stages[2 if plan.id in seen else 0 if plan.id in needed else 1].append(plan)
        seen.add(plan.id)
    return stages


def _batches(plans: Sequence[Run], size: int) -> Iterator[list[Run]]:
    """One stage after another, so that no job holds an allocation only to wait for a lock."""
    return (stage[start : start + size] for stage in _stages(plans) for start in range(0, len(stage), size))


def _note(outcomes: Outcomes, batch: Sequence[Run], lines: Sequence[str]) -> None:
    for plan, line in zip(batch, lines, strict=False):
        outcomes.end(plan, line)
