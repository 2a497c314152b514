"""Estimate what is left of each run, and how long it will take. This module does not import torch."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from ebmlab.launch.progress import Pace, RunTiming
from ebmlab.runs.run import Run
from ebmlab.store.archive import Archive, changed_code, result_settings
from ebmlab.store.records import Config, Provenance, read_rows


class State(Enum):
    """Say how far a run is. The values are the headings of the plan's table."""

    DONE = "done"
    UNSCORED = "to score"
    HALF_DONE = "to resume"
    NEW = "to train"


@dataclass(frozen=True)
class Cost:
    """Hold the seconds that one run takes."""

    start: float  # reading the data, and building the model and the logger
    training: tuple[float, ...]  # for each of some equal parts of the steps, with its validations
    scoring: float
    steps: int = 0
    once: float = 0.0  # what only a process's first run pays, such as imports and filling a cache
    caveats: tuple[str, ...] = ()
    finished_runs: int = 0  # how many runs' own times it comes from, or 0 if it comes from a rehearsal

    @property
    def total(self) -> float:
        return self.start + sum(self.training) + self.scoring

    def left(self, state: State, steps_done: int = 0) -> float:
        """Return the seconds that are left of a run in this state."""
        if state is State.DONE:
            return 0.0
        if state is State.UNSCORED:
            return self.start + self.scoring
        parts_done = len(self.training) * steps_done / self.steps if self.steps else 0.0
        shares_done = (min(1.0, max(0.0, parts_done - part)) for part in range(len(self.training)))
        return self.total - sum(share * part for share, part in zip(shares_done, self.training, strict=True))


def states_of(runs: Sequence[Run]) -> dict[object, State]:
    """Return each run's state by its key. Of two scorings of one model, only the first has to train it."""
    states: dict[object, State] = {}
    will_be_trained = set()
    for run in runs:
        if run.is_done():
            states[run.key] = State.DONE
            continue
        if run.folder in will_be_trained or run.folder.model.exists():
            states[run.key] = State.UNSCORED
        else:
            states[run.key] = State.HALF_DONE if run.folder.checkpoint.exists() else State.NEW
        will_be_trained.add(run.folder)
    # A finished run is trained again if another needs its model, and that has been deleted.
    for run in runs:
        for need in run.needs.values() if states[run.key] is not State.DONE else ():
            record = need.folder.read()
            if record and record.status == "finished" and not need.folder.model.exists():
                states[need.key] = State.NEW
    return states


def steps_done(run: Run) -> int:
    """Return about how many steps a half-done run's checkpoint holds. Its curves were written with that."""
    rows = read_rows(run.folder.curves) if run.folder.curves.exists() else []
    return int(max((row["step"] + 1 for row in rows), default=0))


def kind_of(config: Config) -> str:
    """Return a key that is the same for runs that cost the same."""
    settings = result_settings(config, ("tag", "gradient_ratio", "pilot", "experiment.placebo"))
    # β's value costs nothing, but at 0 the regulariser may be left out.
    settings |= {"beta": bool(config.get("beta")), "logger": (config.get("logger") or {}).get("_target_")}
    return repr(sorted(settings.items()))


def recorded_costs(runs: Sequence[Run], archive: Archive, machine: Provenance) -> dict[str, Cost]:
    """Return the median time of each kind of run that this machine has made before, in one go.

    A stored run counts only if it had the same code, data, hardware and number of threads.
    """
    examples = {kind_of(run.config): run for run in runs}
    seconds = defaultdict(list)
    for copies in archive.by_id.values():
        record = copies[0].record
        if record is None or record.status != "finished" or len(record.evaluations) > 1:
            continue
        made, kind = record.provenance, kind_of(record.config)
        is_comparable = (
            kind in examples
            and (made.hardware, made.device, made.threads)
            == (machine.hardware, machine.device, machine.threads)
            and made.attempts == 1
            and record.data.get("name") == examples[kind].data_name
            and not changed_code(record.code, examples[kind].code)
        )
        if is_comparable:
            seconds[kind].append(made.wall_seconds)
    return {
        kind: Cost(start=0.0, training=(statistics.median(times),), scoring=0.0, finished_runs=len(times))
        for kind, times in seconds.items()
    }


class _KnownPace(Pace):
    """This `Pace` is told what each run costs, as if one just like it had only now ended."""

    def __init__(self, runs: Sequence[Run], seconds: Mapping[object, float], jobs: int) -> None:
        super().__init__(runs, jobs, clock=lambda: 0.0)
        for key, timing in list(self.timings.items()):
            timing.kind = repr(key)
            like = RunTiming(timing.run, timing.kind, timing.scorer, False, [], start=-seconds[key], end=0.0)
            self.timings["earlier", key] = like

    def handover(self, ended: Sequence[RunTiming]) -> float:
        return 0.0


def wall_seconds(runs: Sequence[Run], seconds: Mapping[object, float], jobs: int) -> float:
    """Play the runs through `jobs` workers as the progress bar does. `seconds` has each one's, by its key."""
    ordered = sorted(runs, key=lambda run: bool(run.needs))  # as an engine orders them
    estimate = _KnownPace(ordered, seconds, jobs).estimate()
    return estimate.seconds if estimate else 0.0
