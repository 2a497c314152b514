"""Draw the figures that follow runs through training or sampling, with a line for each row or seed."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from ebmlab.reports.figure_lines import add_row_legend, means_and_errors, panel_title
from ebmlab.reports.panels import add_band, add_panels, choose_scale, label_panel, marker, style
from ebmlab.reports.results import LOST, Results, Seed
from ebmlab.reports.words import MAX_DRAWN_SEEDS, words
from ebmlab.store.manifests import CostFigure, CurvesFigure, DistanceFigure, LengthsFigure
from ebmlab.store.records import read_curve

MAX_MARKED_POINTS = 20  # Longer curves are drawn without markers.


class _MeanCurve(NamedTuple):
    x: list[float]
    means: list[float]
    errors: list[float]


def curves(figure: Figure, spec: CurvesFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    """Plot each logged curve in a panel, as each row's mean over seeds with a band of one standard error."""
    shown = [(column, key) for column in columns for key in spec.curves]
    for axes, (column, key) in zip(add_panels(figure, len(shown)), shown, strict=True):
        lines = [_mean_curve(_drawn_seeds(results, row, column), key, spec.against) for row in rows]
        marked = all(len(line.x) <= MAX_MARKED_POINTS for line in lines)
        for i, line in enumerate(lines):
            # A point between two gaps always gets a marker, as no line reaches it.
            gaps = np.isnan([math.nan, *line.means, math.nan])
            isolated = gaps[:-2] & gaps[2:]
            axes.plot(line.x, line.means, marker=marker(i), markevery=isolated | marked, **style(i))
        means = [mean for line in lines for mean in line.means]
        if min(means, default=0) >= 0:
            choose_scale(axes, "y", means)
        for i, line in enumerate(lines):
            add_band(axes, line.x, line.means, line.errors, i)
        if all(float(x).is_integer() for line in lines for x in line.x):
            axes.locator_params("x", integer=True)
        title = panel_title(column, columns, results)
        label_panel(axes, title, words(spec.against, results), words(key, results))
    add_row_legend(figure, _legend_names(rows, columns, results), marked=marked)


def _mean_curve(runs: list[Seed], key: str, against: str) -> _MeanCurve:
    """Average a curve over seeds.

    The result has a gap where a seed was lost, as a line on to the mean of the rest would look like recovery.
    """
    by_seed = [read_curve(run.folder.curves, key, against) for run in runs]
    positions = sorted({x for curve in by_seed for x in curve})
    lost_at = {max(curve) for run, curve in zip(runs, by_seed, strict=True) if curve and run.status in LOST}
    points = [(x, [curve[x] for curve in by_seed if x in curve]) for x in positions]
    points += [(x, []) for x in lost_at if x < positions[-1]]
    points.sort(key=lambda point: point[0])
    means, errors = means_and_errors([values for _, values in points])
    return _MeanCurve([x for x, _ in points], means, errors)


def distance(
    figure: Figure, spec: DistanceFigure, results: Results, rows: list[str], columns: list[str]
) -> None:
    """Plot how far each seed's weights drift from those of the baseline's run with the same seed."""
    # Rows keep their numbers, so that each has the style that it has in the other figures.
    others = {i: row for i, row in enumerate(rows) if row != spec.baseline}
    for axes, column in zip(add_panels(figure, len(columns)), columns, strict=True):
        partners = _drawn_seeds(results, spec.baseline, column)
        baselines = {run.reference.seed: run.arrays("weights") for run in partners}
        distances: list[float] = []
        for i, row in others.items():
            for run in _drawn_seeds(results, row, column):
                weights = run.arrays("weights")
                baseline = baselines.get(run.reference.seed)
                if not (weights and baseline):
                    continue
                steps, ours, theirs = np.intersect1d(weights["step"], baseline["step"], return_indices=True)
                reference = baseline["sketch"][theirs]
                apart = np.linalg.norm(weights["sketch"][ours] - reference, axis=1)
                relative = apart / np.linalg.norm(reference, axis=1)
                axes.plot(steps, relative, linewidth=0.9, **style(i))
                distances += relative.tolist()
        choose_scale(axes, "y", distances, span=10)
        title = panel_title(column, columns, results)
        label_panel(axes, title, words("step", results), "Relative weight distance")
    add_row_legend(figure, _legend_names(list(others.values()), columns, results), styles=list(others))


def cost(figure: Figure, _: CostFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    """Plot each seed's final score against its training time, with a line through any scored snapshots."""
    for axes, column in zip(add_panels(figure, len(columns)), columns, strict=True):
        metric = results.columns[column].metric
        scores = []
        for i, row in enumerate(rows):
            for run in _drawn_seeds(results, row, column):
                if run.record is None or run.value is None:
                    continue
                minutes = run.record.provenance.training_core_seconds / 60
                axes.plot(minutes, run.value, marker(i), ms=4, color=style(i)["color"])
                scores.append(run.value)
                snapshots = run.arrays("snapshots")
                if snapshots and metric in snapshots:
                    axes.plot(minutes * snapshots["share"], snapshots[metric], linewidth=0.9, **style(i))
                    scores += snapshots[metric].tolist()
        choose_scale(axes, "y", scores, span=10)
        axes.set_xlim(left=0)
        title = panel_title(column, columns, results)
        label_panel(axes, title, "Training time (core-minutes)", words(metric, results))
    add_row_legend(figure, _legend_names(rows, columns, results), marked=True)


def lengths(figure: Figure, _: LengthsFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    """Plot each seed's score against the length of the chains that drew its samples."""
    for axes, column in zip(add_panels(figure, len(columns)), columns, strict=True):
        metric = results.columns[column].metric
        steps = []
        scores = []
        for i, row in enumerate(rows):
            for run in _drawn_seeds(results, row, column):
                curve = run.arrays("lengths")
                if curve and metric in curve:
                    axes.plot(curve["steps"], curve[metric], marker=marker(i), linewidth=0.9, **style(i))
                    scores += curve[metric].tolist()
                    steps += curve["steps"].tolist()
        choose_scale(axes, "y", scores, span=10)
        choose_scale(axes, "x", steps, span=5)
        label_panel(axes, panel_title(column, columns, results), "Steps in a chain", words(metric, results))
    add_row_legend(figure, _legend_names(rows, columns, results), marked=True)


def _drawn_seeds(results: Results, row: str, column: str) -> list[Seed]:
    return results.cells[row, column][:MAX_DRAWN_SEEDS]


def _legend_names(rows: list[str], columns: list[str], results: Results) -> list[str]:
    """Add the number of lost seeds to each row's name, as these figures would not show them otherwise."""
    names = []
    for row in rows:
        statuses = {run.folder: run.status for column in columns for run in results.cells[row, column]}
        lost = Counter(status for status in statuses.values() if status in LOST)
        names.append(row + "".join(f" ({count} {status})" for status, count in lost.items()))
    return names
