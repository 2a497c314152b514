"""Paired effects, intervals that hold however often one looks, and the verdicts that they give."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from numbers import Integral
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaln, stdtr, stdtrit

from ebmlab.errors import InputError

ERROR = 0.05
# How a claim's interval spends that: at the planned number of seeds, on all smaller ones, and on all larger.
AT_THE_PLAN, BEFORE, AFTER = 0.035, 0.0025, 0.0125
MAX_SEEDS = 10_000
FLOAT32_ROUNDING, FLOAT64_ROUNDING = 2.0**-23, 2.0**-52
NO_SPREAD = "every pair differs by the same amount, so the seeds give no interval"

Interval = tuple[float, float]


@dataclass(frozen=True)
class Effect:
    """The mean of the seeds' paired differences, with what its uncertainty is made of."""

    mean: float
    seeds: int
    seed_variance: float
    # The variance of the mean that comes from sampling test rows, which more seeds cannot lower.
    row_variance: float = 0.0
    rows: int = 0  # 0 if the scores of single test rows are not known
    folds: int = 0  # if each seed is a cross-validation. `seed_variance` is then that of single folds.

    @classmethod
    def of_folds(cls, differences: ArrayLike, baselines: ArrayLike, relative: bool = False) -> "Effect":
        """From repeated cross-validation, as seeds × folds."""
        seeds, folds = np.shape(differences)
        effect = cls.of(np.ravel(differences).tolist(), np.ravel(baselines).tolist(), relative)
        return replace(effect, seeds=seeds, folds=folds)

    @classmethod
    def of(
        cls,
        differences: Sequence[float],
        baselines: Sequence[float],
        relative: bool = False,
        by_row: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> "Effect":
        """From two seeds or more. `by_row` holds the first two arguments as seeds × test rows.

        A `relative` effect is in percent of the baseline's mean, by the delta method. The mean of each seed's
        own ratio would be biased by the baseline's noise, and with many seeds would support a null effect.
        """
        seeds = len(differences)
        mean, base = math.fsum(differences) / seeds, math.fsum(baselines) / seeds
        ratio, unit = (mean / base, 100 / abs(base)) if relative else (0.0, 1.0)
        # What the rounding of the scores, in float64 or before that in float32, makes of equal differences.
        size = max(map(abs, baselines)) + abs(mean)
        rounding = 4 * FLOAT64_ROUNDING * size + min(FLOAT32_ROUNDING * size, 1e-3 * abs(mean))

        residuals = [d - ratio * b for d, b in zip(differences, baselines, strict=True)]
        spread = mean_and_sem(residuals)[1] * math.sqrt(seeds)
        effect = cls(unit * mean, seeds, (unit * spread) ** 2 if spread > rounding else 0.0)
        if by_row is None or (table := np.asarray(by_row[0]) - ratio * np.asarray(by_row[1])).shape[1] < 2:
            return effect
        # Two-way analysis of variance. Noise that is particular to one seed on one row is already part
        # of the seeds' variance, so it is taken out of the rows'.
        rows, row_means = table.shape[1], table.mean(0)
        noise = float((table - row_means).var(1, ddof=1).sum()) / (seeds - 1)
        variance = float(row_means.var(ddof=1)) - (noise / seeds if effect.seed_variance else 0.0)
        return replace(effect, row_variance=unit**2 * variance / rows * (variance > rounding**2), rows=rows)

    @property
    def has_spread(self) -> bool:
        return bool(self.seed_variance or self.row_variance)

    def interval(self, planned: int | None, seeds: int | None = None) -> Interval:
        """One of a sequence that covers at 95% at all numbers of seeds at once.

        With `seeds`, the one that so many would give at the same mean and spread.
        """
        seeds = seeds or self.seeds
        return self._around(
            seeds, standard_errors(seeds, planned), AT_THE_PLAN if seeds == planned else AFTER
        )

    def fixed_interval(self, family: int = 1) -> Interval:
        """For this number of seeds alone. Those of a `family` of effects hold all at once (Bonferroni)."""
        return self._around(self.seeds, _student(self.seeds, ERROR / family), ERROR / family)

    def _around(self, seeds: int, multiple: float, row_error: float) -> Interval:
        if not self.has_spread:
            return -math.inf, math.inf
        # Each variance has its own t (Banerjee). Satterthwaite's pooled degrees of freedom cover
        # only 88% with two seeds.
        square = multiple**2 * self.seed_variance / seeds
        if self.folds:
            # Folds share their rows. Nadeau and Bengio add the ratio of test to training rows to 1 / fits.
            fits = seeds * self.folds
            square = _student(fits, row_error) ** 2 * self.seed_variance * (1 / fits + 1 / (self.folds - 1))
        elif self.row_variance:
            square += _student(self.rows, row_error) ** 2 * self.row_variance
        return self.mean - math.sqrt(square), self.mean + math.sqrt(square)


@dataclass(frozen=True)
class Verdict:
    """What paired seeds say of a claim. Without an effect that is NaN; without an interval it is infinite."""

    verdict: str
    detail: str = ""
    effect: float = math.nan  # positive is better
    low: float = -math.inf
    high: float = math.inf
    seeds: int = 0
    test_rows: int = 0
    folds: int = 0

    @property
    def has_interval(self) -> bool:
        return math.isfinite(self.low)

    def __str__(self) -> str:
        return f"{self.verdict}: {self.detail}" if self.detail else self.verdict


def verdict(
    baseline: Iterable[float | None],
    candidate: Iterable[float | None],
    claimed: float | None = None,
    planned: int | None = None,
    better: Literal["higher", "lower"] = "higher",
) -> Verdict:
    """Does `candidate` beat `baseline`? The scores are paired by position, one pair for each seed.

    `claimed` is the size of the gain, and `planned` the number of seeds that was fixed in advance. The 95%
    interval holds however often you add seeds and ask again. None stands for a seed that failed.
    """
    if better not in ("higher", "lower"):
        raise InputError(f"better must be 'higher' or 'lower', not {better!r}")
    if claimed is not None and not 0 <= claimed < math.inf:
        raise InputError(f"claimed is the size of a gain, so it must be zero or more, not {claimed}")
    if planned is not None and not (isinstance(planned, Integral) and planned >= 2):
        raise InputError(f"planned must be a whole number of seeds, at least 2, not {planned!r}")
    sides = {"baseline": _scores("baseline", baseline), "candidate": _scores("candidate", candidate)}
    theirs, ours = ([math.nan if score is None else score for score in side] for side in sides.values())
    if len(ours) != len(theirs):
        raise InputError(f"scores are paired, but baseline has {len(theirs)} and candidate has {len(ours)}")
    for name, scores in sides.items():
        if lost := [score for score in scores if score is None or not math.isfinite(score)]:
            word = "failed" if None in lost else "diverged"
            return Verdict(word, f"the {name} has no finite score for {len(lost)} of {len(scores)} seeds")
    if len(ours) < 2:
        return Verdict("not tested", "fewer than two pairs")
    sign = 1 if better == "higher" else -1
    differences = [sign * (a - b) for a, b in zip(ours, theirs, strict=True)]
    return decide(Effect.of(differences, theirs), claimed or 0.0, planned)


def decide(
    effect: Effect, claimed: float, planned: int | None, over_placebo: Effect | None = None
) -> Verdict:
    """The first rule that fits. With a placebo, a gain or a loss counts only if it shows against that too."""

    def word(seeds: int) -> str:
        low, high = effect.interval(planned, seeds)
        least, most = over_placebo.interval(planned, seeds) if over_placebo else (low, high)
        if high < 0 and most < 0:
            return "contradicted"
        if claimed and high < claimed:
            return "smaller than claimed"
        return "supported" if low > 0 and least > 0 else "inconclusive"

    found, detail = (word(effect.seeds), "") if effect.has_spread else ("not tested", NO_SPREAD)
    if found == "inconclusive":
        if seeds := _fewest(lambda seeds: word(seeds) != found, effect.seeds, planned):
            detail = f"at this mean and spread, about {seeds:,} seeds would decide it"
        elif effect.row_variance or effect.folds:
            rows = "data set" if effect.folds else "test set"
            detail = f"at this mean, the {rows} is too small for more seeds to decide it"
        else:
            detail = f"at this mean and spread, even {MAX_SEEDS:,} seeds would not decide it"
    return Verdict(
        found, detail, effect.mean, *effect.interval(planned), effect.seeds, effect.rows, effect.folds
    )


@cache
def standard_errors(seeds: int, planned: int | None) -> float:
    """Half a claim's interval. With normal noise, the chance that any number of seeds misses is under 5%."""
    if seeds == planned:
        return _student(seeds, AT_THE_PLAN)
    if seeds < (planned or 3):
        return _student(seeds, BEFORE / ((planned or 3) - 2))
    # The confidence sequence for a normal mean of Lai (1976), from the first number of seeds that is left.
    first, error = (planned + 1, AFTER) if planned else (3, ERROR - BEFORE)
    level = first * math.log1p(_opening(first - 1, error) ** 2 / (first - 1)) + math.log(seeds / first)
    return math.sqrt((seeds - 1) * math.expm1(level / seeds))


def mean_and_sem(values: Sequence[float]) -> tuple[float, ...]:
    """The mean, and its standard error if there are two values or more."""
    # Not NumPy, whose overhead on a few seeds is most of a large report's time.
    mean, count = math.fsum(values) / len(values), len(values)
    if count < 2:
        return (mean,)
    return mean, math.hypot(*[value - mean for value in values]) / math.sqrt(count * (count - 1))


def _scores(name: str, scores: Iterable[float | None]) -> list[float | None]:
    try:
        if isinstance(scores, str | bytes | dict | set):
            raise TypeError(f"a {type(scores).__name__} is not one")
        return [None if score is None else float(score) for score in scores]
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a sequence of numbers, one for each seed: {error}") from None


def _fewest(decides: Callable[[int], bool], seeds: int, planned: int | None) -> int | None:
    """Intervals narrow as seeds are added, except just after the planned number."""
    if planned and seeds < planned and decides(planned):
        return planned
    counts = range(max(seeds, planned or 0) + 1, MAX_SEEDS + 1)
    position = bisect_left(counts, True, key=decides)
    return counts[position] if position < len(counts) else None


@cache
def _student(count: int, error: float) -> float:
    return -float(stdtrit(count - 1, error / 2))


@cache
def _opening(freedom: int, error: float) -> float:
    """The sequence's first quantile a, at which 2 (P(t > a) + a p(a)) is its whole error."""
    low, high = 1.0, 1e3
    while high - low > 1e-9:
        a = (low + high) / 2
        log_density = -(freedom + 1) / 2 * math.log1p(a * a / freedom) - betaln(0.5, freedom / 2)
        missed = 2 * (stdtr(freedom, -a) + a * math.exp(log_density) / math.sqrt(freedom))
        low, high = (a, high) if missed > error else (low, a)
    return high
