"""Draw the figures that show trained models: their stored images, and their functions on the plane."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import imread
from numpy.typing import NDArray

from ebmlab.reports.panels import (
    COLUMN_INCHES,
    LETTER_INCHES,
    TEXT_LINE_INCHES,
    add_height,
    add_panels,
    label_panel,
    make_room_for_colour_bar,
    wrapped,
)
from ebmlab.reports.results import Results, Seed
from ebmlab.reports.words import words
from ebmlab.store.manifests import FieldsFigure, ImagesFigure

MAX_TICKS = 6  # under an image that shares its figure with others


def images(figure: Figure, spec: ImagesFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    """Show a stored image of each cell, from its first seed that has one."""
    cells = _labelled_cells(results, rows, columns)
    found = [(label, _first_with_image(runs, spec.image)) for label, runs in cells]
    shown = [(label, run) for label, run in found if run]
    aspect = 1.0
    for axes, (label, run) in zip(_image_panels(figure, len(shown), aspect), shown, strict=True):
        assert run.evaluation
        pixels = imread(run.folder.image(run.reference.evaluation, spec.image))
        height, width = pixels.shape[:2]
        ticks = run.evaluation.image_columns[spec.image]
        places = [(i + 0.5) * width / len(ticks) for i in range(len(ticks))]
        stride = 1 if len(shown) == 1 else max(1, math.ceil(len(ticks) / MAX_TICKS))
        axes.imshow(pixels)
        axes.set(yticks=[], frame_on=False)
        axes.set_xticks(places[::stride], ticks[::stride])
        label_panel(axes, _with_seed(label, run), spec.x_label)
        lines_below = [text for text in (ticks, spec.x_label) if text]
        aspect = min(2, height / width) + 0.1 * len(lines_below)
    figure.set_figheight(figure.get_figheight() * aspect)
    _name_missing(figure, [label for label, run in found if not run])


def fields(figure: Figure, spec: FieldsFigure, results: Results, rows: list[str], columns: list[str]) -> None:
    """Show a function on the plane for each cell, after any reference, all on one colour scale."""
    cells = _labelled_cells(results, rows, columns)
    wanted = [(label, runs, spec.field) for label, runs in cells]
    if spec.reference:
        # Any run has the reference, and those of the first row may all have diverged.
        every_run = [run for _, runs in cells for run in runs]
        wanted.insert(0, (spec.reference.capitalize(), every_run, spec.reference))
    found = [(label, key, _first_with_arrays(runs, key)) for label, runs, key in wanted]
    shown = [(label, key, *stored) for label, key, stored in found if stored]
    drawn = []
    values = []
    for axes, (label, key, run, field) in zip(_image_panels(figure, len(shown), 0.95), shown, strict=True):
        drawn.append(
            axes.imshow(field["values"], extent=tuple(field["extent"]), origin="lower", aspect="auto")
        )
        values.append(field["values"].ravel())
        axes.set_box_aspect(1)
        axes.locator_params(nbins=4)
        label_panel(axes, _with_seed(label, run) if key == spec.field else label)
    _name_missing(figure, [label for label, _, stored in found if not stored])
    if not drawn:
        return
    # The scale ends below the highest values, so that a few extreme cells do not flatten the rest.
    low, high = np.quantile(np.concatenate(values), [0, 1 - spec.saturated])
    for image in drawn:
        image.set_clim(low, high)
    figure.colorbar(
        drawn[0],
        ax=make_room_for_colour_bar(figure),
        label=spec.label or words(spec.field, results),
        location="bottom",
        aspect=12 * figure.get_figwidth(),
        extend="max",
    )


def _labelled_cells(results: Results, rows: list[str], columns: list[str]) -> list[tuple[str, list[Seed]]]:
    return [
        (row if len(columns) == 1 else f"{row}, {column}", results.cells[row, column])
        for column in columns
        for row in rows
    ]


def _first_with_arrays(runs: list[Seed], key: str) -> tuple[Seed, dict[str, NDArray]] | None:
    for run in runs:
        if arrays := run.arrays(key):
            return run, arrays
    return None


def _first_with_image(runs: list[Seed], name: str) -> Seed | None:
    for run in runs:
        if run.evaluation and run.folder.image(run.reference.evaluation, name).exists():
            return run
    return None


def _image_panels(figure: Figure, count: int, aspect: float) -> list[Axes]:
    """Add the panels. If there are none, leave only room to say so."""
    if count:
        return add_panels(figure, count, aspect=aspect)
    figure.set_size_inches(COLUMN_INCHES, TEXT_LINE_INCHES)
    return []


def _name_missing(figure: Figure, labels: list[str]) -> None:
    """Name the cells that have nothing to show in a line below the panels."""
    if labels:
        text = wrapped(
            f"There is no finished run of {'; '.join(labels)}.", figure.get_figwidth() / LETTER_INCHES
        )
        figure.supxlabel(text, size=7, style="italic")
        add_height(figure, TEXT_LINE_INCHES * len(text.splitlines()))


def _with_seed(label: str, run: Seed) -> str:
    """Add the run's seed to the label, unless it is 0, which the caption names."""
    return f"{label}, seed {run.reference.seed}" if run.reference.seed else label
