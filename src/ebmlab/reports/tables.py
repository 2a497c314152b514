"""A study's results, verdicts and notes as text, ready for any format."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from ebmlab.records.study import Study
from ebmlab.reports.intervals import mean_and_sem
from ebmlab.reports.results import Results
from ebmlab.reports.verdicts import judge


@dataclass(frozen=True)
class Table:
    """A newline in a cell is a line break."""

    header: list[str]
    rows: list[list[str]]


def with_error(mean: float, sem: float | None = None) -> str:
    """Four significant digits, and the error to the same decimal place."""
    size = max(abs(mean), sem or 0)
    if size and not 1e-3 <= size < 1e6:
        return f"{mean:.1e}" + ("" if sem is None else f" ± {sem:.0e}")
    decimals = max(0, 3 - math.floor(math.log10(size))) if size else 0
    return f"{mean:.{decimals}f}" + ("" if sem is None else f" ± {sem:.{decimals}f}")


def below_floor(results: Results, row: str, column: str) -> bool:
    floor, direction = results.study.floor, results.direction(column)
    if floor in (None, row) or not direction:
        return False
    ours, trivial = results.values(row, column), results.values(str(floor), column)
    return bool(ours and trivial) and direction * (fmean(ours) - fmean(trivial)) <= 1e-9


def results_table(results: Results) -> Table:
    columns = [column.name for column in results.study.columns]
    rows = [[row.name, *(_cell(results, row.name, name) for name in columns)] for row in results.study.rows]
    return Table(["", *(column.heading for column in results.study.columns)], rows)


def _cell(results: Results, row: str, column: str) -> str:
    runs, values, lines = results.cells[row, column], results.values(row, column), []
    if values:
        flag = " †" if below_floor(results, row, column) else ""
        lines.append(f"{with_error(*mean_and_sem(values))} (n={len(values)}){flag}")
    lines += [
        f"{n} {status}" for status, n in Counter(run.status for run in runs).items() if status != "finished"
    ]
    if not runs:
        lines.append("no data")
    if published := results.study.published.figure(row, column):
        decimals = _published_decimals(results.study, column)
        lines.append(f"paper: {' ± '.join(f'{number:.{decimals}f}' for number in published)}")
    return "\n".join(lines)


def _published_decimals(study: Study, column: str) -> int:
    """As many as the column's most precise figure has: YAML drops the others' trailing zeros."""
    figures = (number for row in study.published.values for number in study.published.figure(row, column))
    return max(len(f"{number:.10f}".rstrip("0").partition(".")[2]) for number in figures)


def verdict_table(results: Results) -> Table:
    rows = []
    for claim in results.study.claims:
        verdict, unit = judge(claim, results), "%" if claim.relative else ""
        measured = ""
        if effect := verdict.effect:
            low, high = effect.interval()
            measured = f"{effect.mean:+.3g}{unit} [{low:+.3g}, {high:+.3g}], {effect.seeds} pairs"
        name = f"{claim.row} beats {claim.baseline}: {results.study.column(claim.column).heading}"
        rows.append([name, f"{claim.by:+g}{unit}", measured, str(verdict)])
    return Table(["Claim", "Paper", "Ours [95% interval]", "Verdict"], rows)


def notes(results: Results) -> list[str]:
    manifest, study, runs = results.manifest, results.study, results.runs
    source = f" Published figures: {study.published.source}." if study.published.values else ""
    lines = [f"Cells are mean ± SEM over n seeds.{source}"]
    if any(below_floor(results, *cell) for cell in results.cells):
        lines.append(f"† does not beat the row “{study.floor}”.")
    if study.claims:
        tested = sum(judge(claim, results).effect is not None for claim in study.claims)
        lines.append(
            f"Claims tested: {tested} of {len(study.claims)}, all fixed in advance. An effect is the "
            "difference paired by seed; positive is better. Each interval is 95% on its own."
        )
    lines += study.notes
    lines += [note for run in runs if run.evaluation for note in run.evaluation.notes]
    lines += [
        f"The {name} run: {folder}."
        for run in runs
        if run.record
        for name, folder in run.record.needs.items()
    ]
    lines += [f"{cell.column}: {cell.missing}" for cell in manifest.cells if cell.missing]
    lines += [
        f"{run.reference.folder} {run.status}: {run.record.message}"
        for run in runs
        if run.record and run.status in ("diverged", "failed")
    ]
    if manifest.changes:
        lines.append(f"Changed from budget=paper (its value in brackets): {', '.join(manifest.changes)}.")
    return list(dict.fromkeys([*lines, *_provenance(results)]))


def _provenance(results: Results) -> Sequence[str]:
    records = list({run.reference.folder: run.record for run in results.runs if run.record}.values())
    if not records:
        return []
    facts = [record.provenance for record in records]
    commits = (f"{p.commit[:10]}{' with changes' * bool(p.dirty)}" if p.commit else "unknown" for p in facts)
    seeds = sorted({run.reference.seed for run in results.runs})
    return [
        f"Data: {_distinct(record.data['name'] for record in records)}. Seeds: {_distinct(map(str, seeds))}. "
        f"Commit: {_distinct(commits)}. Hardware: {_distinct(p.hardware for p in facts)}. "
        f"Backend: {_distinct(p.backend for p in facts)}. "
        f"{len(records)} runs took {sum(p.wall_seconds for p in facts) / 60:.1f} minutes in all."
    ]


def _distinct(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(values))
