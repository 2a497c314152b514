"""A study's results, verdicts and contrasts as text, ready for any format."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ebmlab.manifests import Claim, Study
from ebmlab.reports.contrasts import Contrast
from ebmlab.reports.intervals import Effect, mean_and_sem
from ebmlab.reports.results import Results
from ebmlab.reports.verdicts import Verdict

_T = TypeVar("_T")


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
