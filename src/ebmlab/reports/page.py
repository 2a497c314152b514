"""All reports as one HTML page that needs no other file, no network and no script."""

import base64
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from matplotlib.ticker import MaxNLocator
from PIL import Image

from ebmlab.reports.figures import Picture
from ebmlab.reports.results import Contrast
from ebmlab.reports.tables import Content, contrast_heading, with_interval

MAX_PANELS, MAX_LINES = 48, 30
MARGIN = 6  # percent, on each side
MAX_WIDTH = 5  # in median intervals; a wider one is cut, as it would flatten the others
PAGE_PIXELS = 0.65  # for each pixel of a figure, so that its text is about as large as the page's
_ONE_PIECE = re.compile(r"(paper: )?\S+ ± \S+|\[\S+ \S+\]|\S+e-\d+")  # a cell may wrap, but not inside these


@dataclass(frozen=True)
class Line:
    label: str
    text: str  # the same in words
    marks: tuple[float, ...] = ()  # low, mean and high
    claimed: float | None = None
    remark: str = ""


class Panel:
    """Lines on one scale, which includes zero."""

    def __init__(self, title: str, lines: Sequence[Line], unit: str = "", verdict: str = "") -> None:
        self.title, self.lines, self.unit, self.verdict = title, lines, unit, verdict
        marks = [line.marks for line in lines if line.marks]
        widest = MAX_WIDTH * median(high - low for low, _, high in marks)
        values = [0.0, *(line.claimed or 0.0 for line in lines)]
        for low, mean, high in marks:
            values += [mean] if high - low > widest > 0 else [low, high]
        self._low, self._high = (min(values), max(values)) if any(values) else (-1.0, 1.0)
        ticks = MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(self._low, self._high)
        self.ticks = [float(tick) + 0.0 for tick in ticks if MARGIN / 2 <= self.at(tick) <= 100 - MARGIN / 2]

    def at(self, value: float) -> float:
        share = (value - self._low) / (self._high - self._low)
        return round(min(100, max(0, MARGIN + (100 - 2 * MARGIN) * share)), 2)

    def cuts(self, line: Line) -> bool:
        return any(self.at(mark) in (0, 100) for mark in line.marks)

    @property
    def has_cuts(self) -> bool:
        return any(map(self.cuts, self.lines))


def claim_panels(content: Content) -> list[Panel]:
    """One for each claim that has an effect, as their sizes can differ a hundredfold."""
    panels = []
    for judged, row in zip(content.verdicts, content.verdict_table.rows, strict=True):
        if (verdict := judged.verdict).has_interval:
            (name, claimed, measured, text), marks = row, (verdict.low, verdict.effect, verdict.high)
            remark = text.removeprefix(verdict.verdict).lstrip(": ")
            line = Line("", f"{measured}; claimed {claimed}", marks, judged.claim.by, remark)
            panels.append(Panel(name, [line], "%" * judged.claim.relative, verdict.verdict))
    return panels


def contrast_panels(content: Content) -> tuple[list[Panel], bool]:
    """One for each baseline cell, and whether that is all of the contrasts."""
    results = content.results
    by_baseline: dict[tuple[str, str], list[Contrast]] = defaultdict(list)
    for contrast in content.contrasts:
        by_baseline[contrast.baseline].append(contrast)
    groups = [group for group in by_baseline.values() if any(c.interval for c in group[:MAX_LINES])]
    panels = []
    for group in groups[:MAX_PANELS]:
        row, column = group[0].baseline
        across = group[0].row == row  # the baseline is a column
        lines = [_line(results.columns[c.column].heading if across else c.row, c) for c in group[:MAX_LINES]]
        panels.append(Panel(row if across else contrast_heading(results, column), lines))
    return panels, len(groups) <= MAX_PANELS and max(map(len, by_baseline.values())) <= MAX_LINES


def _line(label: str, contrast: Contrast) -> Line:
    if not (contrast.effect and contrast.interval):
        return Line(label, contrast.obstacle)
    mean, (low, high) = contrast.effect.mean, contrast.interval
    return Line(label, with_interval(mean, low, high), (low, mean, high))


@dataclass(frozen=True)
class Section:
    content: Content
    folder: Path  # of its files
    files: list[str]  # relative to the page
    pictures: list[Picture]
    command: str
    is_study: bool

    @property
    def anchor(self) -> str:
        manifest = self.content.results.manifest
        return "-".join(f"{manifest.name} {manifest.budget}".split())

    def image(self, picture: Picture) -> tuple[str, int]:
        """The file as a data address, and its width on the page."""
        path = self.folder / picture.file
        with Image.open(path) as image:
            width = round(PAGE_PIXELS * image.width)
        return f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}", width


def page(sections: Sequence[Section], problems: Sequence[str]) -> str:
    environment = Environment(
        loader=PackageLoader("ebmlab.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    tally = Counter(judged.verdict.verdict for section in sections for judged in section.content.verdicts)
    template = environment.get_template("page.html")
    return template.render(
        sections=sections,
        problems=problems,
        tally=tally,
        claim_panels=claim_panels,
        contrast_panels=contrast_panels,
        most=(MAX_PANELS, MAX_LINES),
        zip=zip,
        unbroken=_unbroken,
    )


def _unbroken(cell: str) -> Markup:
    return Markup(_ONE_PIECE.sub(lambda found: f"<span>{found[0]}</span>", str(escape(cell))))
