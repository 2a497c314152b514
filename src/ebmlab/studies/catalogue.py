"""List studies by group, each with the question that it asks.

`make help` runs this module before anything is installed, so it imports only the standard library.
"""

from __future__ import annotations

import re
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

Group = Literal["papers", "controls", "beyond"]
HEADINGS = {
    "papers": "The papers' tables",
    "controls": "Controls",
    "beyond": "Beyond the papers",
    "": "Other studies",
    "yours": "Your studies",
}
FIRST = ("table1", "figure2", "table2", "bounds", "gfy")  # This is the order of the papers' experiments.
MIN_QUESTION_WIDTH = 30


class Entry(NamedTuple):
    """An entry names a study, with its key in `HEADINGS` and its question. Either may be empty."""

    name: str
    group: str
    question: str


def shipped_studies(folder: Path) -> list[Entry]:
    """Read the studies that come with ebmlab, whose `group` and `question` each take one plain line."""
    entries = []
    for path in folder.glob("[!.]*.yaml"):
        fields = dict(re.findall(r'(?m)^(group|question): "?(.*?)"?$', path.read_text("utf-8")))
        entries.append(Entry(path.stem, fields.get("group", ""), fields.get("question", "")))
    return sorted(entries, key=lambda entry: study_order(entry.name))


def study_order(name: str) -> tuple[int, str]:
    """Sort the studies of the papers' experiments first, and the others by name."""
    position = next((index for index, start in enumerate(FIRST) if name.startswith(start)), len(FIRST))
    return position, name


def catalogue_lines(entries: Sequence[Entry], width: int) -> Iterator[str]:
    """Yield each group's heading, its studies and an empty line. Questions wrap at `width`."""
    name_width = max((len(entry.name) for entry in entries), default=0)
    indent = " " * (name_width + 4)
    for group, heading in HEADINGS.items():
        members = [entry for entry in entries if entry.group == group]
        if not members:
            continue
        yield heading
        for entry in members:
            lines = textwrap.wrap(entry.question, max(width - len(indent), MIN_QUESTION_WIDTH)) or [""]
            yield f"  {entry.name.ljust(name_width)}  {lines[0]}".rstrip()
            yield from (indent + line for line in lines[1:])
        yield ""


if __name__ == "__main__":
    studies = shipped_studies(Path(sys.argv[1]))
    print("\n".join(catalogue_lines(studies, shutil.get_terminal_size((110, 24)).columns)))
