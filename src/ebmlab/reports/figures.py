"""The figures that a study declares, drawn from its runs' folders."""

import math
import textwrap
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import imread

from ebmlab.atomic import replacing
from ebmlab.records import study as schema
from ebmlab.records.curves import read_curve
from ebmlab.reports.intervals import mean_and_sem
from ebmlab.reports.results import Results

PANEL_INCHES = 3.6
PANELS_ACROSS = 4
LINE_STYLES = ("-", "--", "-.", ":")  # paired runs can coincide, and would hide each other


def draw_figures(results: Results, folder: Path) -> list[str]:
    """Write each figure as PNG and PDF, and return the PNG files' names."""
    names = []
    for spec in results.study.figures:
        rows = spec.rows or [row.name for row in results.study.rows]
        columns = spec.columns or [results.study.columns[0].name]
        with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
            figure = Figure(layout="constrained")
            if isinstance(spec, schema.ImagesFigure):
                _images(figure, spec, results, rows, columns)
            elif isinstance(spec, schema.CurvesFigure):
                _curves(figure, spec, results, rows, columns)
            else:
                _trend(figure, spec, results, rows, columns)
            width = int(12 * figure.get_figwidth())
            figure.suptitle(
                "\n".join(textwrap.fill(line, width) for line in (spec.title, results.title) if line)
            )
            for suffix in ("png", "pdf"):
                with replacing(folder / f"{results.manifest.name}-{spec.name}.{suffix}") as draft:
                    figure.savefig(draft, format=suffix, dpi=130, bbox_inches="tight")
        names.append(f"{results.manifest.name}-{spec.name}.png")
    return names


def _panels(figure: Figure, count: int) -> list[Axes]:
    across, down = min(count, PANELS_ACROSS), math.ceil(count / PANELS_ACROSS)
    figure.set_size_inches(max(6, PANEL_INCHES * across), PANEL_INCHES * down + 0.6)
    return [figure.add_subplot(down, across, i + 1) for i in range(count)]


def _images(
    figure: Figure, spec: schema.ImagesFigure, results: Results, rows: list[str], columns: list[str]
) -> None:
    cells = [(row, column) for column in columns for row in rows]
    for axes, (row, column) in zip(_panels(figure, len(cells)), cells, strict=True):
        label = row if len(columns) == 1 else f"{row}, {column}"
        axes.set(xticks=[], yticks=[], frame_on=False, title=f"{label}: no finished run")
        for run in results.cells[row, column]:
            path = run.folder.image(run.reference.evaluation, spec.image)
            if run.evaluation and path.exists():
                pixels, ticks = imread(path), run.evaluation.image_columns[spec.image]
                axes.imshow(pixels, interpolation="nearest")
                axes.set_xticks([(i + 0.5) * pixels.shape[1] / len(ticks) for i in range(len(ticks))], ticks)
                axes.set(title=f"{label}, seed {run.reference.seed}", xlabel=spec.x_label)
                break


def _curves(
    figure: Figure, spec: schema.CurvesFigure, results: Results, rows: list[str], columns: list[str]
) -> None:
    panels = [(column, name) for column in columns for name in spec.curves]
    for axes, (column, name) in zip(_panels(figure, len(panels)), panels, strict=True):
        everything: list[float] = []
        for i, row in enumerate(rows):
            seeds = [read_curve(run.folder.curves, name, spec.against) for run in results.cells[row, column]]
            x = sorted({position for curve in seeds for position in curve})
            means = [fmean(curve[position] for curve in seeds if position in curve) for position in x]
            axes.plot(x, means, LINE_STYLES[i % 4], label=row, marker="o" if len(x) <= 20 else None, ms=3)
            everything += means
        positive = [value for value in everything if value > 0]
        if positive and min(everything) >= 0 and max(positive) > 1000 * min(positive):
            axes.set_yscale("log", nonpositive="mask")
            axes.yaxis.set_major_formatter("{x:g}")
        axes.set(
            xlabel=spec.against, ylabel=f"{name}, mean over seeds", title=column if len(columns) > 1 else ""
        )
    _legend(figure, rows)


def _trend(
    figure: Figure, spec: schema.TrendFigure, results: Results, rows: list[str], columns: list[str]
) -> None:
    (axes,) = _panels(figure, 1)
    for i, row in enumerate(rows):
        points = [
            (*mean_and_sem(v), 0.0) if (v := results.values(row, c)) else (math.nan, 0.0) for c in columns
        ]
        means, errors = ([point[k] for point in points] for k in (0, 1))
        axes.errorbar(range(len(columns)), means, errors, fmt=f"o{LINE_STYLES[i % 4]}", label=row, capsize=3)
    axes.set_xticks(range(len(columns)), [textwrap.fill(column, 14) for column in columns])
    axes.set(xlabel=spec.x_label, ylabel=f"{results.study.column(columns[0]).metric}, mean ± SEM")
    _legend(figure, rows)


def _legend(figure: Figure, rows: list[str]) -> None:
    handles: list[Any] = [*(figure.axes[0].containers or figure.axes[0].lines)]
    figure.legend(
        handles, rows, loc="outside lower center", ncols=min(len(rows), PANELS_ACROSS), frameon=False
    )
