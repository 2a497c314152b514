"""Figures of the table's own numbers, as mean ± SEM over seeds."""

import math
import textwrap
from collections.abc import Sequence
from functools import reduce
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ebmlab.manifests import SweepFigure, TrendFigure
from ebmlab.reports.figures.layout import choose_scale, legend, panels, style
from ebmlab.reports.intervals import mean_and_sem
from ebmlab.reports.results import Results, Run


def trend(figure: Figure, spec: TrendFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    (axes,) = panels(figure, 1)
    positions = range(len(columns))
    lines = [
        _error_bars(axes, positions, [results.values(row, column) for column in columns], i)
        for i, row in enumerate(rows)
    ]
    axes.set_xticks(positions, [textwrap.fill(column, 14) for column in columns])
    axes.set(xlabel=spec.x_label, ylabel=f"{results.study.column(columns[0]).metric}, mean ± SEM")
    legend(figure, lines, rows)


def sweep(figure: Figure, spec: SweepFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    across = len(spec.panels)
    grid = iter(panels(figure, len(rows) * across, across, height=0.7))
    for row in rows:
        cells = [results.cells[row, column] for column in columns]
        placed = [(fmean(x), runs) for runs in cells if (x := _values(runs, spec.against))]
        placed.sort(key=lambda point: point[0])
        x = [position for position, _ in placed]
        for names in spec.panels:
            axes, names = next(grid), names or [results.study.column(columns[0]).metric]
            lines = [[_values(runs, name) for _, runs in placed] for name in names]
            handles = [_error_bars(axes, x, line, i) for i, line in enumerate(lines)]
            choose_scale(axes, "x", x, span=10)
            if axes.get_xscale() == "symlog":  # whose own ticks collide around zero
                axes.set_xticks(x, [f"{position:g}" for position in x], rotation=45, ha="right", size=7)
                axes.set_xticks([], minor=True)
            choose_scale(axes, "y", [fmean(seeds) for line in lines for seeds in line if seeds], span=30)
            for position, runs in placed:
                if diverged := sum(run.status == "diverged" for run in runs):
                    axes.axvline(position, color="C3", alpha=0.2, linewidth=9)
                    label = axes.text(
                        position, 0.5, f"{diverged} diverged", transform=axes.get_xaxis_transform()
                    )
                    label.set(rotation=90, size=7, ha="center", va="center")
            axes.set(xlabel=spec.x_label or spec.against, title=row, ylabel=names[0] * (len(names) == 1))
            if len(names) > 1:
                axes.legend(handles, names, fontsize=7)


def _values(runs: Sequence[Run], name: str) -> list[float]:
    """A metric of each run that has it, or else a numeric setting."""
    found: list[Any] = []
    for run in runs:
        if run.evaluation and name in run.evaluation.metrics:
            found.append(run.evaluation.metrics[name])
        elif run.record:
            found.append(reduce(_child, name.split("."), run.record.config))
    return [value for value in found if isinstance(value, int | float)]


def _child(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None


def _error_bars(axes: Axes, x: Sequence[float], samples: Sequence[Sequence[float]], line: int) -> Any:
    points = [(*mean_and_sem(seeds), 0.0) if seeds else (math.nan, 0.0) for seeds in samples]
    means, errors = ([point[k] for point in points] for k in (0, 1))
    return axes.errorbar(x, means, errors, marker="o", ms=4, capsize=3, **style(line))
