"""Gather a report's text files, and write its Markdown. Whatever a user named stays text in every format."""

import re
from collections.abc import Iterable, Mapping, Sequence

from ebmlab.reports.csv_files import cells_csv, contrasts_csv, seeds_csv, verdicts_csv
from ebmlab.reports.latex import latex
from ebmlab.reports.tables import Content, ReportTable
from ebmlab.reports.tabular import tabulars
from ebmlab.reports.terminal import print_report

__all__ = ["files", "markdown", "markdown_table", "print_report"]

_SPECIAL = re.compile(
    r"[\\`*\[\]<>|&~$]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # An underscore inside a word is safe, so config keys stay readable.
    r"|^[#+-](?=[ #-]|$)|#$"  # These would start a heading, a list or a rule, or end a heading.
)
_LIST_NUMBER = re.compile(r"^(\d+)([.)] )")


def files(content: Content, figures: Mapping[str, str]) -> dict[str, str]:
    """Return the name and content of each text file. `figures` maps each image file to its caption."""
    results = content.results
    by_ending = {
        ".md": markdown(content.title, content.tables, content.notes, figures),
        ".tex": latex(content.title, content.tables, content.notes),
        **tabulars(content),
        ".csv": cells_csv(results),
        "-seeds.csv": seeds_csv(results),
    }
    if content.verdicts:
        by_ending["-verdicts.csv"] = verdicts_csv(results, content.verdicts)
    if content.contrasts:
        by_ending["-contrasts.csv"] = contrasts_csv(results, content.contrasts)
    return {results.manifest.name + ending: text for ending, text in by_ending.items()}


def markdown(
    title: str, tables: Sequence[ReportTable], notes: Sequence[str], figures: Mapping[str, str]
) -> str:
    """Lay out a report as GitHub's Markdown."""
    blocks = [f"# {_escaped(title)}"]
    for table in tables:
        if table.title:
            blocks.append(f"## {_escaped(table.title)}")
        blocks.append(
            markdown_table(list(map(_escaped, table.header)), [map(_escaped, r) for r in table.rows])
        )
    # A note that starts with "1. " would otherwise become a numbered list.
    items = ("- " + _LIST_NUMBER.sub(r"\1\\\2", _escaped(note.strip())) for note in notes)
    blocks.append("\n".join(items))
    for name, caption in figures.items():
        blocks.append(f"![{_escaped(name)}](<{name}>)")
        blocks.append(f"*{_escaped(' '.join(caption.split()))}*")
    return "\n\n".join(blocks) + "\n"


def markdown_table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    """Lay out cells that are already Markdown as a table."""
    top, *body = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([top, "|---" * len(header) + "|", *body])


def _escaped(text: str) -> str:
    return "<br>".join(_SPECIAL.sub(r"\\\g<0>", line) for line in text.splitlines())
