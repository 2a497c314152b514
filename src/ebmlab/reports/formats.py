"""A report in the terminal, Markdown, LaTeX and CSV. Whatever a user named stays text in each."""

import csv
import io
import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from ebmlab.manifests import Claim
from ebmlab.reports.results import Contrast, Results, Verdict
from ebmlab.reports.statistics import Effect, mean_and_sem
from ebmlab.reports.tables import Content, Table, packed

MOST_ROWS, MOST_COLUMNS = 40, 30  # in the terminal
# An underscore inside a word is safe, and escaping it would clutter every config key.
_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?=[ #-]|$)|#$")
_LIST_NUMBER = re.compile(r"^(\d+)([.)] )")
# In characters and lines. What is still too wide for the line is scaled down.
CELL_WIDTH, BLOCK_WIDTH, NOTE_WIDTH, PAGE_LINES = 32, 118, 80, 44
FLOATS_AT_ONCE = 10  # LaTeX can hold back only so many
PREAMBLE = (
    "% Needs booktabs and graphicx. Scripts other than Latin and Greek need XeLaTeX or LuaLaTeX, and a font."
)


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
    blocks = [f"# {_markdown_text(title)}"]
    for table in tables:
        blocks += [f"## {_markdown_text(table.title)}"] * bool(table.title)
        lines = [f"| {' | '.join(map(_markdown_text, row))} |" for row in (table.header, *table.rows)]
        blocks.append("\n".join([lines[0], "|---" * len(table.header) + "|", *lines[1:]]))
    blocks.append(
        "\n".join("- " + _LIST_NUMBER.sub(r"\1\\\2", _markdown_text(note.strip())) for note in notes)
    )
    blocks += [f"![{_markdown_text(name)}](<{name}>)" for name in figures]
    return "\n\n".join(blocks) + "\n"


def _markdown_text(text: str) -> str:
    return "<br>".join([_SPECIAL.sub(lambda found: "\\" + found[0], line) for line in text.splitlines()])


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


def latex(title: str, tables: Sequence[Table], notes: Sequence[str]) -> str:
    blocks = [block for table in tables for block in _table_blocks(table)]
    for note in notes:
        for lines in packed(((1, line) for line in textwrap.wrap(note, NOTE_WIDTH)), PAGE_LINES):
            # A long word, such as a run's folder, may break anywhere.
            pieces = re.split(r"(\S{25})(?=\S)", " ".join(lines))
            text = "".join(_latex_text(piece) + r"\allowbreak{}" * (i % 2) for i, piece in enumerate(pieces))
            blocks.append((len(lines), rf"{{\raggedright {text}\par}}"))
    parts = [PREAMBLE]
    for i, page in enumerate(packed(blocks, PAGE_LINES)):
        caption = _latex_text(" ".join(title.split())) + ", continued" * bool(i)
        parts += [r"\clearpage"] * (i > 0 and i % FLOATS_AT_ONCE == 0)
        parts += [r"\begin{table}[htbp]", rf"\caption{{{caption}}}", r"\footnotesize", *page, r"\end{table}"]
    return "\n".join([*parts, ""])


def _table_blocks(table: Table) -> Iterator[tuple[int, str]]:
    """Each block with its height in lines. All repeat the header and the first column."""
    header, *rows = ([_wrapped(cell) for cell in row] for row in (table.header, *table.rows))
    widths = [
        max(len(line) for cell in column for line in cell) + 3 for column in zip(header, *rows, strict=True)
    ]
    title = [rf"{{\raggedright {_latex_text(' '.join(table.title.split()))}\par}}\smallskip"] * bool(
        table.title
    )
    around = max(map(len, header)) + 2 + 2 * len(title)
    for chosen in packed(((width, i) for i, width in enumerate(widths) if i), BLOCK_WIDTH - widths[0]):
        top, *lines = (_line([row[i] for i in (0, *chosen)]) for row in (header, *rows))
        for part in packed(((line[0], line) for line in lines), PAGE_LINES - around):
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
    text = r" \\ ".join(map(_latex_text, lines))
    return rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{text}\end{{tabular}}" if len(lines) > 1 else text


@lru_cache(maxsize=1024)
def _latex_text(text: str) -> str:
    return text.translate(_ESCAPES).replace("--", "-{}-{}")


def summary_csv(results: Results) -> str:
    """One line for each cell."""
    lines = []
    for (row, column), runs in results.cells.items():
        values = results.values(row, column)
        mean, sem, *_ = (*(mean_and_sem(values) if values else ()), None, None)
        paper, paper_sem, *_ = (*results.study.published.figure(row, column), None, None)
        lacking = [run.status for run in runs if run.value is None]
        counts = {name: lacking.count(name) for name in ("diverged", "failed", "unfinished")}
        lines.append(
            {"row": row, "column": column, "metric": results.columns[column].metric}
            | {"mean": mean, "sem": sem, "n": len(values), **counts, "paper": paper, "paper_sem": paper_sem}
            | ({"below_floor": results.below_floor(row, column)} if results.study.floor else {})
            | {
                "budget": results.manifest.budget,
                "data": next((r.record.data["name"] for r in runs if r.record), ""),
                "excluded": lacking.count("excluded"),
            }
        )
    return _csv(lines)


def seeds_csv(results: Results) -> str:
    """One line for each run, with all its metrics."""
    lines: dict[tuple[str, str, str], dict[str, Any]] = {}
    own_runs = {name for name, c in results.columns.items() if c.overrides or c.gradient_ratio is not None}
    own_runs |= {name for row in results.study.rows for name in row.by_column}
    for (row, column), runs in results.cells.items():
        for run in runs:
            reference, record = run.reference, run.record
            if (key := (row, reference.folder, reference.evaluation)) in lines:
                continue
            line: dict[str, Any] = {"row": row, "column": column if column in own_runs else ""}
            line |= {"seed": reference.seed, "status": run.status, "budget": results.manifest.budget}
            if record:
                line |= {"data": record.data["name"], "commit": record.provenance.commit}
            lines[key] = line | {"run": reference.folder} | (run.evaluation.metrics if run.evaluation else {})
    return _csv(list(lines.values()))


def verdicts_csv(results: Results, judged: Sequence[tuple[Claim, Verdict]]) -> str:
    return _csv(
        [
            {"row": claim.row, "baseline": claim.baseline, "column": claim.column}
            | {
                "metric": results.columns[claim.column].metric,
                "claimed": claim.by,
                "relative": claim.relative,
            }
            | _effect(verdict.effect, verdict.effect.interval() if verdict.effect else None)
            | {"verdict": verdict.word, "detail": verdict.detail, "only_for": "; ".join(verdict.scope)}
            for claim, verdict in judged
        ]
    )


def contrasts_csv(results: Results, contrasts: Sequence[Contrast]) -> str:
    return _csv(
        [
            {
                "row": c.row,
                "column": c.column,
                "baseline_row": c.baseline[0],
                "baseline_column": c.baseline[1],
            }
            | {
                "metric": results.columns[c.column].metric,
                "positive_is_better": bool(results.direction(c.column)),
            }
            | _effect(c.effect, c.interval)
            | {"diverged": c.diverged, "detail": c.obstacle}
            for c in contrasts
        ]
    )


def _effect(effect: Effect | None, interval: tuple[float, float] | None) -> dict[str, Any]:
    values = (effect.mean, *interval, effect.seeds, effect.rows) if effect and interval else [None] * 5
    return dict(zip(("effect", "low", "high", "pairs", "test_rows"), values, strict=True))


def _csv(lines: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    names = list(dict.fromkeys(name for line in lines for name in line))
    rows: list[Any] = [names, *(map(line.get, names) for line in lines)]
    inert = ([_inert(value) if isinstance(value, str) else value for value in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(inert)
    return text.getvalue()


def _inert(text: str) -> str:
    """Keep a spreadsheet from reading a name as a formula, or a part of it as the next line."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")  # csv quotes only its own line end
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def files(content: Content, figures: Sequence[str]) -> dict[str, str]:
    """Each text file's name and content."""
    results = content.results
    texts = {
        ".md": markdown(content.title, content.tables, content.notes, figures),
        ".tex": latex(content.title, content.tables, content.notes),
        ".csv": summary_csv(results),
        "-seeds.csv": seeds_csv(results),
    }
    if content.verdicts:
        texts["-verdicts.csv"] = verdicts_csv(results, content.verdicts)
    if content.contrasts:
        texts["-contrasts.csv"] = contrasts_csv(results, content.contrasts)
    return {results.manifest.name + ending: text for ending, text in texts.items()}
