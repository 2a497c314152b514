"""All reports as one HTML page that needs no other file, no network and no script."""

import base64
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from PIL import Image

from ebmlab.reports import plots
from ebmlab.reports.content import Content
from ebmlab.reports.pictures import Picture

PAGE_PIXELS = 0.8  # for each pixel of a figure, so that its text is about as large as the page's
_ONE_PIECE = re.compile(r"(paper: )?\S+ ± \S+|\[\S+ \S+\]|\S+e-\d+")  # a cell may wrap, but not inside these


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
    tally = Counter(verdict.word for section in sections for _, verdict in section.content.verdicts)
    template = environment.get_template("page.html")
    return template.render(
        sections=sections, problems=problems, tally=tally, plots=plots, zip=zip, unbroken=_unbroken
    )


def _unbroken(cell: str) -> Markup:
    return Markup(_ONE_PIECE.sub(lambda found: f"<span>{found[0]}</span>", str(escape(cell))))
