"""A study's numbers as CSV, at full precision."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from ebmlab.manifests import Claim
from ebmlab.reports.contrasts import Contrast
from ebmlab.reports.intervals import Effect, mean_and_sem
from ebmlab.reports.results import Results
from ebmlab.reports.verdicts import Verdict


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
