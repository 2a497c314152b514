"""A study's manifest joined with its runs' records: cells, contrasts and verdicts."""

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.manifests import Claim, Contrasts, Manifest, RunReference
from ebmlab.records import TRAINING_TIME, Evaluation, Record, RunFolder
from ebmlab.reports.archive import Archive, Scoring, pairing_obstacle, pooling_obstacle
from ebmlab.reports.statistics import MOST_SEEDS, Effect, relative_effect

Place = tuple[str, str]  # a row and a column
MOST_NAMED = 5  # diverged runs in a verdict's cell


@dataclass(slots=True)
class Seed:
    """One seed of one cell."""

    reference: RunReference
    folder: RunFolder
    record: Record | None
    metric: str
    excluded: str = ""  # why it may not count in this cell
    evaluation: Evaluation | None = field(init=False)
    value: float | None = field(init=False)

    def __post_init__(self) -> None:
        counts = self.record is not None and not self.excluded
        self.evaluation = self.record.evaluations.get(self.reference.evaluation) if counts else None  # type: ignore[union-attr]
        self.value = self.evaluation.metrics.get(self.metric) if self.evaluation else None
        if self.metric == TRAINING_TIME and self.evaluation and self.record:
            self.value = self.record.provenance.training_core_seconds

    @property
    def status(self) -> str:
        if self.value is not None:
            return "finished"
        if self.excluded:
            return "excluded"
        if self.record and self.record.status == "diverged":
            return "diverged"
        return "failed" if self.record and self.record.message else "unfinished"

    def example_scores(self) -> NDArray | None:
        path = self.folder.example_scores(self.reference.evaluation, self.metric)
        try:
            return np.load(path).astype(np.float64)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, EOFError):
            raise InputError(f"{path.name} of {self.reference.folder} is damaged") from None

    def arrays(self, name: str) -> dict[str, NDArray] | None:
        path = self.folder.arrays(self.reference.evaluation, name)
        if not (self.evaluation and path.exists()):
            return None
        try:
            with path.open("rb") as file, np.load(file) as stored:
                return dict(stored)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            raise InputError(f"{path.name} of {self.reference.folder} is damaged") from None


class Results:
    def __init__(self, manifest: Manifest, runs: Path | Archive) -> None:
        archive = runs if isinstance(runs, Archive) else Archive(runs)
        self.manifest, self.study = manifest, manifest.study
        self.columns = {column.name: column for column in self.study.columns}
        self.cells: dict[tuple[str, str], list[Seed]] = {}
        references: list[RunReference] | None = None
        for cell in manifest.cells:
            if cell.runs != references:  # a row's columns often share their runs
                references, pooled = cell.runs, _pooled(cell.runs, archive)
            metric = self.columns[cell.column].metric
            self.cells[cell.row, cell.column] = [
                Seed(reference, folder, record, metric, excluded)
                for reference, folder, record, excluded in pooled
            ]

    @cached_property
    def runs(self) -> list[Seed]:
        """Each scoring of each run, once."""
        everything = (run for runs in self.cells.values() for run in runs)
        return list(
            {(r.reference.folder, r.reference.evaluation, r.excluded): r for r in everything}.values()
        )

    def values(self, row: str, column: str) -> list[float]:
        return [run.value for run in self.cells[row, column] if run.value is not None]

    def direction(self, column: str) -> int:
        """1 if higher is better in the column, -1 if lower is, and 0 for a diagnostic."""
        metric = self.manifest.metrics.get(self.columns[column].metric)
        return {"higher": 1, "lower": -1, None: 0}[metric.better if metric else None]

    def below_floor(self, row: str, column: str) -> bool:
        floor = self.study.floor
        if floor is None or floor == row or not (direction := self.direction(column)):
            return False
        ours, trivial = self.values(row, column), self.values(floor, column)
        return bool(ours and trivial) and direction * (fmean(ours) - fmean(trivial)) <= 1e-9

    @property
    def title(self) -> str:
        stand_ins = "".join(f", on {stand_in}" for stand_in in self.manifest.stand_ins)
        return f"{self.study.title} (budget={self.manifest.budget}{stand_ins})"


def _pooled(
    references: list[RunReference], archive: Archive
) -> list[tuple[RunReference, RunFolder, Record | None, str]]:
    """A cell's runs, each with the reason, if any, why it cannot be pooled with the first that is scored."""
    pooled, first, seeds = [], None, set()
    for reference in references:
        copy = archive.find(reference)
        excluded = "its record cannot be read" if copy.unreadable else ""
        if copy.record and reference.evaluation in copy.record.evaluations:
            scoring = Scoring(reference, copy.record)
            first = first or scoring
            if reference.seed in seeds:
                excluded = f"the cell already has seed {reference.seed}"
            elif obstacle := pooling_obstacle(first, scoring):
                excluded = f"it differs in {obstacle} from seed {first.reference.seed} of its cell"
            else:
                seeds.add(reference.seed)
        pooled.append((reference, copy.folder, copy.record, excluded))
    return pooled


@dataclass(frozen=True)
class Comparison:
    effect: Effect | None = None
    obstacle: str = ""  # why there is no effect


class Baseline:
    """A cell that others are compared with. It reads the scores of its test rows once."""

    def __init__(self, runs: list[Seed]) -> None:
        self.runs = runs
        self._by_seed = {run.reference.seed: run for run in runs if run.value is not None}
        self._scores: dict[int, NDArray | None] = {}

    def compare(self, runs: list[Seed], sign: int, relative: bool = False) -> Comparison:
        if not (runs and self.runs):
            return Comparison(obstacle="the data is not at hand")
        finished = (run for run in runs if run.value is not None)
        pairs = [(run, base) for run in finished if (base := self._by_seed.get(run.reference.seed))]
        for run, base in pairs:
            assert run.record and base.record  # noqa: PT018  both have a value
            if run.metric != base.metric:
                return Comparison(obstacle="the metrics differ")
            if found := pairing_obstacle(
                Scoring(run.reference, run.record), Scoring(base.reference, base.record)
            ):
                return Comparison(obstacle=f"the runs differ in {found}")
        if len(pairs) < 2:
            return Comparison(obstacle="fewer than two finished pairs")
        try:
            by_row = self._by_row(pairs, sign)
        except InputError as error:
            return Comparison(obstacle=str(error))
        bases = [base.value or 0.0 for _, base in pairs]
        differences = [sign * ((run.value or 0.0) - (base.value or 0.0)) for run, base in pairs]
        if not relative:
            return Comparison(Effect.of(differences, by_row[0] if by_row else None))
        if fmean(bases) == 0:
            return Comparison(obstacle="a relative effect needs a baseline that is not zero")
        return Comparison(relative_effect(differences, bases, by_row))

    def _by_row(self, pairs: list[tuple[Seed, Seed]], sign: int) -> tuple[NDArray, NDArray] | None:
        """The differences and the baseline's scores as seeds × test rows, if every run has the same rows."""
        ours, theirs = [], []
        for run, base in pairs:
            if (seed := base.reference.seed) not in self._scores:
                self._scores[seed] = base.example_scores()
            if (base_scores := self._scores[seed]) is None or (scores := run.example_scores()) is None:
                return None
            ours.append(scores)
            theirs.append(base_scores)
        if len({scores.shape for scores in (*ours, *theirs)}) > 1:
            return None
        table = np.array(theirs)
        return sign * (np.array(ours) - table), table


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


@dataclass(frozen=True)
class Verdict:
    word: str
    detail: str = ""
    effect: Effect | None = None
    scope: tuple[str, ...] = ()  # how the setting differs from the paper's

    def __str__(self) -> str:
        detail = f": {self.detail}" if self.detail else ""
        scope = f" (for {'; '.join(self.scope)}: not yet a verdict on the paper)" if self.scope else ""
        return f"{self.word}{detail}{scope}"


def decide(effect: Effect, claimed: float) -> tuple[str, str]:
    """The first rule that fits, and any detail."""
    low, high = effect.interval()
    if high < 0:
        return "contradicted", ""
    if high < claimed:
        return "smaller than claimed", ""
    if low > 0:
        return "supported", ""
    if seeds := effect.seeds_to_decide(claimed):
        return "inconclusive", f"about {seeds} seeds would decide it"
    if effect.row_variance:
        return "inconclusive", "the test set is too small for more seeds to decide it"
    return "inconclusive", f"even {MOST_SEEDS:,} seeds would not decide it"


def judge(claim: Claim, results: Results) -> Verdict:
    sides = {name: results.cells[name, claim.column] for name in (claim.row, claim.baseline)}
    scope = _scope(claim, results, [run for runs in sides.values() for run in runs])
    diverged = [
        f"{name}, seed {run.reference.seed}"
        for name, runs in sides.items()
        for run in runs
        if run.status == "diverged"
    ]
    if diverged:
        more = [f"and {len(diverged) - MOST_NAMED} more"] * (len(diverged) > MOST_NAMED)
        return Verdict("diverged", "; ".join(diverged[:MOST_NAMED] + more), scope=scope)
    baseline = Baseline(sides[claim.baseline])
    comparison = baseline.compare(sides[claim.row], results.direction(claim.column), claim.relative)
    if comparison.effect is None:
        return Verdict("not tested", comparison.obstacle)
    return Verdict(*decide(comparison.effect, claim.by), comparison.effect, scope)


def verdicts(results: Results) -> list[tuple[Claim, Verdict]]:
    return [(claim, judge(claim, results)) for claim in results.study.claims]


def _scope(claim: Claim, results: Results, runs: list[Seed]) -> tuple[str, ...]:
    manifest, metric = results.manifest, results.columns[claim.column].metric
    scope = list(manifest.stand_ins)
    if manifest.changes:
        scope.append("changed settings" if manifest.budget == "paper" else f"budget={manifest.budget}")
    if claim.paper_metrics and metric not in claim.paper_metrics:
        scope.append(f"the substitute metric {metric}")
    scope += [caveat for run in runs if run.evaluation for caveat in run.evaluation.caveats]
    return tuple(dict.fromkeys(scope))
