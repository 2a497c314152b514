"""A study's manifest joined with its runs' records: cells, contrasts and verdicts."""

import math
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, takewhile
from pathlib import Path
from statistics import fmean, median

import numpy as np
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.reports.statistics import (
    FLOAT32_ROUNDING,
    FLOAT64_ROUNDING,
    NO_SPREAD,
    Effect,
    Interval,
    Verdict,
    decide,
)
from ebmlab.store.archive import (
    Archive,
    Copy,
    ScoredRun,
    changed_code,
    first_plan,
    pairing_obstacle,
    pooling_obstacle,
    result_settings,
)
from ebmlab.store.manifests import PLACEBO, Claim, Contrasts, Manifest, RunReference
from ebmlab.store.records import BY_FOLD, TRAINING_TIME, Evaluation, Record, RunFolder

Place = tuple[str, str]  # a row and a column
LOST = ("diverged", "collapsed", "failed")  # a seed that ends so counts against its row
NOISE, TOO_SMALL = "noise so far", "β is too small to act"


@dataclass(slots=True)
class Seed:
    """One seed of one cell. Only a finished one has a value."""

    reference: RunReference
    folder: RunFolder
    record: Record | None
    metric: str
    excluded: str = ""  # why it may not count in this cell
    scoring: ScoredRun | None = None
    status: str = field(init=False)
    value: float | None = field(init=False, default=None)
    cause: str = field(init=False, default="")  # of a lost seed

    def __post_init__(self) -> None:
        record = self.record
        if self.excluded or record is None:
            self.status = "excluded" if self.excluded else "unfinished"
        elif (scored := self.evaluation) is None:
            self.cause, stopped = record.message, "failed" if record.message else "unfinished"
            self.status = record.status if record.status in LOST else stopped
        elif scored.collapsed:
            self.status, self.cause = "collapsed", scored.collapsed
        elif self.metric == TRAINING_TIME:
            self.status, self.value = "finished", record.provenance.training_core_seconds
        elif (value := scored.metrics.get(self.metric)) is None:
            self.status, self.cause = "failed", f"it gives no {self.metric}, only {', '.join(scored.metrics)}"
        elif not math.isfinite(value):
            self.status, self.cause = "diverged", f"its {self.metric} is {value}"
        else:
            self.status, self.value = "finished", value

    @property
    def evaluation(self) -> Evaluation | None:
        return self.scoring.evaluation if self.scoring else None

    @property
    def by_fold(self) -> list[float]:
        """Empty unless its value is the mean of a cross-validation."""
        found = self.evaluation and self.evaluation.details.get(BY_FOLD.format(self.metric))
        return found if isinstance(found, list) else []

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


@dataclass(frozen=True, slots=True)
class Contrast:
    """An effect that nobody claimed. It gets an interval that holds with all the others, and no verdict."""

    row: str
    column: str
    baseline: Place
    effect: Effect | None
    interval: Interval | None
    obstacle: str  # why there is no interval
    lost: Counter[str]  # the seeds of this cell and of the baseline, by how they were lost


@dataclass(frozen=True)
class Judgement:
    claim: Claim
    verdict: Verdict
    scope: tuple[str, ...]  # how the setting differs from the one that the claim is about
    placebo: float | None = None  # its effect, in the claim's unit
    undecided: bool = False  # whether more seeds could give a verdict


class Results:
    def __init__(self, manifest: Manifest, runs: Path | Archive) -> None:
        self._archive = runs if isinstance(runs, Archive) else Archive(runs)
        self.manifest, self.study = manifest, manifest.study
        self.columns = {column.name: column for column in self.study.columns}
        self.cells: dict[Place, list[Seed]] = {}
        self._base_scores: dict[tuple[str, str, str], NDArray | None] = {}
        references: list[RunReference] | None = None
        for cell in manifest.cells:
            if cell.runs != references:  # a row's columns often share their runs
                references, pooled = cell.runs, list(self._pooled(cell.runs))
            metric = self.columns[cell.column].metric
            self.cells[cell.row, cell.column] = [
                Seed(reference, copy.folder, copy.record, metric, excluded, scoring)
                for reference, copy, excluded, scoring in pooled
            ]

    @cached_property
    def runs(self) -> list[Seed]:
        """Each scoring of each run, once."""
        everything = (run for runs in self.cells.values() for run in runs)
        return list(
            {(r.reference.folder, r.reference.evaluation, r.excluded): r for r in everything}.values()
        )

    @cached_property
    def planned(self) -> int | None:
        return first_plan(self.manifest, self._archive)

    @property
    def title(self) -> str:
        stand_ins = "".join(f", on {stand_in}" for stand_in in self.manifest.stand_ins)
        any_code = ", with runs made by other code" * self.manifest.any_code
        return f"{self.study.title} (budget={self.manifest.budget}{stand_ins}{any_code})"

    def values(self, row: str, column: str) -> list[float]:
        return [run.value for run in self.cells[row, column] if run.value is not None]

    def lost(self, row: str, column: str) -> Counter[str]:
        return Counter(run.status for run in self.cells[row, column] if run.status in LOST)

    def direction(self, column: str) -> int:
        """1 if higher is better in the column, -1 if lower is, and 0 for a diagnostic."""
        return {"higher": 1, "lower": -1, None: 0}[self.manifest.better(self.columns[column])]

    def below_floor(self, row: str, column: str) -> bool:
        floor = self.study.floor
        if floor is None or floor == row or not (direction := self.direction(column)):
            return False
        ours, trivial = self.values(row, column), self.values(floor, column)
        if not (ours and trivial):
            return False
        return bool(self.lost(row, column)) or direction * (fmean(ours) - fmean(trivial)) <= 1e-9

    def comparable(self, column: str) -> bool:
        """Whether the column's published figures are on the scale of ours."""
        claimed = (c.paper_metrics for c in self.study.claims if c.column == column and c.paper_metrics)
        metrics = self.study.published.metrics.get(column, next(claimed, None))
        return not self.manifest.stand_ins and (metrics is None or self.columns[column].metric in metrics)

    def contrasts(self) -> list[Contrast]:
        if not (asked := self.study.contrasts):
            return []
        found = []
        for place, base in self._contrasted(asked):
            if lost := self.lost(*place) + self.lost(*base):
                effect: Effect | str = ", ".join(f"{count} {status}" for status, count in lost.items())
            else:
                effect = self._effect(self.cells[place], self.cells[base], self.direction(place[1]) or 1)
            if isinstance(effect, str):
                found.append(Contrast(*place, base, None, None, effect, lost))
            else:
                found.append(
                    Contrast(*place, base, effect, None, "no spread" * (not effect.has_spread), lost)
                )
        family = sum(not contrast.obstacle for contrast in found)
        return [
            replace(c, interval=c.effect.fixed_interval(family)) if c.effect and not c.obstacle else c
            for c in found
        ]

    def judge(self, claim: Claim) -> Judgement:
        names = [claim.row, claim.baseline]
        if self.study.placebo == claim.baseline and claim.row != PLACEBO:
            names.append(PLACEBO)
        cells = [self.cells[name, claim.column] for name in names]
        scope, smoke = self._scope(claim, cells[0] + cells[1]), self.manifest.budget == "smoke"
        if losses := "; ".join(
            text for name, cell in zip(names, cells, strict=True) for text in _losses(name, cell)
        ):
            lost = self.lost(claim.row, claim.column) + self.lost(claim.baseline, claim.column)
            word = next((word for word in LOST if word in lost and not smoke), "not tested")
            return Judgement(claim, Verdict(word, losses), scope)

        ours, theirs, *placebo = _up_to_the_first_gap(cells)
        sign = self.direction(claim.column)
        effects = [self._effect(cell, theirs, sign, claim.relative) for cell in (ours, *placebo)]
        effects += [self._effect(ours, cell, sign) for cell in placebo]
        if obstacle := next((effect for effect in effects if isinstance(effect, str)), ""):
            missing = not all(cells)
            return Judgement(
                claim, Verdict("not tested", "the data is not at hand" if missing else obstacle), ()
            )
        effect, *controls = (effect for effect in effects if isinstance(effect, Effect))
        noise = controls[0].mean if controls else None
        plain = decide(effect, claim.by, self.planned)
        if smoke:
            detail = "budget=smoke only shows that everything runs"
            return Judgement(claim, replace(plain, verdict="not tested", detail=detail), (), noise)
        if ratio := _ratio_below_rounding(ours, theirs):
            # Whatever the rows then differ by is magnified rounding, and so neither a gain nor a loss.
            word = "smaller than claimed" if claim.by and plain.high < claim.by else "inconclusive"
            detail = (
                f"{TOO_SMALL}, as its gradient is below rounding error (a median {ratio:.0e} of the loss's)"
            )
            return Judgement(claim, replace(plain, verdict=word, detail=detail), scope, noise)
        found = decide(effect, claim.by, self.planned, controls[1]) if controls else plain
        if noise is not None and found.has_interval and found.verdict not in ("supported", "contradicted"):  # noqa: SIM102
            if found.verdict != plain.verdict or abs(noise) >= abs(effect.mean):
                detail = "; ".join(filter(None, [f"{NOISE}, as the placebo matches it", found.detail]))
                found = replace(found, detail=detail)
        # Counts can tie by chance. Rows that are equal, or that ignore the seed, would tie for ever.
        tied = found.detail == NO_SPREAD and bool(effect.mean) and len({run.value for run in theirs}) > 1
        return Judgement(claim, found, scope, noise, tied or found.verdict == "inconclusive")

    def _scope(self, claim: Claim, runs: list[Seed]) -> tuple[str, ...]:
        manifest, metric = self.manifest, self.columns[claim.column].metric
        scope = list(manifest.stand_ins)
        if self.study.published.values:
            if manifest.changes:
                scope.append(
                    "changed settings" if manifest.budget == "paper" else f"budget={manifest.budget}"
                )
            scope += [caveat for run in runs if run.evaluation for caveat in run.evaluation.caveats]
        if claim.paper_metrics and metric not in claim.paper_metrics:
            scope.append(f"the substitute metric {metric}")
        return tuple(dict.fromkeys(scope))

    def _pooled(
        self, references: list[RunReference]
    ) -> Iterator[tuple[RunReference, Copy, str, ScoredRun | None]]:
        """A cell's runs, each with its scoring, or the reason why it cannot be pooled with those before."""
        first, seeds, any_code = None, set(), self.manifest.any_code
        code: dict[str, str] = {}
        for reference in references:
            copy, scoring = self._archive.find(reference), None
            excluded = "its record cannot be read" if copy.unreadable else ""
            if copy.record and reference.evaluation in copy.record.evaluations:
                scoring = ScoredRun(reference, copy.record)
                first = first or scoring
                if reference.seed in seeds:
                    excluded = f"the cell already has seed {reference.seed}"
                elif obstacle := pooling_obstacle(first, scoring, any_code):
                    excluded = f"it differs in {obstacle} from seed {first.reference.seed} of its cell"
                elif not any_code and changed_code(scoring.code, code):
                    excluded = "it differs in code from another seed of its cell"
                else:
                    seeds.add(reference.seed)
                    code |= scoring.code
            yield reference, copy, excluded, None if excluded else scoring

    def _contrasted(self, asked: Contrasts) -> Iterator[tuple[Place, Place]]:
        """Each cell to compare, with its baseline."""
        columns = asked.columns or [name for name in self.columns if self.direction(name)]
        if asked.column is not None and not asked.columns:
            metric = self.columns[asked.column].metric
            columns = [name for name in columns if self.columns[name].metric == metric]
        for row in self.study.rows:
            for column in dict.fromkeys(columns):
                base = (asked.row, column) if asked.row is not None else (row.name, str(asked.column))
                if base != (row.name, column):
                    yield (row.name, column), base

    def _effect(
        self, cell: list[Seed], baseline: list[Seed], sign: int, relative: bool = False
    ) -> Effect | str:
        """Paired by seed, or the reason why there is none."""
        partners = {run.reference.seed: run for run in baseline if run.value is not None}
        finished = (run for run in cell if run.value is not None)
        pairs = [(run, base) for run in finished if (base := partners.get(run.reference.seed))]
        for run, base in pairs:
            assert run.scoring and base.scoring  # noqa: PT018  both have a value
            if run.metric != base.metric:
                return "the metrics differ"
            if found := pairing_obstacle(run.scoring, base.scoring, self.manifest.any_code):
                return f"the runs differ in {found}"
        if len(pairs) < 2:
            return "fewer than two finished pairs"
        bases = [base.value or 0.0 for _, base in pairs]
        if relative and fmean(bases) == 0:
            return "a relative effect needs a baseline that is not zero"
        if len(folds := {len(run.by_fold) for pair in pairs for run in pair}) > 1:
            return "the runs differ in folds"
        if folds != {0}:
            ours, theirs = (np.array([run.by_fold for run in side]) for side in zip(*pairs, strict=True))
            return Effect.of_folds(sign * (ours - theirs), theirs, relative)
        differences = [sign * ((run.value or 0.0) - (base.value or 0.0)) for run, base in pairs]
        try:
            return Effect.of(differences, bases, relative, self._by_row(pairs, sign))
        except InputError as error:
            return str(error)

    def _by_row(self, pairs: list[tuple[Seed, Seed]], sign: int) -> tuple[NDArray, NDArray] | None:
        """The differences and the baseline's scores as seeds × test rows, if every run has the same rows."""
        ours, theirs = [], []
        for run, base in pairs:
            if (
                key := (base.reference.folder, base.reference.evaluation, base.metric)
            ) not in self._base_scores:
                self._base_scores[key] = base.example_scores()
            if (base_scores := self._base_scores[key]) is None or (scores := run.example_scores()) is None:
                return None
            ours.append(scores)
            theirs.append(base_scores)
        if len({scores.shape for scores in (*ours, *theirs)}) > 1:
            return None
        table = np.array(theirs)
        return sign * (np.array(ours) - table), table


def ranges(numbers: Sequence[int]) -> str:
    """Such as `0, 1, 2`, or `0 to 9, 12`."""
    stretches = (
        [n for _, n in pairs] for _, pairs in groupby(enumerate(sorted(set(numbers))), lambda p: p[1] - p[0])
    )
    return ", ".join(
        f"{run[0]} to {run[-1]}" if len(run) > 4 else ", ".join(map(str, run)) for run in stretches
    )


def _losses(row: str, cell: list[Seed]) -> Iterator[str]:
    for status in LOST:
        if seeds := [run.reference.seed for run in cell if run.status == status]:
            yield f"{row} {status} in {len(seeds)} of {len(cell)} seeds ({ranges(seeds)})"


def _up_to_the_first_gap(cells: list[list[Seed]]) -> list[list[Seed]]:
    """The seeds that all cells have, up to the first with no value: the quick ones are no fair sample."""
    shared = sorted(set.intersection(*({run.reference.seed for run in cell} for cell in cells)))
    finished = [{run.reference.seed for run in cell if run.value is not None} for cell in cells]
    kept = set(takewhile(set.intersection(*finished).__contains__, shared))
    return [[run for run in cell if run.reference.seed in kept] for cell in cells]


def _ratio_below_rounding(*cells: list[Seed]) -> float:
    """The gradient ratio, if the cells differ only in a regulariser that rounding would swallow. Else 0."""
    settings, ratios = [], []
    for cell in cells:
        scorings = [run.scoring for run in cell if run.scoring]
        record = scorings[0].record
        settings.append(result_settings(record.config, record.provenance_keys))
        unmeasured = math.inf if record.config.get("beta") else 0.0
        ratios.append(median(s.evaluation.metrics.get("gradient_ratio", unmeasured) for s in scorings))
    ours, theirs = settings
    differing = (key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))
    if not all({"beta", "regulariser"} & set(key.split(".")) for key in differing):
        return 0.0
    rounding = FLOAT64_ROUNDING if str(ours.get("trainer.precision")).startswith("64") else FLOAT32_ROUNDING
    return max(ratios) if max(ratios) < rounding else 0.0
