"""Drawing a study's figures for a bounded number of rows, and only when their runs have changed."""

import copy
import csv
import hashlib
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from ebmlab import __version__
from ebmlab.errors import InputError
from ebmlab.manifests import Figure
from ebmlab.records import Stored
from ebmlab.reports.figures import draw_figures
from ebmlab.reports.results import Results

MOST_ROWS = 12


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
    """The results with this figure alone, no more rows than it can show, and no excluded run."""
    view, rows = copy.copy(results), spec.rows or [row.name for row in results.study.rows]
    title = f"{spec.title} (first {MOST_ROWS} rows)".strip() if len(rows) > MOST_ROWS else spec.title
    spec = spec.model_copy(update={"rows": rows[:MOST_ROWS], "title": title})
    view.study = results.study.model_copy(update={"figures": [spec]})
    if any(run.excluded for run in results.runs):
        view.cells = {cell: [run for run in runs if not run.excluded] for cell, runs in results.cells.items()}
    return view


def _described(file: str, view: Results) -> Picture:
    (spec,) = view.study.figures
    title, subject = spec.title or spec.name, ", ".join(getattr(spec, "curves", ()))
    shown = f"curves of {subject}" if subject else "images" if spec.kind == "images" else "a plot"
    return Picture(file=file, title=title, description=f"{title}: {shown} for {'; '.join(spec.rows)}")


def _digest(results: Results) -> str:
    states = [(run.status, run.record and run.record.provenance.wall_seconds) for run in results.runs]
    facts = (__version__, results.manifest.created, results.study.figures, results.title, states)
    return hashlib.sha256(repr((facts, [run.folder.path.name for run in results.runs])).encode()).hexdigest()
