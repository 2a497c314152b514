"""`ebmlab predict` writes a model's output for each row or image of a file."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

from ebmlab.errors import InputError
from ebmlab.files.atomic import replacing, require_writable
from ebmlab.files.csv_output import csv_text
from ebmlab.inference.loading import load
from ebmlab.inference.models import Columns, Model
from ebmlab.inference.networks import load_without_lightning
from ebmlab.reports.console import make_console


def predict(
    run: Path, source: Path, overrides: Sequence[str], output: Path | None, scores: bool, **reading: Any
) -> int:
    """Write a line for each row or image of `source`. `reading` has `pixel_range`, `frames` and `decimal`."""
    if output:
        output = output.expanduser().absolute()
        _check_output(output, source)
    model = load_without_lightning(run, overrides) or load(run, *overrides)
    if not isinstance(model, Model):
        raise InputError(
            f"{run} holds your own module, whose inputs only you know: use ebmlab.load in Python. "
            "If it is an Experiment, you can instead give its Scoring a model_class."
        )
    reading = {name: value for name, value in reading.items() if value}
    flags = {*reading, "scores"} if scores else set(reading)
    if unused := flags - set(model.predict_options):
        raise InputError(f"--{min(unused).replace('_', '-')} has no effect on a {model.module.name} run")

    tables = model.tables(source, scores, **reading)
    if output:
        with replacing(output) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            rows = _write_csv(tables, file)
        make_console(stderr=True).print(f"{rows:,} rows in {output}", soft_wrap=True)
    else:
        _write_csv(tables, sys.stdout)
    return 0


def _check_output(output: Path, source: Path) -> None:
    require_writable(output.parent, "-o ")
    if output.is_dir():
        raise InputError(f"-o {output} is a folder: name a new file")
    if output.exists() and source.exists() and output.samefile(source):
        raise InputError(f"-o {output} is the input: name a new file")


def _write_csv(tables: Iterable[Columns], file: TextIO) -> int:
    """Write the parts of a table under one header as they come, and return the number of rows."""
    rows = 0
    for number, table in enumerate(tables):
        headings, columns = zip(*table, strict=True)
        if number == 0:
            file.write(csv_text([headings]))
        file.write(csv_text(zip(*columns, strict=True)))
        rows += len(columns[0])
    return rows
