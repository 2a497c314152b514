"""Following runs through their folders: how each one ended, and how long the rest will take."""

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

MEASURING_SECONDS = 5  # the file is written and read about once a second, which blurs any shorter span
POLLED_PER_SECOND = 300  # folders, which may be on a shared file system
LOG_LINE_SECONDS = 30  # without a terminal there is no bar, so lines are printed
KILLED = "its process was killed or crashed, possibly out of memory"


def announce(runs: Sequence[Run], console: Console, said: set[str]) -> None:
    """Say why runs are made again, and which are taken from other code, unless that was `said` before."""
    lines = [run.reason for run in runs if run.reason and not run.is_done()]
    if taken := [run.name for run in runs if run.other_code]:
        subject = f"{taken[0]} was" if len(taken) == 1 else f"{len(taken)} of the runs were"
        lines.append(f"{subject} made by other code, which reuse=any_code allows")
    for line in lines:
        if line not in said:
            said.add(line)
            console.print(line)


def outcome(run: Run, record: Record | None) -> str:
    """One line on how a run ended."""
    if record is None:
        return f"failed: {run.title} did not start"
    if run.evaluation in record.evaluations:
        if "pilot" in run.config:  # Its scores play no part in anything.
            return f"finished: {run.title}"
        metrics = record.evaluations[run.evaluation].metrics
        shown = dict.fromkeys([*list(metrics)[:4], *run.config["evaluation"].get("metrics", ())])
        return f"finished: {run.title}: " + ", ".join(f"{name} {metrics[name]:.4g}" for name in shown)
    status = "diverged" if record.status == "diverged" else "failed"
    return f"{status}: {run.title}: {record.message or 'it was stopped before its end'}"


class Estimate(NamedTuple):
    seconds: float
    unmeasured: int  # runs of kinds that have taken no steps yet, counted as average ones
    scoring_unmeasured: bool

    def __str__(self) -> str:
        guesses = [f"{self.unmeasured} of the runs"] * bool(self.unmeasured)
        guesses += ["scoring"] * self.scoring_unmeasured
        if self.seconds < 100:
            left = f"{self.seconds:.0f} s"
        else:
            left = f"{self.seconds / 60:.0f} min" if self.seconds < 6000 else f"{self.seconds / 3600:.1f} h"
        if guesses:
            return f"perhaps {left} left (not yet measured: {' and '.join(guesses)})"
        return f"about {left} left"


@dataclass(eq=False)
class _Timing:
    """What has been seen of one run: it starts up, fits at some pace, and is scored."""

    run: Run
    kind: str  # runs of one kind cost the same
    scorer: str  # and those with one scorer take about as long to score
    resumed: bool
    after: list["_Timing"]  # the runs that it waits for
    start: float = math.inf
    end: float = math.inf
    shares: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # when each share was first seen

    def note(self, share: float, now: float) -> None:
        if share > max(self.shares[-1:], default=0):
            if len(self.shares) > 2 and self.shares[-1] - self.shares[-2] < 0.01:  # a hundred are enough
                del self.shares[-1], self.times[-1]
            self.shares.append(share)
            self.times.append(now)

    def pace(self) -> float:
        """Seconds for a share of 1, or 0 while that is not known."""
        span = self.times[-1] - self.times[0] if self.times else 0
        measured = span >= MEASURING_SECONDS or (span and self.end < math.inf)
        return span / (self.shares[-1] - self.shares[0]) if measured else 0.0

    def fitted(self, like: "_Timing | None" = None) -> float:
        """When its fitting ends. The stages of a run may differ in pace, as one that is `like` it showed."""
        if like is None:
            return self.times[-1] + (TRAINING_SHARE - self.shares[-1]) * self.pace()
        began, reached = np.interp([self.shares[0], self.shares[-1]], like.shares, like.times).tolist()
        spans = self.times[-1] - self.times[0], reached - began
        slower = spans[0] / spans[1] if spans[1] >= MEASURING_SECONDS else 1
        return self.times[-1] + slower * (like.fitted() - reached)

    def cost(self, end: float) -> float:
        """Of a fresh run like this."""
        return end - self.start + (self.shares[0] * self.pace() if self.resumed and self.shares else 0)


class Pace:
    """Times each kind of run, and plays the rest through on the workers, in the order of `runs`."""

    def __init__(
        self, runs: Sequence[Run], jobs: int | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """Without `jobs`, there are as many workers as runs were ever seen at once."""
        self._clock, self._workers = clock, jobs or 1
        self._timings: dict[object, _Timing] = {}
        latest: dict[RunFolder, _Timing] = {}
        for run in runs:
            trained = run.folder in latest or run.folder.model.exists()
            # β's value costs nothing, but at 0 the regulariser may be left out.
            free = {"seed": 0, "tag": "", "gradient_ratio": None, "beta": bool(run.config["beta"])}
            kind = repr([sorted((run.config | free).items()), trained])
            scorer = repr([run.config.get(key) for key in ("data", "evaluation")])
            after = [latest[other.folder] for other in (run, *run.needs.values()) if other.folder in latest]
            timing = _Timing(run, kind, scorer, not trained and run.folder.checkpoints.exists(), after)
            self._timings[run.key] = latest[run.folder] = timing

    def end(self, run: Run) -> None:
        timing, now = self._timings[run.key], self._clock()
        timing.start, timing.end = min(timing.start, now), now

    def poll(self) -> float:
        """Read the progress files, and return how many runs' worth is done."""
        timings, now = self._timings.values(), self._clock()
        for timing in timings:
            if timing.end > now and all(other.end <= now for other in timing.after):
                with suppress(OSError, ValueError):  # not started, or no step taken
                    text = timing.run.folder.progress.read_text()
                    timing.start = min(timing.start, now)
                    timing.note(float(text), now)
        self._workers = max(self._workers, sum(t.start <= now < t.end for t in timings))
        return sum(1 if t.end <= now else max(t.shares[-1:], default=0) for t in timings)

    def estimate(self) -> Estimate | None:
        """None until some run has been timed."""
        timings, now = self._timings.values(), self._clock()
        ended = sorted((t for t in timings if t.end <= now), key=lambda t: t.end)
        running = [t for t in timings if t.start <= now < t.end]
        ends, scoring_unmeasured = _projected_ends(running, ended, now)
        timed = ends | {t: t.end for t in ended if t.pace() or not t.resumed}
        costs = _means((t.kind, t.cost(end)) for t, end in timed.items())
        if not costs:
            return None
        average, handover = fmean(costs.values()), self._handover(ended)
        for t in running:
            ends.setdefault(t, max(t.start + costs.get(t.kind, average), now + (now - t.start) / 10))

        idle_since = [*(t.end for t in reversed(ended)), *[now] * self._workers]
        free = sorted([*ends.values(), *idle_since][: self._workers])
        for t in (t for t in timings if t.start > now):
            start = max(now, free[0] + handover, *(ends.get(other, now) for other in t.after))
            ends[t] = start + costs.get(t.kind, average)
            heapq.heapreplace(free, ends[t])
        unmeasured = sum(t.kind not in costs for t in ends)
        return Estimate(max(ends.values(), default=now) - now, unmeasured, scoring_unmeasured)

    def _handover(self, ended: Sequence[_Timing]) -> float:
        """From the end of one run to the start of the next: a queue, or a new process's imports."""
        begun = sorted((t for t in self._timings.values() if t.start < math.inf), key=lambda t: t.start)
        pairs = zip(begun[self._workers :], ended, strict=False)
        gaps = [t.start - max(min(t.start, other.end) for other in (before, *t.after)) for t, before in pairs]
        return fmean(gaps) if gaps else 0.0


def _projected_ends(
    running: Sequence[_Timing], ended: Sequence[_Timing], now: float
) -> tuple[dict[_Timing, float], bool]:
    """For the runs whose pace is known, with whether any one's scoring is not."""
    scored = [t for t in ended if t.pace() and t.end > t.fitted() - MEASURING_SECONDS]  # and not cut short
    scorings = _means((key, max(0, t.end - t.fitted())) for t in scored for key in (t.kind, t.scorer))
    whole, ends = {t.kind: t for t in scored if not t.resumed}, {}
    for t in (t for t in running if t.pace()):
        fitted, scoring = t.fitted(whole.get(t.kind)), scorings.get(t.kind, scorings.get(t.scorer, 0))
        ends[t] = max(fitted + scoring, now + (now - fitted - scoring) / 2)  # what is overdue may well go on
    return ends, any(t.scorer not in scorings for t in ends)


def _means(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return {key: fmean(values) for key, values in groups.items()}


class Outcomes:
    """Prints one line for each run, when it has ended."""

    def __init__(self, runs: Sequence[Run], console: Console, on_end: Callable[[Run], None]) -> None:
        self.console, self.on_end = console, on_end
        self._open = {run.key: (run, _version(run)) for run in runs}

    def remaining(self) -> list[Run]:
        return [run for run, _ in list(self._open.values())]

    def end(self, run: Run, line: str | None = None) -> None:
        if self._open.pop(run.key, None):
            self.on_end(run)
            self.console.print(line or outcome(run, run.folder.read()))

    def poll(self) -> None:
        for run, version in list(self._open.values()):
            with suppress(OSError, InputError):  # the job's own line will name the cause
                if _version(run) != version and not run.folder.progress.exists():
                    record = run.folder.read()
                    if record and (record.message or run.is_done()):  # and not just interrupted
                        self.end(run)

    def record_deaths(self) -> None:
        """End the runs whose process is gone, and did not get to remove its progress file."""
        self.poll()
        for run in (run for run in self.remaining() if run.folder.progress.exists()):
            with suppress(Timeout, OSError), run.lock(blocking=False):
                if not run.folder.progress.exists():  # its process has only now ended
                    continue
                self.end(run, None if run.is_done() else f"failed: {run.title}: {KILLED}")
                run.folder.progress.unlink()
                if (record := run.folder.read()) and record.status == "running":
                    record.status, record.message = "failed", KILLED
                    run.folder.write(record)


def _version(run: Run) -> tuple[int, int] | None:
    with suppress(OSError):
        status = run.folder.record.stat()
        return status.st_ino, status.st_mtime_ns
    return None


@contextmanager
def following(runs: Sequence[Run], console: Console, jobs: int | None) -> Iterator[Outcomes]:
    """Show the progress of `runs`, which start in this order, `jobs` at a time."""
    for run in runs:  # left by a killed process, it would pass for work done now
        run.folder.progress.unlink(missing_ok=True)
    pace, finished = Pace(runs, jobs), threading.Event()
    outcomes, columns = Outcomes(runs, console, pace.end), (BarColumn(), TextColumn("{task.description}"))
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("starting", total=len(runs))

    def watch() -> None:
        printed = time.monotonic()
        while not finished.wait(max(1, len(runs) / POLLED_PER_SECOND)):
            outcomes.poll()
            done, ended = pace.poll(), len(runs) - len(outcomes.remaining())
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
