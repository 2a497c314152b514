"""Print a report in the terminal: one table that fits, the verdicts, and a few notes."""

import re
import textwrap
from dataclasses import dataclass, replace
from enum import IntEnum

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ebmlab.reports.tables import Content, contrast_cell

WIDTH = 100
MAX_ROWS = 40
NAME_WIDTH = 26  # A row's name wraps after this many characters.
LINE_WIDTH = 28  # A line in a cell wraps after this many.
NOTE_LENGTH = 400  # A longer note is cut.
GAP = 2  # the spaces between two columns
# A cell may break at these spaces.
_LINE_BREAK = re.compile(r" (?=±(?! \S+\)e)|\(n=|\[|diverged|collapsed|failed)|(?<=rest:) ")


class _Rank(IntEnum):
    """Columns of a lower rank get their room first."""

    COMPARED = 0  # A claim or a contrast is about the column.
    CONTRAST = 1
    SCORE = 2
    DIAGNOSTIC = 3
    EMPTY = 4


@dataclass(frozen=True)
class _Column:
    heading: str
    cells: list[str]
    rank: _Rank = _Rank.COMPARED


def print_report(console: Console, content: Content) -> None:
    """Print the table, each verdict as a sentence, and a few notes. The page has the rest."""
    width = min(WIDTH, console.width)
    console.print(f"\n{content.title}", style="bold", width=width)
    left_out = _print_table(console, content, width)
    for judged in content.verdicts[:MAX_ROWS]:
        console.print(f"\n{content.sentence(judged)}", width=width)
    console.print()
    for note in content.brief_notes():
        console.print(f"- {textwrap.shorten(note, NOTE_LENGTH)}", style="dim", width=width)
    if len(content.verdicts) > MAX_ROWS:
        left_out.append(f"all {len(content.verdicts):,} verdicts")
    if left_out:
        console.print(f"Only on the page: {textwrap.shorten('; '.join(left_out), NOTE_LENGTH)}.", width=width)
    if command := content.results.manifest.best:
        console.print(f"\nThis scores the best settings on test data:\n{command}", soft_wrap=True)


def _print_table(console: Console, content: Content, width: int) -> list[str]:
    """Print as many columns as fit, the most important first. Return the names of what was left out."""
    all_rows = content.results_table.rows
    row_names = [row[0] for row in all_rows[:MAX_ROWS]]
    columns, left_out = _columns(content, row_names)
    names_width = min(_longest_line(row_names), NAME_WIDTH, width // 3)
    room = width - names_width

    # Cells take more lines only if that makes room for more than diagnostics.
    broken = [replace(c, cells=[_LINE_BREAK.sub("\n", cell) for cell in c.cells]) for c in columns]
    if _scores_that_fit(broken, room) > _scores_that_fit(columns, room):
        columns = broken
    widths = _fitting_widths(columns, room)
    shown = [(_Column("", row_names), names_width)]
    shown += [(columns[position], widths[position]) for position in sorted(widths)]
    console.print(_rich_table(shown, width), width=width)

    left_out += [column.heading for position, column in enumerate(columns) if position not in widths]
    if len(all_rows) > MAX_ROWS:
        left_out.insert(0, f"all {len(all_rows):,} rows")
    return list(dict.fromkeys(left_out))


def _columns(content: Content, row_names: list[str]) -> tuple[list[_Column], list[str]]:
    """Return the results' columns, each followed by its contrasts, and the names of what is left out."""
    results = content.results
    study = results.study
    baseline = study.contrasts.row if study.contrasts else None
    left_out = []
    contrasts = {}
    if baseline:
        contrasts = {(c.row, c.column): contrast_cell(c, results.usual_seeds) for c in content.contrasts}
    elif content.contrasts:
        left_out.append("the contrasts")
    contrasted = {column for _, column in contrasts}
    compared = contrasted | {claim.column for claim in study.claims}

    columns = []
    for position, column in enumerate(study.columns, 1):
        if column.page_only and not all(other.page_only for other in study.columns):
            left_out.append(column.heading)
            continue
        has_direction = bool(results.direction(column.name))
        if not any(results.cells[row, column.name] for row in row_names):
            rank = _Rank.EMPTY
        elif column.name in compared:
            rank = _Rank.COMPARED
        else:
            rank = _Rank.SCORE if has_direction or not compared else _Rank.DIAGNOSTIC
        cells = [row[position] for row in content.results_table.rows[: len(row_names)]]
        columns.append(_Column(content.results_table.header[position], cells, rank))
        if column.name in contrasted:
            heading = f"Gain over {baseline}" if has_direction else f"Difference from {baseline}"
            cells = [contrasts.get((row, column.name), "") for row in row_names]
            columns.append(_Column(heading, cells, max(rank, _Rank.CONTRAST)))
    return columns, left_out


def _scores_that_fit(columns: list[_Column], room: int) -> int:
    return sum(columns[position].rank < _Rank.DIAGNOSTIC for position in _fitting_widths(columns, room))


def _fitting_widths(columns: list[_Column], room: int) -> dict[int, int]:
    """Map each column that fits to the least width that keeps its lines and its heading's words whole."""
    widths: dict[int, int] = {}
    for position, column in sorted(enumerate(columns), key=lambda item: item[1].rank):
        least = min(LINE_WIDTH, _longest_line([*column.heading.split(), *column.cells]))
        if widths and least + GAP > room:
            break
        widths[position] = least
        room -= least + GAP
    return widths


def _rich_table(shown: list[tuple[_Column, int]], width: int) -> Table:
    """Build the table from columns and their least widths. Spare room goes to them from left to right."""
    spare = width - sum(least for _, least in shown) - GAP * (len(shown) - 1)
    table = Table(box=box.HORIZONTALS, padding=(0, GAP - 1, 0, 0), pad_edge=False, show_edge=False)
    has_tall_rows = False
    for column, least in shown:
        extra = max(0, min(spare, _longest_line([column.heading, *column.cells]) - least))
        spare -= extra
        table.add_column(Text(column.heading), overflow="fold", width=least + extra)
        if _longest_line(column.cells) > least + extra or any("\n" in cell for cell in column.cells):
            has_tall_rows = True
    for row in zip(*(column.cells for column, _ in shown), strict=True):
        table.add_row(*map(Text, row), end_section=has_tall_rows)
    return table


def _longest_line(cells: list[str]) -> int:
    return max([1, *(cell_len(line) for cell in cells for line in cell.splitlines())])
