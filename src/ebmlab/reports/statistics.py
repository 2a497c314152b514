"""Compute paired effects, intervals that stay valid as seeds are added, and the verdicts that follow."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaln, stdtr, stdtrit

from ebmlab.errors import InputError
from ebmlab.reports.directions import Better, sign_of

ERROR = 0.05  # the chance that a claim's interval misses the true effect at any number of seeds
AT_THE_PLAN = 0.035  # the part of ERROR that is spent at the planned number of seeds
BEFORE = 0.0025  # the part that all smaller numbers share
AFTER = 0.0125  # the part that all larger numbers share
FIRM_PAIRS = 6  # With fewer pairs than this, "supported" is provisional.
MAX_SEEDS = 10_000  # where the search for a decisive number of seeds gives up
FLOAT32_ROUNDING = 2.0**-23
FLOAT64_ROUNDING = 2.0**-52
NO_SPREAD = "every pair differs by the same amount, so the seeds give no interval"

Interval = tuple[float, float]


@dataclass(frozen=True)
class Effect:
    """An effect is the mean of the seeds' paired differences, with the variances behind its interval.

    Attributes:
        mean: The mean difference. It is positive if the candidate is better.
        seeds: The number of pairs.
        seed_variance: The variance of one pair's difference, or of one fold's under cross-validation.
        row_variance: The variance of the mean that comes from sampling test rows. More seeds cannot lower it.
        rows: The number of test rows, or 0 if the scores of single rows are not known.
        folds: The number of folds if each seed is a cross-validation, and otherwise 0.
    """

    mean: float
    seeds: int
    seed_variance: float
    row_variance: float = 0.0
    rows: int = 0
    folds: int = 0

    @classmethod
    def of(
        cls,
        differences: Sequence[float],
        baselines: Sequence[float],
        relative: bool = False,
        by_row: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> "Effect":
        """Estimate the effect from two seeds or more.

        Args:
            differences: Each seed's gain over the baseline.
            baselines: Each seed's baseline score.
            relative: Whether to give the effect in percent of the baseline's mean, by the delta method.
                The mean of each seed's own ratio would be biased by the baseline's noise, and with many
                seeds it would support a null effect.
            by_row: The differences and the baseline's scores on single test rows, each `(seeds, rows)`.
        """
        seeds = len(differences)
        mean = math.fsum(differences) / seeds
        baseline_mean = math.fsum(baselines) / seeds
        ratio = mean / baseline_mean if relative else 0.0
        scale = 100 / abs(baseline_mean) if relative else 1.0
        # Equal differences can look this far apart once the scores are rounded to float32 or float64.
        size = max(map(abs, baselines)) + abs(mean)
        rounding = 4 * FLOAT64_ROUNDING * size + min(FLOAT32_ROUNDING * size, 1e-3 * abs(mean))

        residuals = [gain - ratio * base for gain, base in zip(differences, baselines, strict=True)]
        spread = mean_and_sem(residuals)[1] * math.sqrt(seeds)
        effect = cls(scale * mean, seeds, (scale * spread) ** 2 if spread > rounding else 0.0)
        if by_row is None:
            return effect
        row_residuals = np.asarray(by_row[0]) - ratio * np.asarray(by_row[1])
        rows = row_residuals.shape[1]
        if rows < 2:
            return effect
        variance = _variance_between_rows(row_residuals, seeds_vary=bool(effect.seed_variance))
        row_variance = scale**2 * variance / rows if variance > rounding**2 else 0.0
        return replace(effect, row_variance=row_variance, rows=rows)

    @classmethod
    def of_folds(cls, differences: ArrayLike, baselines: ArrayLike, relative: bool = False) -> "Effect":
        """Estimate the effect from repeated cross-validation. Both arrays have shape `(seeds, folds)`."""
        seeds, folds = np.shape(differences)
        effect = cls.of(np.ravel(differences).tolist(), np.ravel(baselines).tolist(), relative)
        return replace(effect, seeds=seeds, folds=folds)

    @property
    def has_spread(self) -> bool:
        """Tell whether the differences vary at all. If they do not, there is no interval."""
        return bool(self.seed_variance or self.row_variance)

    def interval(self, planned: int | None, seeds: int | None = None) -> Interval:
        """Return a claim's interval. The intervals at all numbers of seeds hold together at 95%.

        Args:
            planned: The number of seeds that was fixed in advance, if any.
            seeds: If given, return the interval that this many seeds would give at the same mean and spread.
        """
        seeds = seeds or self.seeds
        error = AT_THE_PLAN if seeds == planned else AFTER
        return self._around_mean(seeds, standard_errors(seeds, planned), error)

    def fixed_interval(self, family: int = 1) -> Interval:
        """Return a t interval for this number of seeds alone, Bonferroni-corrected for `family` effects."""
        error = ERROR / family
        return self._around_mean(self.seeds, _t_quantile(self.seeds, error), error)

    def _around_mean(self, seeds: int, seed_quantile: float, row_error: float) -> Interval:
        if not self.has_spread:
            return -math.inf, math.inf
        if self.folds:
            # Folds share their rows. Nadeau and Bengio add the ratio of test to training rows to 1 / fits.
            fits = seeds * self.folds
            correction = 1 / fits + 1 / (self.folds - 1)
            squared_width = _t_quantile(fits, row_error) ** 2 * self.seed_variance * correction
        else:
            # Each variance gets its own quantile (Banerjee). Satterthwaite's pooled degrees of freedom
            # would cover only 88% with two seeds.
            squared_width = seed_quantile**2 * self.seed_variance / seeds
            if self.row_variance:
                squared_width += _t_quantile(self.rows, row_error) ** 2 * self.row_variance
        half_width = math.sqrt(squared_width)
        return self.mean - half_width, self.mean + half_width


@dataclass(frozen=True)
class Verdict:
    """A verdict is what paired seeds say about a claim. `str()` gives its word and its detail.

    Attributes:
        verdict: The word, such as "supported". `ebmlab.verdict` lists them.
        detail: The reason or the caveat, if there is one.
        effect: The mean paired difference, which is positive if the candidate is better. It is NaN if the
            verdict rests on no effect.
        low: The lower end of the 95% interval, or minus infinity if there is no interval.
        high: The upper end, or infinity.
        seeds: The number of pairs behind the effect, or 0 if there is no effect.
        test_rows: The number of test rows whose sampling the interval also covers, or 0.
        folds: The number of folds in each seed's cross-validation, or 0.
    """

    verdict: str
    detail: str = ""
    effect: float = math.nan
    low: float = -math.inf
    high: float = math.inf
    seeds: int = 0
    test_rows: int = 0
    folds: int = 0

    @property
    def has_interval(self) -> bool:
        """Tell whether `low` and `high` are finite."""
        return math.isfinite(self.low)

    @property
    def provisional(self) -> bool:
        """Tell whether the claim is supported by so few pairs that they could miss a common failure."""
        return self.verdict == "supported" and self.seeds < FIRM_PAIRS

    def __str__(self) -> str:
        return f"{self.verdict}: {self.detail}" if self.detail else self.verdict


def verdict(
    baseline: Iterable[float | None],
    candidate: Iterable[float | None],
    claimed: float | None = None,
    planned: int | None = None,
    better: Better = "higher",
    margin: float | None = None,
) -> Verdict:
    """Judge whether `candidate` beats `baseline`, from one score of each for every seed.

    The effect is the mean of the paired differences, and is positive if the candidate is better. Its 95%
    interval [low, high] stays valid however often you add seeds and ask again. The first rule that fits
    gives the verdict:

        failed                A score is None.
        diverged              A score is NaN or infinite.
        not tested            There are fewer than two pairs, or all pairs differ by the same amount.
        negligible            -margin < low and high < margin
        contradicted          high < 0
        smaller than claimed  high < claimed
        supported             low > 0
        inconclusive          Otherwise. The detail estimates how many seeds would decide.

    No interval can see a failure that no seed showed. With n < 6 pairs, "supported" is therefore
    provisional, and its detail gives the largest failure rate that n seeds miss at least 5% of the time,
    1 - 0.05^(1/n).

    Args:
        baseline: The baseline's n scores, as any sequence or array of shape `(n,)`. None marks a seed that
            failed, and NaN one that diverged.
        candidate: The candidate's n scores, in the same order of seeds.
        claimed: The size of the claimed gain, in the scores' unit. By default any gain supports the claim.
        planned: The number of seeds that was fixed before any score was seen. The interval is narrowest
            there. Without it, all numbers of seeds share the error, and the interval is wider.
        better: "higher" for a score such as accuracy, or "lower" for one such as a loss.
        margin: The size below which an effect does not matter, in the scores' unit. It must be less than
            `claimed`, and is a tenth of it by default. With 0, no effect is negligible.

    Returns:
        A `Verdict`. Its `verdict` is one of the words above, and `detail` gives any reason or caveat.
        `effect`, `low` and `high` are in the scores' unit, and `seeds` counts the pairs. `provisional` is
        True for "supported" on fewer than six pairs.

    Raises:
        InputError: If the scores are not two sequences of numbers of one length, or an argument is invalid.

    Example:
        >>> found = verdict([81.0, 83.0, 80.0], [85.0, 88.0, 83.5], claimed=2, planned=3)
        >>> found.verdict, found.provisional, round(found.low, 1), round(found.high, 1)
        ('supported', True, 1.9, 6.5)
        >>> verdict([81.0, 83.0, 80.0], [80.98, 82.99, 79.98], claimed=2, planned=3).verdict
        'negligible'
    """
    _check_arguments(claimed, planned, better, margin)
    baseline_scores = _as_scores("baseline", baseline)
    candidate_scores = _as_scores("candidate", candidate)
    pairs = len(baseline_scores)
    if len(candidate_scores) != pairs:
        raise InputError(
            f"The scores are paired by seed, but baseline has {pairs} and candidate has "
            f"{len(candidate_scores)}. Give one score of each for every seed."
        )
    finite: dict[str, list[float]] = {}
    for name, scores in (("baseline", baseline_scores), ("candidate", candidate_scores)):
        finite[name] = [score for score in scores if score is not None and math.isfinite(score)]
        if missing := pairs - len(finite[name]):
            word = "failed" if None in scores else "diverged"
            return Verdict(word, f"the {name} has no finite score for {missing} of {pairs} seeds")
    if pairs < 2:
        return Verdict("not tested", "fewer than two pairs")
    gains = [
        sign_of(better) * (score - base)
        for score, base in zip(finite["candidate"], finite["baseline"], strict=True)
    ]
    return decide(Effect.of(gains, finite["baseline"]), claimed or 0.0, planned, margin=margin)


def decide(
    effect: Effect,
    claimed: float,
    planned: int | None,
    over_placebo: Effect | None = None,
    margin: float | None = None,
) -> Verdict:
    """Apply the rules that `verdict` lists to an effect.

    With `over_placebo`, the candidate's effect over a placebo, a gain or a loss counts only if it shows
    against the placebo too.
    """
    limit = negligible_below(claimed, margin)

    def word_at(seeds: int) -> str:
        low, high = effect.interval(planned, seeds)
        placebo_low, placebo_high = over_placebo.interval(planned, seeds) if over_placebo else (low, high)
        if -limit < low and high < limit:
            return "negligible"
        if high < 0 and placebo_high < 0:
            return "contradicted"
        if claimed and high < claimed:
            return "smaller than claimed"
        if low > 0 and placebo_low > 0:
            return "supported"
        return "inconclusive"

    word = word_at(effect.seeds) if effect.has_spread else "not tested"
    low, high = effect.interval(planned)
    found = Verdict(word, "", effect.mean, low, high, effect.seeds, effect.rows, effect.folds)
    if word == "not tested":
        return replace(found, detail=NO_SPREAD)
    if word == "negligible":
        source = "a tenth of the claimed size" if margin is None else "the given margin"
        return replace(found, detail=f"the whole interval is within ±{limit:g}, {source}")
    if word == "inconclusive":
        needed = _fewest_seeds(lambda seeds: word_at(seeds) != word, effect.seeds, planned)
        return replace(found, detail=_what_would_decide(effect, needed))
    if found.provisional:
        rate = missed_failure_rate(effect.seeds)
        caveat = f"provisional, as {effect.seeds} pairs could miss a failure in up to {rate:.0%} of seeds"
        return replace(found, detail=caveat)
    return found


def negligible_below(claimed: float, margin: float | None) -> float:
    """Return the size below which an effect is negligible: the margin, or a tenth of the claimed size."""
    return claimed / 10 if margin is None else margin


def missed_failure_rate(pairs: int) -> float:
    """Return the upper 95% confidence limit on the rate of a failure that none of the pairs showed."""
    return 1 - ERROR ** (1 / pairs)


@cache
def standard_errors(seeds: int, planned: int | None) -> float:
    """Return the half-width of a claim's interval, in standard errors.

    With normal noise, the chance that the interval misses at any number of seeds is under 5%.
    """
    if seeds == planned:
        return _t_quantile(seeds, AT_THE_PLAN)
    early_end = planned or 3  # Without a plan, only the look at two seeds counts as early.
    if seeds < early_end:
        return _t_quantile(seeds, BEFORE / (early_end - 2))
    # All later looks use Lai's (1976) confidence sequence for a normal mean.
    first = planned + 1 if planned else 3
    error = AFTER if planned else ERROR - BEFORE
    opening = _opening_quantile(first - 1, error)
    level = first * math.log1p(opening**2 / (first - 1)) + math.log(seeds / first)
    return math.sqrt((seeds - 1) * math.expm1(level / seeds))


def mean_and_sem(values: Sequence[float]) -> tuple[float, ...]:
    """Return the mean, and also its standard error if there are two values or more."""
    # NumPy's overhead on a few seeds would be most of a large report's time.
    count = len(values)
    mean = math.fsum(values) / count
    if count < 2:
        return (mean,)
    return mean, math.hypot(*[value - mean for value in values]) / math.sqrt(count * (count - 1))


def _check_arguments(claimed: float | None, planned: int | None, better: str, margin: float | None) -> None:
    if better not in ("higher", "lower"):
        raise InputError(f"better must be 'higher' or 'lower', not {better!r}.")
    for name, size in (("claimed", claimed), ("margin", margin)):
        if size is not None and not (isinstance(size, Real) and 0 <= size < math.inf):
            raise InputError(f"{name} is a size, so it must be a finite number of 0 or more, not {size!r}.")
    if claimed and margin is not None and margin >= claimed:
        raise InputError(
            f"margin must be less than claimed, or the claimed gain of {claimed:g} would itself be "
            f"negligible. It is {margin:g}."
        )
    if planned is not None and not (isinstance(planned, Integral) and planned >= 2):
        raise InputError(f"planned must be a whole number of seeds, at least 2, not {planned!r}.")


def _as_scores(name: str, scores: Iterable[float | None]) -> list[float | None]:
    """Convert one side's scores to floats, keeping None."""
    expected = f"{name} must be a sequence of numbers, one for each seed"
    if isinstance(scores, str | bytes | dict | set):
        raise InputError(f"{expected}, not a {type(scores).__name__}.")
    try:
        return [None if score is None else float(score) for score in scores]
    except (TypeError, ValueError) as error:
        raise InputError(f"{expected}: {error}") from None


def _variance_between_rows(residuals: NDArray, seeds_vary: bool) -> float:
    """Estimate the variance between test rows from a `(seeds, rows)` table, by two-way ANOVA."""
    seeds = len(residuals)
    row_means = residuals.mean(0)
    variance = float(row_means.var(ddof=1))
    if not seeds_vary:
        return variance
    # Noise that is particular to one seed on one row is already part of the seeds' variance.
    interaction = float((residuals - row_means).var(1, ddof=1).sum()) / (seeds - 1)
    return variance - interaction / seeds


def _what_would_decide(effect: Effect, seeds_needed: int | None) -> str:
    if seeds_needed:
        return f"at this mean and spread, about {seeds_needed:,} seeds would decide it"
    if effect.folds:
        return "at this mean, the data set is too small for more seeds to decide it"
    if effect.row_variance:
        return "at this mean, the test set is too small for more seeds to decide it"
    return f"at this mean and spread, even {MAX_SEEDS:,} seeds would not decide it"


def _fewest_seeds(decides: Callable[[int], bool], seeds: int, planned: int | None) -> int | None:
    """Return the smallest number above `seeds` that `decides`, or None if none up to MAX_SEEDS does."""
    # Intervals narrow as seeds are added, except just after the planned number, so that is tried apart.
    if planned and seeds < planned and decides(planned):
        return planned
    counts = range(max(seeds, planned or 0) + 1, MAX_SEEDS + 1)
    position = bisect_left(counts, True, key=decides)
    return counts[position] if position < len(counts) else None


@cache
def _t_quantile(count: int, error: float) -> float:
    """Return the two-sided quantile of Student's t for the mean of `count` values."""
    return -float(stdtrit(count - 1, error / 2))


@cache
def _opening_quantile(freedom: int, error: float) -> float:
    """Find by bisection the first quantile a of Lai's sequence, at which 2 (P(t > a) + a p(a)) = error."""
    low, high = 1.0, 1e3
    while high - low > 1e-9:
        a = (low + high) / 2
        log_density = -(freedom + 1) / 2 * math.log1p(a * a / freedom) - betaln(0.5, freedom / 2)
        missed = 2 * (stdtr(freedom, -a) + a * math.exp(log_density) / math.sqrt(freedom))
        if missed > error:
            low = a
        else:
            high = a
    return high
