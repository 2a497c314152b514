"""Store the trials of a search in a manifest, as a study with a row for each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean

from ebmlab.reports.directions import Better
from ebmlab.reports.results import Seed
from ebmlab.store.archive import ScoredRun
from ebmlab.store.manifests import Cell, Column, Manifest, Row, RunReference, Study, TrialsFigure
from ebmlab.store.names import experiment_name
from ebmlab.store.records import Metric, RunFolder
from ebmlab.studies.search_checks import CheckedSearch
from ebmlab.studies.search_space import Settings

# A trial has the first of these statuses that any of its seeds has.
_STATUSES = ("unfinished", "failed", "collapsed", "diverged", "finished")


@dataclass
class Trial:
    """A trial is one point of the search space, with a run for each seed."""

    settings: Settings
    runs: list[RunReference] = field(default_factory=list)
    refusal: str = ""  # why these settings cannot be run together
    status: str = "unfinished"
    value: float | None = None  # the mean of the metric over the seeds

    def read(self, runs_dir: Path, metric: str) -> None:
        """Update the status and the value from the runs' records.

        If one seed has no score then the trial has none, as the mean of the others would flatter it.
        """
        seeds = [_read_seed(reference, runs_dir, metric) for reference in self.runs]
        statuses = {seed.status for seed in seeds}
        self.status = next((status for status in _STATUSES if status in statuses), "refused")
        self.value = fmean(seed.value or 0 for seed in seeds) if self.status == "finished" else None

    def loss(self, better: Better) -> float:
        """Return the number that Optuna minimises. It is infinite for a trial that has no score."""
        if self.value is None:
            return math.inf
        return -self.value if better == "higher" else self.value

    def __str__(self) -> str:
        return ", ".join(line.lstrip("+") for line in self.settings)


def _read_seed(reference: RunReference, runs_dir: Path, metric: str) -> Seed:
    folder = RunFolder(runs_dir / reference.folder)
    record = folder.read()
    scoring = ScoredRun(reference, record) if record and reference.evaluation in record.evaluations else None
    return Seed(reference, folder, record, metric, scoring=scoring)


def stored_trials(manifest: Manifest) -> list[Trial]:
    """Return the trials of a search's manifest, in the order in which they were tried."""
    settings = {row.name: tuple(row.overrides) for row in manifest.study.rows}
    return [Trial(settings[cell.row], cell.runs) for cell in manifest.cells]


def search_manifest(search: CheckedSearch, name: str, command: str, trials: Sequence[Trial]) -> Manifest:
    """Return the manifest. Its rows go from the best trial to the worst, and its cells from first to last."""
    request, first = search.request, search.first
    row_names = {trial.settings: f"{number}: {trial}" for number, trial in enumerate(trials, 1)}
    ranked = sorted(trials, key=lambda trial: trial.loss(search.better))
    best = ranked[0] if ranked[0].value is not None else None
    metrics = first.metrics or {search.metric: Metric()}
    unit = metrics[search.metric].unit
    label = f"{search.metric} ({unit})" if unit else ""
    logarithmic = {dimension.key: dimension.log for dimension in request.space}
    study = Study(
        title=f"Tuning of {experiment_name(first.config)} on validation data of {first.data_name}",
        base=[*request.fixed, f"++{search.split_key}=validation"],
        seeds={first.config["budget"]: request.runs_per_trial},
        rows=[Row(name=row_names[trial.settings], overrides=list(trial.settings)) for trial in ranked],
        columns=[Column(name=search.metric, metric=search.metric, better=search.better, label=label)],
        figures=[TrialsFigure(kind="trials", name="trials", logarithmic=logarithmic)],
        notes=[_note(search, best)],
    )
    cells = []
    for number, trial in enumerate(trials, 1):
        missing = f"trial {number} was refused: {trial.refusal}" if trial.refusal else ""
        cells.append(
            Cell(row=row_names[trial.settings], column=search.metric, runs=trial.runs, missing=missing)
        )
    return Manifest(
        name=name,
        budget=first.config["budget"],
        command=command,
        created=datetime.now(UTC).isoformat(),
        study=study,
        metrics=metrics,
        cells=cells,
        stand_ins=[f"{first.data_name} in place of {first.stands_in_for}"] if first.stands_in_for else [],
        best=request.test_command(best.settings, search.to_test) if best else "",
    )


def _note(search: CheckedSearch, best: Trial | None) -> str:
    note = (
        f"{search.better.capitalize()} is better, and the best trial is first. Its validation score was "
        "picked from many and so is optimistic: it gives no verdict."
    )
    if best:
        for dimension, line in zip(search.request.space, best.settings, strict=True):
            if dimension.at_an_end(line):
                note += f" The best {dimension.key} is near an end of its interval."
    return note
