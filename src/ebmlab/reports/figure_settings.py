"""Draw the figures that plot final scores against a setting, with a point for each cell."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ebmlab.reports.figure_lines import add_row_legend, means_and_errors, panel_title
from ebmlab.reports.panels import (
    add_band,
    add_height,
    add_panels,
    choose_scale,
    label_panel,
    marker,
    style,
    wrapped,
)
from ebmlab.reports.results import LOST, Results, Seed
from ebmlab.reports.words import heading, words
from ebmlab.store.manifests import SettingFigure, SweepFigure, TrendFigure

MAX_UPRIGHT_TICKS = 6


class _Point(NamedTuple):
    """A point is a cell with its place on the x axis."""

    x: float
    runs: list[Seed]


class _Line(NamedTuple):
    points: list[_Point]
    metric: str = ""  # By default, each cell gives its own.
    label: str = ""  # It tells which line lost seeds, where the place on the x axis does not.


def trend(figure: Figure, spec: TrendFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    """Plot the table's columns along the x axis, with a line for each row."""
    (axes,) = add_panels(figure, 1)
    lines = [
        _Line([_Point(float(x), results.cells[row, column]) for x, column in enumerate(columns)])
        for row in rows
    ]
    _plot_lines(axes, lines, may_be_logarithmic=False)
    ticks = [heading(column, results) for column in columns]
    # On an axis that is labelled "Demonstrations", the headings "Return (1)" and "Return (5)" become 1 and 5.
    parts = [re.split(r"(\d+(?:\.\d+)?)", tick) for tick in ticks]
    if spec.x_label and all(len(part) == 3 and part[::2] == parts[0][::2] for part in parts):
        ticks = [part[1] for part in parts]
    places = range(len(columns))
    if len(ticks) > MAX_UPRIGHT_TICKS:
        axes.set_xticks(places, ticks, rotation=45, ha="right", rotation_mode="anchor")
    else:
        axes.set_xticks(places, [wrapped(tick, 48 / len(ticks)) for tick in ticks])
    label_panel(axes, "", spec.x_label, words(results.columns[columns[0]].metric, results))
    add_row_legend(figure, rows, marked=True)


def sweep(figure: Figure, spec: SweepFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    """Give each row a line of panels, in which each column is a point."""
    across = len(spec.panels)
    grid = iter(add_panels(figure, len(rows) * across, across))
    for row in rows:
        is_last = row == rows[-1]
        points = _points([results.cells[row, column] for column in columns], spec.against, _metric_or_setting)
        for i, listed in enumerate(spec.panels):
            axes = next(grid)
            metrics = listed or [results.columns[columns[0]].metric]
            labels = [words(metric, results) for metric in metrics]
            handles = _plot_lines(axes, [_Line(points, metric) for metric in metrics])
            x_label = spec.x_label or words(spec.against, results)
            label_panel(axes, "", x_label if is_last else "", labels[0] if len(labels) == 1 else "")
            if i == 0:
                axes.set_title(wrapped(row, 14 * figure.get_figwidth()), loc="left")
            if len(labels) > 1 and is_last:  # One legend serves the whole column of panels above it.
                names = [wrapped(label, 26) for label in labels]
                axes.legend(handles, names, loc="upper center", bbox_to_anchor=(0.45, -0.3), handlelength=1.5)
    longest_legend = max(map(len, spec.panels))
    if longest_legend > 1:
        add_height(figure, 0.16 * longest_legend)


def setting(
    figure: Figure, spec: SettingFigure, results: Results, rows: list[str], columns: list[str]
) -> None:
    """Give each column a panel, in which each row is a point at the value of its setting."""
    lines = {}
    for label, members in (spec.lines or {"": rows}).items():
        if drawn := [row for row in members if row in rows]:
            lines[label] = drawn
    for axes, column in zip(add_panels(figure, len(columns)), columns, strict=True):
        plotted = []
        for label, members in lines.items():
            points = _points(
                [results.cells[row, column] for row in members], spec.against, _setting_or_metric
            )
            plotted.append(_Line(points, label=label if len(lines) > 1 else ""))
        _plot_lines(axes, plotted)
        y_label = words(results.columns[column].metric, results)
        label_panel(axes, panel_title(column, columns, results), words(spec.against, results), y_label)
    if len(lines) > 1:
        add_row_legend(figure, list(lines), marked=True)


def _plot_lines(axes: Axes, lines: list[_Line], may_be_logarithmic: bool = True) -> list[Line2D]:
    """Draw each line's means and standard errors, mark where seeds were lost, and return the handles."""
    summaries = []
    handles = []
    for i, line in enumerate(lines):
        x = [point.x for point in line.points]
        means, errors = means_and_errors([_scores(point.runs, line.metric) for point in line.points])
        handles += axes.plot(x, means, marker=marker(i), **style(i))
        summaries.append((x, means, errors))
    if may_be_logarithmic:
        finite_means = [mean for _, means, _ in summaries for mean in means if math.isfinite(mean)]
        choose_scale(axes, "x", [point.x for line in lines for point in line.points], span=10)
        choose_scale(axes, "y", finite_means, span=30)
    for i, (x, means, errors) in enumerate(summaries):
        add_band(axes, x, means, errors, i)
        # A point with no neighbour gets no band, so every point has an error bar too.
        axes.errorbar(x, means, errors, fmt="none", elinewidth=0.6, color=style(i)["color"])
    _mark_lost_seeds(axes, lines)
    return handles


def _mark_lost_seeds(axes: Axes, lines: list[_Line]) -> None:
    """Shade each place on the x axis at which seeds were lost, and write there how many."""
    # Several lines can go through one cell, whose lost seeds must be counted only once.
    cells = {id(point.runs): (point, line.label) for line in lines for point in line.points}
    lost: dict[float, Counter[str]] = defaultdict(Counter)
    for point, line_label in cells.values():
        for run in point.runs:
            if run.status in LOST:
                lost[point.x][f"{run.status} ({line_label})" if line_label else run.status] += 1
    for position, counts in lost.items():
        text = wrapped(", ".join(f"{count} {status}" for status, count in counts.items()), 40)
        axes.update_datalim([(position, 0)], updatey=False)
        axes.autoscale_view(scaley=False)
        axes.axvline(position, color="0.9", linewidth=7, zorder=0)
        label = axes.text(position, 0.5, text, transform=axes.get_xaxis_transform())
        label.set(rotation=90, size=6, ha="center", va="center")


def _points(cells: list[list[Seed]], against: str, read: Callable[[Seed, str], Any]) -> list[_Point]:
    """Place each cell at its seeds' mean of `against`, from left to right. Leave out any without one."""
    points = []
    for runs in cells:
        if values := _numbers([read(run, against) for run in runs]):
            points.append(_Point(fmean(values), runs))
    return sorted(points, key=lambda point: point.x)


def _scores(runs: list[Seed], metric: str) -> list[float]:
    """Return a cell's scores. There are none if it lost a seed, as the mean of the rest would flatter it."""
    if any(run.status in LOST for run in runs):
        return []
    return _numbers([_metric_or_setting(run, metric) if metric else run.value for run in runs])


def _numbers(values: Sequence[Any]) -> list[float]:
    return [value for value in values if isinstance(value, int | float)]


def _metric_or_setting(run: Seed, key: str) -> Any:
    value = _metric(run, key)
    return _setting(run, key) if value is None else value


def _setting_or_metric(run: Seed, key: str) -> Any:
    """Prefer the setting where a key is both, as `gradient_ratio` is: one was asked for, and one measured."""
    value = _setting(run, key)
    return _metric(run, key) if value is None else value


def _metric(run: Seed, name: str) -> float | None:
    return run.evaluation.metrics.get(name) if run.evaluation else None


def _setting(run: Seed, key: str) -> Any:
    node: Any = run.record.config if run.record else None
    for part in key.split("."):
        node = node.get(part) if isinstance(node, dict) else None
    return node
