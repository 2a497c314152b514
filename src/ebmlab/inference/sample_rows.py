"""`ebmlab sample` writes new rows from a model of a table."""

from collections.abc import Sequence
from pathlib import Path

from ebmlab.errors import InputError
from ebmlab.files.atomic import replacing
from ebmlab.files.csv_output import csv_text
from ebmlab.inference.loading import load
from ebmlab.reports.console import make_console
from ebmlab.runs.config import key_of
from ebmlab.runs.ours.score import make_scoring
from ebmlab.scoring.tabular import TabularScoring


def sample_rows(run: Path, overrides: Sequence[str], output: Path) -> int:
    """Write rows.csv into the folder `output`. Percentages get their sign back."""
    usable = ["device", *(f"evaluation.{key}" for key in TabularScoring.sample_settings)]
    if ignored := [key for key in map(key_of, overrides) if key not in usable]:
        raise InputError(f"{ignored[0]} has no effect on samples. These have: {', '.join(usable)}")
    model = load(run, *overrides)
    settings = make_scoring(model.config)
    assert isinstance(settings, TabularScoring)
    rows = model.sample(settings.samples, settings.seed_of(model.module))
    for name in set(model.preprocessing.get("percentages", ())) & set(rows):
        rows[name] = rows[name].astype(str) + "%"
    cells = rows.astype(object).where(rows.notna(), "")
    file = output / "rows.csv"
    with replacing(file) as draft:
        draft.write_text(csv_text([list(rows), *cells.to_numpy().tolist()]), "utf-8", newline="")
    make_console().print(str(file), soft_wrap=True)
    return 0
