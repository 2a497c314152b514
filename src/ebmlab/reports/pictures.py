"""Drawing a study's figures from a bounded number of files, and only when their runs have changed."""

import copy
import csv
import hashlib
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from ebmlab import __version__
from ebmlab.errors import InputError
from ebmlab.records.stored import Stored
from ebmlab.records.study import Figure
from ebmlab.reports.figures import draw_figures
from ebmlab.reports.results import Results

MOST_SEEDS, MOST_ROWS = 20, 24
_FROM_RECORDS = ("trend", "sweep")  # these open no file, so they take all seeds
_OF_ONE_SEED = ("images", "fields")


class Picture(BaseModel):
    file: str
    title: str
    description: str  # for a reader who cannot see it


class Pictures(Stored):
    """A study's figures. It is stored beside them, as a cache."""

    digest: str
    drawn: list[Picture]
    problems: list[str]


def pictures(results: Results, folder: Path, reuse: bool = False) -> Pictures:
    path = folder / f".{results.manifest.name}-figures.json"
    found = Pictures(digest=_digest(results), drawn=[], problems=[])
    if reuse:
        with suppress(OSError, InputError):
            stored = Pictures.read(path)
            if stored.digest == found.digest and all((folder / p.file).exists() for p in stored.drawn):
                return stored
    for spec in results.study.figures:
        view = _bounded(results, spec)
        try:
            found.drawn += [_described(name, view) for name in draw_figures(view, folder)]
        # What reading a cut or overwritten file raises. Pillow's is SyntaxError.
        except (OSError, ValueError, SyntaxError, csv.Error) as error:
            found.problems.append(f"{results.manifest.name}: the figure {spec.name} was not drawn: {error}")
    if results.study.figures:
        found.write(path)
    return found


def _bounded(results: Results, spec: Figure) -> Results:
    """The results with this figure alone, and no more rows and seeds than it may read."""
    view, rows, limits = copy.copy(results), spec.rows or [row.name for row in results.study.rows], []
    if len(rows) > MOST_ROWS:
        limits.append(f"{MOST_ROWS} rows")
    if spec.kind not in _FROM_RECORDS:
        wanted = {*rows[:MOST_ROWS], getattr(spec, "baseline", None)}
        cells = {
            cell: [r for r in runs if not r.excluded]
            for cell, runs in results.cells.items()
            if cell[0] in wanted
        }
        most = None if spec.kind in _OF_ONE_SEED else MOST_SEEDS
        view.cells = results.cells | {cell: runs[:most] for cell, runs in cells.items()}
        if most and max(map(len, cells.values())) > most:
            limits.append(f"{most} seeds")
    title = f"{spec.title} (first {' and '.join(limits)})".strip() if limits else spec.title
    spec = spec.model_copy(update={"rows": rows[:MOST_ROWS], "title": title})
    view.study = results.study.model_copy(update={"figures": [spec]})
    return view


def _described(file: str, view: Results) -> Picture:
    (spec,) = view.study.figures
    title, subject = spec.title or spec.name, ", ".join(getattr(spec, "curves", ()))
    shown = f"curves of {subject}" if subject else "images" if spec.kind in _OF_ONE_SEED else "a plot"
    return Picture(file=file, title=title, description=f"{title}: {shown} for {'; '.join(spec.rows)}")


def _digest(results: Results) -> str:
    states = [(run.status, run.record and run.record.provenance.wall_seconds) for run in results.runs]
    facts = (__version__, results.manifest.created, results.study.figures, results.title, states)
    return hashlib.sha256(repr((facts, [run.folder.path.name for run in results.runs])).encode()).hexdigest()
