"""A whole report as LaTeX floats, and text as LaTeX."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TypeVar

from ebmlab.reports.tables import ReportTable

_T = TypeVar("_T")
# In characters and lines. What is still too wide for the line is scaled down.
CELL_WIDTH, BLOCK_WIDTH, NOTE_WIDTH, PAGE_LINES = 32, 118, 80, 44
FLOATS_AT_ONCE = 10  # LaTeX can hold back only so many
PREAMBLE = (
    "% Needs booktabs and graphicx. Scripts other than Latin and Greek need XeLaTeX or LuaLaTeX, and a font."
)


def _greek() -> Iterator[tuple[str, str]]:
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ":
        name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
        yield letter, name.lower() if letter.islower() else name.capitalize()


_SYMBOLS = dict(_greek()) | {
    "ϑ": "vartheta",
    "±": "pm",
    "×": "times",
    "†": "dagger",
    "∞": "infty",
    "∇": "nabla",
}
_SYMBOLS |= {"≤": "leq", "≥": "geq", "≈": "approx", "≠": "neq", "→": "to", "‖": "|", "√": "surd", "∈": "in"}
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\`{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"“": "``", "”": "''", '"': r'\texttt{"}', "−": "$-$"}
    | {symbol: f"$\\{name}$" for symbol, name in _SYMBOLS.items()}
)


def latex(title: str, tables: Sequence[ReportTable], notes: Sequence[str]) -> str:
    blocks = [block for table in tables for block in _table_blocks(table)]
    for note in notes:
        for lines in _packed(((1, line) for line in textwrap.wrap(note, NOTE_WIDTH)), PAGE_LINES):
            # A long word, such as a run's folder, may break anywhere.
            pieces = re.split(r"(\S{25})(?=\S)", " ".join(lines))
            text = "".join(escaped(piece) + r"\allowbreak{}" * (i % 2) for i, piece in enumerate(pieces))
            blocks.append((len(lines), rf"{{\raggedright {text}\par}}"))
    parts = [PREAMBLE]
    for i, page in enumerate(_packed(blocks, PAGE_LINES)):
        caption = escaped(" ".join(title.split())) + ", continued" * bool(i)
        parts += [r"\clearpage"] * (i > 0 and i % FLOATS_AT_ONCE == 0)
        parts += [r"\begin{table}[htbp]", rf"\caption{{{caption}}}", r"\footnotesize", *page, r"\end{table}"]
    return "\n".join([*parts, ""])


def _table_blocks(table: ReportTable) -> Iterator[tuple[int, str]]:
    """Each block with its height in lines. All repeat the header and the first column."""
    header, *rows = ([_wrapped(cell) for cell in row] for row in (table.header, *table.rows))
    widths = [
        max(len(line) for cell in column for line in cell) + 3 for column in zip(header, *rows, strict=True)
    ]
    title = [rf"{{\raggedright {escaped(' '.join(table.title.split()))}\par}}\smallskip"] * bool(table.title)
    around = max(map(len, header)) + 2 + 2 * len(title)
    for chosen in _packed(((width, i) for i, width in enumerate(widths) if i), BLOCK_WIDTH - widths[0]):
        top, *lines = (_line([row[i] for i in (0, *chosen)]) for row in (header, *rows))
        for part in _packed(((line[0], line) for line in lines), PAGE_LINES - around):
            heights, body = zip(*part, strict=True)
            fitted = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
            opening = rf"{fitted}{{\begin{{tabular}}{{{'l' * (1 + len(chosen))}}}"
            block = [*title, opening, r"\toprule", top[1], r"\midrule", *body, r"\bottomrule"]
            yield sum(heights) + around, "\n".join([*block, r"\end{tabular}}\par\medskip"])


def _line(cells: list[list[str]]) -> tuple[int, str]:
    return max(map(len, cells)), " & ".join(map(_stacked, cells)) + r" \\"


def _wrapped(cell: str) -> list[str]:
    parts = (
        textwrap.wrap(line, CELL_WIDTH) if len(line) > CELL_WIDTH else [line] for line in cell.splitlines()
    )
    return [line for lines in parts for line in lines] or [""]


def _stacked(lines: list[str]) -> str:
    text = r" \\ ".join(map(escaped, lines))
    return rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{text}\end{{tabular}}" if len(lines) > 1 else text


@lru_cache(maxsize=1024)
def escaped(text: str) -> str:
    return text.translate(_ESCAPES).replace("--", "-{}-{}")


def _packed(items: Iterable[tuple[int, _T]], room: int) -> Iterator[list[_T]]:
    """Consecutive items, in groups whose sizes add up to no more than `room`."""
    group: list[_T] = []
    used = 0
    for size, item in items:
        if group and used + size > room:
            yield group
            group, used = [], 0
        group.append(item)
        used += size
    if group:
        yield group
