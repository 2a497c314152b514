"""How figures look: their sizes on a two-column page, their scales, and their legends."""

import logging
import math
import textwrap
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, LogLocator, NullFormatter

logging.getLogger("fontTools").setLevel(logging.WARNING)  # under Hydra, it would list each glyph of a PDF

COLUMN_INCHES, PAGE_INCHES, MAX_IN_A_COLUMN = 3.25, 6.75, 6
LETTER_INCHES = 0.06  # on average, at 8 points
LINE_STYLES = ("-", "--", "-.", ":")  # paired runs can coincide, and would hide each other
MARKERS = "osD^vP*X"
# Okabe and Ito's, which colour-blind readers can tell apart, less the yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
LOOK = {
    "pdf.fonttype": 42,  # TrueType: venues reject Matplotlib's Type 3
    "text.parse_math": False,  # users' names stay text
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 6),
    "figure.constrained_layout.use": True,
    "image.interpolation": "none",  # a PDF then holds the pixels as they are
    "legend.frameon": False,
    "savefig.dpi": 220,
    **dict.fromkeys(("font.size", "axes.titlesize", "axes.labelsize"), 8),
    **dict.fromkeys(("legend.fontsize", "xtick.labelsize", "ytick.labelsize"), 7),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right"), False),
    **dict.fromkeys(("axes.linewidth", "xtick.major.width", "ytick.major.width"), 0.6),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size", "xtick.major.pad", "ytick.major.pad"), 2.5),
    **dict.fromkeys(("axes.labelpad", "axes.titlepad", "lines.markersize"), 3),
    **dict.fromkeys(("lines.linewidth", "legend.columnspacing"), 1.1),
}
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def panels(figure: Figure, count: int, across: int = 0, aspect: float = 0.0) -> list[Axes]:
    """As wide as one column, or as the page if they would be too small there."""
    across = across or (min(count, 2) if count <= MAX_IN_A_COLUMN else 5 if count in (9, 10) else 4)
    width, down = COLUMN_INCHES if across <= 2 else PAGE_INCHES, math.ceil(count / across)
    height = width / across * aspect if aspect else 2.1 if across == 1 else 1.5
    figure.set_size_inches(width, height * down)
    return [figure.add_subplot(down, across, i + 1) for i in range(count)]


def name(axes: Axes, title: str = "", x: str = "", y: str = "") -> None:
    """Set the panel's texts, on as many lines as they need."""
    figure, place = axes.figure, axes.get_subplotspec()
    assert isinstance(figure, Figure) and place  # noqa: PT018
    down, across = place.get_gridspec().get_geometry()
    wide = (figure.get_figwidth() / across - 0.3 * bool(y)) / LETTER_INCHES
    tall = (figure.get_figheight() / down - 0.3) / LETTER_INCHES
    axes.set(title=wrapped(title, wide), xlabel=wrapped(x, wide), ylabel=wrapped(y, tall))


def make_room_for_titles(figure: Figure) -> None:
    lines: dict[int, int] = {}
    for axes in figure.axes:
        if place := axes.get_subplotspec():
            row = place.rowspan.start
            lines[row] = max(
                lines.get(row, 0), len((axes.get_title() or axes.get_title("left")).splitlines())
            )
    figure.set_figheight(figure.get_figheight() + 0.14 * sum(lines.values()))


def wrapped(text: str, letters: float) -> str:
    return "\n".join(textwrap.fill(line, max(8, int(letters))) for line in text.splitlines())


def style(line: int) -> dict[str, Any]:
    return {"color": COLOURS[line % len(COLOURS)], "linestyle": LINE_STYLES[line % len(LINE_STYLES)]}


def marker(line: int) -> str:
    return MARKERS[line % len(MARKERS)]


def legend(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    """Below the panels, in as few lines as fit, and in room of its own."""
    width = figure.get_figwidth()
    names = [wrapped(text, (width - 0.4) / LETTER_INCHES) for text in names]
    for lines in range(1, len(names) + 1):
        made = figure.legend(handles, names, loc="outside lower center", ncols=math.ceil(len(names) / lines))
        box = made.get_window_extent()
        if box.width <= width * figure.dpi or lines == len(names):
            figure.set_figheight(figure.get_figheight() + box.height / figure.dpi)
            return
        made.remove()


def band(axes: Axes, x: Sequence[float], means: Sequence[float], errors: Sequence[float], line: int) -> None:
    """Choose the scale first: on a logarithmic one, a band that passes zero is cut a decade down."""
    low, high = np.subtract(means, errors), np.add(means, errors)
    if axes.get_yscale() == "log":
        low = np.where(low > 0, low, np.divide(means, 10))
    axes.fill_between(x, low, high, color=style(line)["color"], alpha=0.2, linewidth=0)


def choose_scale(axes: Axes, which: Literal["x", "y"], values: Sequence[float], span: float = 1000) -> None:
    """Logarithmic, on both sides of zero if need be, when the values' sizes differ by `span` or more."""
    sizes = [abs(value) for value in values if value and math.isfinite(value)]
    if not sizes or max(sizes) < span * min(sizes):
        return
    set_scale, axis = (axes.set_xscale, axes.xaxis) if which == "x" else (axes.set_yscale, axes.yaxis)
    least, most = math.floor(math.log10(min(sizes))), math.floor(math.log10(max(sizes)))
    if min(values) > 0 or (which == "y" and min(values) == 0):
        set_scale("log", nonpositive="mask")
        few = which == "y" and max(sizes) < 100 * min(sizes)
        axis.set_major_locator(LogLocator(subs=(1, 3) if few else (1,), numticks=5 if which == "x" else 6))
    else:  # Matplotlib's own ticks collide around zero
        stride, side = (
            math.ceil((most - least + 1) / 3),
            1 if 2 * sum(v > 0 for v in values) >= len(sizes) else -1,
        )
        powers = range(most, least - 1, -stride)
        other = [-side * 10.0 ** math.floor(math.log10(abs(v))) for v in values if -math.inf < side * v < 0]
        set_scale("symlog", linthresh=10.0**least, linscale=max(0.5, stride - (powers[-1] - least)))
        ticks = [0, *(side * 10.0**power for power in powers), max(other, key=abs, default=0)]
        axis.set_major_locator(FixedLocator(sorted(set(ticks))))
        axis.set_minor_locator(FixedLocator([]))
    plain = least >= -2 and most < 4
    axis.set_major_formatter(lambda value, _: _tick(value, plain))  # Matplotlib's labels are mathematics
    axis.set_minor_formatter(NullFormatter())


def _tick(value: float, plain: bool) -> str:
    if plain or not value:
        return f"{value:g}".replace("-", "−")
    factor, power = f"{abs(value):.0e}".split("e")
    return "−" * bool(value < 0) + f"{factor}×" * (factor != "1") + "10" + str(int(power)).translate(_RAISED)
