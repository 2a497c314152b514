"""`ebmlab plan` checks a study or a sweep as the real command would, and then only times its runs.

It only reads the runs folder. Torch stays out of this process, unless the launcher itself would bring it in.
"""

import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory

from hydra.types import RunMode

from ebmlab.errors import InputError
from ebmlab.launch.engines import Engine, started
from ebmlab.launch.hydra_launcher import HydraLauncher
from ebmlab.launch.sweeps import check_jobs, first_job, job_configs, job_labels, job_overrides
from ebmlab.reports.console import make_console
from ebmlab.runs.calibration import awaited_pilots
from ebmlab.runs.config import search_path
from ebmlab.runs.quoting import as_typed
from ebmlab.runs.run import Run, with_prerequisites
from ebmlab.store.archive import Archive
from ebmlab.store.manifests import Manifest
from ebmlab.store.records import Provenance
from ebmlab.studies.comparisons import Comparison, study_comparisons, sweep_comparisons
from ebmlab.studies.definition import load_study
from ebmlab.studies.expansion import expand
from ebmlab.studies.forecast import Cost, State, kind_of, recorded_costs, states_of, steps_done, wall_seconds
from ebmlab.studies.reproduce import study_launcher

# A report cannot be timed before it has results, so these are typical values.
REPORT_SECONDS = 2.0
FIGURE_SECONDS = 0.7
SWEEP_FIGURES = 4
PILOTS = "Pilots, which choose β"
PREREQUISITES = "Runs that others need"


@dataclass(frozen=True)
class Forecast:
    """Hold the seconds that the real command will take.

    Attributes:
        starting: The imports and the checks, and what only the first runs pay.
        running: The runs that are left, as they go through the workers.
        reporting: Drawing and writing the report.
        left: What is left of each run, by its key.
        costs: The cost of each kind of run that is left, by `kind_of`.
    """

    starting: float
    running: float
    reporting: float
    left: Mapping[object, float]
    costs: Mapping[str, Cost]

    @property
    def seconds(self) -> float:
        return self.starting + self.running + self.reporting


@dataclass(frozen=True)
class Plan:
    """Hold all that `ebmlab plan` found out. It has no forecast if the runs would go to other machines."""

    title: str
    rows: Mapping[str, Sequence[Run]]
    states: Mapping[object, State]  # of each run, by its key
    forecast: Forecast | None
    comparisons: Sequence[Comparison]
    notes: Sequence[str]


def plan_study(
    name: str, overrides: Sequence[str], config_dir: str | None, jobs: int | None, began: float
) -> Plan:
    """Plan what `ebmlab reproduce` would do. `began` is when the command started, by `time.monotonic`."""
    with search_path(config_dir):
        request = load_study(name, overrides)
        launcher, run_count = study_launcher(request)
    study = request.study
    words = ["ebmlab", "reproduce", name, *overrides, *_config_dir_words(config_dir)]
    config = request.first_config

    with _planning(launcher, config["device"], run_count, jobs) as planner:
        engine = planner.engine

        def check() -> tuple[Manifest, list[Run]]:
            return engine.call(expand, request, config_dir, shlex.join(words), engine.elsewhere)

        manifest, runs = check()
        starting = time.monotonic() - began
        archive = Archive(Path(config["runs_dir"]).expanduser())
        forecast = planner.forecast(runs, archive, starting, check, len(study.figures))
        title = f"{name}, budget={request.budget}, {planner.place(runs[0] if runs else None)}"

    by_reference = {(run.name, run.evaluation): run for run in runs}
    rows: dict[str, list[Run]] = defaultdict(list)
    for cell in manifest.cells:
        rows[cell.row] += [by_reference[reference.folder, reference.evaluation] for reference in cell.runs]
    notes = [f"It would use {stand_in}." for stand_in in manifest.stand_ins]
    if missing := dict.fromkeys(cell.column for cell in manifest.cells if cell.missing):
        notes.append(f"These columns are left out, as their data is missing: {', '.join(missing)}.")
    if study.seeds[request.budget] == "auto":
        notes.append(
            f"This is the first round of seeds=auto, which may go on from {request.seeds} seeds "
            f"to {study.max_seeds}."
        )
    comparisons = study_comparisons(manifest, archive, words)
    return Plan(title, _with_other_runs(rows, runs), states_of(runs), forecast, comparisons, notes)


def plan_sweep(overrides: Sequence[str], config_dir: str | None, began: float) -> Plan:
    """Plan what `ebmlab train -m` would do. `began` is when the command started, by `time.monotonic`."""
    with search_path(config_dir):
        launcher = HydraLauncher(first_job(overrides, multirun=True))
        launcher.config.hydra.mode = RunMode.MULTIRUN
        if launcher.config.hydra.runtime.choices.get("hydra/sweeper") == "optuna":
            raise InputError(
                "a search cannot be planned, as its runs depend on the scores. Plan one of its settings with "
                "hydra/sweeper=basic, and multiply by the trials"
            )
        quoted = as_typed(overrides, launcher.config)
        labels = job_labels(job_overrides(quoted, launcher, multirun=True))
        configs = job_configs(quoted, launcher, multirun=True)

    with _planning(launcher, str(configs[0]["device"]), len(configs), None) as planner:
        engine = planner.engine

        def check() -> list[Run]:
            return engine.call(check_jobs, configs, config_dir, engine.elsewhere)

        own = check()
        starting = time.monotonic() - began
        runs = with_prerequisites(own)
        archive = Archive(*dict.fromkeys(run.runs_dir for run in own))
        forecast = planner.forecast(runs, archive, starting, check, SWEEP_FIGURES)
        title = f"A sweep, budget={configs[0]['budget']}, {planner.place(own[0])}"

    rows: dict[str, list[Run]] = defaultdict(list)
    for label, run in zip(labels, own, strict=True):
        rows[label or "All runs"].append(run)
    stand_ins = dict.fromkeys(
        f"{run.data_name} in place of {run.stands_in_for}" for run in own if run.stands_in_for
    )
    notes = [f"It would use {stand_in}." for stand_in in stand_ins]
    words = ["ebmlab", "train", "-m", *overrides, *_config_dir_words(config_dir)]
    comparisons = sweep_comparisons(rows, archive, words)
    return Plan(title, _with_other_runs(rows, runs), states_of(runs), forecast, comparisons, notes)


class _Planner:
    """Time runs with the engine that would make them, and so with the same threads and devices."""

    def __init__(self, engine: Engine, scratch: Path) -> None:
        self.engine = engine
        self.scratch = scratch
        self.jobs = engine.jobs or 1

    def place(self, run: Run | None) -> str:
        """Say where the runs would go."""
        if self.engine.elsewhere:
            return "on Slurm"
        device = self.engine.devices(run.config) if run else "this machine"
        return f"on {device}, {self.jobs} {'run' if self.jobs == 1 else 'runs'} at a time"

    def forecast(
        self,
        runs: Sequence[Run],
        archive: Archive,
        starting: float,
        check: Callable[[], object],
        figures: int,
    ) -> Forecast | None:
        """Estimate the real command's time. It has taken `starting` seconds to `check` the runs."""
        if self.engine.elsewhere:
            return None
        states = states_of(runs)
        pending = [run for run in runs if states[run.key] is not State.DONE]
        costs = self._costs(pending, states, archive)
        once = max((cost.once for cost in costs.values()), default=0.0)
        # Hydra's other launchers start a process for each run, which takes about as long as the checks did.
        keeps_processes = self.engine.in_process or self.engine.launcher.kind == "JoblibLauncher"
        left: dict[object, float] = {}
        for run in pending:
            state = states[run.key]
            seconds = costs[kind_of(run.config)].left(
                state, steps_done(run) if state is State.HALF_DONE else 0
            )
            left[run.key] = seconds if keeps_processes else seconds + starting + once
        if keeps_processes:
            starting += once

        # No other run starts before all pilots have ended and the runs have been checked again.
        pilots = {run.key for run in awaited_pilots(runs)}
        if pilots:
            began = time.monotonic()
            check()
            starting += time.monotonic() - began
        running = wall_seconds([run for run in pending if run.key in pilots], left, self.jobs)
        running += wall_seconds([run for run in pending if run.key not in pilots], left, self.jobs)
        return Forecast(starting, running, REPORT_SECONDS + FIGURE_SECONDS * figures, left, costs)

    def _costs(
        self, pending: Sequence[Run], states: Mapping[object, State], archive: Archive
    ) -> dict[str, Cost]:
        """Return the cost of each kind of run, from finished runs if possible, and else from a rehearsal."""
        if not pending:
            return {}
        kinds: dict[str, list[Run]] = defaultdict(list)
        # A rehearsal with a large β might diverge, so the smallest stands for its kind.
        for run in sorted(pending, key=lambda run: abs(run.config["beta"])):
            kinds[kind_of(run.config)].append(run)
        recorded = recorded_costs(pending, archive, self.engine.call(_this_machine, pending[0]))
        # A record has only a run's whole time, which does not tell what is left of one that has begun.
        costs = {
            kind: recorded[kind]
            for kind, runs in kinds.items()
            if kind in recorded and all(states[run.key] is State.NEW for run in runs)
        }
        untimed = [runs for kind, runs in kinds.items() if kind not in costs]
        if not untimed:
            return costs

        make_console(stderr=True).print(
            f"Timing a few steps of {len(untimed)} {'kind' if len(untimed) == 1 else 'kinds'} of run"
        )
        # Runs slow each other down, so further seeds keep as many workers busy as the real command will.
        in_turn = [run for turn in zip_longest(*untimed) for run in turn if run]
        rehearsals = in_turn[: max(len(untimed), self.jobs)]
        for run, cost in zip(rehearsals, self._timed(rehearsals), strict=True):
            costs.setdefault(kind_of(run.config), cost)
        return costs

    def _timed(self, runs: Sequence[Run]) -> list[Cost]:
        def timed(run: Run) -> Cost:
            return self.engine.call(_time_run, run, self.scratch)

        if self.jobs == 1:
            return [timed(run) for run in runs]
        threads = ThreadPoolExecutor(self.jobs)
        try:
            return list(threads.map(timed, runs))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # On Ctrl-C, the engine stops the workers.


@contextmanager
def _planning(launcher: HydraLauncher, device: str, runs: int, jobs: int | None) -> Iterator[_Planner]:
    """Start the engine, and give it a scratch folder that is deleted once its workers have ended."""
    with (
        TemporaryDirectory(prefix="ebmlab-plan-", ignore_cleanup_errors=True) as scratch,
        started(launcher, device, runs, jobs) as engine,
    ):
        try:
            yield _Planner(engine, Path(scratch))
        except BrokenProcessPool:
            raise InputError(
                "a worker was killed or crashed in a rehearsal, possibly out of memory. "
                "Try fewer runs at a time"
            ) from None


def _time_run(run: Run, scratch: Path) -> Cost:
    from ebmlab.studies.timing import time_run  # It imports torch, so only a worker does this.

    return time_run(run, scratch)


def _this_machine(run: Run) -> Provenance:
    from ebmlab.runs.provenance import provenance_of  # It imports torch.

    return provenance_of(run)


def _with_other_runs(rows: Mapping[str, list[Run]], runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Return the rows without repeats in any, after rows for the runs that belong to none."""
    in_rows = {run.key for row in rows.values() for run in row}
    others: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        if run.key not in in_rows:
            others[PILOTS if "pilot" in run.config else PREREQUISITES].append(run)
    return others | {name: list({run.key: run for run in row}.values()) for name, row in rows.items()}


def _config_dir_words(config_dir: str | None) -> list[str]:
    return ["-cd", config_dir] if config_dir else []
