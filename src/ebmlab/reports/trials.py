"""The figure of a search: each trial's score against each setting, and in the order of the trials."""

from statistics import fmean, median
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ebmlab.reports.panels import COLOURS, choose_scale, legend, name, panels, wrapped
from ebmlab.reports.results import Results
from ebmlab.reports.words import words
from ebmlab.store.manifests import TrialsFigure

FAR = 10  # times the median trial's distance from the best: a worse one would flatten the rest
_MARKS: dict[str, dict[str, Any]] = {
    "Trial": {"marker": "o", "color": COLOURS[0], "alpha": 0.8},
    "Best": {"marker": "*", "color": COLOURS[1], "markersize": 9, "zorder": 3},
    "Off the scale": {"marker": "d", "color": COLOURS[0], "fillstyle": "none", "markersize": 4},
    "No score": {"marker": "x", "color": "0.3", "markersize": 4},
}


def trials(figure: Figure, spec: TrialsFigure, results: Results, _: list[str], columns: list[str]) -> None:
    column, sign = columns[0], results.direction(columns[0])
    order = [cell.row for cell in results.manifest.cells]
    scores = np.array([_score(results, row, column) for row in order])
    gains, kinds = sign * scores, np.full(len(order), "No score", object)
    if (scored := np.isfinite(scores)).any():
        behind = np.nanmax(gains) - gains
        kinds[scored] = "Trial"
        kinds[behind > (FAR * median(behind[scored]) or np.inf)] = "Off the scale"
        kinds[np.nanargmax(gains)] = "Best"
    given = {
        row.name: dict(line.lstrip("+").split("=", 1) for line in row.overrides) for row in results.study.rows
    }
    handles, metric = {}, words(results.columns[column].metric, results)
    keys = [*spec.logarithmic, ""]
    across = 3 if len(keys) > 2 else 1  # two in one column would leave no room for an axis's powers of ten
    for number, (axes, key) in enumerate(zip(panels(figure, len(keys), across), keys, strict=True)):
        if key:
            x = _places(axes, [given[row][key] for row in order], spec.logarithmic[key])
        else:
            x = np.arange(1, len(order) + 1)
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        for kind, look in _MARKS.items():
            if not (chosen := kinds == kind).any():
                continue
            if kind in ("Trial", "Best"):
                (handles[kind],) = axes.plot(x[chosen], scores[chosen], linestyle="", **look)
            else:  # along the edge that is the worse one
                edge, place = np.full(chosen.sum(), float(sign < 0)), axes.get_xaxis_transform()
                (handles[kind],) = axes.plot(x[chosen], edge, ls="", transform=place, clip_on=False, **look)
        axes.margins(0.08, 0.15)
        name(axes, "", words(key, results) if key else "Trial", metric * (number % across == 0))
    legend(figure, list(handles.values()), list(handles))


def _score(results: Results, row: str, column: str) -> float:
    values = results.values(row, column)
    return fmean(values) if 0 < len(values) == len(results.cells[row, column]) else np.nan


def _places(axes: Axes, texts: list[str], logarithmic: bool) -> np.ndarray:
    """Numbers stand at their values, and other choices side by side."""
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
