"""`ebmlab evaluate` and `ebmlab sample`: using a finished run again, from its own stored config."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image
from rich.table import Table

from ebmlab.atomic import replacing, require_writable
from ebmlab.console import make_console
from ebmlab.errors import EXIT_DIVERGED, DivergenceError, InputError
from ebmlab.experiments.contract import Experiment
from ebmlab.records import Evaluation, Metric
from ebmlab.runs import checkpoints
from ebmlab.runs.execute import store_scores
from ebmlab.runs.finished import FinishedRun
from ebmlab.runs.planning import make_setup

CHANGED_CODE = "code that has changed since training"


def evaluate(run: Path, overrides: Sequence[str]) -> int:
    """Score the run's model, and add that evaluation to its record."""
    finished = FinishedRun.at(run)
    folder, experiment = finished.folder, finished.experiment
    settings = finished.settings(finished.changes(overrides), experiment.thorough)
    if not os.access(folder.path, os.W_OK):
        raise InputError(f"{run} cannot be written, so its record cannot take the scores. Copy it first.")
    errors, model = make_console(stderr=True), checkpoints.load(folder.model)
    with TemporaryDirectory() as scratch, FileLock(folder.lock), _explained(run):
        setup = make_setup(settings, finished.data(settings))
        # A run that was copied out of its runs folder should leave nothing beside itself.
        cache = setup.cache_dir if os.access(setup.cache_dir, os.W_OK) else Path(scratch)
        setup = replace(setup, cache_dir=cache)
        plan = finished.plan(settings, setup, experiment.check(setup))
        errors.print(f"{run}: scoring on {plan.data_name}")
        try:
            scores = experiment.evaluate(replace(setup, needed=finished.needed()), model)
            if plan.id != finished.record.id:
                scores.caveats.append(CHANGED_CODE)
            evaluation = store_scores(plan, scores)
        except DivergenceError as error:
            errors.print(f"diverged: {error}. The record is as it was.")
            return EXIT_DIVERGED
        record = folder.read() or finished.record  # another process may have added to it
        record.evaluations[plan.evaluation] = evaluation
        record.metrics, record.message = evaluation.metrics, ""
        folder.write(record)
    _show(evaluation, plan.metrics)
    console = make_console()
    console.print(f"Stored as evaluation {plan.evaluation} in {folder.record}", soft_wrap=True)
    for name in scores.pictures:
        console.print(str(folder.image(plan.evaluation, name)), soft_wrap=True)
    return 0


def sample(run: Path, overrides: Sequence[str], output: Path | None = None) -> int:
    """Write pictures of the run's samples. It needs neither the data nor a writable run."""
    finished = FinishedRun.at(run)
    experiment, changes = finished.experiment, finished.changes(overrides)
    if type(experiment).sample is Experiment.sample:
        raise InputError(f"{run} is a {experiment.name} run, which draws no samples. Try ebmlab evaluate.")
    settings = finished.settings(changes, experiment.sample_defaults)
    usable = ["device", "sampler.backend", *(f"evaluation.{key}" for key in experiment.sample_settings)]
    if ignored := [key for key in changes if key not in usable]:
        raise InputError(f"{ignored[0]} has no effect on samples. These have: {', '.join(usable)}")
    output = (output or finished.folder.path / "samples").expanduser().absolute()
    require_writable(output, "-o ")
    console = make_console()
    with _explained(run):
        try:
            drawn = experiment.sample(make_setup(settings, None), checkpoints.load(finished.folder.model))
        except DivergenceError as error:
            make_console(stderr=True).print(f"diverged: {error}")
            return EXIT_DIVERGED
        for note in drawn.notes:
            console.print(note, soft_wrap=True)
        for name, picture in drawn.pictures.items():
            with replacing(path := output / f"{name}.png") as draft:
                Image.fromarray(picture.pixels).save(draft, format="png")
            columns = f" (columns: {', '.join(picture.columns)})" if picture.columns else ""
            console.print(f"{path}{columns}", soft_wrap=True)
        for name, arrays in drawn.arrays.items():
            with replacing(path := output / f"{name}.npz") as draft, draft.open("wb") as file:
                np.savez_compressed(file, allow_pickle=False, **arrays)
            console.print(str(path), soft_wrap=True)
    return 0


@contextmanager
def _explained(run: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # such as weights that no longer fit a user's edited class
        cause = " ".join(str(error).split())[:500]
        raise InputError(f"{run} cannot be used: {type(error).__name__}: {cause}") from error


def _show(evaluation: Evaluation, declared: dict[str, Metric]) -> None:
    console, table = make_console(), Table(box=None, pad_edge=False)
    for heading in ("metric", "value", "unit", "better"):
        table.add_column(heading, overflow="fold")
    for name, value in evaluation.metrics.items():
        metric = declared.get(name, Metric())
        table.add_row(name, f"{value:.5g}", metric.unit, metric.better)
    console.print(table)
    lines = [f"{name}: {_brief(value)}" for name, value in evaluation.details.items()]
    for line in (*lines, *evaluation.notes, *(f"Caveat: {caveat}" for caveat in evaluation.caveats)):
        console.print(line, soft_wrap=True)


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_brief(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_brief, value))}]" if len(value) <= 20 else f"({len(value)} values)"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
