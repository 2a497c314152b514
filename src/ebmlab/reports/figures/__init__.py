"""The figures that a study declares, drawn from its runs' folders."""

import textwrap
from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from ebmlab.atomic import replacing
from ebmlab.reports.figures import histories, pictures, summaries
from ebmlab.reports.results import Results

_DRAW: dict[str, Callable[..., None]] = {
    "images": pictures.images,
    "fields": pictures.fields,
    "curves": histories.curves,
    "distance": histories.distance,
    "cost": histories.cost,
    "trend": summaries.trend,
    "sweep": summaries.sweep,
}


def draw_figures(results: Results, folder: Path) -> list[str]:
    """Write each figure as PNG and PDF, and return the PNG files' names."""
    names = []
    for spec in results.study.figures:
        rows = spec.rows or [row.name for row in results.study.rows]
        everything = [column.name for column in results.study.columns]
        columns = spec.columns or (everything if spec.kind == "sweep" else everything[:1])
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
