"""Write a report's cells, runs, verdicts and contrasts as CSV, at full precision."""

from collections.abc import Sequence
from typing import Any

from ebmlab.files.csv_output import csv_text
from ebmlab.reports.headings import unit_of
from ebmlab.reports.results import LOST, Contrast, Judgement, Results
from ebmlab.reports.statistics import Interval, negligible_below

Line = dict[str, Any]  # one line of a file, by the names of its columns


def cells_csv(results: Results) -> str:
    """Write one line for each cell."""
    return _csv([_cell_line(results, row, column) for row, column in results.cells])


def _cell_line(results: Results, row: str, column: str) -> Line:
    summary = results.summary(row, column)
    # A cell that lost a seed has no `mean`, because the mean of the rest would flatter it.
    mean, sem = _two(() if summary.has_lost_seeds else summary.numbers)
    mean_of_rest, sem_of_rest = _two(summary.numbers if summary.has_lost_seeds else ())
    line = {
        "row": row,
        "column": column,
        "metric": results.columns[column].metric,
        "mean": mean,
        "sem": sem,
        "n": summary.statuses["finished"],
        **{status: summary.statuses[status] for status in (*LOST, "unfinished", "excluded")},
        "mean_of_rest": mean_of_rest,
        "sem_of_rest": sem_of_rest,
    }
    if results.study.published.values:
        line["paper"], line["paper_sem"] = _two(results.study.published.figure(row, column))
        line["paper_comparable"] = None if line["paper"] is None else results.comparable(column)
    if results.study.floor:
        line["below_floor"] = summary.below_floor
    line["budget"] = results.manifest.budget
    line["data"] = next((run.record.data["name"] for run in results.cells[row, column] if run.record), "")
    line["unit"] = unit_of(results, column)
    return line


def seeds_csv(results: Results) -> str:
    """Write one line for each run, with all its metrics. Only a column with runs of its own is named."""
    with_own_runs = {name for row in results.study.rows for name in row.by_column}
    for name, column in results.columns.items():
        if column.overrides or column.gradient_ratio is not None:
            with_own_runs.add(name)
    lines: dict[tuple[str, str, str], Line] = {}
    for (row, name), runs in results.cells.items():
        for run in runs:
            key = (row, run.reference.folder, run.reference.evaluation)
            if key in lines:
                continue
            line: Line = {
                "row": row,
                "column": name if name in with_own_runs else "",
                "seed": run.reference.seed,
                "status": run.status,
                "budget": results.manifest.budget,
            }
            if run.record:
                line["data"] = run.record.data["name"]
                line["commit"] = run.record.provenance.commit
            line["run"] = run.reference.folder
            if run.evaluation:
                line |= run.evaluation.metrics
            lines[key] = line
    return _csv(list(lines.values()))


def verdicts_csv(results: Results, verdicts: Sequence[Judgement]) -> str:
    """Write one line for each claim."""
    return _csv([_verdict_line(results, judged) for judged in verdicts])


def _verdict_line(results: Results, judged: Judgement) -> Line:
    claim = judged.claim
    verdict = judged.verdict
    effect = _NO_EFFECT
    if verdict.seeds:
        interval = (verdict.low, verdict.high) if verdict.has_interval else None
        effect = _effect_fields(verdict.effect, interval, verdict.seeds, verdict.test_rows)
    return {
        "row": claim.row,
        "baseline": claim.baseline,
        "column": claim.column,
        "metric": results.columns[claim.column].metric,
        "claimed": claim.by,
        "relative": claim.relative,
        "planned": results.planned,
        **effect,
        "placebo_effect": judged.placebo,
        "verdict": verdict.verdict,
        "detail": verdict.detail,
        "only_for": "; ".join(judged.scope),
        "unit": "% of the baseline" if claim.relative else unit_of(results, claim.column),
        "margin": negligible_below(claim.by, claim.margin),
        "provisional": verdict.provisional,
        "pairs_across_devices": judged.mixed_devices.pairs,
    }


def contrasts_csv(results: Results, contrasts: Sequence[Contrast]) -> str:
    """Write one line for each contrast."""
    return _csv([_contrast_line(results, contrast) for contrast in contrasts])


def _contrast_line(results: Results, contrast: Contrast) -> Line:
    effect = _NO_EFFECT
    if found := contrast.effect:
        effect = _effect_fields(found.mean, contrast.interval, found.seeds, found.rows)
    baseline_row, baseline_column = contrast.baseline
    return {
        "row": contrast.row,
        "column": contrast.column,
        "baseline_row": baseline_row,
        "baseline_column": baseline_column,
        "metric": results.columns[contrast.column].metric,
        "positive_is_better": bool(results.direction(contrast.column)),
        **effect,
        **{status: contrast.lost[status] for status in LOST},
        "detail": contrast.obstacle,
        "unit": unit_of(results, contrast.column),
        "pairs_across_devices": contrast.mixed_devices.pairs,
    }


def _effect_fields(
    mean: float | None, interval: Interval | None, pairs: int | None, rows: int | None
) -> Line:
    low, high = _two(interval or ())
    return {"effect": mean, "low": low, "high": high, "pairs": pairs, "test_rows": rows}


def _two(numbers: tuple[float, ...]) -> tuple[float | None, float | None]:
    """Pad up to two numbers with None, which is written as an empty cell."""
    padded = (*numbers, None, None)
    return padded[0], padded[1]


def _csv(lines: Sequence[Line]) -> str:
    names = list(dict.fromkeys(name for line in lines for name in line))
    return csv_text([names, *(map(line.get, names) for line in lines)])


_NO_EFFECT = _effect_fields(None, None, None, None)
