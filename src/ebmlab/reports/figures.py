"""The figures that a study declares, drawn from its runs' folders."""

import copy
import csv
import hashlib
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.lines import Line2D
from pydantic import BaseModel

from ebmlab import __version__
from ebmlab.errors import InputError
from ebmlab.files.atomic import replacing
from ebmlab.reports.panels import (
    LOOK,
    band,
    choose_scale,
    legend,
    make_room_for_titles,
    marker,
    name,
    panels,
    style,
    wrapped,
)
from ebmlab.reports.results import LOST, Results, Seed
from ebmlab.reports.statistics import mean_and_sem
from ebmlab.reports.trials import trials
from ebmlab.reports.words import MAX_SEEDS, caption, heading, words
from ebmlab.store.manifests import (
    CostFigure,
    CurvesFigure,
    DistanceFigure,
    FieldsFigure,
    FigureSpec,
    ImagesFigure,
    LengthsFigure,
    SettingFigure,
    SweepFigure,
    TrendFigure,
)
from ebmlab.store.records import Stored, read_curve

Placed = list[tuple[float, list[Seed]]]  # cells, each with its place on the x axis
DRAWN_ROWS, MAX_POINTS = 12, 200


def images(figure: Figure, spec: ImagesFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    cells, aspect = [(row, column) for column in columns for row in rows], 1.0
    grid = panels(figure, len(cells), aspect=aspect)
    for axes, (row, column) in zip(grid, cells, strict=True):
        label = row if len(columns) == 1 else f"{row}, {column}"
        axes.set(xticks=[], yticks=[], frame_on=False)
        name(axes, f"{label}: no finished run")
        for run in results.cells[row, column]:
            path = run.folder.image(run.reference.evaluation, spec.image)
            if run.evaluation and path.exists():
                pixels, ticks = imread(path), run.evaluation.image_columns[spec.image]
                axes.imshow(pixels)
                places = [(i + 0.5) * pixels.shape[1] / len(ticks) for i in range(len(ticks))]
                stride = 1 if len(cells) == 1 else math.ceil(len(ticks) / 6) or 1
                axes.set_xticks(places[::stride], ticks[::stride])
                name(axes, _of_seed(label, run), spec.x_label)
                aspect = min(2, pixels.shape[0] / pixels.shape[1]) + 0.1 * (bool(ticks) + bool(spec.x_label))
                break
    figure.set_figheight(figure.get_figheight() * aspect)


def _of_seed(label: str, run: Seed) -> str:
    return label + f", seed {run.reference.seed}" * bool(run.reference.seed)  # the caption speaks for seed 0


def fields(figure: Figure, spec: FieldsFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    wanted = [(spec.reference.capitalize(), rows[0], columns[0], spec.reference)] if spec.reference else []
    wanted += [(r if len(columns) == 1 else f"{r}, {c}", r, c, spec.field) for c in columns for r in rows]
    drawn, values = [], []
    for axes, (label, row, column, key) in zip(panels(figure, len(wanted), aspect=0.95), wanted, strict=True):
        stored = ((run, field) for run in results.cells[row, column] if (field := run.arrays(key)))
        run, field = next(stored, (None, None))
        if run is None or field is None:
            axes.set(xticks=[], yticks=[], frame_on=False)
            name(axes, f"{label}: no finished run")
            continue
        drawn.append(
            axes.imshow(field["values"], extent=tuple(field["extent"]), origin="lower", aspect="auto")
        )
        values.append(field["values"].ravel())
        axes.set_box_aspect(1)
        axes.locator_params(nbins=4)
        name(axes, _of_seed(label, run) if key == spec.field else label)
    if drawn:
        # A few extreme cells must not flatten the rest.
        low, high = np.quantile(np.concatenate(values), [0, 1 - spec.saturated])
        for image in drawn:
            image.set_clim(low, high)
        label = spec.label or words(spec.field, results)
        thin = 12 * figure.get_figwidth()
        figure.colorbar(drawn[0], ax=figure.axes, label=label, location="bottom", aspect=thin, extend="max")
        figure.set_figheight(figure.get_figheight() + 0.5)


def curves(figure: Figure, spec: CurvesFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    shown = [(column, key) for column in columns for key in spec.curves]
    for axes, (column, key) in zip(panels(figure, len(shown)), shown, strict=True):
        lines = []
        for row in rows:
            runs = results.cells[row, column][:MAX_SEEDS]
            seeds = [read_curve(run.folder.curves, key, spec.against) for run in runs]
            lines.append(_mean_curve(runs, seeds))
        few = all(len(x) <= 20 for x, _, _ in lines)
        for i, (x, means, _) in enumerate(lines):
            gaps = np.isnan([math.nan, *means, math.nan])
            alone = gaps[:-2] & gaps[2:]  # no line reaches such a point
            axes.plot(x, means, marker=marker(i), markevery=alone | few, **style(i))
        everything = [mean for _, means, _ in lines for mean in means]
        if min(everything, default=0) >= 0:
            choose_scale(axes, "y", everything)
        for i, line in enumerate(lines):
            band(axes, *line, i)
        if all(float(at).is_integer() for x, _, _ in lines for at in x):
            axes.locator_params("x", integer=True)
        name(axes, _title(column, columns, results), words(spec.against, results), words(key, results))
    _rows_legend(figure, [_with_losses(row, columns, results) for row in rows], marked=few)


def _mean_curve(
    runs: list[Seed], seeds: list[dict[float, float]]
) -> tuple[list[float], list[float], list[float]]:
    """It breaks where a seed is lost: a line on to the mean of the rest would look like a recovery."""
    positions = sorted({position for curve in seeds for position in curve})
    ends = {max(curve) for run, curve in zip(runs, seeds, strict=True) if curve and run.status in LOST}
    points = [(at, [curve[at] for curve in seeds if at in curve]) for at in positions]
    points += [(at, []) for at in ends if at < positions[-1]]
    points.sort(key=lambda point: point[0])
    return [at for at, _ in points], *_summary([values for _, values in points])


def _summary(points: Sequence[Sequence[float]]) -> tuple[list[float], list[float]]:
    """The mean of each, and its SEM. One with no finite mean is a gap in the line."""
    found = [(*mean_and_sem(p), 0.0) if p and math.isfinite(sum(p)) else (math.nan, 0.0) for p in points]
    return [point[0] for point in found], [point[1] for point in found]


def _title(column: str, columns: list[str], results: Results) -> str:
    """Where a figure has several columns, and its axis would not tell them apart."""
    return heading(column, results) * (len(columns) > 1 and column != results.columns[column].metric)


def distance(
    figure: Figure, spec: DistanceFigure, results: Results, rows: list[str], columns: list[str]
) -> None:
    others = {i: row for i, row in enumerate(rows) if row != spec.baseline}  # styled as in other figures
    for axes, column in zip(panels(figure, len(columns)), columns, strict=True):
        partners = results.cells[spec.baseline, column][:MAX_SEEDS]
        baselines = {run.reference.seed: run.arrays("weights") for run in partners}
        everything: list[float] = []
        for i, row in others.items():
            for run in results.cells[row, column][:MAX_SEEDS]:
                ours, theirs = run.arrays("weights"), baselines.get(run.reference.seed)
                if not (ours and theirs):
                    continue
                steps, a, b = np.intersect1d(ours["step"], theirs["step"], return_indices=True)
                apart = np.linalg.norm(ours["sketch"][a] - theirs["sketch"][b], axis=1)
                everything += (relative := apart / np.linalg.norm(theirs["sketch"][b], axis=1)).tolist()
                axes.plot(steps, relative, linewidth=0.9, **style(i))
        choose_scale(axes, "y", everything, span=10)
        name(axes, _title(column, columns, results), words("step", results), "Relative weight distance")
    _rows_legend(figure, [_with_losses(row, columns, results) for row in others.values()], styles=[*others])


def cost(figure: Figure, _: CostFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    for axes, column in zip(panels(figure, len(columns)), columns, strict=True):
        metric, everything = results.study.column(column).metric, []
        for i, row in enumerate(rows):
            for run in results.cells[row, column][:MAX_SEEDS]:
                if run.record is None or run.value is None:
                    continue
                minutes = run.record.provenance.training_core_seconds / 60
                axes.plot(minutes, run.value, marker(i), ms=4, color=style(i)["color"])
                everything.append(run.value)
                if (snapshots := run.arrays("snapshots")) and metric in snapshots:
                    axes.plot(minutes * snapshots["share"], snapshots[metric], linewidth=0.9, **style(i))
                    everything += snapshots[metric].tolist()
        choose_scale(axes, "y", everything, span=10)
        axes.set_xlim(left=0)
        name(axes, _title(column, columns, results), "Training time (core-minutes)", words(metric, results))
    _rows_legend(figure, [_with_losses(row, columns, results) for row in rows], marked=True)


def lengths(figure: Figure, _: LengthsFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    for axes, column in zip(panels(figure, len(columns)), columns, strict=True):
        metric, steps, everything = results.study.column(column).metric, [], []
        for i, row in enumerate(rows):
            for run in results.cells[row, column][:MAX_SEEDS]:
                if (curve := run.arrays("lengths")) and metric in curve:
                    axes.plot(curve["steps"], curve[metric], marker=marker(i), linewidth=0.9, **style(i))
                    everything += curve[metric].tolist()
                    steps += curve["steps"].tolist()
        choose_scale(axes, "y", everything, span=10)
        choose_scale(axes, "x", steps, span=5)
        name(axes, _title(column, columns, results), "Steps in a chain", words(metric, results))
    _rows_legend(figure, [_with_losses(row, columns, results) for row in rows], marked=True)


def _with_losses(row: str, columns: list[str], results: Results) -> str:
    """For a figure that would not show them."""
    runs = {run.folder: run.status for column in columns for run in results.cells[row, column]}
    lost = Counter(status for status in runs.values() if status in LOST)
    return row + "".join(f" ({count} {status})" for status, count in lost.items())


def _rows_legend(figure: Figure, rows: list[str], marked: bool = False, styles: Sequence[int] = ()) -> None:
    styles = styles or range(len(rows))
    lines = [Line2D([], [], marker=marker(i) if marked else None, **style(i)) for i in styles]
    legend(figure, lines, rows)


def trend(figure: Figure, spec: TrendFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    (axes,), places = panels(figure, 1), range(len(columns))
    lines = [[(float(x), results.cells[row, column]) for x, column in enumerate(columns)] for row in rows]
    _against(axes, [(line, "") for line in lines], scaled=False)
    ticks = [heading(column, results) for column in columns]
    # "Return (1)" and "Return (5)" over an axis of demonstrations are 1 and 5.
    parts = [re.split(r"(\d+(?:\.\d+)?)", tick) for tick in ticks]
    if spec.x_label and all(len(part) == 3 and part[::2] == parts[0][::2] for part in parts):
        ticks = [part[1] for part in parts]
    if len(ticks) > 6:
        axes.set_xticks(places, ticks, rotation=45, ha="right", rotation_mode="anchor")
    else:
        axes.set_xticks(places, [wrapped(tick, 48 / len(ticks)) for tick in ticks])
    name(axes, "", spec.x_label, words(results.columns[columns[0]].metric, results))
    _rows_legend(figure, rows, marked=True)


def sweep(figure: Figure, spec: SweepFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    across, own = len(spec.panels), [results.study.column(columns[0]).metric]
    grid = iter(panels(figure, len(rows) * across, across))
    for row in rows:
        placed = _placed([results.cells[row, column] for column in columns], spec.against)
        for i, keys in enumerate(spec.panels):
            axes, labels = next(grid), [words(key, results) for key in keys or own]
            handles = _against(axes, [(placed, key) for key in keys or own])
            x_label = (spec.x_label or words(spec.against, results)) * (row == rows[-1])
            name(axes, "", x_label, labels[0] * (len(labels) == 1))
            axes.set_title(wrapped(row, 14 * figure.get_figwidth()) * (not i), loc="left")
            if len(labels) > 1 and row == rows[-1]:  # once, below its column of panels
                lines = [wrapped(label, 26) for label in labels]
                axes.legend(handles, lines, loc="upper center", bbox_to_anchor=(0.45, -0.3), handlelength=1.5)
    if (most := max(map(len, spec.panels))) > 1:
        figure.set_figheight(figure.get_figheight() + 0.16 * most)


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
        _against(axes, [(_placed(line, spec.against), "") for line in cells])
        metric = words(results.columns[column].metric, results)
        name(axes, _title(column, columns, results), words(spec.against, results), metric)
    if len(lines) > 1:
        _rows_legend(figure, list(lines), marked=True)


def _placed(cells: list[list[Seed]], against: str) -> Placed:
    placed = [(fmean(x), runs) for runs in cells if (x := _values(runs, against))]
    return sorted(placed, key=lambda point: point[0])


def _against(axes: Axes, lines: list[tuple[Placed, str]], scaled: bool = True) -> list[Line2D]:
    """Draw lines of cells, each of a named metric or else of the cells' own. Return their handles."""
    drawn = [
        ([x for x, _ in placed], *_summary([_whole(runs, key) for _, runs in placed]))
        for placed, key in lines
    ]
    handles = [axes.plot(x, means, marker=marker(i), **style(i))[0] for i, (x, means, _) in enumerate(drawn)]
    if scaled:
        choose_scale(axes, "x", [at for x, _, _ in drawn for at in x], span=10)
        choose_scale(axes, "y", [m for _, means, _ in drawn for m in means if math.isfinite(m)], span=30)
    for i, (x, means, errors) in enumerate(drawn):
        band(axes, x, means, errors, i)
        # A point with no neighbour gets no band.
        axes.errorbar(x, means, errors, fmt="none", elinewidth=0.6, color=style(i)["color"])
    _mark_lost(axes, list({id(runs): (x, runs) for placed, _ in lines for x, runs in placed}.values()))
    return handles


def _whole(runs: list[Seed], key: str) -> list[float]:
    """A cell that lost a seed gets no point."""
    if any(run.status in LOST for run in runs):
        return []
    return _values(runs, key) if key else [run.value for run in runs if run.value is not None]


def _mark_lost(axes: Axes, placed: Placed) -> None:
    lost = Counter((x, run.status) for x, runs in placed for run in runs if run.status in LOST)
    for position in dict.fromkeys(x for x, _ in lost):
        text = ", ".join(f"{count} {status}" for (x, status), count in lost.items() if x == position)
        axes.update_datalim([(position, 0)], updatey=False)
        axes.autoscale_view(scaley=False)
        axes.axvline(position, color="0.9", linewidth=7, zorder=0)
        label = axes.text(position, 0.5, text, transform=axes.get_xaxis_transform())
        label.set(rotation=90, size=6, ha="center", va="center")


def _values(runs: Sequence[Seed], key: str) -> list[float]:
    """A metric of each run that has it, or else a numeric setting."""
    found: list[Any] = []
    for run in runs:
        if run.evaluation and key in run.evaluation.metrics:
            found.append(run.evaluation.metrics[key])
        elif run.record:
            found.append(reduce(_child, key.split("."), run.record.config))
    return [value for value in found if isinstance(value, int | float)]


def _child(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None


_DRAW: dict[str, Callable[..., None]] = {
    "images": images,
    "fields": fields,
    "curves": curves,
    "distance": distance,
    "cost": cost,
    "lengths": lengths,
    "trend": trend,
    "sweep": sweep,
    "setting": setting,
    "trials": trials,
}


def draw_figures(results: Results, folder: Path) -> list[str]:
    """Write each figure as PNG and PDF, and return the PNG files' names."""
    names = []
    for spec in results.study.figures:
        rows = spec.rows or [row.name for row in results.study.rows]
        everything = [column.name for column in results.study.columns]
        columns = spec.columns or (everything if spec.kind in ("sweep", "setting") else everything[:1])
        with matplotlib.style.context(["default", LOOK]):
            figure = Figure()
            _DRAW[spec.kind](figure, spec, results, rows, columns)
            if stand_ins := results.manifest.stand_ins:  # a panel may have the name of data that was not used
                figure.suptitle(wrapped(f"On {' and '.join(stand_ins)}", 55), size=7, style="italic")
            make_room_for_titles(figure)
            facts = {"Title": caption(spec, results)}
            figure.draw_without_rendering()
            figure.set_layout_engine("none")  # both files keep this one
            box = figure.get_tightbbox().padded(0.02)
            for suffix, metadata in (("png", facts), ("pdf", facts | {"CreationDate": None})):
                with replacing(folder / f"{results.manifest.name}-{spec.name}.{suffix}") as draft:
                    figure.savefig(draft, format=suffix, metadata=metadata, bbox_inches=box)
        names.append(f"{results.manifest.name}-{spec.name}.png")
    return names


class Picture(BaseModel):
    file: str
    title: str
    description: str  # for a reader who cannot see it
    caption: str


class Pictures(Stored):
    """A study's figures. It is stored beside them, as a cache."""

    digest: str
    drawn: list[Picture]
    problems: list[str]


def _cache_path(results: Results, folder: Path) -> Path:
    return folder / f".{results.manifest.name}-figures.json"


def cached_pictures(results: Results, folder: Path) -> Pictures | None:
    """Return the figures that are already in the folder, or None if they are missing or out of date."""
    with suppress(OSError, InputError):
        stored = Pictures.read(_cache_path(results, folder))
        if stored.digest == _digest(results) and all((folder / p.file).exists() for p in stored.drawn):
            return stored
    return None


def pictures(results: Results, folder: Path, reuse: bool = False) -> Pictures:
    """Draw a report's figures into the folder. With `reuse`, keep them if they are up to date."""
    if reuse and (cached := cached_pictures(results, folder)):
        return cached
    path = _cache_path(results, folder)
    found = Pictures(digest=_digest(results), drawn=[], problems=[])
    for spec in results.study.figures:
        view = _bounded(results, spec)
        try:
            found.drawn += [_described(file, view) for file in draw_figures(view, folder)]
        # What reading a cut or overwritten file raises. Pillow's is SyntaxError.
        except (OSError, ValueError, SyntaxError, csv.Error) as error:
            found.problems.append(f"{results.manifest.name}: the figure {spec.name} was not drawn: {error}")
    if results.study.figures:
        found.write(path)
    return found


def _bounded(results: Results, spec: FigureSpec) -> Results:
    """The results with this figure alone, no more rows than it can show, and no excluded run."""
    view, rows = copy.copy(results), spec.rows or [row.name for row in results.study.rows]
    most = {"setting": MAX_POINTS, "trials": len(rows)}.get(spec.kind, DRAWN_ROWS)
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
    description = f"{title}: {shown} for {'; '.join(spec.rows)}"
    return Picture(file=file, title=title, description=description, caption=caption(spec, view))


def _digest(results: Results) -> str:
    states = [(run.status, run.record and run.record.provenance.wall_seconds) for run in results.runs]
    facts = (
        __version__,
        results.manifest.created,
        results.study.figures,
        results.study.labels,
        results.title,
        states,
    )
    return hashlib.sha256(repr((facts, [run.folder.path.name for run in results.runs])).encode()).hexdigest()
