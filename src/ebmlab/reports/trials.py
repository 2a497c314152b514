"""Draw the figure of a search: each trial's score against each setting, and against the trial's number."""

from statistics import fmean, median
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from ebmlab.reports.panels import COLOURS, add_legend, add_panels, choose_scale, label_panel, wrapped
from ebmlab.reports.results import Results
from ebmlab.reports.words import words
from ebmlab.store.manifests import TrialsFigure

# A trial that is this many times further from the best than the median trial would flatten the others.
OFF_THE_SCALE = 10
_MARKS: dict[str, dict[str, Any]] = {
    "Trial": {"marker": "o", "color": COLOURS[0], "alpha": 0.8},
    "Best": {"marker": "*", "color": COLOURS[1], "markersize": 9, "zorder": 3},
    "Off the scale": {"marker": "d", "color": COLOURS[0], "fillstyle": "none", "markersize": 4},
    "No score": {"marker": "x", "color": "0.3", "markersize": 4},
}


def trials(figure: Figure, spec: TrialsFigure, results: Results, _: list[str], columns: list[str]) -> None:
    """Give each searched setting a panel of the trials' scores, and add one in the order of the trials."""
    column = columns[0]
    direction = results.direction(column)
    order = [cell.row for cell in results.manifest.cells]
    scores = np.array([_score(results, row, column) for row in order])
    kinds = _kinds(direction * scores)
    settings = {
        row.name: dict(line.lstrip("+").split("=", 1) for line in row.overrides) for row in results.study.rows
    }
    metric = words(results.columns[column].metric, results)
    keys = [*spec.logarithmic, ""]  # The empty key stands for the trial's number.
    across = 3 if len(keys) > 2 else 1  # Two abreast in one column would leave no room for powers of ten.
    handles = {}
    for axes, key in zip(add_panels(figure, len(keys), across), keys, strict=True):
        if key:
            x = _places(axes, [settings[row][key] for row in order], spec.logarithmic[key])
        else:
            x = np.arange(1, len(order) + 1)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        for kind, look in _MARKS.items():
            chosen = kinds == kind
            if not chosen.any():
                continue
            if kind in ("Trial", "Best"):
                (handles[kind],) = axes.plot(x[chosen], scores[chosen], linestyle="", **look)
            else:
                worse_edge = np.full(chosen.sum(), 1.0 if direction < 0 else 0.0)
                on_the_edge: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "clip_on": False}
                (handles[kind],) = axes.plot(x[chosen], worse_edge, linestyle="", **(look | on_the_edge))
        axes.margins(0.08, 0.15)
        place = axes.get_subplotspec()
        y_label = metric if place and place.is_first_col() else ""
        label_panel(axes, "", words(key, results) if key else "Trial", y_label)
    add_legend(figure, list(handles.values()), list(handles))


def _score(results: Results, row: str, column: str) -> float:
    """Return a trial's mean over its seeds, or NaN unless they all finished."""
    values = results.values(row, column)
    return fmean(values) if 0 < len(values) == len(results.cells[row, column]) else np.nan


def _kinds(gains: NDArray) -> NDArray:
    """Return each trial's key in `_MARKS`, from scores in which higher is better."""
    kinds = np.full(len(gains), "No score", object)
    scored = np.isfinite(gains)
    if scored.any():
        behind = np.nanmax(gains) - gains
        kinds[scored] = "Trial"
        if usual := median(behind[scored]):
            kinds[behind > OFF_THE_SCALE * usual] = "Off the scale"
        kinds[np.nanargmax(gains)] = "Best"
    return kinds


def _places(axes: Axes, texts: list[str], logarithmic: bool) -> NDArray:
    """Set up the x axis, and return each value's place. Values that are not numbers stand side by side."""
    try:
        x = np.array(texts, float)
    except ValueError:
        choices, x = np.unique(texts, return_inverse=True)
        labels = [wrapped(choice, 16) for choice in choices]
        axes.set_xticks(range(len(choices)), labels, rotation=30, ha="right", rotation_mode="anchor")
        axes.set_xlim(-0.5, len(choices) - 0.5)
    else:
        choose_scale(axes, "x", x.tolist(), span=10 if logarithmic else np.inf)
    return x
