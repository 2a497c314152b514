"""Tables as Markdown, LaTeX and terminal output. Whatever a user named stays text in each."""

import re
import textwrap
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from ebmlab.reports.tables import Table

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"±": r"$\pm$", "×": r"$\times$", "†": r"$\dagger$", "“": "``", "”": "''"}
    | {"α": r"$\alpha$", "β": r"$\beta$", "ϑ": r"$\vartheta$", "τ": r"$\tau$", "λ": r"$\lambda$"}
    | {"Ω": r"$\Omega$", "Φ": r"$\Phi$"}
)


def print_report(console: Console, title: str, tables: Sequence[Table], notes: Sequence[str]) -> None:
    console.print(f"\n{title}", style="bold")
    for table in tables:
        columns = (Column(Text(name), overflow="fold") for name in table.header)
        shown = RichTable(*columns, box=box.SQUARE, show_lines=True)
        for row in table.rows:
            shown.add_row(*map(Text, row))
        console.print(shown)
    for note in notes:
        console.print(f"- {note}")


def markdown(title: str, tables: Sequence[Table], notes: Sequence[str], figures: Sequence[str]) -> str:
    blocks = [f"# {_markdown_text(title)}"]
    for table in tables:
        rows = [map(_markdown_text, row) for row in (table.header, *table.rows)]
        lines = [f"| {' | '.join(row)} |" for row in rows]
        blocks.append("\n".join([lines[0], "|---" * len(table.header) + "|", *lines[1:]]))
    blocks.append("\n".join(f"- {_markdown_text(note)}" for note in notes))
    blocks += [f"![{_markdown_text(name)}](<{name}>)" for name in figures]
    return "\n\n".join(blocks) + "\n"


def latex(title: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    lines = ["% Needs booktabs and graphicx.", r"\begin{table}", rf"\caption{{{_latex_text(title)}}}"]
    for table in tables:
        header, *rows = (" & ".join(map(_latex_cell, row)) + r" \\" for row in (table.header, *table.rows))
        lines += [rf"\resizebox{{\linewidth}}{{!}}{{\begin{{tabular}}{{{'l' * len(table.header)}}}"]
        lines += [r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}}\par\medskip"]
    lines += [rf"{{\footnotesize {_latex_text(note)}\par}}" for note in notes]
    return "\n".join([*lines, r"\end{table}", ""])


def _markdown_text(text: str) -> str:
    # An underscore inside a word is safe, and escaping it would clutter every config key.
    special = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?=[ #])"
    return "<br>".join(re.sub(special, r"\\\g<0>", line) for line in text.splitlines())


def _latex_text(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX)


def _latex_cell(text: str) -> str:
    lines = [_latex_text(part) for line in text.splitlines() for part in textwrap.wrap(line, 45)]
    stacked = r" \\ ".join(lines)
    return rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{stacked}\end{{tabular}}" if len(lines) > 1 else stacked
