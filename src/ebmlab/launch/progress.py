"""Watch the runs' folders, to say how each run ended and how long the rest will take."""

import heapq
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np
from filelock import Timeout
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ebmlab.errors import InputError
from ebmlab.runs.run import Run
from ebmlab.store.records import TRAINING_SHARE, Record, RunFolder

# A progress file is written and read about once a second, so a pace cannot be measured in less time.
MEASURING_SECONDS = 5
POLLED_PER_SECOND = 300  # Only so many folders are read, as they may be on a shared file system.
LOG_LINE_SECONDS = 30  # Without a terminal there is no bar, so a line is printed this often.
SHOWN_METRICS = 4
KILLED = "its process was killed or crashed, possibly out of memory"


def announce(runs: Sequence[Run], console: Console, said: set[str]) -> None:
    """Say why runs are trained again, and which come from other code. No line in `said` is repeated."""
    lines = [run.reason for run in runs if run.reason and not run.is_done()]
    if adopted := [run.name for run in runs if run.other_code]:
        subject = f"{adopted[0]} was" if len(adopted) == 1 else f"{len(adopted)} of the runs were"
        lines.append(f"{subject} made by other code, which reuse=any_code allows")
    for line in lines:
        if line not in said:
            said.add(line)
            console.print(line)


def outcome(run: Run, record: Record | None) -> str:
    """Return a line that says how a run ended, with its first metrics and any that the user added."""
    if record is None:
        return f"failed: {run.title} did not start"
    if run.evaluation in record.evaluations:
        if "pilot" in run.config:  # Its scores play no part in anything.
            return f"finished: {run.title}"
        metrics = record.evaluations[run.evaluation].metrics
        shown = dict.fromkeys([*list(metrics)[:SHOWN_METRICS], *run.config["evaluation"].get("metrics", ())])
        return f"finished: {run.title}: " + ", ".join(f"{name} {metrics[name]:.4g}" for name in shown)
    status = "diverged" if record.status == "diverged" else "failed"
    return f"{status}: {run.title}: {record.message or 'it was stopped before its end'}"


class Estimate(NamedTuple):
    """Hold the time that is left, and say which parts of it are guesses."""

    seconds: float
    unmeasured: int  # how many runs count as average ones, because none of their kind has been timed
    scoring_unmeasured: bool  # whether a running run's scoring has yet to be timed

    def __str__(self) -> str:
        guesses = []
        if self.unmeasured:
            guesses.append(f"{self.unmeasured} of the runs")
        if self.scoring_unmeasured:
            guesses.append("scoring")
        if self.seconds < 100:
            left = f"{self.seconds:.0f} s"
        elif self.seconds < 100 * 60:
            left = f"{self.seconds / 60:.0f} min"
        else:
            left = f"{self.seconds / 3600:.1f} h"
        if guesses:
            return f"perhaps {left} left (not yet measured: {' and '.join(guesses)})"
        return f"about {left} left"


@dataclass(eq=False)
class RunTiming:
    """Hold what has been seen of one run, which starts up, trains at some pace, and is then scored.

    A "share" is the number in the run's progress file. It rises from 0 to `TRAINING_SHARE` during training.
    """

    run: Run
    kind: str  # Runs of one kind take equally long.
    scorer: str  # Runs with one scorer take about equally long to score.
    resumed: bool
    after: list["RunTiming"]  # the runs that it waits for
    start: float = math.inf
    end: float = math.inf
    shares: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # when each share was first seen

    def note(self, share: float, now: float) -> None:
        """Record that the run has reached this share. About a hundred such points are kept."""
        if share <= self.share:
            return
        if len(self.shares) > 2 and self.shares[-1] - self.shares[-2] < 0.01:
            del self.shares[-1], self.times[-1]
        self.shares.append(share)
        self.times.append(now)

    @property
    def share(self) -> float:
        return self.shares[-1] if self.shares else 0.0

    def pace(self) -> float:
        """Return the seconds that a share of 1 takes, or 0 while that is not known."""
        span = self.times[-1] - self.times[0] if self.times else 0
        measured = span >= MEASURING_SECONDS or (span and self.end < math.inf)
        return span / (self.shares[-1] - self.shares[0]) if measured else 0.0

    def fitted(self, like: "RunTiming | None" = None) -> float:
        """Predict when training ends. A finished run that is `like` it shows how the pace will change."""
        if like is None:
            return self.times[-1] + (TRAINING_SHARE - self.shares[-1]) * self.pace()
        began, reached = np.interp([self.shares[0], self.shares[-1]], like.shares, like.times).tolist()
        own_span = self.times[-1] - self.times[0]
        other_span = reached - began
        slower = own_span / other_span if other_span >= MEASURING_SECONDS else 1
        return self.times[-1] + slower * (like.fitted() - reached)

    def cost(self, end: float) -> float:
        """Return the seconds that a fresh run of this kind takes, if this one ends at `end`."""
        before_resuming = self.shares[0] * self.pace() if self.resumed and self.shares else 0
        return end - self.start + before_resuming


class Pace:
    """Estimate the time left, by timing each kind of run and simulating the workers on the rest.

    Args:
        runs: The runs, in the order in which they will start.
        jobs: How many go at a time. If it is None, that is taken to be the most that were seen at once.
        clock: Gives the time in seconds.
    """

    def __init__(
        self, runs: Sequence[Run], jobs: int | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._clock = clock
        self._workers = jobs or 1
        self.timings: dict[object, RunTiming] = {}
        latest: dict[RunFolder, RunTiming] = {}
        for run in runs:
            trained = run.folder in latest or run.folder.model.exists()
            # β's value costs nothing, but at 0 the regulariser may be left out.
            costless = {"seed": 0, "tag": "", "gradient_ratio": None, "beta": bool(run.config["beta"])}
            kind = repr([sorted((run.config | costless).items()), trained])
            scorer = repr([run.config.get(key) for key in ("data", "evaluation")])
            after = [latest[other.folder] for other in (run, *run.needs.values()) if other.folder in latest]
            resumed = not trained and run.folder.checkpoints.exists()
            timing = RunTiming(run, kind, scorer, resumed, after)
            self.timings[run.key] = latest[run.folder] = timing

    def end(self, run: Run) -> None:
        """Record that the run has ended."""
        timing = self.timings[run.key]
        timing.end = self._clock()
        timing.start = min(timing.start, timing.end)

    def poll(self) -> float:
        """Read the progress files, and return how many runs' worth is done."""
        timings = self.timings.values()
        now = self._clock()
        for timing in timings:
            if timing.end > now and all(other.end <= now for other in timing.after):
                with suppress(OSError, ValueError):  # It has not started, or has taken no step.
                    text = timing.run.folder.progress.read_text()
                    timing.start = min(timing.start, now)
                    timing.note(float(text), now)
        self._workers = max(self._workers, sum(t.start <= now < t.end for t in timings))
        return sum(1 if t.end <= now else t.share for t in timings)

    def estimate(self) -> Estimate | None:
        """Return the time left, or None until some run has been timed."""
        timings = self.timings.values()
        now = self._clock()
        ended = sorted((t for t in timings if t.end <= now), key=lambda t: t.end)
        running = [t for t in timings if t.start <= now < t.end]
        ends, scoring_unmeasured = _projected_ends(running, ended, now)
        timed = ends | {t: t.end for t in ended if t.pace() or not t.resumed}
        costs = _means((t.kind, t.cost(end)) for t, end in timed.items())
        if not costs:
            return None
        average = fmean(costs.values())
        handover = self.handover(ended)
        # A run whose pace is not known takes as long as its kind, or a tenth longer than it has so far.
        for t in running:
            ends.setdefault(t, max(t.start + costs.get(t.kind, average), now + (now - t.start) / 10))

        # Each waiting run goes to the worker that is free first. `free` is a heap of those times.
        idle_since = [*(t.end for t in reversed(ended)), *[now] * self._workers]
        free = sorted([*ends.values(), *idle_since][: self._workers])
        for t in (t for t in timings if t.start > now):
            start = max(now, free[0] + handover, *(ends.get(other, now) for other in t.after))
            ends[t] = start + costs.get(t.kind, average)
            heapq.heapreplace(free, ends[t])
        unmeasured = sum(t.kind not in costs for t in ends)
        return Estimate(max(ends.values(), default=now) - now, unmeasured, scoring_unmeasured)

    def handover(self, ended: Sequence[RunTiming]) -> float:
        """Return the mean wait between a worker's runs, which a queue or a new process's imports cause."""
        begun = sorted((t for t in self.timings.values() if t.start < math.inf), key=lambda t: t.start)
        pairs = zip(begun[self._workers :], ended, strict=False)
        gaps = [t.start - max(min(t.start, other.end) for other in (before, *t.after)) for t, before in pairs]
        return fmean(gaps) if gaps else 0.0


def _projected_ends(
    running: Sequence[RunTiming], ended: Sequence[RunTiming], now: float
) -> tuple[dict[RunTiming, float], bool]:
    """Predict the end of each running run whose pace is known, and say if any one's scoring is untimed."""
    # A run that ended well before its last step has diverged or failed, and was never scored.
    scored = [t for t in ended if t.pace() and t.end > t.fitted() - MEASURING_SECONDS]
    scorings = _means((key, max(0, t.end - t.fitted())) for t in scored for key in (t.kind, t.scorer))
    seen_from_start = {t.kind: t for t in scored if not t.resumed}
    ends = {}
    for t in (t for t in running if t.pace()):
        scoring = scorings.get(t.kind, scorings.get(t.scorer, 0))
        due = t.fitted(seen_from_start.get(t.kind)) + scoring
        ends[t] = max(due, now + (now - due) / 2)  # A run that is overdue may well go on for a while.
    return ends, any(t.scorer not in scorings for t in ends)


def _means(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Return the mean of the values under each key."""
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return {key: fmean(values) for key, values in groups.items()}


class Outcomes:
    """Print one line for each run, when it has ended."""

    def __init__(self, runs: Sequence[Run], console: Console, on_end: Callable[[Run], None]) -> None:
        self.console = console
        self.on_end = on_end
        self._open = {run.key: (run, _version(run)) for run in runs}

    def remaining(self) -> list[Run]:
        """Return the runs that have not ended."""
        # This iterates over a copy, because the watching thread may end a run meanwhile.
        return [run for run, _ in list(self._open.values())]

    def end(self, run: Run, line: str | None = None) -> None:
        """Print the `line`, or else what the run's record says, unless the run has ended before."""
        if self._open.pop(run.key, None):
            self.on_end(run)
            self.console.print(line or outcome(run, run.folder.read()))

    def poll(self) -> None:
        """End each run whose record has been written since the start, and now has a result or an error."""
        for run, version in list(self._open.values()):
            with suppress(OSError, InputError):  # The job's own line will name the cause.
                if _version(run) != version and not run.folder.progress.exists():
                    record = run.folder.read()
                    if record and (record.message or run.is_done()):  # Otherwise it was only interrupted.
                        self.end(run)

    def record_deaths(self) -> None:
        """Record each run as failed whose process has died and left its progress file behind."""
        self.poll()
        for run in (run for run in self.remaining() if run.folder.progress.exists()):
            with suppress(Timeout, OSError), run.lock(blocking=False):
                if not run.folder.progress.exists():  # Its process has only just ended.
                    continue
                self.end(run, None if run.is_done() else f"failed: {run.title}: {KILLED}")
                run.folder.progress.unlink()
                if (record := run.folder.read()) and record.status == "running":
                    record.status = "failed"
                    record.message = KILLED
                    run.folder.write(record)


def _version(run: Run) -> tuple[int, int] | None:
    """Return a value that changes whenever the run's record is written, or None if it has no record."""
    with suppress(OSError):
        status = run.folder.record.stat()
        return status.st_ino, status.st_mtime_ns
    return None


@contextmanager
def following(runs: Sequence[Run], console: Console, jobs: int | None) -> Iterator[Outcomes]:
    """Show the progress of `runs`, which start in this order, `jobs` at a time."""
    for run in runs:  # A file that a killed process left would look like progress.
        run.folder.progress.unlink(missing_ok=True)
    pace = Pace(runs, jobs)
    finished = threading.Event()
    outcomes = Outcomes(runs, console, pace.end)
    columns = (BarColumn(), TextColumn("{task.description}"))
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("starting", total=len(runs))

    def watch() -> None:
        printed = time.monotonic()
        while not finished.wait(max(1, len(runs) / POLLED_PER_SECOND)):
            outcomes.poll()
            done = pace.poll()
            ended = len(runs) - len(outcomes.remaining())
            line = f"{ended} of {len(runs)} runs, {pace.estimate() or 'measuring the pace'}"
            bar.update(task, completed=done, description=line)
            if not console.is_terminal and time.monotonic() - printed > LOG_LINE_SECONDS:
                console.print(line)
                printed = time.monotonic()

    watcher = threading.Thread(target=watch, daemon=True)
    with bar:
        watcher.start()
        try:
            yield outcomes
        finally:
            finished.set()
            watcher.join()
