"""Confidence intervals for paired effects."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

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
    rows: int = 2

    @classmethod
    def of(cls, by_seed: ArrayLike, by_test_row: ArrayLike | None = None) -> "Effect":
        seeds = np.asarray(by_seed, dtype=float)
        effect = (float(seeds.mean()), len(seeds), float(seeds.var(ddof=1)))
        if by_test_row is None or len(rows := np.asarray(by_test_row, dtype=float)) < 2:
            return cls(*effect)
        return cls(*effect, float(rows.var(ddof=1) / len(rows)), len(rows))

    def interval(self, seeds: int | None = None) -> tuple[float, float]:
        """The t interval, or the one that `seeds` seeds would give with the same mean and spread."""
        seeds = seeds or self.seeds
        parts = (self.seed_variance / seeds, self.row_variance)
        if (variance := sum(parts)) == 0:
            return self.mean, self.mean
        # Welch-Satterthwaite; without test rows it is seeds - 1.
        freedom = 1 / (
            (parts[0] / variance) ** 2 / (seeds - 1) + (parts[1] / variance) ** 2 / (self.rows - 1)
        )
        half_width = float(stats.t.ppf((1 + CONFIDENCE) / 2, freedom)) * math.sqrt(variance)
        return self.mean - half_width, self.mean + half_width

    def seeds_to_decide(self, claimed: float) -> int | None:
        """The fewest seeds at which the interval would exclude zero or the claim, if there are any."""

        def decides(seeds: int) -> bool:
            low, high = self.interval(seeds)
            return low > 0 or high < claimed

        counts = range(self.seeds + 1, MOST_SEEDS + 1)
        position = bisect_left(counts, True, key=decides)
        return counts[position] if position < len(counts) else None


def mean_and_sem(values: ArrayLike) -> tuple[float, ...]:
    """The mean, and its standard error if there are two values or more."""
    sample = np.asarray(values, dtype=float)
    sem = [float(sample.std(ddof=1) / math.sqrt(len(sample)))] if len(sample) > 1 else []
    return (float(sample.mean()), *sem)
