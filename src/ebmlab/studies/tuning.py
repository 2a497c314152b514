"""`hydra/sweeper=optuna` searches for the settings with the best validation score.

A search is stored as a study with a row for each trial, and its scores are read from the runs' records.
Hydra's own plugin is not used, because it needs Optuna 2 and stops at the first trial that has no score.
"""

import hashlib
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from filelock import FileLock, Timeout

from ebmlab.errors import EXIT_DIVERGED, EXIT_FAILED, InputError
from ebmlab.launch.engines import Engine, started
from ebmlab.launch.hydra_launcher import HydraLauncher
from ebmlab.launch.pilots import train_pilots
from ebmlab.reports.console import make_console
from ebmlab.runs.calibration import require_beta
from ebmlab.runs.run import Run, with_prerequisites
from ebmlab.store.manifests import Manifest, RunReference
from ebmlab.store.names import experiment_name
from ebmlab.store.records import Stored
from ebmlab.studies.search_checks import (
    CheckedSearch,
    check_search,
    check_trials,
    shared_inputs,
    unknown_metric_error,
)
from ebmlab.studies.search_request import SearchRequest
from ebmlab.studies.search_space import suggest
from ebmlab.studies.trials import Trial, search_manifest, stored_trials

# By default a launcher gets at most this many trials, as a trial learns nothing from those beside it.
TRIALS_AT_ONCE = 4
_TRIED_AGAIN = ("unfinished", "failed", "refused")


def tune(
    request: SearchRequest, launcher: HydraLauncher, overrides: Sequence[str], notes: Sequence[str]
) -> int:
    """Run or resume a search, after printing the `notes` on its command line.

    Returns:
        The exit code: 1 if a run failed, 3 if no trial gave a score, and otherwise 0.
    """
    most_runs = (request.sweeper.n_jobs or TRIALS_AT_ONCE) * request.runs_per_trial
    with started(launcher, str(launcher.config.device), most_runs) as engine:
        checked = engine.call(check_search, request, engine.elsewhere)
        search = _Search(checked, engine, shlex.join(request.command("-m", *overrides)))
        for note in notes:
            search.console.print(note)
        with search.opened():
            search.run(_trials_at_once(request, engine))
            manifest = search.store()

    from ebmlab.reports.report import report  # It imports Matplotlib, now that the workers' memory is free.

    report(manifest, search.runs_dir)
    statuses = {trial.status for trial in search.trials}
    if statuses & {"failed", "unfinished"}:
        return EXIT_FAILED
    return 0 if "finished" in statuses else EXIT_DIVERGED


def _trials_at_once(request: SearchRequest, engine: Engine) -> int:
    if request.sweeper.n_jobs:
        return request.sweeper.n_jobs
    if engine.jobs:
        return math.ceil(engine.jobs / request.runs_per_trial)
    return TRIALS_AT_ONCE if engine.elsewhere else 1


def _name_of(search: CheckedSearch) -> str:
    """Return a name that changes with anything that would make two commands' trials incomparable."""
    request = search.request
    # The probes' ids cover all the settings, data, files and code that a trial can have.
    facts = [(run.id, run.evaluation) for run in search.probes], request.space, request.seeds
    digest = hashlib.sha256(repr((facts, search.metric, search.better, request.sweeper.sampler)).encode())
    subject = re.sub(r"[^A-Za-z0-9]+", "_", experiment_name(search.first.config))
    return f"tuning-{subject[:40]}-{digest.hexdigest()[:8]}"


class _Search:
    """Ask Optuna for trials, train them, and keep the search's manifest up to date."""

    def __init__(self, checked: CheckedSearch, engine: Engine, command: str) -> None:
        self.checked = checked
        self.engine = engine
        self.command = command
        self.console = make_console(stderr=True)
        self.name = _name_of(checked)
        self.runs_dir = checked.first.runs_dir
        self.path = search_manifest(checked, self.name, command, [Trial(())]).path(self.runs_dir)
        self.trials: list[Trial] = []
        self._total = 0
        self._pilots: dict[str, RunReference] = {}  # by folder
        self._inputs = {name: digest for run in checked.probes for name, digest in shared_inputs(run)}

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Lock the search against other commands, and read the trials that earlier ones left."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path.with_name(f".{self.name}.lock")).acquire(blocking=False)
        except Timeout:
            raise InputError(f"another command is running this search, {self.name}") from None
        with lock:
            if self.path.exists():
                stored = Manifest.read(self.path)
                self.trials = stored_trials(stored)
                self._pilots = {pilot.folder: pilot for pilot in stored.pilots}
            for trial in self.trials:
                trial.read(self.runs_dir, self.checked.metric)
            yield

    def run(self, at_once: int) -> None:
        """Finish the stored trials, and then add new ones in batches until there are enough."""
        checked = self.checked
        space, sweeper = checked.request.space, checked.request.sweeper
        points = math.prod(dimension.size for dimension in space)
        self._total = max(len(self.trials), int(min(sweeper.n_trials, points)))
        left = [trial for trial in self.trials if trial.status in _TRIED_AGAIN]
        self.console.print(
            f"{self.name}: the {'highest' if checked.better == 'higher' else 'lowest'} {checked.metric} on "
            f"validation data of {checked.first.data_name}, on {self.engine.devices(checked.first.config)}. "
            f"{self._total} trials, {len(self.trials) - len(left)} done."
        )
        if left:
            self._run_batch(left)
        while len(self.trials) < self._total:
            count = min(at_once, self._total - len(self.trials))
            losses = {trial.settings: trial.loss(checked.better) for trial in self.trials}
            suggested = suggest(space, losses, count, sweeper.sampler.seed, sweeper.sampler.n_startup_trials)
            if not suggested:
                break
            batch = [Trial(settings) for settings in suggested]
            self.trials += batch
            self._run_batch(batch)

    def store(self) -> Manifest:
        """Write the search's manifest, and return it."""
        manifest = search_manifest(self.checked, self.name, self.command, self.trials)
        manifest.pilots = list(self._pilots.values())
        Stored.write(manifest, self.path)  # `Manifest.write` would keep a version for every batch.
        return manifest

    def _run_batch(self, batch: list[Trial]) -> None:
        runs = self._checked_runs(batch)
        self._require_unchanged_inputs(runs)
        self.store()  # This comes before the runs start, so that a kill loses no trial.
        self.engine.run(with_prerequisites(runs), self.console, counted=False)
        self._require_metric(runs)
        for trial in batch:
            trial.read(self.runs_dir, self.checked.metric)
        for trial in batch:
            self.console.print(
                f"Trial {self._number(trial)} of {self._total} ({trial}): {self._result(trial)}"
            )
        self.store()

    def _checked_runs(self, batch: list[Trial]) -> list[Run]:
        """Give each trial its runs or its refusal, after training any pilots, and return all the runs."""
        checked = self._check(batch)
        unrefused = [run for found in checked if not isinstance(found, str) for run in found]
        self._pilots |= {run.pilot.name: run.pilot.reference for run in unrefused if run.pilot}
        if train_pilots(unrefused, self.engine, self.console):
            checked = self._check(batch)
        runs = []
        for trial, found in zip(batch, checked, strict=True):
            trial.refusal = _refusal(found)
            own = [] if isinstance(found, str) or trial.refusal else found
            trial.runs = [run.reference for run in own]
            runs += [replace(run, label=f"trial {self._number(trial)}") for run in own]
        return runs

    def _check(self, batch: list[Trial]) -> list[list[Run] | str]:
        settings = [trial.settings for trial in batch]
        checked = self.checked
        return self.engine.call(
            check_trials, checked.request, checked.split_key, settings, self.engine.elsewhere
        )

    def _require_unchanged_inputs(self, runs: Sequence[Run]) -> None:
        for run in runs:
            for (name, setting), digest in shared_inputs(run):
                if self._inputs.setdefault((name, setting), digest) != digest:
                    raise InputError(
                        f"{name} changed during the search, so new trials would not compare with the others. "
                        "The same command starts a new search, or resumes this one if the change is undone."
                    )

    def _require_metric(self, runs: Sequence[Run]) -> None:
        """Stop at the first scores if they lack the metric, where it could not be checked in advance."""
        if self.checked.first.metrics:
            return
        for run in runs:
            record = run.folder.read()
            evaluation = record.evaluations.get(run.evaluation) if record else None
            if evaluation and self.checked.metric not in evaluation.metrics:
                raise unknown_metric_error(self.checked.metric, list(evaluation.metrics))

    def _number(self, trial: Trial) -> int:
        return self.trials.index(trial) + 1

    def _result(self, trial: Trial) -> str:
        if trial.value is None:
            return f"{trial.status}: {trial.refusal}" if trial.refusal else trial.status
        score = f"{self.checked.metric} {trial.value:.5g}"
        best = min(self.trials, key=lambda other: other.loss(self.checked.better))
        return f"{score}, the best so far" if trial is best else score


def _refusal(checked: list[Run] | str) -> str:
    """Return why a checked trial cannot be trained, or an empty string if it can."""
    if isinstance(checked, str):
        return checked
    try:
        require_beta(checked)
    except InputError as error:
        return str(error)
    return ""
