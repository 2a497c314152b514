"""Write the page's plot of paired effects as PDF and PNG."""

import hashlib
import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from ebmlab import __version__
from ebmlab.reports.effects import EffectPanel, claim_panels, contrast_panels
from ebmlab.reports.panels import (
    COLOURS,
    COLUMN_INCHES,
    PAGE_INCHES,
    TEXT_LINE_INCHES,
    add_legend,
    saved_figure,
    wrapped,
)
from ebmlab.reports.tables import Content

NAME = "paired-effects"
MAX_PANELS = 12
LABEL_LETTERS = 28
MAX_COLUMN_HEIGHT = 5  # Panels that are taller than this many inches together stand two abreast.
AXIS_INCHES = 0.4  # below each panel, for its ticks and its label
_INTERVAL: dict[str, Any] = {"color": COLOURS[0], "linewidth": 1.4}
_CLAIMED: dict[str, Any] = {"color": COLOURS[1], "linestyle": "--"}


class EffectsFigure:
    """This figure shows a report's claims and contrasts. A report with no interval has none.

    Attributes:
        png: Where its PNG file goes. The PDF is beside it.
    """

    def __init__(self, content: Content, folder: Path) -> None:
        results = content.results
        self.png = folder / f"{results.manifest.name}-{NAME}.png"
        self._stand_ins = results.manifest.stand_ins
        self._title = f"Effects paired by seed, with 95% intervals. {results.title}."
        self._panels = [(panel, _claim_label(panel)) for panel in claim_panels(content)]
        self._panels += [(panel, _contrast_label(content)) for panel in contrast_panels(content)[0]]
        inputs = (__version__, self._title, self._panels)
        self._hash = hashlib.sha256(repr(inputs).encode()).hexdigest()

    def files(self) -> list[Path]:
        """Return the PNG and the PDF file, or nothing if they are missing or out of date."""
        with suppress(OSError, SyntaxError), Image.open(self.png) as image:
            pdf = self.png.with_suffix(".pdf")
            if image.info.get("Keywords") == self._hash and pdf.exists():
                return [self.png, pdf]
        return []

    def update(self) -> None:
        """Draw the figure unless it is up to date, or delete an earlier one if nothing is left to draw."""
        if not self._panels:
            self.png.unlink(missing_ok=True)
            self.png.with_suffix(".pdf").unlink(missing_ok=True)
        elif not self.files():
            metadata = {"Title": self._title, "Keywords": self._hash}
            with warnings.catch_warnings():
                # Every report gets this figure unasked, so a name that the font lacks is no reason to warn.
                warnings.filterwarnings("ignore", r"Glyph \d+ .* missing from font")
                with saved_figure(self.png, metadata, self._stand_ins) as figure:
                    _draw(figure, self._panels)


def _claim_label(panel: EffectPanel) -> str:
    return "Gain in percent of the baseline" if panel.unit else "Gain over the baseline"


def _contrast_label(content: Content) -> str:
    results = content.results
    asked = results.study.contrasts
    assert asked
    baseline = asked.row if asked.column is None else results.columns[asked.column].heading
    has_directions = all(results.direction(contrast.column) for contrast in content.contrasts)
    return f"Gain over {baseline}" if has_directions else f"Effect relative to {baseline}"


def _draw(figure: Figure, everything: Sequence[tuple[EffectPanel, str]]) -> None:
    """Draw each panel with its axis label, in one column, or in two if there are many."""
    shown = everything[:MAX_PANELS]
    is_tall = sum(_height(panel) + AXIS_INCHES for panel, _ in shown) > MAX_COLUMN_HEIGHT
    across = 2 if is_tall and len(shown) > 1 else 1
    down = math.ceil(len(shown) / across)
    heights = [
        max(_height(panel) for panel, _ in shown[i : i + across]) for i in range(0, len(shown), across)
    ]
    figure.set_size_inches(COLUMN_INCHES if across == 1 else PAGE_INCHES, sum(heights) + AXIS_INCHES * down)
    grid = figure.add_gridspec(down, across, height_ratios=heights)
    for i, (panel, x_label) in enumerate(shown):
        place = grid[i:] if i == len(shown) - 1 else grid[i]  # The last panel fills its row.
        _draw_panel(figure.add_subplot(place), panel, x_label)

    legend = {"Effect and 95% interval": Line2D([], [], marker="o", **_INTERVAL)}
    if any(panel.verdict for panel, _ in shown):
        legend["Claimed"] = Line2D([], [], **_CLAIMED)
    if any(panel.has_cuts for panel, _ in shown):
        legend["Goes on past the edge"] = Line2D([], [], linestyle=":", **_INTERVAL)
    if len(everything) > len(shown):
        legend[f"The first {len(shown)} of {len(everything)} panels"] = Line2D([], [], linestyle="")
    add_legend(figure, list(legend.values()), list(legend))


def _labels(panel: EffectPanel) -> list[str]:
    return [wrapped(line.label, LABEL_LETTERS) for line in panel.lines]


def _height(panel: EffectPanel) -> float:
    """Return the inches that a panel needs to give each effect as much room as its longest label."""
    text_lines = max(label.count("\n") + 1 for label in _labels(panel))
    return len(panel.lines) * (TEXT_LINE_INCHES * text_lines + 0.06) + 0.1


def _draw_panel(axes: Axes, panel: EffectPanel, x_label: str) -> None:
    axes.axvline(0, color="0.4", linewidth=0.6)
    for y, line in enumerate(panel.lines):
        if not line.marks:
            reason = axes.text(0.02, y, line.text, transform=axes.get_yaxis_transform())
            reason.set(size=7, color="0.4", va="center", bbox={"color": "white", "pad": 1}, clip_on=True)
            continue
        low, mean, high = line.marks
        axes.plot([low, high], [y, y], linestyle=":" if panel.cuts(line) else "-", **_INTERVAL)
        axes.plot(mean, y, "o", markersize=4, color=_INTERVAL["color"])
        if line.claimed is not None:
            axes.axvline(line.claimed, **_CLAIMED)
    axes.set_xticks(panel.ticks, [f"{tick:g}{panel.unit}".replace("-", "−") for tick in panel.ticks])
    axes.set_yticks(range(len(panel.lines)), _labels(panel))
    axes.set(xlim=panel.limits, ylim=(len(panel.lines) - 0.4, -0.6), xlabel=wrapped(x_label, 32))
    axes.tick_params("y", length=0)
    axes.spines["left"].set_visible(False)
    title = wrapped(panel.title, 32)
    axes.set_title(f"{title}\nVerdict: {panel.verdict}" if panel.verdict else title)
