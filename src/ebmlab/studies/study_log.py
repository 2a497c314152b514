"""Bringing wandb up to date with a study's run folders and report."""

import csv
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ebmlab.console import make_console
from ebmlab.records.curves import read_rows
from ebmlab.records.manifest import Manifest
from ebmlab.records.receipts import digest, study_group
from ebmlab.reports.content import Content
from ebmlab.reports.dashboard import ended_runs
from ebmlab.reports.pictures import pictures
from ebmlab.reports.results import Results, Run
from ebmlab.reports.tables import Table
from ebmlab.runs.loggers import Entry, WandbLogger
from ebmlab.runs.parts import Part


def log_study(manifest: Manifest, runs_dir: Path, logger_config: Mapping[str, Any]) -> None:
    """Call it after `report`. Whatever wandb already has is not sent again."""
    logger = Part.of(logger_config, "logger").build()
    if not isinstance(logger, WandbLogger):
        return
    results = Results(manifest, runs_dir)
    # Runs that were resumed, scored again, or trained for another study or with another logger.
    lacking = [(entry, run) for entry, run in _entries(results) if not logger.has(entry)]
    if lacking:
        make_console(stderr=True).print(f"wandb: runs to log from their folders: {len(lacking)}")
    if all(logger.send(entry, _history(run), 0 if run.evaluation else 1) for entry, run in lacking):
        _log_report(logger, results, runs_dir)


def _entries(results: Results) -> Iterator[tuple[Entry, Run]]:
    for group, run in ended_runs(results):
        assert run.record is not None
        config = run.record.config | ({"evaluation": run.evaluation.settings} if run.evaluation else {})
        yield Entry(run.folder.path, run.folder.path.name, group, config, digest(config["evaluation"])), run


def _history(run: Run) -> list[dict[str, Any]]:
    """What the run would have logged, but for the pictures made during training, which are not stored."""
    try:
        history: list[dict[str, Any]] = read_rows(run.folder.curves)
    except (OSError, ValueError, TypeError, csv.Error):  # absent or damaged: the scores still count
        history = []
    if scored := run.evaluation:
        images = {name: run.folder.image(run.reference.evaluation, name) for name in scored.image_columns}
        final = scored.metrics | {name: path for name, path in images.items() if path.exists()}
        history.append({f"final/{name}": value for name, value in final.items()})
    return history


def _log_report(logger: WandbLogger, results: Results, runs_dir: Path) -> None:
    manifest, content, folder = results.manifest, Content(results), runs_dir / "reports"
    tables = {
        "verdicts": content.verdict_table,
        "table": content.results_table,
        "contrasts": content.contrast_table,
        "notes": Table([content.title], [[note] for note in content.notes]),
    }
    texts = {
        f"study/{name}": {"columns": [heading or "Row" for heading in table.header], "data": table.rows}
        for name, table in tables.items()
        if table.rows
    }
    paths = (folder / picture.file for picture in pictures(results, folder, reuse=True).drawn)
    figures = {f"study/figures/{path.stem.removeprefix(f'{manifest.name}-')}": path for path in paths}
    state = digest([texts, [hashlib.sha256(path.read_bytes()).hexdigest() for path in figures.values()]])
    config = {"study": manifest.name, "budget": manifest.budget, "command": manifest.command}
    group = study_group(manifest)
    entry = Entry(manifest.path(runs_dir).parent, group, group, config, state)
    if not logger.has(entry):
        logger.send(entry, [texts | figures])
