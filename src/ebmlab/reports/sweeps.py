"""Report on the runs that are in no study, as if each of their tables had been declared as one."""

import copy
import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ebmlab.errors import InputError
from ebmlab.reports.directions import direction_from_name
from ebmlab.reports.results import Results
from ebmlab.reports.sweep_choice import Choice, choose
from ebmlab.reports.sweep_figures import sweep_figures
from ebmlab.reports.sweep_labels import Labels
from ebmlab.reports.sweep_rows import (
    SPLIT_KEYS,
    SweepRun,
    SweepTable,
    is_on_validation_data,
    own_metrics,
    sweep_tables,
)
from ebmlab.reports.tables import Content
from ebmlab.store.archive import Archive
from ebmlab.store.manifests import Cell, Manifest, Study
from ebmlab.store.names import experiment_name
from ebmlab.store.records import NO_TEST_DATA, Config, Evaluation, Metric

BETA_COLUMN = "β"
_DIAGNOSTICS = {"gradient_ratio": "gradient ratio", "diversity": "diversity ϑ"}


class SweepContent(Content):
    """Hold a sweep's tables and notes, with the setting that it chose if it is on validation data."""

    def __init__(self, results: Results, betas: dict[str, float], choice: Choice | None) -> None:
        super().__init__(results)
        self.choice = choice
        if BETA_COLUMN in results.columns:
            # β is a setting, so it has no standard error and no number of seeds.
            position = 1 + list(results.columns).index(BETA_COLUMN)
            for row in self.results_table.rows:
                row[position] = f"{betas[row[0]]:g}"
        if choice:
            self.notes.insert(0, choice.summary)
            if results.manifest.best:
                self.notes.insert(1, f"To score it on test data: {results.manifest.best}")

    def brief_notes(self) -> list[str]:
        notes = super().brief_notes()
        return [*notes, self.choice.summary] if self.choice else notes


class Sweep:
    """A sweep is one table of runs that are in no study.

    Attributes:
        manifest: Its rows, columns and runs, in the form that a study has.
        run_ids: The ids of its runs.
    """

    def __init__(
        self, table: SweepTable, archive: Archive, known: dict[str, Metric], wanted: Sequence[str]
    ) -> None:
        """Lay out the table. It shows the `wanted` metrics, and takes undeclared units from the `known`."""
        self.run_ids = table.run_ids
        self._archive = archive
        self._labels = Labels(table.rows)
        self._rows = {
            name: sorted(table.rows[row], key=lambda run: run.reference.seed)
            for row, name in self._labels.names.items()
        }
        self._runs = [run for runs in self._rows.values() for run in runs]
        self._betas = {name: runs[0].record.config.get("beta", 0.0) for name, runs in self._rows.items()}
        self._on_validation_data = is_on_validation_data(next(iter(table.rows)))
        evaluations = [run.evaluation for run in self._runs if run.evaluation]
        self._metrics = _described_metrics(evaluations, known)
        self._compared = [name for name in wanted if name in self._metrics]
        self._compared = self._compared or _default_metrics(evaluations, self._metrics)

        # A contrast needs two finished seeds on each side.
        repeated = [row for row in self._labels.names if _count_scored(table.rows[row]) > 1]
        self._has_contrasts = len(repeated) > 1
        baseline = self._labels.baseline(repeated if self._has_contrasts else table.rows)
        self._baseline = self._labels.names[baseline]
        self.manifest = self._manifest(table)

    def content(self, in_full: bool = True) -> SweepContent:
        """Compute the tables and notes. Only `in_full` are the figures and the test command worked out."""
        results = self._results()
        choice = None
        if self._on_validation_data and len(self._rows) > 1:
            choice = choose(results, self._compared, self._baseline)
        best = choice.row if choice else None
        if in_full:
            important = [self._baseline, best] if best else [self._baseline]
            figures = sweep_figures(self._rows, self._labels, self._compared, important, self._archive)
            study = self.manifest.study
            study.figures = Study.model_validate(dict(study) | {"figures": list(figures)}).figures
            if choice and best and not self._lacks_test_data():
                try:
                    self.manifest.best = self._test_command(best)
                except InputError:  # The stored settings may be those of another release.
                    advice = "To score it on test data, run it again without split=validation."
                    choice = replace(choice, summary=f"{choice.summary} {advice}")
        return SweepContent(results, self._betas, choice)

    def _manifest(self, table: SweepTable) -> Manifest:
        record = self._runs[0].record
        budget = str(record.config.get("budget"))
        experiment = experiment_name(record.config)
        subject = f"{experiment} on {record.data['name']}"
        if extractor := dict(next(iter(table.rows))).get("evaluation.extractor"):
            subject += f", extractor {extractor}"
        if self._on_validation_data:
            subject += ", validation data"
        columns = self._columns()
        study = Study.model_validate(
            {
                "title": f"Sweep of {subject}" if len(self._rows) > 1 else f"Runs of {subject}",
                "seeds": {},
                "rows": [{"name": name} for name in self._rows],
                "columns": columns,
                "contrasts": {"row": self._baseline, "columns": self._compared}
                if self._has_contrasts
                else None,
                "notes": self._notes([column["metric"] for column in columns]),
            }
        )
        readable = re.sub(r"[^A-Za-z0-9]+", "_", f"{experiment} {budget} {record.data['name']}")
        return Manifest(
            name=f"sweep-{readable[:60].strip('_')}-{hashlib.sha256(repr(table.key).encode()).hexdigest()[:8]}",
            budget=budget,
            command="",
            created=max(run.record.provenance.started for run in self._runs),
            study=study,
            metrics=self._metrics,
            cells=[self._cell(row, column.name) for row in self._rows for column in study.columns],
        )

    def _columns(self) -> list[dict[str, str]]:
        """Return the compared metrics and, if any run is regularised, β and what it did."""
        columns = [{"name": name, "metric": name} for name in self._compared]
        if not any(self._betas.values()):
            return columns
        if not self._labels.tell_beta():
            columns.append({"name": BETA_COLUMN, "metric": "beta", "label": "β (beta)"})
        for name, label in _DIAGNOSTICS.items():
            if name in self._metrics and name not in self._compared:
                columns.append({"name": name, "metric": name, "label": label})
        return columns

    def _cell(self, row: str, column: str) -> Cell:
        if column == BETA_COLUMN:  # No evaluation has β among its metrics, so `_results` fills this in.
            return Cell(row=row, column=column, runs=[])
        runs = [run for run in self._rows[row] if not run.evaluation or column in run.evaluation.metrics]
        return Cell(row=row, column=column, runs=[run.reference for run in runs])

    def _notes(self, shown: list[str]) -> list[str]:
        notes = self._labels.notes()
        if others := [name for name in self._metrics if name not in shown]:
            notes.append(f"`ebmlab report --metric NAME` shows another of: {', '.join(others)}.")
        if shared := len({run.record.id for run in self._runs if run.in_study}):
            notes.append(f"Runs that a study has too: {shared:,}.")
        return notes

    def _results(self) -> Results:
        """Join the manifest with its records, and give each seed its β, even if it diverged."""
        results = Results(self.manifest, self._archive)
        if BETA_COLUMN not in results.columns:
            return results
        results.runs = list(results.runs)  # This is taken first, so that it keeps the seeds' true statuses.
        for row, beta in self._betas.items():
            seeds = [copy.copy(seed) for seed in results.cells[row, self._compared[0]]]
            for seed in seeds:
                seed.metric = "beta"
                seed.status = "finished"
                seed.value = beta
            results.cells[row, BETA_COLUMN] = seeds
        return results

    def _lacks_test_data(self) -> bool:
        return any(
            NO_TEST_DATA in note for run in self._runs if run.evaluation for note in run.evaluation.notes
        )

    def _test_command(self, best: str) -> str:
        """Return the command that scores the best row on test data, with the baseline to compare it with."""
        from ebmlab.runs.commands import train_command  # It imports Hydra, which few reports need.

        rows = dict.fromkeys([self._baseline, best])
        settings = [[_on_test_data(run) for run in self._rows[row]] for row in rows]
        return train_command(settings, self._archive.runs_dir)


def find_sweeps(archive: Archive, studies: Sequence[Manifest], wanted: Sequence[str] = ()) -> list[Sweep]:
    """Return the sweeps, newest first. Each shows the `wanted` metrics that it has, or else its main one."""
    # Older records do not declare their metrics, but a study of the same experiment does.
    known = {name: metric for study in studies for name, metric in study.metrics.items()}
    sweeps = [Sweep(table, archive, known, wanted) for table in sweep_tables(archive, studies)]
    available = dict.fromkeys(name for sweep in sweeps for name in sweep.manifest.metrics)
    if unknown := [name for name in wanted if name not in available]:
        raise InputError(
            f"no sweep has the metric {unknown[0]}. The sweeps' metrics: {', '.join(available) or 'none'}"
        )
    sweeps.sort(key=lambda sweep: (sweep.manifest.created, sweep.manifest.name))
    titles: Counter[tuple[str, str]] = Counter()
    for sweep in sweeps:
        study = sweep.manifest.study
        title = (study.title, sweep.manifest.budget)
        titles[title] += 1
        if titles[title] > 1:
            study.title += f", table {titles[title]}"
            study.notes.append("Its data or its scoring differs from that of the tables with this name.")
    return sweeps[::-1]


def _count_scored(runs: list[SweepRun]) -> int:
    return sum(run.evaluation is not None for run in runs)


def _described_metrics(evaluations: list[Evaluation], known: dict[str, Metric]) -> dict[str, Metric]:
    """Return each metric that was measured, with its unit and direction. The declared ones come first."""
    declared = {name: metric for scored in evaluations for name, metric in scored.declared.items()}
    measured = dict.fromkeys(name for scored in evaluations for name in scored.metrics)
    metrics = {
        name: declared.get(name) or known.get(name, Metric())
        for name in (*declared, *measured)
        if name in measured
    }
    # Our experiments declare their directions, so a metric of theirs that has none is a diagnostic.
    if any(metric.better for metric in declared.values()):
        return metrics
    return {
        name: Metric(unit=metric.unit, better=metric.better or direction_from_name(name))
        for name, metric in metrics.items()
    }


def _default_metrics(evaluations: list[Evaluation], metrics: dict[str, Metric]) -> list[str]:
    """Return the main metric, which is the first that has a direction, and any that the user added."""
    directed = [name for name, metric in metrics.items() if metric.better]
    main = next(iter(directed or metrics), "result")
    return list(dict.fromkeys([main, *(name for scored in evaluations for name in own_metrics(scored))]))


def _on_test_data(run: SweepRun) -> Config:
    """Return the run's config, with the settings that it was scored with, but on test data."""
    config: dict[str, Any] = dict(run.record.config)
    if run.evaluation:
        config["evaluation"] = run.evaluation.settings
    for key in SPLIT_KEYS:
        node = key.partition(".")[0]
        if (config.get(node) or {}).get("split") == "validation":
            config[node] = config[node] | {"split": "test"}
    return config
