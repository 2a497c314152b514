"""Lay out figures for a two-column paper: their sizes, line styles, scales and legends."""

import logging
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, LogLocator, NullFormatter

from ebmlab.files.atomic import replacing

logging.getLogger("fontTools").setLevel(logging.WARNING)  # Under Hydra, it would list each glyph of a PDF.

COLUMN_INCHES = 3.25
PAGE_INCHES = 6.75
MAX_PLOTS_ABREAST = 4
MAX_IMAGES_ABREAST = 5
LETTER_INCHES = 0.06  # the average width of a letter at 8 points
TEXT_LINE_INCHES = 0.14
COLOUR_BAR_INCHES = 0.5
LINE_STYLES = ("-", "--", "-.", ":")  # Paired runs can coincide, and solid lines would hide each other.
MARKERS = "osD^vP*X"
# This is Okabe and Ito's palette, which colour-blind readers can tell apart, without its yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_LOOK = {
    "pdf.fonttype": 42,  # This is TrueType. Venues reject Matplotlib's Type 3 fonts.
    "text.parse_math": False,  # A dollar sign in a user's name stays text.
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 6),
    "figure.constrained_layout.use": True,
    "image.interpolation": "none",  # A PDF then holds the pixels as they are.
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
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@contextmanager
def saved_figure(png: Path, metadata: Mapping[str, str], stand_ins: Sequence[str]) -> Iterator[Figure]:
    """Yield an empty figure to draw on, and then write it to `png` and to a PDF beside that.

    Any `stand_ins` are named above it, because a panel may bear the name of data that was not used.
    """
    with matplotlib.style.context(["default", _LOOK]):
        figure = Figure()
        yield figure
        if stand_ins:
            figure.suptitle(wrapped(f"On {' and '.join(stand_ins)}", 55), size=7, style="italic")
        _make_room_for_titles(figure)
        figure.draw_without_rendering()
        figure.set_layout_engine("none")  # Both files keep the layout that was just computed.
        box = figure.get_tightbbox().padded(0.02)
        with replacing(png) as draft:
            figure.savefig(draft, format="png", metadata=dict(metadata), bbox_inches=box)
        with replacing(png.with_suffix(".pdf")) as draft:
            figure.savefig(draft, format="pdf", metadata={**metadata, "CreationDate": None}, bbox_inches=box)


def add_panels(figure: Figure, count: int, across: int = 0, aspect: float = 0.0) -> list[Axes]:
    """Add a grid of panels, one column wide, or as wide as the page if more than two stand abreast.

    The grid has no holes. If its rows cannot all be equally long, a shorter row has wider panels.

    Args:
        figure: The figure, which is resized.
        count: The number of panels.
        across: The most that stand abreast. By default this depends on `count`.
        aspect: A panel's height divided by its width. By default a panel has a fixed height.
    """
    across = across or _usual_across(count, MAX_IMAGES_ABREAST if aspect else MAX_PLOTS_ABREAST)
    down = math.ceil(count / across)
    row_lengths = [len(row) for row in np.array_split(range(count), down)]
    width = COLUMN_INCHES if across <= 2 else PAGE_INCHES
    usual_height = 2.1 if across == 1 else 1.5
    height = width / row_lengths[0] * aspect if aspect else usual_height
    figure.set_size_inches(width, height * down)
    if count % down == 0:
        return [figure.add_subplot(down, count // down, i + 1) for i in range(count)]
    # Each row gets a grid of its own, because Matplotlib cannot lay out panels that span many thin columns.
    outer = figure.add_gridspec(down)
    rows = [outer[row].subgridspec(1, length) for row, length in enumerate(row_lengths)]
    return [figure.add_subplot(row[i]) for row in rows for i in range(row.ncols)]


def _usual_across(count: int, most: int) -> int:
    """Choose how many panels stand abreast, preferably so that all rows are equally long."""
    if count in (1, 2, 4):  # These fit in one column of a paper.
        return min(count, 2)
    return next((across for across in range(most, 2, -1) if count % across == 0), most)


def label_panel(axes: Axes, title: str = "", x: str = "", y: str = "") -> None:
    """Set a panel's title and axis labels, each on as many lines as it needs."""
    figure = axes.figure
    place = axes.get_subplotspec()
    assert isinstance(figure, Figure)
    assert place
    across = place.get_gridspec().ncols
    down = place.get_topmost_subplotspec().get_gridspec().nrows
    room_for_y_label = 0.3 if y else 0.0
    letters_across = (figure.get_figwidth() / across - room_for_y_label) / LETTER_INCHES
    letters_down = (figure.get_figheight() / down - 0.3) / LETTER_INCHES
    axes.set(
        title=wrapped(title, letters_across),
        xlabel=wrapped(x, letters_across),
        ylabel=wrapped(y, letters_down),
    )


def add_height(figure: Figure, inches: float) -> None:
    figure.set_figheight(figure.get_figheight() + inches)


def make_room_for_colour_bar(figure: Figure) -> list[Axes]:
    """Make the figure taller, and return the panels that a colour bar below them takes its room from."""
    place = figure.axes[-1].get_subplotspec()
    assert place
    grid, outer = place.get_gridspec(), place.get_topmost_subplotspec().get_gridspec()
    if grid is not outer:  # The last row has a grid of its own, which has to hold the bar too.
        row = figure.get_figheight() / outer.nrows
        outer.set_height_ratios([*[row] * (outer.nrows - 1), row + COLOUR_BAR_INCHES])
    add_height(figure, COLOUR_BAR_INCHES)
    return [axes for axes in figure.axes if axes.get_gridspec() is grid]


def _make_room_for_titles(figure: Figure) -> None:
    """Make the figure taller by the longest title in each row of panels."""
    lines_by_row: dict[int, int] = {}
    for axes in figure.axes:
        if place := axes.get_subplotspec():
            row = place.get_topmost_subplotspec().rowspan.start
            title = axes.get_title() or axes.get_title("left")
            lines_by_row[row] = max(lines_by_row.get(row, 0), len(title.splitlines()))
    add_height(figure, TEXT_LINE_INCHES * sum(lines_by_row.values()))


def wrapped(text: str, letters: float) -> str:
    return "\n".join(textwrap.fill(line, max(8, int(letters))) for line in text.splitlines())


def style(line: int) -> dict[str, Any]:
    """Return the colour and the dashes of the line with this number."""
    return {"color": COLOURS[line % len(COLOURS)], "linestyle": LINE_STYLES[line % len(LINE_STYLES)]}


def marker(line: int) -> str:
    return MARKERS[line % len(MARKERS)]


def add_legend(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    """Put a legend below the panels, on as few lines as fit, and make the figure taller by its height."""
    width = figure.get_figwidth()
    names = [wrapped(text, (width - 0.4) / LETTER_INCHES) for text in names]
    for lines in range(1, len(names) + 1):
        legend = figure.legend(
            handles, names, loc="outside lower center", ncols=math.ceil(len(names) / lines)
        )
        box = legend.get_window_extent()
        if box.width <= width * figure.dpi or lines == len(names):
            add_height(figure, box.height / figure.dpi)
            return
        legend.remove()


def add_band(
    axes: Axes, x: Sequence[float], means: Sequence[float], errors: Sequence[float], line: int
) -> None:
    """Shade mean ± error. Choose the scale first, as a logarithmic one cuts a band that reaches zero."""
    low = np.subtract(means, errors)
    high = np.add(means, errors)
    if axes.get_yscale() == "log":
        low = np.where(low > 0, low, np.divide(means, 10))
    axes.fill_between(x, low, high, color=style(line)["color"], alpha=0.2, linewidth=0)


def choose_scale(axes: Axes, which: Literal["x", "y"], values: Sequence[float], span: float = 1000) -> None:
    """Make an axis logarithmic if the values' sizes differ by a factor of `span` or more.

    If some values are negative, or an x value is zero, the axis is logarithmic on both sides of zero.
    """
    sizes = [abs(value) for value in values if value and math.isfinite(value)]
    if not sizes or max(sizes) < span * min(sizes):
        return
    set_scale = axes.set_xscale if which == "x" else axes.set_yscale
    axis = axes.xaxis if which == "x" else axes.yaxis
    lowest_power = _power_of_ten(min(sizes))
    highest_power = _power_of_ten(max(sizes))
    if min(values) > 0 or (which == "y" and min(values) == 0):
        set_scale("log", nonpositive="mask")
        is_short = which == "y" and max(sizes) < 100 * min(sizes)
        axis.set_major_locator(
            LogLocator(subs=(1, 3) if is_short else (1,), numticks=5 if which == "x" else 6)
        )
    else:
        # Matplotlib's own ticks collide around zero. The side with more values gets up to three ticks,
        # and the other side gets one.
        side = 1 if 2 * sum(value > 0 for value in values) >= len(sizes) else -1
        stride = math.ceil((highest_power - lowest_power + 1) / 3)
        powers = range(highest_power, lowest_power - 1, -stride)
        opposite = [-side * 10.0 ** _power_of_ten(abs(v)) for v in values if -math.inf < side * v < 0]
        linear_width = max(0.5, stride - (powers[-1] - lowest_power))
        set_scale("symlog", linthresh=10.0**lowest_power, linscale=linear_width)
        ticks = [0, *(side * 10.0**power for power in powers), max(opposite, key=abs, default=0)]
        axis.set_major_locator(FixedLocator(sorted(set(ticks))))
        axis.set_minor_locator(FixedLocator([]))
    # Matplotlib's own labels need its mathematics, which is switched off.
    as_decimals = lowest_power >= -2 and highest_power < 4
    axis.set_major_formatter(lambda value, _: _tick_label(value, as_decimals))
    axis.set_minor_formatter(NullFormatter())


def _power_of_ten(size: float) -> int:
    return math.floor(math.log10(size))


def _tick_label(value: float, as_decimal: bool) -> str:
    if as_decimal or not value:
        return f"{value:g}".replace("-", "−")
    factor, power = f"{abs(value):.0e}".split("e")
    label = "10" + str(int(power)).translate(_SUPERSCRIPTS)
    if factor != "1":
        label = f"{factor}×{label}"
    return f"−{label}" if value < 0 else label
