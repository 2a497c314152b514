"""Render all reports as one HTML page, which needs no other file, no network and no script."""

import base64
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from PIL import Image

from ebmlab.reports import effects
from ebmlab.reports.figures import Picture
from ebmlab.reports.sweep_choice import Choice
from ebmlab.reports.tables import Content

_ONE_PIECE = re.compile(r"(paper: )?\S+ ± \S+|\[\S+ \S+\]|\S+e-\d+")  # A cell may wrap, but not inside these.


@dataclass(frozen=True)
class Section:
    """A section is the part of the page that shows one study or sweep.

    Attributes:
        content: Its tables and notes.
        folder: Where its files are.
        files: The paths of its other files, relative to the page.
        pictures: Its figures.
        command: The command that makes it.
        is_study: Whether it is a study and not a sweep.
        choice: The best setting, if it is a sweep on validation data.
    """

    content: Content
    folder: Path
    files: list[str]
    pictures: list[Picture]
    command: str
    is_study: bool
    choice: Choice | None = None

    @property
    def anchor(self) -> str:
        manifest = self.content.results.manifest
        return "-".join(f"{manifest.name} {manifest.budget}".split())

    @property
    def notes(self) -> list[str]:
        """Return the notes, without the legend and those on the best setting, which stand under the table."""
        shown = [self.content.legend, self.content.results.manifest.best]
        if self.choice:
            shown.append(self.choice.summary)
        return [note for note in self.content.notes if not any(text and text in note for text in shown)]

    @property
    def tally(self) -> list[tuple[str, int]]:
        """Count the claims with each verdict, the most common first."""
        return Counter(
            effects.verdict_label(judged.verdict) for judged in self.content.verdicts
        ).most_common()

    def image(self, picture: Picture) -> tuple[str, int]:
        """Return the picture as a data URL, and its width in pixels."""
        path = self.folder / picture.file
        with Image.open(path) as image:
            width = image.width
        return f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}", width


def page(sections: Sequence[Section], problems: Sequence[str]) -> str:
    """Return the page's HTML. The `problems` are listed at its top."""
    environment = Environment(
        loader=PackageLoader("ebmlab.reports", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        sections=sections,
        problems=problems,
        effects=effects,
        zip=zip,
        unbroken=_unbroken,
    )


def _unbroken(cell: str) -> Markup:
    """Escape a cell's text, and wrap each number with its error in a span that does not break."""
    return Markup(_ONE_PIECE.sub(lambda found: f"<span>{found[0]}</span>", str(escape(cell))))
