"""Panels, axes and legends."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, NullFormatter

PANEL_INCHES = 3.6
PANELS_ACROSS = 4
LINE_STYLES = ("-", "--", "-.", ":")  # paired runs can coincide, and would hide each other


def panels(figure: Figure, count: int, across: int = PANELS_ACROSS, height: float = 1.0) -> list[Axes]:
    across, down = min(count, across), math.ceil(count / across)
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
