"""A study's tables and notes as text, ready for any format."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

from ebmlab.manifests import Claim, Study
from ebmlab.reports.results import Contrast, Results, Verdict, contrasts, verdicts
from ebmlab.reports.statistics import Effect, mean_and_sem

_T = TypeVar("_T")
MOST_OF_A_KIND = 12  # each run can bring a note of its own


@dataclass(frozen=True)
class Table:
    """A newline in a cell is a line break."""

    header: list[str]
    rows: list[list[str]]
    title: str = ""


def packed(items: Iterable[tuple[int, _T]], room: int) -> Iterator[list[_T]]:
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


def with_error(mean: float, sem: float | None = None) -> str:
    """Four significant digits, and the error to the same decimal place."""
    size = max(abs(mean), sem or 0)
    if size and not 1e-3 <= size < 1e6:
        return f"{mean:.1e}" + ("" if sem is None else f" ± {sem:.0e}")
    decimals = max(0, 3 - math.floor(math.log10(size))) if size else 0
    return f"{mean:.{decimals}f}" + ("" if sem is None else f" ± {sem:.{decimals}f}")


def results_table(results: Results) -> Table:
    decimals = {column: _published_decimals(results.study, column) for column in results.columns}
    rows = [
        [row.name, *(_cell(results, row.name, column, decimals[column]) for column in results.columns)]
        for row in results.study.rows
    ]
    return Table(["", *(column.heading for column in results.study.columns)], rows)


def _cell(results: Results, row: str, column: str, decimals: int) -> str:
    runs, values, lines = results.cells[row, column], results.values(row, column), []
    if values:
        flag = " †" if results.below_floor(row, column) else ""
        lines.append(f"{with_error(*mean_and_sem(values))} (n={len(values)}){flag}")
    if len(values) < len(runs):
        lines += [f"{n} {status}" for status, n in Counter(r.status for r in runs if r.value is None).items()]
    if not runs:
        lines.append("no data")
    if published := results.study.published.figure(row, column):
        lines.append(f"paper: {' ± '.join(f'{number:.{decimals}f}' for number in published)}")
    return "\n".join(lines)


def _published_decimals(study: Study, column: str) -> int:
    """As many as the column's most precise figure has: YAML drops the others' trailing zeros."""
    figures = (number for row in study.published.values for number in study.published.figure(row, column))
    return max((len(f"{number:.10f}".rstrip("0").partition(".")[2]) for number in figures), default=0)


def signed(number: float) -> str:
    """Three significant digits, with no exponent for a plain number of thousands."""
    if number == 0:
        return "0"
    return f"{number:+.0f}" if 999.5 <= abs(number) < 1e6 else f"{number:+.3g}"


def with_interval(effect: Effect, interval: tuple[float, float], unit: str = "", between: str = " ") -> str:
    return f"{signed(effect.mean)}{unit}{between}[{signed(interval[0])}, {signed(interval[1])}]"


def verdict_table(results: Results, judged: Sequence[tuple[Claim, Verdict]]) -> Table:
    rows = []
    for claim, verdict in judged:
        unit, measured = "%" if claim.relative else "", ""
        if effect := verdict.effect:
            measured = f"{with_interval(effect, effect.interval(), unit)}, {effect.seeds} pairs"
            measured += f", {effect.rows:,} test rows" if effect.rows else ""
        name = f"{claim.row} beats {claim.baseline}: {results.columns[claim.column].heading}"
        rows.append([name, f"{claim.by:+g}{unit}", measured, str(verdict)])
    return Table(["Claim", "Paper", "Ours [95% interval]", "Verdict"], rows)


def contrast_table(results: Results, contrasts: Sequence[Contrast]) -> Table:
    """A grid like the results table, without the baseline's row or column."""
    if not (contrasts and (asked := results.study.contrasts)):
        return Table([], [])
    rows: dict[str, list[str]] = {}
    for contrast in contrasts:
        rows.setdefault(contrast.row, [contrast.row]).append(_contrast_cell(contrast))
    headings = [contrast_heading(results, name) for name in dict.fromkeys(c.column for c in contrasts)]
    base = (
        f"row “{asked.row}”" if asked.column is None else f"column “{results.columns[asked.column].heading}”"
    )
    return Table(
        ["", *headings], list(rows.values()), f"Contrasts with the {base}: effect [Bonferroni interval]"
    )


def contrast_heading(results: Results, column: str) -> str:
    return results.columns[column].heading + ("" if results.direction(column) else " (difference)")


def _contrast_cell(contrast: Contrast) -> str:
    lines = [contrast.obstacle]
    if contrast.effect and contrast.interval:
        lines = [with_interval(contrast.effect, contrast.interval, between=f" (n={contrast.effect.seeds})\n")]
    return "\n".join(lines + [f"{contrast.diverged} diverged"] * bool(contrast.diverged))


def notes(
    results: Results, judged: Sequence[tuple[Claim, Verdict]], compared: Sequence[Contrast]
) -> list[str]:
    manifest, study, runs = results.manifest, results.study, results.runs
    source = f" Published figures: {study.published.source}." if study.published.values else ""
    lines = [f"Cells are mean ± SEM over n seeds.{source}"]
    if study.floor and any(results.below_floor(*cell) for cell in results.cells):
        lines.append(f"† does not beat the row “{study.floor}”.")
    if judged:
        tested = sum(verdict.effect is not None for _, verdict in judged)
        lines.append(
            f"Claims tested: {tested} of {len(judged)}, all fixed in advance. An effect is the "
            "difference paired by seed; positive is better. Each interval is 95% on its own."
        )
    lines += _on_contrasts(results, compared)
    lines += study.notes
    lines += _few(note for run in runs if run.evaluation for note in run.evaluation.notes)
    needs = (need for run in runs if run.record for need in run.record.needs.items())
    lines += _few(f"The {name} run: {folder}." for name, folder in needs)
    lines += [f"{cell.column}: {cell.missing}" for cell in manifest.cells if cell.missing]
    lines += _few(f"{run.reference.folder} is excluded: {run.excluded}." for run in runs if run.excluded)
    lines += _few(
        f"{run.reference.folder} {run.status}: {run.record.message}"
        for run in runs
        if run.record and run.status in ("diverged", "failed")
    )
    if manifest.changes:
        lines.append(f"Changed from budget=paper (its value in brackets): {', '.join(manifest.changes)}.")
    return list(dict.fromkeys([*lines, *_provenance(results)]))


def _on_contrasts(results: Results, compared: Sequence[Contrast]) -> list[str]:
    if not (tested := [contrast for contrast in compared if contrast.effect]):
        return []
    together = f"The {len(tested):,} intervals hold together at 95%" if tested[1:] else "The interval is 95%"
    text = (
        "Contrasts were not fixed in advance, so they get no verdict. Each is the difference from the "
        f"baseline over n pairs of seeds; positive is better. {together}."
    )
    if any(not results.direction(contrast.column) for contrast in tested):
        text += " A column marked (difference) has no known better direction: positive is larger."
    if any(contrast.diverged for contrast in tested):
        text += " Where seeds diverged, the interval is about the others alone."
    return [text]


def _provenance(results: Results) -> list[str]:
    records = list({run.reference.folder: run.record for run in results.runs if run.record}.values())
    if not records:
        return []
    facts = [record.provenance for record in records]
    commits = (f"{p.commit[:10]}{' with changes' * bool(p.dirty)}" if p.commit else "unknown" for p in facts)
    return [
        f"Data: {_distinct(record.data['name'] for record in records)}. "
        f"Seeds: {_ranges(run.reference.seed for run in results.runs)}. "
        f"Commit: {_distinct(commits)}. Hardware: {_distinct(p.hardware for p in facts)}. "
        f"Backend: {_distinct(p.backend for p in facts)}. "
        f"{len(records):,} run{'s' * (len(records) > 1)} took "
        f"{sum(p.wall_seconds for p in facts) / 60:.1f} minutes in all."
    ]


def _few(lines: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(lines))
    left = len(distinct) - MOST_OF_A_KIND
    return distinct[:MOST_OF_A_KIND] + [f"The runs' records have {left:,} more such notes."] * (left > 0)


def _distinct(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(values))


def _ranges(numbers: Iterable[int]) -> str:
    """Such as `0, 1, 2`, or `0 to 9, 12`."""
    stretches = (
        [n for _, n in pairs] for _, pairs in groupby(enumerate(sorted(set(numbers))), lambda p: p[1] - p[0])
    )
    return ", ".join(
        f"{run[0]} to {run[-1]}" if len(run) > 4 else ", ".join(map(str, run)) for run in stretches
    )


class Content:
    def __init__(self, results: Results) -> None:
        self.results, self.title = results, results.title
        self.verdicts, self.contrasts = verdicts(results), contrasts(results)
        self.results_table = results_table(results)
        self.verdict_table = verdict_table(results, self.verdicts)
        self.contrast_table = contrast_table(results, self.contrasts)
        self.tables = [t for t in (self.results_table, self.verdict_table, self.contrast_table) if t.rows]
        self.notes = notes(results, self.verdicts, self.contrasts)
