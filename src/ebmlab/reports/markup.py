"""Tables as Markdown and terminal output. Whatever a user named stays text in each."""

import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from ebmlab.reports.tables import Table

MOST_PRINTED_ROWS, MOST_PRINTED_COLUMNS = 60, 16
# An underscore inside a word is safe, and escaping it would clutter every config key.
_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?=[ #-]|$)|#$")
_LIST_NUMBER = re.compile(r"^(\d+)([.)] )")


def print_report(console: Console, title: str, tables: Sequence[Table], notes: Sequence[str]) -> None:
    console.print(f"\n{title}", style="bold")
    for table in tables:
        if table.title:
            console.print(table.title)
        columns = (Column(Text(name), overflow="fold") for name in table.header[:MOST_PRINTED_COLUMNS])
        shown = RichTable(*columns, box=box.SQUARE, show_lines=True)
        for row in table.rows[:MOST_PRINTED_ROWS]:
            shown.add_row(*map(Text, row[:MOST_PRINTED_COLUMNS]))
        console.print(shown)
        if len(table.rows) > MOST_PRINTED_ROWS or len(table.header) > MOST_PRINTED_COLUMNS:
            console.print(
                f"The files have all {len(table.rows):,} rows and {len(table.header) - 1:,} columns."
            )
    for note in notes:
        console.print(f"- {note}")


def markdown(title: str, tables: Sequence[Table], notes: Sequence[str], figures: Sequence[str]) -> str:
    blocks = [f"# {_text(title)}"]
    for table in tables:
        blocks += [f"## {_text(table.title)}"] * bool(table.title)
        lines = [f"| {' | '.join(map(_text, row))} |" for row in (table.header, *table.rows)]
        blocks.append("\n".join([lines[0], "|---" * len(table.header) + "|", *lines[1:]]))
    blocks.append("\n".join("- " + _LIST_NUMBER.sub(r"\1\\\2", _text(note.strip())) for note in notes))
    blocks += [f"![{_text(name)}](<{name}>)" for name in figures]
    return "\n\n".join(blocks) + "\n"


def _text(text: str) -> str:
    return "<br>".join([_SPECIAL.sub(lambda found: "\\" + found[0], line) for line in text.splitlines()])
