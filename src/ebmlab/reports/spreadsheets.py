"""A study's numbers as CSV, at full precision."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from ebmlab.reports.intervals import mean_and_sem
from ebmlab.reports.results import Results
from ebmlab.reports.tables import below_floor


def summary_csv(results: Results) -> str:
    """One line for each cell."""
    lines = []
    for (row, column), runs in results.cells.items():
        values = results.values(row, column)
        mean, sem, *_ = (*(mean_and_sem(values) if values else ()), None, None)
        paper, paper_sem, *_ = (*results.study.published.figure(row, column), None, None)
        counts = {
            name: sum(run.status == name for run in runs) for name in ("diverged", "failed", "unfinished")
        }
        lines.append(
            {"row": row, "column": column, "metric": results.study.column(column).metric}
            | {"mean": mean, "sem": sem, "n": len(values), **counts, "paper": paper, "paper_sem": paper_sem}
            | ({"below_floor": below_floor(results, row, column)} if results.study.floor else {})
            | {
                "budget": results.manifest.budget,
                "data": next((r.record.data["name"] for r in runs if r.record), ""),
            }
        )
    return _csv(lines)


def seeds_csv(results: Results) -> str:
    """One line for each run, with all its metrics."""
    lines: dict[tuple[str, str, str], dict[str, Any]] = {}
    for (row, column), runs in results.cells.items():
        for run in runs:
            reference, record = run.reference, run.record
            line: dict[str, Any] = {
                "row": row,
                "column": column if results.study.column(column).overrides else "",
            }
            line |= {"seed": reference.seed, "status": run.status, "budget": results.manifest.budget}
            if record:
                line |= {"data": record.data["name"], "commit": record.provenance.commit}
            line |= {"run": reference.folder} | (run.evaluation.metrics if run.evaluation else {})
            lines.setdefault((row, reference.folder, reference.evaluation), line)
    return _csv(list(lines.values()))


def _csv(lines: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    names = list(dict.fromkeys(name for line in lines for name in line))
    rows: list[list[Any]] = [names, *([line.get(name) for name in names] for line in lines)]
    csv.writer(text, lineterminator="\n").writerows([map(_inert, row) for row in rows])
    return text.getvalue()


def _inert(value: Any) -> Any:
    """Keep a spreadsheet from reading a name as a formula."""
    return (
        f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
    )
