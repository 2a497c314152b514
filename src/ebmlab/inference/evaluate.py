"""`ebmlab evaluate` scores a finished run again, and adds the scores to its record."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from rich.table import Table

from ebmlab.errors import EXIT_DIVERGED, DivergenceError, InputError
from ebmlab.reports.console import make_console
from ebmlab.runs import code
from ebmlab.runs.checks import describe_run
from ebmlab.runs.devices import device_of
from ebmlab.runs.execute import add_evaluation, cache_dir
from ebmlab.runs.identity import fingerprint, named_files
from ebmlab.runs.runners import runner_for
from ebmlab.runs.stored import explained, open_run, parse_changes, with_changes
from ebmlab.store.records import Evaluation, Metric


def evaluate(path: Path, overrides: Sequence[str]) -> int:
    """Score the run's model, and add that evaluation to its record."""
    folder, record, stored = open_run(path)
    thorough = runner_for(stored).thorough_evaluation()
    config = with_changes(stored, thorough, parse_changes(stored, overrides))
    if not os.access(folder.path, os.W_OK):
        raise InputError(f"{path} cannot be written, so its record cannot take the scores. Copy it first.")
    errors = make_console(stderr=True)
    with TemporaryDirectory() as scratch, FileLock(folder.lock), explained(path):
        runner = runner_for(config)
        dataset = runner.training_data(record)
        findings = runner.dry_run(dataset, None, training=False)
        run = replace(describe_run(config, dataset, findings, named_files(config)), folder=folder)
        edited = [key for key in code.changed(record.files or {}, run.files) if key != "init_from"]
        if record.files is not None and edited:
            raise InputError(f"the file that {edited[0]} names has changed or gone")
        if run.code != record.code:
            # The scores get another id, so that they replace no evaluation that a table shows.
            run = replace(run, evaluation=fingerprint(scoring=run.evaluation, code=run.code))
        # A run that was copied out of its runs folder should leave nothing beside itself.
        cache = cache_dir(run)
        if not os.access(cache.parent, os.W_OK):
            cache = Path(scratch)
        errors.print(f"{path}: on {device_of(config)}, scoring on {dataset.name}")
        try:
            scores = runner.score(dataset, folder, cache)
        except DivergenceError as error:
            errors.print(f"diverged: {error}. The record is as it was.")
            return EXIT_DIVERGED
        record = folder.read() or record  # Another process may have added to it.
        add_evaluation(run, record, scores)
        folder.write(record)
    _show(record.evaluations[run.evaluation])
    console = make_console()
    console.print(f"Stored as evaluation {run.evaluation} in {folder.record}", soft_wrap=True)
    for name in scores.pictures:
        console.print(str(folder.image(run.evaluation, name)), soft_wrap=True)
    return 0


def _show(evaluation: Evaluation) -> None:
    """Print an evaluation's metrics, details, notes and caveats."""
    console = make_console()
    table = Table(box=None, pad_edge=False)
    for heading in ("metric", "value", "unit", "better"):
        table.add_column(heading, overflow="fold")
    for name, value in evaluation.metrics.items():
        metric = evaluation.declared.get(name, Metric())
        table.add_row(name, f"{value:.5g}", metric.unit, metric.better)
    console.print(table)
    lines = [f"{name}: {_brief(value)}" for name, value in evaluation.details.items()]
    for line in (*lines, *evaluation.notes, *(f"Caveat: {caveat}" for caveat in evaluation.caveats)):
        console.print(line, soft_wrap=True)


def _brief(value: object) -> str:
    """Format a detail on one line. Of a long list, only the length is shown."""
    if isinstance(value, dict):
        return ", ".join(f"{key} {_brief(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_brief, value))}]" if len(value) <= 20 else f"({len(value)} values)"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
