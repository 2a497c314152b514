"""Compute what the seeds of a planned comparison can detect, and how many seeds an effect needs.

Power is simulated with normal noise. Each simulated study is judged by the interval that
`reports/statistics.py` would give it, so no rule is restated here. This module does not import torch.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ebmlab.reports.claims import CANNOT_ACT
from ebmlab.reports.results import Results
from ebmlab.reports.statistics import MAX_SEEDS, Effect
from ebmlab.store.archive import Archive, first_plan
from ebmlab.store.manifests import PLACEBO, Claim, Manifest
from ebmlab.studies.spreads import Spread, best_spread, claim_name

POWER = 0.8
# A spread from a few pairs is rough, so a claim counts as out of reach only if it is well short of POWER.
OUT_OF_REACH_POWER = 0.5
SIMULATED_STUDIES = 20_000  # This puts the standard error of a power below 0.004.
INTERPOLATION_POINTS = 64
# Two differences that share one of three equally noisy rows have this correlation.
PLACEBO_CORRELATION = 0.5


@dataclass(frozen=True)
class Design:
    """Describe how a comparison will be judged.

    Attributes:
        seeds: The number of pairs.
        planned: The number of seeds that was fixed in advance, at which a claim's interval is narrowest.
        placebo: Whether the gain must show against a placebo as well as against the baseline.
        family: For a sweep, the number of intervals that hold all at once. It is 0 for a claim.
    """

    seeds: int
    planned: int | None = None
    placebo: bool = False
    family: int = 0


def power(effect: float, spread: Spread, design: Design) -> float:
    """Return the chance that a true gain of `effect` is detected.

    For a claim of that size, this means the verdict `supported`, provisional or not. For a sweep, it means
    an interval above zero.
    """
    return float(np.mean(_smallest_detected(spread, design) < effect))


def detectable_effect(spread: Spread, design: Design) -> float:
    """Return the smallest true gain that is detected with 80% power. It is infinite for a single seed."""
    return float(np.quantile(_smallest_detected(spread, design), POWER, method="higher"))


def seeds_needed(effect: float, spread: Spread, design: Design, keep_plan: bool = False) -> int | None:
    """Return the fewest seeds that detect `effect` with 80% power, or None if 10,000 would not.

    The seeds count as planned in advance. With `keep_plan`, they are added to the design's own plan instead,
    and so get the wider intervals that pay for looking more than once.
    """

    def is_enough(seeds: int) -> bool:
        planned = design.planned if keep_plan else seeds
        return power(effect, spread, replace(design, seeds=seeds, planned=planned)) >= POWER

    counts = range(2, MAX_SEEDS + 1)
    if keep_plan and design.planned:
        # Power rises with the seeds, except for a drop just after the planned number.
        if is_enough(design.planned):
            return design.planned
        counts = range(design.planned + 1, MAX_SEEDS + 1)
    position = bisect_left(counts, True, key=is_enough)
    return counts[position] if position < len(counts) else None


def design_of(manifest: Manifest, claim: Claim, archive: Archive) -> Design:
    """Return how the claim will be judged. With `seeds: auto`, that is at the most seeds that it may get."""
    study = manifest.study
    compared = (claim.row, claim.baseline)
    seeds = min(len(c.runs) for c in manifest.cells if c.row in compared and c.column == claim.column)
    if seeds and study.seeds.get(manifest.budget) == "auto":
        seeds = study.max_seeds
    has_placebo = study.placebo == claim.baseline and claim.row != PLACEBO
    return Design(seeds, first_plan(manifest, archive), has_placebo)


def plan_is_fixed(manifest: Manifest, archive: Archive) -> bool:
    """Return whether the planned number of seeds would stand if the command asked for more."""
    study = manifest.study.model_copy(update={"seeds": {manifest.budget: MAX_SEEDS}})
    return first_plan(manifest.model_copy(update={"study": study}), archive) != MAX_SEEDS


def out_of_reach(manifest: Manifest, runs_dir: Path) -> list[str]:
    """Return a line of warning if the seeds are more likely to miss a true claim than to support it.

    A claim whose β is known to be too small to act is out of reach of any seeds.
    The list has one line at most, however many claims are affected. It is empty if nothing is known of the
    spread. Claims whose runs have all ended are left out, as their verdicts are about to be shown.
    """
    if manifest.budget == "smoke" or not manifest.study.claims:
        return []
    archive = Archive(runs_dir)
    results = Results(manifest, archive)
    weak: list[tuple[Claim, Spread, Design]] = []
    for claim in manifest.study.claims:
        runs = results.cells[claim.row, claim.column] + results.cells[claim.baseline, claim.column]
        if not any(run.status == "unfinished" for run in runs):
            continue
        spread = best_spread(manifest, claim, archive)
        design = design_of(manifest, claim, archive)
        if spread is None:
            continue
        if spread.cannot_act or (claim.by and power(claim.by, spread, design) < OUT_OF_REACH_POWER):
            weak.append((claim, spread, design))
    if not weak:
        return []

    claim, spread, design = weak[0]
    subject = "a claim is out of reach"
    if len(weak) > 1:
        subject = f"{len(weak)} of {len(manifest.study.claims)} claims are out of reach, such as this one"
    evidence = f"going by {spread.pairs} pairs of {spread.source}"
    if spread.cannot_act:
        return [f"warning: {subject}: {CANNOT_ACT} for {claim_name(claim)}, {evidence}. No seeds would help."]
    seeds = "1 seed has" if design.seeds == 1 else f"{design.seeds} seeds have"
    return [
        f"warning: {subject}: {seeds} a {power(claim.by, spread, design):.0%} chance of detecting a gain of "
        f"{claim.by:g}{'%' if claim.relative else ''} for {claim_name(claim)}, {evidence}. "
        "`ebmlab plan` says how many seeds are needed."
    ]


def _smallest_detected(spread: Spread, design: Design) -> NDArray[np.float64]:
    """Simulate many studies, and return for each the true gain above which it would detect one."""
    if design.seeds < 2:
        return np.full(SIMULATED_STUDIES, math.inf)
    random = np.random.default_rng(0)
    count = design.seeds * max(spread.folds, 1)
    # More seeds do not average away the luck of the test set, or in cross-validation that of the data set.
    data_sd = spread.sd / math.sqrt(spread.folds - 1) if spread.folds else spread.row_error
    data_noise, seed_noise, other_noise, cross_term = random.standard_normal((4, SIMULATED_STUDIES))
    squares = random.chisquare(count - 1, SIMULATED_STUDIES)

    def margins(noise: NDArray, sum_of_squares: NDArray) -> tuple[NDArray, NDArray]:
        """Return how far each interval's low and high end lie from the true gain."""
        error = data_sd * data_noise + spread.sd * noise / math.sqrt(count)
        half_width = _half_widths(spread.sd * np.sqrt(sum_of_squares / (count - 1)), spread, design)
        return error - half_width, error + half_width

    low, high = margins(seed_noise, squares)
    if design.placebo:
        # Bartlett's decomposition gives the sum of squares of a second, correlated set of differences.
        shared, own = PLACEBO_CORRELATION, math.sqrt(1 - PLACEBO_CORRELATION**2)
        rest = random.gamma((count - 2) / 2, 2, SIMULATED_STUDIES)
        placebo_squares = (shared * np.sqrt(squares) + own * cross_term) ** 2 + own**2 * rest
        placebo_low, _ = margins(shared * seed_noise + own * other_noise, placebo_squares)
        low = np.minimum(low, placebo_low)
    if design.family:
        return -low
    # An interval that ends below a true claim gives "smaller than claimed", however large the claim is.
    return np.where(high < 0, math.inf, -low)


def _half_widths(sds: NDArray, spread: Spread, design: Design) -> NDArray:
    """Return half the interval for each observed SD. It is smooth, so a few values are interpolated."""
    grid = np.linspace(sds.min(), sds.max(), INTERPOLATION_POINTS)
    widths = []
    for sd in grid.tolist():
        effect = Effect(0.0, design.seeds, sd**2, spread.row_error**2, spread.rows, spread.folds)
        _, high = effect.fixed_interval(design.family) if design.family else effect.interval(design.planned)
        widths.append(high)
    return np.interp(sds, grid, widths)
