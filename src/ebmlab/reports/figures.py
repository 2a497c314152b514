"""Write the figures that a study declares, and keep track of which are up to date."""

import copy
import csv
import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from ebmlab import __version__
from ebmlab.errors import InputError
from ebmlab.reports.figure_models import fields, images
from ebmlab.reports.figure_settings import setting, sweep, trend
from ebmlab.reports.figure_training import cost, curves, distance, lengths
from ebmlab.reports.panels import saved_figure
from ebmlab.reports.results import Results
from ebmlab.reports.trials import trials
from ebmlab.reports.words import caption
from ebmlab.store.manifests import CurvesFigure, FigureSpec
from ebmlab.store.records import Stored

MAX_DRAWN_ROWS = 12
MAX_POINTS = 200  # This is the limit where a row is only a point.

# Each function takes an empty figure, its declaration, the results, and the rows and columns to draw.
_DRAW: dict[str, Callable[..., None]] = {
    "images": images,
    "fields": fields,
    "curves": curves,
    "distance": distance,
    "cost": cost,
    "lengths": lengths,
    "trend": trend,
    "sweep": sweep,
    "setting": setting,
    "trials": trials,
}


class Picture(BaseModel):
    """A picture names a figure's PNG file, and holds the texts that go with it."""

    file: str
    title: str
    description: str  # for a reader who cannot see it
    caption: str


class Pictures(Stored):
    """This lists a report's figures. It is stored beside them, so that they need not be drawn again."""

    digest: str  # a hash of what they were drawn from
    drawn: list[Picture]
    problems: list[str]


def pictures(results: Results, folder: Path, reuse: bool = False) -> Pictures:
    """Draw a report's figures into the folder. With `reuse`, keep them if they are up to date."""
    if reuse and (cached := cached_pictures(results, folder)):
        return cached
    found = Pictures(digest=_inputs_hash(results), drawn=[], problems=[])
    for spec in results.study.figures:
        view = _limited_to(results, spec)
        try:
            found.drawn += [_described(file, view) for file in draw_figures(view, folder)]
        # Reading a truncated or overwritten file raises these. Pillow's error is a SyntaxError.
        except (OSError, ValueError, SyntaxError, csv.Error) as error:
            found.problems.append(f"{results.manifest.name}: the figure {spec.name} was not drawn: {error}")
    if results.study.figures:
        found.write(_cache_path(results, folder))
    return found


def cached_pictures(results: Results, folder: Path) -> Pictures | None:
    """Return the figures that are already in the folder, or None if they are missing or out of date."""
    with suppress(OSError, InputError):
        stored = Pictures.read(_cache_path(results, folder))
        if stored.digest == _inputs_hash(results) and all((folder / p.file).exists() for p in stored.drawn):
            return stored
    return None


def draw_figures(results: Results, folder: Path) -> list[str]:
    """Write each figure as PNG and PDF, and return the PNG files' names."""
    every_column = list(results.columns)
    names = []
    for spec in results.study.figures:
        columns = spec.columns or (every_column if spec.kind in ("sweep", "setting") else every_column[:1])
        name = f"{results.manifest.name}-{spec.name}.png"
        metadata = {"Title": f"{caption(spec, results)} {results.title}."}
        with saved_figure(folder / name, metadata, results.manifest.stand_ins) as figure:
            _DRAW[spec.kind](figure, spec, results, _rows(spec, results), columns)
        names.append(name)
    return names


def _rows(spec: FigureSpec, results: Results) -> list[str]:
    return spec.rows or [row.name for row in results.study.rows]


def _limited_to(results: Results, spec: FigureSpec) -> Results:
    """Return a view of the results with this figure alone, only the rows that fit, and no excluded run."""
    rows = _rows(spec, results)
    limit = {"setting": MAX_POINTS, "trials": len(rows)}.get(spec.kind, MAX_DRAWN_ROWS)
    title = f"{spec.title} (first {limit} rows)".strip() if len(rows) > limit else spec.title
    spec = spec.model_copy(update={"rows": rows[:limit], "title": title})
    view = copy.copy(results)
    view.study = results.study.model_copy(update={"figures": [spec]})
    if any(run.excluded for run in results.runs):
        view.cells = {cell: [run for run in runs if not run.excluded] for cell, runs in results.cells.items()}
    return view


def _described(file: str, view: Results) -> Picture:
    (spec,) = view.study.figures
    if isinstance(spec, CurvesFigure):
        shown = f"curves of {', '.join(spec.curves)}"
    else:
        shown = "images" if spec.kind == "images" else "a plot"
    title = spec.title or spec.name
    description = f"{title}: {shown} for {'; '.join(spec.rows)}"
    return Picture(file=file, title=title, description=description, caption=caption(spec, view))


def _cache_path(results: Results, folder: Path) -> Path:
    return folder / f".{results.manifest.name}-figures.json"


def _inputs_hash(results: Results) -> str:
    """Hash what the figures depend on. A run's wall time changes whenever it is trained or scored further."""
    runs = [
        (
            run.folder.path.name,
            run.reference.evaluation,
            run.status,
            run.record and run.record.provenance.wall_seconds,
        )
        for run in results.runs
    ]
    study = results.study
    inputs = (__version__, results.manifest.created, study.figures, study.labels, results.title, runs)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()
