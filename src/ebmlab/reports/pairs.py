"""One cell's effect over another's, paired by seed."""

from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.reports.intervals import Effect, relative_effect
from ebmlab.reports.likeness import Scoring, pairing_obstacle
from ebmlab.reports.results import Run


@dataclass(frozen=True)
class Comparison:
    effect: Effect | None = None
    obstacle: str = ""  # why there is no effect


class Baseline:
    """A cell that others are compared with. It reads the scores of its test rows once."""

    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self._by_seed = {run.reference.seed: run for run in runs if run.value is not None}
        self._scores: dict[int, NDArray | None] = {}

    def compare(self, runs: list[Run], sign: int, relative: bool = False) -> Comparison:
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

    def _by_row(self, pairs: list[tuple[Run, Run]], sign: int) -> tuple[NDArray, NDArray] | None:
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
