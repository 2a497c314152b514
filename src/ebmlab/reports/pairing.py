"""Pair the runs of two cells by seed, and estimate the effect of one over the other."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.reports.seeds import Seed
from ebmlab.reports.statistics import Effect
from ebmlab.store.archive import device_name, pairing_obstacle

Pair = tuple[Seed, Seed]  # a cell's run, and the baseline's run of the same seed


class IncomparableError(Exception):
    """Two cells give no effect. The message says why, in words that fit into a table."""


@dataclass(frozen=True, slots=True)
class MixedDevices:
    """This counts the pairs whose runs used different devices, and so drew different random numbers.

    Their differences are noisier, but they are still independent from seed to seed, so the interval holds.
    """

    pairs: int = 0
    devices: tuple[str, ...] = ()

    @classmethod
    def among(cls, cells: Sequence[list[Seed]]) -> "MixedDevices":
        """Find the seeds whose finished runs in these cells did not all use the same device."""
        by_seed: dict[int, set[str]] = defaultdict(set)
        for cell in cells:
            for run in cell:
                if run.record and run.value is not None:
                    by_seed[run.reference.seed].add(device_name(run.record.provenance))
        mixed = [devices for devices in by_seed.values() if len(devices) > 1]
        return cls(len(mixed), tuple(sorted(set().union(*mixed))))


class Pairing:
    """Estimate paired effects within one study. With `any_code`, runs that other code made are paired too."""

    def __init__(self, any_code: bool) -> None:
        self._any_code = any_code
        # One baseline is compared with many rows, so its scores of single test rows are loaded once.
        self._baseline_scores: dict[tuple[str, str, str], NDArray | None] = {}

    def effect(self, cell: list[Seed], baseline: list[Seed], sign: int, relative: bool = False) -> Effect:
        """Return the effect of `cell` over `baseline`, or raise `IncomparableError`.

        Args:
            cell: The seeds of the candidate.
            baseline: The seeds of the baseline. Only seeds that finished in both count.
            sign: 1 if a higher value is a gain, and -1 if a lower one is.
            relative: Whether to give the effect in percent of the baseline's mean.
        """
        pairs = self._pairs(cell, baseline)
        baselines = [base.value or 0.0 for _, base in pairs]
        if relative and fmean(baselines) == 0:
            raise IncomparableError("a relative effect needs a baseline that is not zero")
        fold_counts = {len(run.by_fold) for pair in pairs for run in pair}
        if len(fold_counts) > 1:
            raise IncomparableError("the runs differ in folds")
        if fold_counts != {0}:
            folds = np.array([run.by_fold for run, _ in pairs])
            baseline_folds = np.array([base.by_fold for _, base in pairs])
            return Effect.of_folds(sign * (folds - baseline_folds), baseline_folds, relative)
        gains = [sign * ((run.value or 0.0) - (base.value or 0.0)) for run, base in pairs]
        try:
            by_row = self._by_row(pairs, sign)
        except InputError as error:
            raise IncomparableError(str(error)) from None
        return Effect.of(gains, baselines, relative, by_row)

    def _pairs(self, cell: list[Seed], baseline: list[Seed]) -> list[Pair]:
        """Match the finished runs by seed, and check that they can be compared."""
        partners = {run.reference.seed: run for run in baseline if run.value is not None}
        pairs = []
        for run in cell:
            base = partners.get(run.reference.seed)
            if base is None or run.value is None:
                continue
            assert run.scoring and base.scoring  # noqa: PT018  A seed with a value has been scored.
            if run.metric != base.metric:
                raise IncomparableError("the metrics differ")
            if difference := pairing_obstacle(base.scoring, run.scoring, self._any_code):
                raise IncomparableError(f"the runs differ in {difference}")
            pairs.append((run, base))
        if len(pairs) < 2:
            raise IncomparableError("fewer than two finished pairs")
        return pairs

    def _by_row(self, pairs: list[Pair], sign: int) -> tuple[NDArray, NDArray] | None:
        """Return the gains and the baseline's scores as `(seeds, rows)`, if all runs stored the same rows."""
        cell_rows = []
        baseline_rows = []
        for run, base in pairs:
            key = (base.reference.folder, base.reference.evaluation, base.metric)
            if key not in self._baseline_scores:
                self._baseline_scores[key] = base.example_scores()
            base_scores = self._baseline_scores[key]
            if base_scores is None:
                return None
            scores = run.example_scores()
            if scores is None:
                return None
            cell_rows.append(scores)
            baseline_rows.append(base_scores)
        if len({scores.shape for scores in (*cell_rows, *baseline_rows)}) > 1:
            return None
        baseline_table = np.array(baseline_rows)
        return sign * (np.array(cell_rows) - baseline_table), baseline_table
