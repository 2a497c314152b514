"""Write a whole report as LaTeX floats, and escape text for LaTeX."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TypeVar

from ebmlab.reports.tables import ReportTable

_T = TypeVar("_T")
Block = tuple[int, str]  # a height in lines, and LaTeX

# Widths are in characters. A table that is still too wide for the line is scaled down.
CELL_WIDTH = 32
BLOCK_WIDTH = 118
NOTE_WIDTH = 80
COLUMN_GAP = 3
PAGE_LINES = 44
FLOATS_AT_ONCE = 10  # LaTeX can hold back only so many floats.
PREAMBLE = (
    "% Needs booktabs and graphicx. Scripts other than Latin and Greek need XeLaTeX or LuaLaTeX, and a font."
)
_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
_LONG_WORD_PART = re.compile(r"(\S{25})(?=\S)")


def _greek_command(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return name.lower() if letter.islower() else name.capitalize()


_MATH_COMMANDS = {letter: _greek_command(letter) for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"} | {
    "ϑ": "vartheta",
    "±": "pm",
    "×": "times",
    "†": "dagger",
    "∞": "infty",
    "∇": "nabla",
    "≤": "leq",
    "≥": "geq",
    "≈": "approx",
    "≠": "neq",
    "→": "to",
    "‖": "|",
    "√": "surd",
    "∈": "in",
}
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\`{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"“": "``", "”": "''", '"': r'\texttt{"}', "−": "$-$"}
    | {symbol: f"$\\{command}$" for symbol, command in _MATH_COMMANDS.items()}
)


def latex(title: str, tables: Sequence[ReportTable], notes: Sequence[str]) -> str:
    """Lay out a report as floats, each of which fits on one page."""
    blocks = [block for table in tables for block in _table_blocks(table)]
    blocks += [block for note in notes for block in _note_blocks(note)]
    caption = escaped(" ".join(title.split()))
    lines = [PREAMBLE]
    for number, page in enumerate(_packed(blocks, PAGE_LINES)):
        if number and number % FLOATS_AT_ONCE == 0:
            lines.append(r"\clearpage")
        text = f"{caption}, continued" if number else caption
        lines += [r"\begin{table}[htbp]", rf"\caption{{{text}}}", r"\footnotesize", *page, r"\end{table}"]
    return "\n".join([*lines, ""])


@lru_cache(maxsize=1024)
def escaped(text: str) -> str:
    """Return LaTeX that prints the text as it is."""
    return text.translate(_ESCAPES).replace("--", "-{}-{}")


def stacked(lines: Sequence[str], alignment: str = "l", anchor: str = "t") -> str:
    """Put lines of LaTeX into one cell. Its top ("t") or bottom ("b") line is level with the row."""
    text = r" \\ ".join(lines)
    if len(lines) < 2:
        return text
    return rf"\begin{{tabular}}[{anchor}]{{@{{}}{alignment}@{{}}}}{text}\end{{tabular}}"


def _note_blocks(note: str) -> Iterator[Block]:
    for lines in _packed(((1, line) for line in textwrap.wrap(note, NOTE_WIDTH)), PAGE_LINES):
        # A long word, such as a run's folder, may break after each part. The split puts those at odd places.
        pieces = [escaped(piece) for piece in _LONG_WORD_PART.split(" ".join(lines))]
        pieces[1::2] = [piece + r"\allowbreak{}" for piece in pieces[1::2]]
        yield len(lines), rf"{{\raggedright {''.join(pieces)}\par}}"


def _table_blocks(table: ReportTable) -> Iterator[Block]:
    """Cut a table into blocks that fit on a page. Each repeats the title, the header and the first column."""
    header = [_wrapped(cell) for cell in table.header]
    rows = [[_wrapped(cell) for cell in row] for row in table.rows]
    widths = [
        max(len(line) for cell in column for line in cell) + COLUMN_GAP
        for column in zip(header, *rows, strict=True)
    ]
    title = []
    if table.title:
        title.append(rf"{{\raggedright {escaped(' '.join(table.title.split()))}\par}}\smallskip")
    frame_height = max(map(len, header)) + 2 + 2 * len(title)  # The rules take two lines, as does a title.
    other_columns = ((widths[position], position) for position in range(1, len(widths)))
    for group in _packed(other_columns, BLOCK_WIDTH - widths[0]):
        shown = [0, *group]
        _, top = _row([header[position] for position in shown])
        body = [_row([row[position] for position in shown]) for row in rows]
        for part in _packed(((height, (height, text)) for height, text in body), PAGE_LINES - frame_height):
            lines = [*title, rf"{_SHRINK_TO_FIT}{{\begin{{tabular}}{{{'l' * len(shown)}}}"]
            lines += [r"\toprule", top, r"\midrule", *(text for _, text in part), r"\bottomrule"]
            lines.append(r"\end{tabular}}\par\medskip")
            yield frame_height + sum(height for height, _ in part), "\n".join(lines)


def _row(cells: list[list[str]]) -> Block:
    texts = (stacked([escaped(line) for line in cell]) for cell in cells)
    return max(map(len, cells)), " & ".join(texts) + r" \\"


def _wrapped(cell: str) -> list[str]:
    lines = []
    for line in cell.splitlines():
        lines += textwrap.wrap(line, CELL_WIDTH) if len(line) > CELL_WIDTH else [line]
    return lines or [""]


def _packed(items: Iterable[tuple[int, _T]], room: int) -> Iterator[list[_T]]:
    """Group consecutive (size, item) pairs, so that the sizes in a group add up to at most `room`."""
    group: list[_T] = []
    used = 0
    for size, item in items:
        if group and used + size > room:
            yield group
            group = []
            used = 0
        group.append(item)
        used += size
    if group:
        yield group
