"""Join a study's manifest with its runs' records, to give its cells, contrasts and verdicts."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, mode
from typing import NamedTuple

from ebmlab.reports.claims import Judgement, judge_claim
from ebmlab.reports.directions import sign_of
from ebmlab.reports.pairing import IncomparableError, MixedDevices, Pairing
from ebmlab.reports.seeds import LOST, Seed
from ebmlab.reports.statistics import Effect, Interval, mean_and_sem
from ebmlab.store.archive import Archive, Copy, ScoredRun, code_difference, first_plan, pooling_obstacle
from ebmlab.store.manifests import Claim, Contrasts, Manifest, RunReference

__all__ = ["LOST", "CellSummary", "Contrast", "Judgement", "Place", "Results", "Seed"]

Place = tuple[str, str]  # a row and a column
FLOOR_TOLERANCE = 1e-9  # A cell must beat the floor by more than rounding error.


@dataclass(frozen=True, slots=True)
class Contrast:
    """A contrast is an exploratory comparison of two cells. It gets an interval, but no verdict.

    Attributes:
        row: The row of the cell that is compared.
        column: Its column.
        baseline: The cell that it is compared with.
        effect: The paired effect, or None if the cells cannot be compared.
        interval: An interval that holds together with those of the study's other contrasts.
        obstacle: Why there is no interval, or "" if there is one.
        lost: How many seeds of the two cells have each status in `LOST`.
        mixed_devices: The pairs whose runs used different devices.
    """

    row: str
    column: str
    baseline: Place
    effect: Effect | None
    interval: Interval | None
    obstacle: str
    lost: Counter[str]
    mixed_devices: MixedDevices = field(default_factory=MixedDevices)


@dataclass(frozen=True, slots=True)
class CellSummary:
    """A summary holds what every format says about one cell.

    Attributes:
        seeds: The number of seeds that the cell should have. It is 0 if the cell's data is missing.
        statuses: How many seeds have each status.
        numbers: The finished seeds' mean and SEM. With one it is only the mean, and with none it is empty.
        below_floor: Whether the cell fails to beat the study's trivial row.
    """

    seeds: int
    statuses: Counter[str]
    numbers: tuple[float, ...]
    below_floor: bool

    @property
    def has_lost_seeds(self) -> bool:
        """Tell whether any seed diverged, collapsed or failed."""
        return any(status in LOST for status in self.statuses)

    def remarks(self) -> list[str]:
        """Account for the seeds that have no value, as in "1 of 3 diverged". Lost seeds come first."""
        if not self.seeds:
            return ["no data"]
        order = (*LOST, "unfinished", "excluded")
        return [f"{self.statuses[name]} of {self.seeds} {name}" for name in order if name in self.statuses]


class _PooledRun(NamedTuple):
    reference: RunReference
    copy: Copy
    excluded: str  # why the run cannot be pooled with the seeds before it
    scoring: ScoredRun | None


class Results:
    """The results of a study are its manifest's cells, filled in from the records in `runs`.

    Attributes:
        manifest: The manifest.
        study: Its study.
        columns: The study's columns by name.
        cells: The seeds of each (row, column).
    """

    def __init__(self, manifest: Manifest, runs: Path | Archive) -> None:
        self._archive = runs if isinstance(runs, Archive) else Archive(runs)
        self._pairing = Pairing(manifest.any_code)
        self.manifest = manifest
        self.study = manifest.study
        self.columns = {column.name: column for column in self.study.columns}
        self.cells: dict[Place, list[Seed]] = {}
        references: list[RunReference] = []
        pooled: list[_PooledRun] = []
        for cell in manifest.cells:
            if cell.runs != references:  # A row's columns often share their runs, which are pooled once.
                references = cell.runs
                pooled = list(self._pool(references))
            metric = self.columns[cell.column].metric
            self.cells[cell.row, cell.column] = [
                Seed(run.reference, run.copy.folder, run.copy.record, metric, run.excluded, run.scoring)
                for run in pooled
            ]

    @cached_property
    def runs(self) -> list[Seed]:
        """Return each evaluation of each run once, however many cells show it."""
        distinct = {
            (run.reference.folder, run.reference.evaluation, run.excluded): run
            for cell in self.cells.values()
            for run in cell
        }
        return list(distinct.values())

    @cached_property
    def usual_seeds(self) -> int:
        """Return the most common number of seeds in a cell, or 0 if no cell has any."""
        return mode([len(runs) for runs in self.cells.values() if runs] or [0])

    @cached_property
    def planned(self) -> int | None:
        """Return the number of seeds that was fixed before any result was seen."""
        return first_plan(self.manifest, self._archive)

    @property
    def title(self) -> str:
        """Return the study's title, with its budget, any stand-in data, and any reuse across code."""
        facts = [f"budget={self.manifest.budget}"]
        facts += [f"on {stand_in}" for stand_in in self.manifest.stand_ins]
        if self.manifest.any_code:
            facts.append("with runs made by other code")
        return f"{self.study.title} ({', '.join(facts)})"

    def values(self, row: str, column: str) -> list[float]:
        """Return the values of a cell's finished seeds."""
        return [run.value for run in self.cells[row, column] if run.value is not None]

    def lost(self, row: str, column: str) -> Counter[str]:
        """Count a cell's lost seeds by their status."""
        return Counter(run.status for run in self.cells[row, column] if run.status in LOST)

    def summary(self, row: str, column: str) -> CellSummary:
        """Summarise a cell for a table."""
        runs = self.cells[row, column]
        values = self.values(row, column)
        return CellSummary(
            seeds=len(runs),
            statuses=Counter(run.status for run in runs),
            numbers=mean_and_sem(values) if values else (),
            below_floor=self.below_floor(row, column),
        )

    def direction(self, column: str) -> int:
        """Return 1 if higher is better in the column, -1 if lower is, and 0 for a diagnostic."""
        return sign_of(self.manifest.better(self.columns[column]))

    def below_floor(self, row: str, column: str) -> bool:
        """Tell whether a cell fails to beat the study's trivial row. One that lost a seed always fails."""
        floor = self.study.floor
        if floor is None or floor == row or not self.direction(column):
            return False
        values = self.values(row, column)
        floor_values = self.values(floor, column)
        if not (values and floor_values):
            return False
        gain = self.direction(column) * (fmean(values) - fmean(floor_values))
        return bool(self.lost(row, column)) or gain <= FLOOR_TOLERANCE

    def comparable(self, column: str) -> bool:
        """Tell whether the column's published figures are on the same scale as ours."""
        if self.manifest.stand_ins:
            return False
        of_claims = (c.paper_metrics for c in self.study.claims if c.column == column and c.paper_metrics)
        metrics = self.study.published.metrics.get(column, next(of_claims, None))
        return metrics is None or self.columns[column].metric in metrics

    def judge(self, claim: Claim) -> Judgement:
        """Give the verdict on one of the study's claims."""
        return judge_claim(claim, self.manifest, self.cells, self.planned, self._pairing)

    def contrasts(self) -> list[Contrast]:
        """Compute the study's contrasts. Their intervals hold together at 95%, by Bonferroni's correction."""
        if not self.study.contrasts:
            return []
        contrasts = [self._contrast(*places) for places in self._contrasted_places(self.study.contrasts)]
        family = sum(not contrast.obstacle for contrast in contrasts)
        for position, contrast in enumerate(contrasts):
            if contrast.effect and not contrast.obstacle:
                contrasts[position] = replace(contrast, interval=contrast.effect.fixed_interval(family))
        return contrasts

    def _contrast(self, place: Place, baseline: Place) -> Contrast:
        """Compare two cells, but give no interval yet, because that depends on the number of contrasts."""
        row, column = place
        lost = self.lost(*place) + self.lost(*baseline)
        if lost:
            obstacle = ", ".join(f"{count} {status}" for status, count in lost.items())
            return Contrast(row, column, baseline, None, None, obstacle, lost)
        cells = (self.cells[place], self.cells[baseline])
        try:
            effect = self._pairing.effect(*cells, sign=self.direction(column) or 1)
        except IncomparableError as error:
            return Contrast(row, column, baseline, None, None, str(error), lost)
        obstacle = "" if effect.has_spread else "no spread"
        return Contrast(row, column, baseline, effect, None, obstacle, lost, MixedDevices.among(cells))

    def _contrasted_places(self, asked: Contrasts) -> Iterator[tuple[Place, Place]]:
        """Yield each cell to compare, with its baseline."""
        columns = asked.columns or [name for name in self.columns if self.direction(name)]
        if asked.column is not None and not asked.columns:
            metric = self.columns[asked.column].metric
            columns = [name for name in columns if self.columns[name].metric == metric]
        for row in self.study.rows:
            for column in dict.fromkeys(columns):
                baseline = (asked.row, column) if asked.row is not None else (row.name, str(asked.column))
                if baseline != (row.name, column):
                    yield (row.name, column), baseline

    def _pool(self, references: list[RunReference]) -> Iterator[_PooledRun]:
        """Find a cell's runs, and exclude any that cannot be pooled with those before it."""
        any_code = self.manifest.any_code
        first: ScoredRun | None = None
        seeds: set[int] = set()
        # Two seeds can each agree with the first, and still differ in a file that the first does not use.
        code_so_far: dict[str, str] = {}
        for reference in references:
            copy = self._archive.find(reference)
            if not (copy.record and reference.evaluation in copy.record.evaluations):
                yield _PooledRun(
                    reference, copy, "its record cannot be read" if copy.unreadable else "", None
                )
                continue
            scoring = ScoredRun(reference, copy.record)
            first = first or scoring
            excluded = ""
            if reference.seed in seeds:
                excluded = f"the cell already has seed {reference.seed}"
            elif difference := pooling_obstacle(first, scoring, any_code):
                excluded = f"it differs in {difference} from seed {first.reference.seed} of its cell"
            elif not any_code and (difference := code_difference(code_so_far, scoring.code)):
                excluded = f"it differs in {difference} from another seed of its cell"
            else:
                seeds.add(reference.seed)
                code_so_far |= scoring.code
            yield _PooledRun(reference, copy, excluded, None if excluded else scoring)
