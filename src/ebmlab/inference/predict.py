"""`ebmlab predict` writes a model's output for each row or image of a file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ebmlab.errors import InputError
from ebmlab.files.atomic import require_writable, write_text
from ebmlab.files.csv_output import csv_text
from ebmlab.inference.loading import load
from ebmlab.inference.models import Model
from ebmlab.reports.console import make_console


def predict(
    run: Path, source: Path, overrides: Sequence[str], output: Path | None, scores: bool, **reading: Any
) -> int:
    """Write a line for each row or image of `source`. `reading` has `pixel_range`, `frames` and `decimal`."""
    if output:
        require_writable((output := output.expanduser().absolute()).parent, "-o ")
        if output.is_dir() or (output.exists() and source.exists() and output.samefile(source)):
            raise InputError(
                f"-o {output} is {'a folder' if output.is_dir() else 'the input'}: name a new file"
            )
    if not isinstance(model := load(run, *overrides), Model):
        raise InputError(
            f"{run} holds your own module, whose inputs only you know: use ebmlab.load in Python"
        )
    reading = {name: value for name, value in reading.items() if value}
    usable = set(model.predict_options)
    if unused := {*reading, *["scores"] * scores} - usable:
        raise InputError(f"--{min(unused).replace('_', '-')} has no effect on a {model.module.name} run")
    names, columns = zip(*model.table(source, scores, **reading), strict=True)
    text = csv_text([names, *zip(*columns, strict=True)])
    if output:
        write_text(output, text)
        make_console(stderr=True).print(f"{len(columns[0]):,} rows in {output}", soft_wrap=True)
    else:
        print(text, end="")
    return 0
