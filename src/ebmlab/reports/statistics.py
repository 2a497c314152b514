"""Confidence intervals for paired effects."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

CONFIDENCE = 0.95
MOST_SEEDS = 10_000


@dataclass(frozen=True)
class Effect:
    """The mean of the seeds' paired differences, with what its uncertainty is made of."""

    mean: float
    seeds: int
    seed_variance: float
    # The variance of the mean that comes from sampling test rows, which more seeds cannot lower.
    row_variance: float = 0.0
    rows: int = 0  # 0 if the scores of single test rows are not known

    @classmethod
    def of(cls, by_seed: Sequence[float], by_seed_and_row: ArrayLike | None = None) -> "Effect":
        """From two seeds' differences or more, and perhaps the same for each test row."""
        (mean, sem), seeds = mean_and_sem(by_seed), len(by_seed)
        if by_seed_and_row is None or (table := np.asarray(by_seed_and_row, dtype=float)).shape[1] < 2:
            return cls(mean, seeds, sem * sem * seeds)
        # Two-way analysis of variance. Noise that is particular to one seed on one row is already part
        # of the seeds' variance, so it is taken out of the rows'.
        rows, by_row = table.shape[1], table.mean(0)
        noise = float((table - by_row).var(1, ddof=1).sum()) / (seeds - 1)
        row_variance = max(0.0, float(by_row.var(ddof=1)) - noise / seeds) / rows
        return cls(mean, seeds, sem * sem * seeds, row_variance, rows)

    def interval(self, seeds: int | None = None, family: int = 1) -> tuple[float, float]:
        """The t interval, or the one that `seeds` seeds would give with the same mean and spread.

        The intervals of a `family` of effects hold all at once (Bonferroni).
        """
        seeds = seeds or self.seeds
        # Each variance has its own t (Banerjee). Satterthwaite's pooled degrees of freedom cover
        # only 88% with two seeds.
        square = _quantile(seeds - 1, family) ** 2 * self.seed_variance / seeds
        if self.row_variance:
            square += _quantile(self.rows - 1, family) ** 2 * self.row_variance
        return self.mean - math.sqrt(square), self.mean + math.sqrt(square)

    def seeds_to_decide(self, claimed: float) -> int | None:
        """The fewest seeds at which the interval would exclude zero or the claim, if there are any."""

        def decides(seeds: int) -> bool:
            low, high = self.interval(seeds)
            return low > 0 or high < claimed

        counts = range(self.seeds + 1, MOST_SEEDS + 1)
        position = bisect_left(counts, True, key=decides)
        return counts[position] if position < len(counts) else None


def relative_effect(
    differences: Sequence[float], baselines: Sequence[float], by_row: tuple | None = None
) -> Effect:
    """The mean difference in percent of the baseline's mean, by the delta method.

    The mean of each seed's own ratio would be biased by the baseline's noise, and with many seeds would
    support a null effect. `by_row` holds the same two arguments for each seed and test row.
    """
    base = float(np.mean(baselines))
    ratio = float(np.mean(differences)) / base

    def linearised(differences: ArrayLike, baselines: ArrayLike) -> np.ndarray:
        return 100 * (np.asarray(differences) - ratio * (np.asarray(baselines) - base)) / abs(base)

    return Effect.of(linearised(differences, baselines).tolist(), linearised(*by_row) if by_row else None)


def mean_and_sem(values: Sequence[float]) -> tuple[float, ...]:
    """The mean, and its standard error if there are two values or more."""
    # Not NumPy, whose overhead on a few seeds is most of a large report's time.
    mean, count = math.fsum(values) / len(values), len(values)
    if count < 2:
        return (mean,)
    return mean, math.hypot(*[value - mean for value in values]) / math.sqrt(count * (count - 1))


@cache
def _quantile(freedom: int, family: int) -> float:
    return -float(stdtrit(freedom, (1 - CONFIDENCE) / 2 / family))
