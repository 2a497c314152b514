"""Figures of what changes over training."""

from statistics import fmean

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ebmlab.manifests import CostFigure, CurvesFigure, DistanceFigure
from ebmlab.records import read_curve
from ebmlab.reports.figures.layout import choose_scale, legend, panels, style
from ebmlab.reports.results import Results

MOST_SEEDS = 20  # of a cell: more would change a figure little, and cost a file each
MARKERS = "osD^vP*X"


def curves(figure: Figure, spec: CurvesFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    shown = [(column, name) for column in columns for name in spec.curves]
    for axes, (column, name) in zip(panels(figure, len(shown)), shown, strict=True):
        everything: list[float] = []
        for i, row in enumerate(rows):
            runs = results.cells[row, column][:MOST_SEEDS]
            seeds = [read_curve(run.folder.curves, name, spec.against) for run in runs]
            x = sorted({position for curve in seeds for position in curve})
            means = [fmean(curve[position] for curve in seeds if position in curve) for position in x]
            axes.plot(x, means, marker="o" if len(x) <= 20 else None, ms=3, **style(i))
            everything += means
        if min(everything, default=0) >= 0:
            choose_scale(axes, "y", everything)
        capped = any(len(results.cells[row, column]) > MOST_SEEDS for row in rows)
        over = f"the first {MOST_SEEDS} seeds" if capped else "seeds"
        axes.set(xlabel=spec.against, ylabel=f"{name}, mean over {over}", title=column * (len(columns) > 1))
    _rows_legend(figure, rows)


def distance(
    figure: Figure, spec: DistanceFigure, results: Results, rows: list[str], columns: list[str]
) -> None:
    rows = [row for row in rows if row != spec.baseline]
    for axes, column in zip(panels(figure, len(columns)), columns, strict=True):
        partners = results.cells[spec.baseline, column][:MOST_SEEDS]
        baselines = {run.reference.seed: run.arrays("weights") for run in partners}
        everything: list[float] = []
        for i, row in enumerate(rows):
            for run in results.cells[row, column][:MOST_SEEDS]:
                ours, theirs = run.arrays("weights"), baselines.get(run.reference.seed)
                if not (ours and theirs):
                    continue
                steps, a, b = np.intersect1d(ours["step"], theirs["step"], return_indices=True)
                apart = np.linalg.norm(ours["sketch"][a] - theirs["sketch"][b], axis=1)
                everything += (relative := apart / np.linalg.norm(theirs["sketch"][b], axis=1)).tolist()
                axes.plot(steps, relative, linewidth=1.2, **style(i))
        choose_scale(axes, "y", everything, span=10)
        axes.set(xlabel="step (a line for each finished seed)", title=column * (len(columns) > 1))
        axes.set_ylabel(f"distance from the weights of {spec.baseline},\nover their norm")
    _rows_legend(figure, rows)


def cost(figure: Figure, _: CostFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    for axes, column in zip(panels(figure, len(columns)), columns, strict=True):
        metric, everything = results.study.column(column).metric, []
        for i, row in enumerate(rows):
            for run in results.cells[row, column][:MOST_SEEDS]:
                if run.record is None or run.value is None:
                    continue
                minutes = run.record.provenance.training_core_seconds / 60
                axes.plot(minutes, run.value, MARKERS[i % 8], color=style(i)["color"])
                everything.append(run.value)
                if (snapshots := run.arrays("snapshots")) and metric in snapshots:
                    axes.plot(minutes * snapshots["share"], snapshots[metric], linewidth=1, **style(i))
                    everything += snapshots[metric].tolist()
        choose_scale(axes, "y", everything, span=10)
        axes.set(xlabel="training time, in core-minutes", ylabel=f"{metric}, for each seed", xlim=(0, None))
        axes.set_title(column * (len(columns) > 1))
    legend(figure, [Line2D([], [], marker=MARKERS[i % 8], **style(i)) for i in range(len(rows))], rows)


def _rows_legend(figure: Figure, rows: list[str]) -> None:
    legend(figure, [Line2D([], [], **style(i)) for i in range(len(rows))], rows)
