"""Expand a study into its checked runs, and into the manifest that lists them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from ebmlab.errors import InputError, MissingDataError
from ebmlab.runs.calibration import awaited_pilots, run_config
from ebmlab.runs.config import compose, plain, search_path
from ebmlab.runs.run import Run
from ebmlab.store.archive import echoes, result_settings
from ebmlab.store.manifests import Cell, Column, Manifest, Row
from ebmlab.store.records import TRAINING_TIME, Config, Metric, dotted
from ebmlab.studies.definition import StudyRequest, load_study
from ebmlab.tracking.client import cell_group

__all__ = ["StudyRequest", "expand", "load_study"]

MAX_RUNS = 10_000


def expand(
    request: StudyRequest, config_dir: str | None, command: str, elsewhere: bool = False
) -> tuple[Manifest, list[Run]]:
    """Check every run of a study. This imports torch, so a command has a worker call it.

    Args:
        request: The study, from `load_study`.
        config_dir: The user's config folder.
        command: The command line, which the manifest stores.
        elsewhere: Whether the runs will go to other machines.

    Returns:
        The manifest, and the runs without repeats. The runs that others need come first, then any pilots
        that have yet to be trained, and then the cells' runs, seed by seed. While a run `awaits_pilot`, it
        and its place in the manifest are placeholders: expand the study again after the pilots.
    """
    study = request.study
    places = list(product(study.rows, study.columns))
    counts = [request.cell_seeds(row, column) for row, column in places]
    if sum(counts) > MAX_RUNS:
        raise InputError(f"the study has more than {MAX_RUNS:,} rows × columns × seeds")
    expansion = _Expansion(request, elsewhere)
    with search_path(config_dir):
        cells = [expansion.add_cell(row, column) for row, column in places]

    own = sorted(expansion.runs.values(), key=lambda run: run.config["seed"])
    needed = [need for run in own for need in run.needs.values()]
    runs = list({run.key: run for run in (*needed, *awaited_pilots(own), *own)}.values())
    pilots = {run.pilot.id: run.pilot for run in own if run.pilot}
    stand_ins = {f"{run.data_name} in place of {run.stands_in_for}" for run in own if run.stands_in_for}
    manifest = Manifest(
        name=request.name,
        budget=request.budget,
        command=command,
        created=datetime.now(UTC).isoformat(),
        study=study,
        metrics=expansion.metrics,
        cells=cells,
        pilots=[pilot.reference for pilot in pilots.values()],
        stand_ins=sorted(stand_ins),
        any_code=any(run.other_code for run in runs),
        changes=[f"{key}={' or '.join(sorted(values))}" for key, values in expansion.changes.items()],
    )
    paper_seeds = study.seeds.get("paper")
    if isinstance(paper_seeds, int) and paper_seeds != max(counts):
        manifest.changes.append(f"seeds={max(counts)} ({paper_seeds})")
    _require_directions(manifest)
    return manifest, runs


class _Expansion:
    """Gather a study's runs, metrics and departures from the paper's protocol, one cell at a time."""

    def __init__(self, request: StudyRequest, elsewhere: bool) -> None:
        from ebmlab.runs.checks import Checker  # It imports torch.

        self.runs: dict[tuple[Path, str], Run] = {}
        self.metrics: dict[str, Metric] = {}
        self.changes: dict[str, set[str]] = defaultdict(set)
        self._request = request
        self._checker = Checker(elsewhere)
        # Composing and resolving take as long as checking, and columns often share their runs.
        self._compose = cache(compose)
        self._config = cache(self._run_config)
        self._paper_config = cache(self._config_at_paper_budget)

    def add_cell(self, row: Row, column: Column) -> Cell:
        """Check the runs of one cell, and return the cell."""
        request = self._request
        overrides = (*request.cell_overrides(row, column), *request.overrides)
        first_seed = request.study.first_seed
        seeds = range(first_seed, first_seed + request.cell_seeds(row, column))
        try:
            runs = [self._checker.check(self._config(overrides, seed)) for seed in seeds]
        except MissingDataError as error:
            if not column.optional:
                raise
            # Reports get shared, so they do not name this machine's folders.
            data_dir = Path(self._compose(overrides).data_dir).expanduser()
            missing = str(error).replace(str(data_dir), "<data_dir>")
            return Cell(row=row.name, column=column.name, runs=[], missing=missing)

        group = cell_group(request.name, row, column)
        for run in runs:
            self.runs.setdefault(run.key, replace(run, group=group, label=self._label(row, column)))
        self._add_metrics(column, runs[-1].metrics)
        self._add_changes(runs[-1], request.cell_overrides(row, column))
        return Cell(row=row.name, column=column.name, runs=[run.reference for run in runs])

    def _run_config(self, overrides: tuple[str, ...], seed: int) -> Config:
        config = self._compose(overrides)
        config.seed = seed
        return run_config(config)

    def _config_at_paper_budget(self, overrides: tuple[str, ...], seed: int) -> Config:
        config = self._compose((*overrides, "budget=paper"))
        config.seed = seed
        return plain(config, complete=False)

    def _label(self, row: Row, column: Column) -> str:
        """Name a cell's runs by their row, and also by their column if the row's runs differ by column."""
        request = self._request
        distinct = {request.cell_overrides(row, other) for other in request.study.columns}
        return row.name if len(distinct) == 1 else f"{row.name} / {column.name}"

    def _add_metrics(self, column: Column, offered: dict[str, Metric]) -> None:
        """Check the column's metric against those that its runs give. By default it gets the first."""
        if not column.metric:
            if not offered:
                raise InputError(
                    f"the column {column.name!r} needs a metric, as its runs name none before training"
                )
            column.metric = next(iter(offered))
        if column.metric == TRAINING_TIME:
            self.metrics[TRAINING_TIME] = Metric(unit="s")
        elif not offered:
            self.metrics.setdefault(column.metric, Metric())
        elif column.metric not in offered:
            choices = ", ".join(offered)
            raise InputError(f"the column {column.name!r} wants {column.metric}; the runs give {choices}")
        self.metrics |= offered

    def _add_changes(self, run: Run, cell_overrides: tuple[str, ...]) -> None:
        """Note how the run, and each run that it needs, differs from the same run at `budget=paper`."""
        request = self._request
        if not request.study.claims:
            # Such a study may be pointed at another experiment, whose own protocol is then the reference.
            cell_overrides += tuple(line for line in request.overrides if line.startswith("experiment="))
        compared = [("", run, cell_overrides)]
        compared += [(f"{name}: ", need, need.overrides) for name, need in run.needs.items()]
        for prefix, one, overrides in compared:
            for key, change in _changes(one, self._paper_config(overrides, one.config["seed"])):
                self.changes[prefix + key].add(change)


def _changes(run: Run, paper: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each key that differs from the paper's, with our value and then the paper's in brackets."""
    theirs = dotted(paper)
    # A checked run names its split under one of these keys, whichever was set, and even if neither was.
    split = theirs.get("experiment.split") or theirs.get("evaluation.split") or "test"
    theirs |= {"experiment.split": split, "evaluation.split": split}
    ours = result_settings(run.config, run.provenance_keys)
    ignored = {"tag", *echoes([ours, theirs])}
    if "gradient_ratio" in run.config:  # The ratio is the setting then, and β follows from it.
        ignored.add("beta")
    # The run names the precision that `auto` chose, and either choice follows the protocol.
    ignored |= {key for key, value in theirs.items() if key.endswith("precision") and value == "auto"}
    for key, value in ours.items():
        if key not in ignored and value != theirs.get(key):
            yield key, f"{_shown(value)} ({_shown(theirs.get(key))})"


def _shown(value: Any) -> str:
    if value is None:
        return "unset"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _require_directions(manifest: Manifest) -> None:
    """Refuse a claim about a metric of which it is not known whether higher or lower is better."""
    for claim in manifest.study.claims:
        column = manifest.study.column(claim.column)
        has_runs = any(cell.runs for cell in manifest.cells if cell.column == column.name)
        if has_runs and not manifest.better(column):
            raise InputError(
                f"a claim is made about {column.metric}, which has no better direction: give the column "
                f"{column.name!r} `better: higher` or `better: lower`"
            )
