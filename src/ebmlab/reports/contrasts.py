"""Effects that nobody claimed. They get intervals that hold all at once, and no verdict."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from ebmlab.manifests import Contrasts
from ebmlab.reports.intervals import Effect
from ebmlab.reports.pairs import Baseline
from ebmlab.reports.results import Results

Place = tuple[str, str]  # a row and a column


@dataclass(frozen=True, slots=True)
class Contrast:
    row: str
    column: str
    baseline: Place
    effect: Effect | None
    interval: tuple[float, float] | None
    obstacle: str  # why there is no effect
    diverged: int  # seeds that are not among the pairs, because this cell's run or the baseline's diverged


def contrasts(results: Results) -> list[Contrast]:
    if not (asked := results.study.contrasts):
        return []
    baseline = cache(lambda place: Baseline(results.cells[place]))
    diverged = cache(lambda place: {r.reference.seed for r in results.cells[place] if r.status == "diverged"})
    compared = [
        (place, base, baseline(base).compare(results.cells[place], results.direction(place[1]) or 1))
        for place, base in _places(results, asked)
    ]
    family = sum(comparison.effect is not None for *_, comparison in compared)
    return [
        Contrast(
            *place,
            baseline=base,
            effect=comparison.effect,
            interval=comparison.effect.interval(family=family) if comparison.effect else None,
            obstacle=comparison.obstacle,
            diverged=len(diverged(place) | diverged(base)),
        )
        for place, base, comparison in compared
    ]


def _places(results: Results, asked: Contrasts) -> Iterator[tuple[Place, Place]]:
    """Each cell to compare, with its baseline."""
    columns = asked.columns or [name for name in results.columns if results.direction(name)]
    if asked.column is not None and not asked.columns:
        metric = results.columns[asked.column].metric
        columns = [name for name in columns if results.columns[name].metric == metric]
    for row in results.study.rows:
        for column in dict.fromkeys(columns):
            base = (asked.row, column) if asked.row is not None else (row.name, str(asked.column))
            if base != (row.name, column):
                yield (row.name, column), base
