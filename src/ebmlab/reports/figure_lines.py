"""Summarise seeds and label rows, for the figures that draw a line for each row."""

import math
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ebmlab.reports.panels import add_legend, marker, style
from ebmlab.reports.results import Results
from ebmlab.reports.statistics import mean_and_sem
from ebmlab.reports.words import heading


def means_and_errors(points: Sequence[Sequence[float]]) -> tuple[list[float], list[float]]:
    """Return each point's mean and standard error. A point with no finite mean gets NaN, which is a gap."""
    means = []
    errors = []
    for values in points:
        has_mean = values and math.isfinite(sum(values))
        summary = mean_and_sem(values) if has_mean else (math.nan,)
        means.append(summary[0])
        errors.append(summary[1] if len(summary) > 1 else 0.0)
    return means, errors


def panel_title(column: str, columns: list[str], results: Results) -> str:
    """Return the column's heading if the figure has several columns that its axes would not tell apart."""
    if len(columns) > 1 and column != results.columns[column].metric:
        return heading(column, results)
    return ""


def add_row_legend(
    figure: Figure, names: list[str], marked: bool = False, styles: Sequence[int] = ()
) -> None:
    """Add a legend of lines. They have the first styles, unless `styles` gives their numbers."""
    numbers = styles or range(len(names))
    lines = [Line2D([], [], marker=marker(i) if marked else None, **style(i)) for i in numbers]
    add_legend(figure, lines, names)
