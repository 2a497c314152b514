"""Figures of what each row's first finished seed stored."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.image import imread

from ebmlab.manifests import FieldsFigure, ImagesFigure
from ebmlab.reports.figures.layout import panels
from ebmlab.reports.results import Results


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
