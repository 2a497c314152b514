"""A report in the terminal, Markdown, LaTeX and CSV. Whatever a user named stays text in each."""

import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from ebmlab.files.csv_output import csv_text
from ebmlab.reports.latex import latex
from ebmlab.reports.results import LOST, Contrast, Judgement, Results
from ebmlab.reports.statistics import mean_and_sem
from ebmlab.reports.tables import Content, ReportTable, contrast_cell
from ebmlab.reports.tabular import tabulars

# In the terminal. A longer name or line in a cell is wrapped, and a longer note is cut.
WIDTH, MAX_ROWS, NAME_WIDTH, LINE_WIDTH, NOTE_LENGTH, GAP = 100, 40, 26, 28, 400, 2
RankedColumns = list[tuple[int, list[str]]]  # each heading and its cells, with 0 for the most important
_COUNT = re.compile(r" \(n=\d+\)")
_BREAK = re.compile(r" (?=±|\(n=|\[|diverged|collapsed|failed)|(?<=rest:) ")
# An underscore inside a word is safe, and escaping it would clutter every config key.
_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[#+-](?=[ #-]|$)|#$")
_LIST_NUMBER = re.compile(r"^(\d+)([.)] )")


def print_report(console: Console, content: Content) -> None:
    """One table, each verdict as a sentence, and a few notes. The page has the rest."""
    width = min(WIDTH, console.width)
    console.print(f"\n{content.title}", style="bold", width=width)
    left_out = _print_table(console, content, width)
    for judged in content.verdicts[:MAX_ROWS]:
        console.print(f"\n{content.sentence(judged)}", width=width)
    console.print()
    for note in content.brief_notes():
        console.print(f"- {textwrap.shorten(note, NOTE_LENGTH)}", style="dim", width=width)
    left_out += [f"all {len(content.verdicts):,} verdicts"] * (len(content.verdicts) > MAX_ROWS)
    if left_out:
        console.print(f"Only on the page: {textwrap.shorten(', '.join(left_out), NOTE_LENGTH)}.", width=width)
    if best := content.results.manifest.best:
        console.print(f"\nThis scores the best settings on test data:\n{best}", soft_wrap=True)


def _print_table(console: Console, content: Content, width: int) -> list[str]:
    """Print as many columns as fit, the most important first. Return the names of what was left out."""
    names = ["", *(row[0] for row in content.results_table.rows[:MAX_ROWS])]
    columns, left_out = _terminal_columns(content, names[1:])
    if counts := Counter(_COUNT.findall("".join(cell for _, cells in columns for cell in cells[1:]))):
        usual = counts.most_common(1)[0][0]  # said once, in the corner
        names[0] = usual.strip(" ()")
        columns = [(rank, [top, *(c.replace(usual, "") for c in cells)]) for rank, (top, *cells) in columns]
    first = min(_longest(names), NAME_WIDTH, width // 3)
    stacked = [(rank, [top, *(_BREAK.sub("\n", c) for c in cells)]) for rank, (top, *cells) in columns]
    # Cells take more lines only if that makes room for more than diagnostics.
    columns = max(columns, stacked, key=lambda c: sum(c[i][0] < 3 for i in _fitting(c, width - first)))
    widths = _fitting(columns, width - first)
    left_out += [cells[0] for i, (_, cells) in enumerate(columns) if i not in widths]

    shown = [(names, first), *((columns[i][1], widths[i]) for i in sorted(widths))]
    spare, tall = width - first - sum(widths.values()) - GAP * len(widths), False
    table = RichTable(box=box.HORIZONTALS, padding=(0, GAP - 1, 0, 0), pad_edge=False, show_edge=False)
    for cells, size in shown:
        extra = max(0, min(spare, _longest(cells) - size))
        table.add_column(Text(cells[0]), overflow="fold", width=size + extra)
        tall = tall or _longest(cells[1:]) > size + extra or any("\n" in cell for cell in cells[1:])
        spare -= extra
    for row in list(zip(*(cells for cells, _ in shown), strict=True))[1:]:
        table.add_row(*map(Text, row), end_section=tall)
    console.print(table, width=width)
    rows = len(content.results_table.rows)
    return [f"all {rows:,} rows"] * (rows > MAX_ROWS) + list(dict.fromkeys(left_out))


def _terminal_columns(content: Content, rows: list[str]) -> tuple[RankedColumns, list[str]]:
    """The results, with a row's contrasts beside it; and what is not among them."""
    results, study = content.results, content.results.study
    base = study.contrasts.row if study.contrasts else None
    contrasts = {(c.row, c.column): contrast_cell(c, " ") for c in content.contrasts if base}
    contrasted = {column for _, column in contrasts}
    first = contrasted | {claim.column for claim in study.claims}
    columns, left_out = [], ["the contrasts"] * bool(content.contrasts and not base)
    for i, column in enumerate(study.columns, 1):
        if column.page_only and not all(other.page_only for other in study.columns):
            left_out.append(column.heading)
            continue
        rank = 0 if column.name in first else 2 if results.direction(column.name) or not first else 3
        rank = rank if any(results.cells[row, column.name] for row in rows) else 4
        columns.append((rank, [column.heading, *(row[i] for row in content.results_table.rows[: len(rows)])]))
        if column.name in contrasted:
            heading = f"{'Gain over' if results.direction(column.name) else 'Difference from'} {base}"
            columns.append((rank + 1, [heading, *(contrasts.get((row, column.name), "") for row in rows)]))
    return columns, left_out


def _fitting(columns: RankedColumns, room: int) -> dict[int, int]:
    """The columns that fit, each with the width that keeps its lines and its heading's words whole."""
    widths: dict[int, int] = {}
    for i, (_, (heading, *cells)) in sorted(enumerate(columns), key=lambda item: item[1][0]):
        least = min(LINE_WIDTH, _longest([*heading.split(), *cells]))
        if widths and least + GAP > room:
            break
        widths[i], room = least, room - least - GAP
    return widths


def _longest(cells: list[str]) -> int:
    return max([1, *(cell_len(line) for cell in cells for line in cell.splitlines())])


def markdown(
    title: str, tables: Sequence[ReportTable], notes: Sequence[str], figures: Mapping[str, str]
) -> str:
    blocks = [f"# {_markdown_text(title)}"]
    for table in tables:
        blocks += [f"## {_markdown_text(table.title)}"] * bool(table.title)
        lines = [f"| {' | '.join(map(_markdown_text, row))} |" for row in (table.header, *table.rows)]
        blocks.append("\n".join([lines[0], "|---" * len(table.header) + "|", *lines[1:]]))
    blocks.append(
        "\n".join("- " + _LIST_NUMBER.sub(r"\1\\\2", _markdown_text(note.strip())) for note in notes)
    )
    for name, caption in figures.items():
        blocks += [f"![{_markdown_text(name)}](<{name}>)", f"*{_markdown_text(' '.join(caption.split()))}*"]
    return "\n\n".join(blocks) + "\n"


def _markdown_text(text: str) -> str:
    return "<br>".join([_SPECIAL.sub(lambda found: "\\" + found[0], line) for line in text.splitlines()])


def _summary_csv(results: Results) -> str:
    """One line for each cell. One that lost a seed has no mean, as that of the rest would flatter it."""
    lines, study = [], results.study
    for (row, column), runs in results.cells.items():
        values, counts = results.values(row, column), Counter(run.status for run in runs)
        summary = (*(mean_and_sem(values) if values else ()), None, None)
        lost = any(status in counts for status in LOST)
        whole, rest = ((None, None), summary) if lost else (summary, (None, None))
        line: dict[str, Any] = {"row": row, "column": column, "metric": results.columns[column].metric}
        line |= {"mean": whole[0], "sem": whole[1], "n": len(values)}
        line |= {status: counts[status] for status in (*LOST, "unfinished", "excluded")}
        line |= {"mean_of_rest": rest[0], "sem_of_rest": rest[1]}
        if study.published.values:
            paper, paper_sem, *_ = (*study.published.figure(row, column), None, None)
            comparable = None if paper is None else results.comparable(column)
            line |= {"paper": paper, "paper_sem": paper_sem, "paper_comparable": comparable}
        line |= {"below_floor": results.below_floor(row, column)} if study.floor else {}
        data = next((run.record.data["name"] for run in runs if run.record), "")
        lines.append(line | {"budget": results.manifest.budget, "data": data})
    return _csv(lines)


def _seeds_csv(results: Results) -> str:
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


def _verdicts_csv(results: Results, verdicts: Sequence[Judgement]) -> str:
    lines = []
    for judged in verdicts:
        claim, verdict = judged.claim, judged.verdict
        line: dict[str, Any] = {"row": claim.row, "baseline": claim.baseline, "column": claim.column}
        line |= {"metric": results.columns[claim.column].metric, "claimed": claim.by}
        line |= {"relative": claim.relative, "planned": results.planned}
        interval = (verdict.low, verdict.high) if verdict.has_interval else None
        line |= _effect(
            (verdict.effect, verdict.seeds, verdict.test_rows) if verdict.seeds else None, interval
        )
        line |= {"placebo_effect": judged.placebo, "verdict": verdict.verdict, "detail": verdict.detail}
        lines.append(line | {"only_for": "; ".join(judged.scope)})
    return _csv(lines)


def _contrasts_csv(results: Results, contrasts: Sequence[Contrast]) -> str:
    lines = []
    for c in contrasts:
        line: dict[str, Any] = {"row": c.row, "column": c.column}
        line |= {"baseline_row": c.baseline[0], "baseline_column": c.baseline[1]}
        line |= {"metric": results.columns[c.column].metric}
        line |= {"positive_is_better": bool(results.direction(c.column))}
        line |= _effect((c.effect.mean, c.effect.seeds, c.effect.rows) if c.effect else None, c.interval)
        lines.append(line | {status: c.lost[status] for status in LOST} | {"detail": c.obstacle})
    return _csv(lines)


def _effect(size: tuple[float, int, int] | None, interval: tuple[float, float] | None) -> dict[str, Any]:
    (effect, pairs, rows), (low, high) = size or (None, None, None), interval or (None, None)
    return {"effect": effect, "low": low, "high": high, "pairs": pairs, "test_rows": rows}


def _csv(lines: Sequence[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for line in lines for name in line))
    return csv_text([names, *(map(line.get, names) for line in lines)])


def files(content: Content, figures: Mapping[str, str]) -> dict[str, str]:
    """Each text file's name and content. `figures` has the caption of each image file."""
    results = content.results
    texts = {
        ".md": markdown(content.title, content.tables, content.notes, figures),
        ".tex": latex(content.title, content.tables, content.notes),
        **tabulars(content),
        ".csv": _summary_csv(results),
        "-seeds.csv": _seeds_csv(results),
    }
    if content.verdicts:
        texts["-verdicts.csv"] = _verdicts_csv(results, content.verdicts)
    if content.contrasts:
        texts["-contrasts.csv"] = _contrasts_csv(results, content.contrasts)
    return {results.manifest.name + ending: text for ending, text in texts.items()}
