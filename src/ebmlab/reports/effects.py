"""Arrange a report's paired effects in panels, which the page and the figure of effects both draw."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from matplotlib.ticker import MaxNLocator

from ebmlab.reports.headings import claim_name, contrast_heading
from ebmlab.reports.results import Contrast, Judgement
from ebmlab.reports.rounding import with_interval
from ebmlab.reports.statistics import Verdict
from ebmlab.reports.tables import Content, effect_unit
from ebmlab.reports.words import words

MAX_PANELS = 48
MAX_LINES = 30
MARGIN = 6  # percent of a panel's width, on each side
# An interval that is wider than this many median intervals is cut, or it would flatten the rest.
MAX_WIDTH = 5


@dataclass(frozen=True)
class EffectLine:
    """A line shows one effect in a panel.

    Attributes:
        label: The row or column whose effect it is.
        text: The effect and its interval in words, or the reason why there is none.
        marks: The interval's lower end, the mean and the upper end. It is empty if there is no interval.
        claimed: The claimed size, if the effect was claimed.
    """

    label: str
    text: str
    marks: tuple[float, ...] = ()
    claimed: float | None = None


@dataclass(frozen=True)
class EffectPanel:
    """A panel shows effects on one scale, which includes zero. At least one of them has an interval."""

    title: str
    lines: Sequence[EffectLine]
    unit: str = ""
    verdict: str = ""

    @cached_property
    def limits(self) -> tuple[float, float]:
        """Return the values at the panel's left and right edges."""
        marks = [line.marks for line in self.lines if line.marks]
        widest = MAX_WIDTH * median(high - low for low, _, high in marks)
        values = [0.0, *(line.claimed or 0.0 for line in self.lines)]
        for low, mean, high in marks:
            values += [mean] if high - low > widest > 0 else [low, high]
        if not any(values):
            values = [-1.0, 1.0]
        margin = (max(values) - min(values)) * MARGIN / (100 - 2 * MARGIN)
        return min(values) - margin, max(values) + margin

    @cached_property
    def ticks(self) -> list[float]:
        """Return a few round values that are clear of the edges."""
        ticks = MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(*self.limits)
        # Adding zero turns -0.0 into 0.0.
        return [float(tick) + 0.0 for tick in ticks if MARGIN / 2 <= self.at(tick) <= 100 - MARGIN / 2]

    def at(self, value: float) -> float:
        """Return a value's place, in percent of the panel's width. Values beyond an edge are put on it."""
        left, right = self.limits
        return round(min(100, max(0, 100 * (value - left) / (right - left))), 2)

    def cuts(self, line: EffectLine) -> bool:
        """Return whether the line's interval goes on past an edge."""
        return any(self.at(mark) in (0, 100) for mark in line.marks)

    @property
    def has_cuts(self) -> bool:
        return any(map(self.cuts, self.lines))


def verdict_label(verdict: Verdict) -> str:
    """Return the words that stand for a verdict where there is no room for its detail."""
    return f"{verdict.verdict} (provisional)" if verdict.provisional else verdict.verdict


def verdict_remark(verdict: Verdict, text: str) -> str:
    """Return what the verdict table's `text` says besides the verdict's word."""
    return text.removeprefix(verdict.verdict).lstrip(": ")


def claim_panel(content: Content, judged: Judgement) -> EffectPanel | None:
    """Give a claim a panel of its own, as claims can differ a hundredfold. One with no interval gets none."""
    claim, verdict = judged.claim, judged.verdict
    if not verdict.has_interval:
        return None
    unit = effect_unit(claim)
    measured = with_interval(verdict.effect, verdict.low, verdict.high, unit, claim.by)
    line = EffectLine(
        label="",
        text=f"{measured}; claimed {claim.by:+g}{unit}",
        marks=(verdict.low, verdict.effect, verdict.high),
        claimed=claim.by,
    )
    return EffectPanel(claim_name(content.results, claim), [line], unit, verdict_label(verdict))


def claim_panels(content: Content) -> list[EffectPanel]:
    """Return the panel of each claim that has an interval."""
    return [panel for judged in content.verdicts if (panel := claim_panel(content, judged))]


def contrast_panels(content: Content) -> tuple[list[EffectPanel], bool]:
    """Give each baseline cell a panel of its contrasts. Also return whether all contrasts found room."""
    results = content.results
    by_baseline: dict[tuple[str, str], list[Contrast]] = defaultdict(list)
    for contrast in content.contrasts:
        by_baseline[contrast.baseline].append(contrast)
    groups = [group for group in by_baseline.values() if any(c.interval for c in group[:MAX_LINES])]
    panels = []
    for group in groups[:MAX_PANELS]:
        row, column = group[0].baseline
        if group[0].row == row:  # The baseline is a column, and the row's other columns are compared with it.
            lines = [_line(results.columns[c.column].heading, c) for c in group[:MAX_LINES]]
            panels.append(EffectPanel(f"{row}: {words(results.columns[column].metric, results)}", lines))
        else:
            lines = [_line(c.row, c) for c in group[:MAX_LINES]]
            panels.append(EffectPanel(contrast_heading(results, column), lines))
    is_complete = len(groups) <= MAX_PANELS and all(len(group) <= MAX_LINES for group in by_baseline.values())
    return panels, is_complete


def _line(label: str, contrast: Contrast) -> EffectLine:
    if not (contrast.effect and contrast.interval):
        return EffectLine(label, contrast.obstacle)
    mean = contrast.effect.mean
    low, high = contrast.interval
    return EffectLine(label, with_interval(mean, low, high), (low, mean, high))
