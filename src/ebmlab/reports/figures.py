"""The figures that a study declares, drawn from its runs' folders."""

import copy
import csv
import hashlib
import math
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter, NullFormatter
from pydantic import BaseModel

from ebmlab import __version__
from ebmlab.atomic import replacing
from ebmlab.errors import InputError
from ebmlab.manifests import (
    CostFigure,
    CurvesFigure,
    DistanceFigure,
    FieldsFigure,
    FigureSpec,
    ImagesFigure,
    SettingFigure,
    SweepFigure,
    TrendFigure,
)
from ebmlab.records import Stored, read_curve
from ebmlab.reports.results import LOST, Results, Seed
from ebmlab.reports.statistics import mean_and_sem

Placed = list[tuple[float, list[Seed]]]  # cells, each with its place on the x axis
PANEL_INCHES = 3.6
PANELS_ACROSS = 4
LINE_STYLES = ("-", "--", "-.", ":")  # paired runs can coincide, and would hide each other
MOST_SEEDS = 20  # of a cell: more would change a figure little, and cost a file each
MARKERS = "osD^vP*X"
DRAWN_ROWS, MOST_POINTS = 12, 200


def panels(figure: Figure, count: int, across: int = 0, height: float = 1.0) -> list[Axes]:
    across = across or (count if count <= PANELS_ACROSS + 1 else PANELS_ACROSS)  # leaves no fifth panel alone
    down = math.ceil(count / across)
    figure.set_size_inches(max(6, PANEL_INCHES * across), height * PANEL_INCHES * down + 0.6)
    return [figure.add_subplot(down, across, i + 1) for i in range(count)]


def style(line: int) -> dict[str, Any]:
    return {"color": f"C{line % 10}", "linestyle": LINE_STYLES[line % len(LINE_STYLES)]}


def choose_scale(axes: Axes, which: Literal["x", "y"], values: Sequence[float], span: float = 1000) -> None:
    """Logarithmic, on both sides of zero if need be, when the values' sizes differ by `span` or more."""
    sizes = [abs(value) for value in values if value and math.isfinite(value)]
    if not sizes or max(sizes) < span * min(sizes):
        return
    set_scale, axis = (axes.set_xscale, axes.xaxis) if which == "x" else (axes.set_yscale, axes.yaxis)
    if which == "y" and min(values) >= 0:
        set_scale("log", nonpositive="mask")
    elif min(values) > 0:
        set_scale("log")
    else:
        set_scale("symlog", linthresh=10 ** math.floor(math.log10(min(sizes))))
        axis.get_major_locator().set_params(numticks=6)  # type: ignore[call-arg]
    # Matplotlib's own labels are mathematics, which is off so that users' names stay text.
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(LogFormatter() if axis.get_scale() == "log" else NullFormatter())


def legend(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    across = min(len(names), PANELS_ACROSS if figure.get_figwidth() > 8 else 2)
    figure.legend(handles, names, loc="outside lower center", ncols=max(across, 1), frameon=False)


def images(figure: Figure, spec: ImagesFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    cells = [(row, column) for column in columns for row in rows]
    for axes, (row, column) in zip(panels(figure, len(cells)), cells, strict=True):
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


def fields(figure: Figure, spec: FieldsFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    wanted = [(spec.reference.capitalize(), rows[0], columns[0], spec.reference)] if spec.reference else []
    wanted += [(r if len(columns) == 1 else f"{r}, {c}", r, c, spec.field) for c in columns for r in rows]
    drawn, values = [], []
    for axes, (label, row, column, name) in zip(panels(figure, len(wanted)), wanted, strict=True):
        stored = ((run, field) for run in results.cells[row, column] if (field := run.arrays(name)))
        run, field = next(stored, (None, None))
        if run is None or field is None:
            axes.set(xticks=[], yticks=[], frame_on=False, title=f"{label}: no finished run")
            continue
        drawn.append(
            axes.imshow(field["values"], extent=tuple(field["extent"]), origin="lower", aspect="auto")
        )
        values.append(field["values"].ravel())
        axes.set(title=f"{label}, seed {run.reference.seed}" if name == spec.field else label, box_aspect=1)
    if drawn:
        # A few extreme cells must not flatten the rest.
        low, high = np.quantile(np.concatenate(values), [0, 1 - spec.saturated])
        for image in drawn:
            image.set_clim(low, high)
        figure.colorbar(drawn[0], ax=figure.axes, label=spec.label, shrink=0.8, extend="max")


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


def trend(figure: Figure, spec: TrendFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    (axes,) = panels(figure, 1)
    positions = range(len(columns))
    lines = [
        _error_bars(axes, positions, [results.cells[row, column] for column in columns], i)
        for i, row in enumerate(rows)
    ]
    _mark_lost(axes, [(x, results.cells[row, column]) for row in rows for x, column in enumerate(columns)])
    axes.set_xticks(positions, [textwrap.fill(column, 14) for column in columns])
    axes.set(xlabel=spec.x_label, ylabel=f"{results.study.column(columns[0]).metric}, mean ± SEM")
    legend(figure, lines, rows)


def sweep(figure: Figure, spec: SweepFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    across = len(spec.panels)
    grid = iter(panels(figure, len(rows) * across, across, height=0.7))
    for row in rows:
        placed = _placed([results.cells[row, column] for column in columns], spec.against)
        for names in spec.panels:
            axes, names = next(grid), names or [results.study.column(columns[0]).metric]
            handles = _against(axes, [(placed, name) for name in names])
            axes.set(xlabel=spec.x_label or spec.against, title=row, ylabel=names[0] * (len(names) == 1))
            if len(names) > 1:
                axes.legend(handles, names, fontsize=7)


def setting(
    figure: Figure, spec: SettingFigure, results: Results, rows: list[str], columns: list[str]
) -> None:
    lines = {
        label: kept
        for label, line in (spec.lines or {"": rows}).items()
        if (kept := [r for r in line if r in rows])
    }
    for axes, column in zip(panels(figure, len(columns)), columns, strict=True):
        cells = ([results.cells[row, column] for row in line] for line in lines.values())
        handles = _against(axes, [(_placed(line, spec.against), "") for line in cells])
        label = f"{results.columns[column].heading}, mean ± SEM"
        axes.set(xlabel="β" if spec.against == "beta" else spec.against, ylabel=label)
    if len(lines) > 1:
        legend(figure, handles, list(lines))


def _placed(cells: list[list[Seed]], against: str) -> Placed:
    placed = [(fmean(x), runs) for runs in cells if (x := _values(runs, against))]
    return sorted(placed, key=lambda point: point[0])


def _against(axes: Axes, lines: list[tuple[Placed, str]]) -> list[Any]:
    """Draw lines of cells, each of a named metric or else of the cells' own. Return their handles."""
    handles = [
        _error_bars(axes, [x for x, _ in placed], [runs for _, runs in placed], i, name)
        for i, (placed, name) in enumerate(lines)
    ]
    x = sorted({position for placed, _ in lines for position, _ in placed})
    choose_scale(axes, "x", x, span=10)
    if axes.get_xscale() == "symlog":  # whose own ticks collide around zero
        axes.set_xticks(x, [f"{position:g}" for position in x], rotation=45, ha="right", size=7)
        axes.set_xticks([], minor=True)
    means = [mean for handle in handles for mean in handle[0].get_ydata() if math.isfinite(mean)]
    choose_scale(axes, "y", means, span=30)
    _mark_lost(axes, list({id(runs): (x, runs) for placed, _ in lines for x, runs in placed}.values()))
    return handles


def _mark_lost(axes: Axes, placed: Placed) -> None:
    lost = Counter((x, run.status) for x, runs in placed for run in runs if run.status in LOST)
    for position in dict.fromkeys(x for x, _ in lost):
        text = ", ".join(f"{count} {status}" for (x, status), count in lost.items() if x == position)
        axes.update_datalim([(position, 0)], updatey=False)
        axes.autoscale_view(scaley=False)
        axes.axvline(position, color="C3", alpha=0.2, linewidth=9)
        label = axes.text(position, 0.5, text, transform=axes.get_xaxis_transform())
        label.set(rotation=90, size=7, ha="center", va="center")


def _values(runs: Sequence[Seed], name: str) -> list[float]:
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


def _error_bars(axes: Axes, x: Sequence[float], cells: list[list[Seed]], line: int, name: str = "") -> Any:
    """A cell that lost a seed gets no point."""
    points: list[tuple[float, ...]] = []
    for runs in cells:
        seeds = _values(runs, name) if name else [run.value for run in runs if run.value is not None]
        whole = seeds and not any(run.status in LOST for run in runs)
        points.append((*mean_and_sem(seeds), 0.0) if whole else (math.nan, 0.0))
    means, errors = ([point[k] for point in points] for k in (0, 1))
    return axes.errorbar(x, means, errors, marker="o", ms=4, capsize=3, **style(line))


_DRAW: dict[str, Callable[..., None]] = {
    "images": images,
    "fields": fields,
    "curves": curves,
    "distance": distance,
    "cost": cost,
    "trend": trend,
    "sweep": sweep,
    "setting": setting,
}


def draw_figures(results: Results, folder: Path) -> list[str]:
    """Write each figure as PNG and PDF, and return the PNG files' names."""
    names = []
    for spec in results.study.figures:
        rows = spec.rows or [row.name for row in results.study.rows]
        everything = [column.name for column in results.study.columns]
        columns = spec.columns or (everything if spec.kind in ("sweep", "setting") else everything[:1])
        with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
            figure = Figure(layout="constrained")
            _DRAW[spec.kind](figure, spec, results, rows, columns)
            width = int(12 * figure.get_figwidth())
            figure.suptitle(
                "\n".join(textwrap.fill(line, width) for line in (spec.title, results.title) if line)
            )
            for suffix in ("png", "pdf"):
                with replacing(folder / f"{results.manifest.name}-{spec.name}.{suffix}") as draft:
                    figure.savefig(draft, format=suffix, dpi=130, bbox_inches="tight")
        names.append(f"{results.manifest.name}-{spec.name}.png")
    return names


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


def _bounded(results: Results, spec: FigureSpec) -> Results:
    """The results with this figure alone, no more rows than it can show, and no excluded run."""
    view, rows = copy.copy(results), spec.rows or [row.name for row in results.study.rows]
    most = MOST_POINTS if spec.kind == "setting" else DRAWN_ROWS
    title = f"{spec.title} (first {most} rows)".strip() if len(rows) > most else spec.title
    spec = spec.model_copy(update={"rows": rows[:most], "title": title})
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
