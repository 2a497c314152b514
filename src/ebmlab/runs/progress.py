"""Showing how far a set of runs is, with an ETA from the pace measured so far."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ebmlab.records import Record
from ebmlab.runs.run import Run

WARM_UP_SECONDS = 10
POLLED_PER_SECOND = 300  # folders, which may be on a shared file system
LOG_LINE_SECONDS = 30  # without a terminal there is no bar, so lines are printed


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def outcome(plan: Run, record: Record | None) -> str:
    """One line on how a run ended."""
    if record is None:
        return f"failed: {plan.name} did not start"
    if plan.evaluation in record.evaluations:
        metrics = record.evaluations[plan.evaluation].metrics
        return f"finished: {plan.name}: " + ", ".join(f"{k} {v:.4g}" for k, v in list(metrics.items())[:4])
    status = "diverged" if record.status == "diverged" else "failed"
    return f"{status}: {plan.name}: {record.message or 'it was stopped before its end'}"


class Pace:
    """The share of the runs that is done, read from their folders."""

    def __init__(self, plans: Sequence[Run]) -> None:
        self.plans = plans
        self.shares = [0.0] * len(plans)
        self.ended: set[int] = set()
        self.origins: dict[int, float] = {}  # the share of a run that was done before the clock saw it
        self.started: float | None = None
        self.on_poll: Callable[[], None] = lambda: None
        self._places = {plan.key: i for i, plan in enumerate(plans)}
        self._resumed = [plan.folder.checkpoints.exists() for plan in plans]

    def end(self, plan: Run) -> None:
        self.ended.add(self._places[plan.key])

    def poll(self) -> float:
        self.on_poll()
        for i, plan in enumerate(self.plans):
            if i in self.ended:
                self.shares[i] = 1.0
            else:
                with suppress(OSError, ValueError):  # not started, or being written
                    self.shares[i] = float(plan.folder.progress.read_text())
            if self.shares[i] and (self.started is None or self._resumed[i]):
                self.origins.setdefault(i, self.shares[i])
        if self.started is None and any(self.shares):
            self.started = time.monotonic()
        return sum(self.shares)

    def seconds_left(self) -> float | None:
        gained = sum(self.shares) - sum(self.origins.values())
        if (
            self.started is None
            or (elapsed := time.monotonic() - self.started) < WARM_UP_SECONDS
            or gained <= 0
        ):
            return None
        return elapsed * (len(self.plans) - sum(self.shares)) / gained


@contextmanager
def showing_progress(plans: Sequence[Run], console: Console) -> Iterator[Pace]:
    for plan in plans:  # left by a killed process, it would pass for work done now
        plan.folder.progress.unlink(missing_ok=True)
    pace, finished = Pace(plans), threading.Event()
    columns = (BarColumn(), TextColumn("{task.description}"))
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("starting", total=len(plans))

    def watch() -> None:
        estimated, printed = False, time.monotonic()
        while not finished.wait(max(1, len(plans) / POLLED_PER_SECOND)):
            done, left = pace.poll(), pace.seconds_left()
            eta = "measuring the pace" if left is None else f"ETA {duration(left)}"
            line = f"{done / len(plans):.0%}, {len(pace.ended)} of {len(plans)} runs, {eta}"
            bar.update(task, completed=done, description=line)
            if left is not None and not estimated:
                console.print(f"Estimated time, from the pace so far: {duration(left)}")
                estimated = True
            if not console.is_terminal and time.monotonic() - printed > LOG_LINE_SECONDS:
                console.print(line)
                printed = time.monotonic()

    watcher = threading.Thread(target=watch, daemon=True)
    with bar:
        watcher.start()
        try:
            yield pace
        finally:
            finished.set()
            watcher.join()
