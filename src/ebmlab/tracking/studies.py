"""Log a study or a sweep to wandb once its runs have ended and its report is written."""

import csv
import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ebmlab.reports.console import make_console
from ebmlab.reports.figures import pictures
from ebmlab.reports.report import SweepReport
from ebmlab.reports.results import Results, Seed
from ebmlab.reports.tables import Content, ReportTable
from ebmlab.store.manifests import Manifest
from ebmlab.store.records import read_rows
from ebmlab.tracking.client import (
    Destination,
    Outcome,
    StoredResults,
    WandbRunSpec,
    cell_group,
    digest,
    study_group,
)
from ebmlab.tracking.media import heat_map


def log_study(manifest: Manifest, runs_dir: Path, logger_node: Mapping[str, Any]) -> None:
    """Log whatever wandb lacks of a study's runs, and then its summary run. Call it after `report`."""
    destination = _destination_of(logger_node)
    if destination is None:
        return
    results = Results(manifest, runs_dir)
    # These runs were resumed, scored again, or trained for another study or with another logger.
    specs = [(_spec_of(group, run), run) for group, run in ended_runs(results)]
    missing = [(spec, run) for spec, run in specs if not destination.has(spec)]
    if missing:
        make_console(stderr=True).print(f"wandb: runs to log from their folders: {len(missing)}")
    for spec, run in missing:
        if not destination.send(spec, _stored_results(run)):
            return
    reports = runs_dir / "reports"
    figures = [reports / picture.file for picture in pictures(results, reports, reuse=True).drawn]
    _log_summary(destination, "study", Content(results), figures, manifest.path(runs_dir).parent)


def log_sweep(reports: Sequence[SweepReport], runs_dir: Path, logger_node: Mapping[str, Any]) -> None:
    """Log a summary run for each table of a sweep, unless wandb already has it as it is now.

    Args:
        reports: What `report_sweep` returned.
        runs_dir: The runs folder. The logs go to its subfolder `sweeps/wandb`.
        logger_node: The `logger` of the sweep's config. Nothing is logged unless it selects wandb.
    """
    destination = _destination_of(logger_node)
    if destination is None:
        return
    for report in reports:
        _log_summary(destination, "sweep", report.content, list(report.figures.values()), runs_dir / "sweeps")


def ended_runs(results: Results) -> list[tuple[str, Seed]]:
    """Return each finished or diverged run of a study, once for each wandb group that it belongs to."""
    found: dict[tuple[str, Path], tuple[str, Seed]] = {}
    for row in results.study.rows:
        for column in results.study.columns:
            group = cell_group(results.manifest.name, row, column)
            for run in results.cells[row.name, column.name]:
                if run.evaluation or run.status == "diverged":
                    found[group, run.folder.path] = (group, run)
    return list(found.values())


def _destination_of(logger_node: Mapping[str, Any]) -> Destination | None:
    """Return the wandb project that a config's `logger` names, or None if it selects another logger."""
    settings = dict(logger_node)
    if settings.pop("_target_", None) != "ebmlab.runs.WandbLogger":
        return None
    return Destination(**settings)


def _spec_of(group: str, run: Seed) -> WandbRunSpec:
    assert run.record is not None
    config = dict(run.record.config)
    if run.evaluation:
        config["evaluation"] = run.evaluation.settings
    return WandbRunSpec.of_run(run.folder.path, group, config)


def _stored_results(run: Seed) -> StoredResults:
    """Return what the run would have logged, except the images made in training, which are not stored."""
    assert run.record is not None
    try:
        curves = read_rows(run.folder.curves)
    except (OSError, ValueError, TypeError, csv.Error):  # The scores count even if the curves are lost.
        curves = []
    if run.evaluation is None:
        return StoredResults(curves, outcome=Outcome("diverged", run.record.message))
    evaluation = run.reference.evaluation
    paths = {name: run.folder.image(evaluation, name) for name in run.evaluation.image_columns}
    images: dict[str, Any] = {f"final/{name}": path for name, path in paths.items() if path.exists()}
    density = run.folder.arrays(evaluation, "density")  # Only a model of the plane has one.
    with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(density) as arrays:
        images["final/density"] = heat_map(arrays["values"])
    return StoredResults(
        curves,
        scores={f"final/{name}": value for name, value in run.evaluation.metrics.items()},
        images=images,
    )


def _log_summary(
    destination: Destination, kind: str, content: Content, figures: list[Path], folder: Path
) -> None:
    """Log the tables and figures of a "study" or a "sweep" as one run, unless they have not changed."""
    manifest = content.results.manifest
    report_tables = {
        "verdicts": content.verdict_table,
        "table": content.results_table,
        "contrasts": content.contrast_table,
        "notes": ReportTable([content.title], [[note] for note in content.notes]),
    }
    tables = {
        f"{kind}/{name}": {"columns": [heading or "Row" for heading in table.header], "data": table.rows}
        for name, table in report_tables.items()
        if table.rows
    }
    images = {f"{kind}/figures/{path.stem.removeprefix(f'{manifest.name}-')}": path for path in figures}
    image_hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in figures]
    config = {kind: manifest.name, "budget": manifest.budget, "command": manifest.command}
    group = study_group(manifest)
    spec = WandbRunSpec(folder, group, group, config, digest([tables, image_hashes]), job_type="summary")
    if not destination.has(spec):
        # wandb's terminal viewer cannot show a table, but it shows a run's console log.
        text = "\n\n".join(_as_text(table) for table in content.tables)
        destination.send(spec, StoredResults(images=images, tables=tables, text=text))


def _as_text(table: ReportTable) -> str:
    """Write a table as lines of plain text, with its columns aligned."""
    rows = [[cell.replace("\n", " ") for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
