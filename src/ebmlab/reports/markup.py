"""Tables as Markdown and terminal output. Whatever a user named stays text in each."""

import re
from collections.abc import Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from ebmlab.reports.tables import Table, packed

MOST_ROWS, MOST_COLUMNS = 40, 30  # in the terminal
# An underscore inside a word is safe, and escaping it would clutter every config key.
_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?=[ #-]|$)|#$")
_LIST_NUMBER = re.compile(r"^(\d+)([.)] )")


def print_report(console: Console, title: str, tables: Sequence[Table], notes: Sequence[str]) -> None:
    console.print(f"\n{title}", style="bold")
    for table in tables:
        if table.title:
            console.print(table.title)
        _print_table(console, table)
    for note in notes:
        console.print(f"- {note}")


def _print_table(console: Console, table: Table) -> None:
    """In as many blocks of columns as it takes not to break words."""
    header, *rows = (row[: 1 + MOST_COLUMNS] for row in (table.header, *table.rows[:MOST_ROWS]))
    texts = ["\n".join(column) for column in zip(header, *rows, strict=True)]
    least = [min(max(map(cell_len, text.split()), default=1), console.width // 3) for text in texts]
    wanted = [max(map(cell_len, text.splitlines()), default=1) for text in texts]
    room = console.width - 1  # each column also takes a rule and two spaces
    for chosen in packed(((width + 3, i) for i, width in enumerate(least) if i), room - least[0] - 3):
        widths = {i: least[i] for i in (0, *chosen)}
        for done, i in enumerate(sorted(widths, key=lambda i: wanted[i] - least[i])):
            spare = room - sum(widths.values()) - 3 * len(widths)
            widths[i] += max(0, min(wanted[i] - least[i], spare // (len(widths) - done)))
        columns = (Column(Text(header[i]), overflow="fold", width=width) for i, width in widths.items())
        shown = RichTable(*columns, box=box.SQUARE, show_lines=True)
        for row in rows:
            shown.add_row(*(Text(row[i]) for i in widths))
        console.print(shown)
    if len(rows) < len(table.rows) or len(header) < len(table.header):
        console.print(f"The files have all {len(table.rows):,} rows and {len(table.header) - 1:,} columns.")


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
