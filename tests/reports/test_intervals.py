"""Simulate a user who adds one seed at a time and stops at the first verdict.

`pytest tests/reports/test_intervals.py -s` prints the manual's table. The studies are simulated all at once
with NumPy, and the first few of each case also go through ebmlab one look at a time, and must agree.
"""

import numpy as np
import pytest
from scipy import stats

from ebmlab.reports.statistics import (
    AFTER,
    AT_THE_PLAN,
    Effect,
    decide,
    mean_and_sem,
    standard_errors,
)

STUDIES, FIRST, LAST, ROWS, CHECKED = 20_000, 3, 40, 40, 10


def intervals(gains, base, planned, relative):
    """Return every study's (low, high) at each look, from arrays of studies × seeds × test rows."""
    rows, found = gains.shape[2], []
    by_seed, by_row = (gains.mean(2), base.mean(2)), (gains.cumsum(1), base.cumsum(1))
    squares = [(a * b).mean(2).cumsum(1) for a, b in ((gains, gains), (gains, base), (base, base))]
    for n in range(FIRST, gains.shape[1] + 1):
        d, b = (values[:, :n] for values in by_seed)
        ratio, unit = (d.mean(1) / b.mean(1), 100 / b.mean(1)) if relative else (0 * d[:, 0], 1)
        seed_variance = (d - ratio[:, None] * b).var(1, ddof=1)
        square = standard_errors(n, planned) ** 2 * seed_variance / n
        if rows > 1:
            row_means = (by_row[0][:, n - 1] - ratio[:, None] * by_row[1][:, n - 1]) / n
            dd, db, bb = (values[:, n - 1] for values in squares)
            within = dd - 2 * ratio * db + ratio**2 * bb - n * (row_means**2).mean(1)
            noise = (within / (n - 1) - seed_variance) * rows / (rows - 1)
            quantile = stats.t.isf((AT_THE_PLAN if n == planned else AFTER) / 2, rows - 1)
            square += quantile**2 * np.maximum(0, row_means.var(1, ddof=1) - noise / n) / rows
        found.append([unit * (d.mean(1) + side * np.sqrt(square)) for side in (-1, 1)])
    return np.transpose(found, (1, 2, 0))


def simulate(name, draw, planned=3, claimed=0.3, truth=0.0, relative=False, margin=None, firm=False):
    """Return the shares of studies that end as supported, that cover the truth, and that end as negligible.

    With `firm`, the user goes on after a provisional verdict, as `seeds: auto` does.
    """
    random, ends = np.random.default_rng(0), []
    limit = claimed / 10 if margin is None else margin
    provisional = np.arange(FIRST, LAST + 1) < 6
    for part in range(STUDIES // 1000):
        gains, base = draw(random, (1000, LAST, 1))
        low, high = intervals(gains, base, planned, relative)
        negligible = (-limit < low) & (high < limit)
        supported = (low > 0) & (high >= claimed) & ~negligible
        stops = supported | negligible | (high < claimed)
        for study in range(CHECKED if part == 0 else 0):
            for look, n in enumerate(range(FIRST, LAST + 1)):
                tables = gains[study, :n], base[study, :n]
                effect = Effect.of(*(table.mean(1) for table in tables), relative, tables)
                ours = decide(effect, claimed, planned, margin=margin)
                assert (ours.low, ours.high) == pytest.approx((low[study, look], high[study, look]))
                assert (ours.verdict == "supported") == supported[study, look]
                assert ours.provisional == (supported[study, look] and provisional[look])
                assert (ours.verdict == "negligible") == negligible[study, look]
                assert (ours.verdict != "inconclusive") == stops[study, look]
        if firm:
            stops &= ~(supported & provisional)
        stops[:, -1] = True
        last = np.arange(1000), stops.argmax(1)
        ends.append([supported[last], (low[last] <= truth) & (truth <= high[last]), negligible[last]])
    shares = np.mean(ends, (0, 2))
    outcome = "supported {:.2%}, covers {:.2%}, negligible {:.2%}".format(*shares)
    print(f"\n{name}, plan {planned}, claim {claimed}, margin {limit:g}, firm {firm}: {outcome}")
    return shares


def normal(random, shape):
    return random.normal(size=shape), np.ones(shape)


def proportional(percent):
    def draw(random, shape):
        shared, *own = np.exp(0.2 * random.normal(size=(3, *shape)))
        return shared * (own[1] * (1 + percent / 100) - own[0]), shared * own[0]

    return draw


def with_rows(spreads, gain=0.0):
    def draw(random, shape):
        shapes = shape, (shape[0], 1, ROWS), (*shape[:2], ROWS)
        gains = sum(s * random.normal(size=size) for s, size in zip(spreads, shapes, strict=True))
        return gain + gains, np.broadcast_to(10 + 3 * random.normal(size=shapes[1]), shapes[2])

    return draw


@pytest.mark.parametrize(("planned", "claimed"), [(3, 0.3), (3, 1), (3, 0), (5, 0.3), (10, 0.3), (None, 0.3)])
def test_looking_after_every_seed_seldom_supports_a_null_effect(planned, claimed):
    supported, covered, _ = simulate("normal", normal, planned, claimed)
    assert 0.01 < supported <= 0.03
    assert covered >= 0.95


def test_going_on_after_a_provisional_verdict_supports_a_null_effect_even_less_often():
    supported, covered, _ = simulate("normal", normal, firm=True)
    assert supported <= 0.01
    assert covered >= 0.95


@pytest.mark.parametrize("truth", [-1, 1])
def test_an_effect_as_large_as_the_margin_is_seldom_called_negligible(truth):
    def draw(random, shape):
        return truth + 0.3 * random.normal(size=shape), np.ones(shape)

    _, covered, negligible = simulate(f"effect of {truth}", draw, claimed=10, truth=truth)
    assert 0 < negligible <= 0.025
    assert covered >= 0.95


def test_a_null_effect_is_found_negligible_within_a_wide_margin():
    supported, covered, negligible = simulate("normal", normal, claimed=0, margin=1.5)
    assert supported <= 0.03
    assert min(covered, negligible) >= 0.95


@pytest.mark.parametrize("mixed_pairs", [slice(None), slice(0, 1), slice(3, None), slice(0, None, 2)])
def test_intervals_hold_when_some_pairs_do_not_share_their_noise(mixed_pairs):
    def draw(random, shape):
        """Seeds vary ten times as much as the rows do, and pairs from two devices share none of that."""
        base_noise, other_noise = 10 * random.normal(size=(2, *shape))
        candidate_noise = base_noise.copy()
        candidate_noise[:, mixed_pairs] = other_noise[:, mixed_pairs]
        return candidate_noise - base_noise + random.normal(size=shape), np.ones(shape)

    supported, covered, _ = simulate(f"two devices in the pairs {mixed_pairs}", draw)
    assert supported <= 0.03
    assert covered >= 0.95


def test_waiting_for_six_pairs_catches_more_rare_failures():
    def draw(random, shape):
        """The method gains 1 in four seeds of five, and loses 10 in the fifth."""
        return 1 + 0.15 * random.normal(size=shape) - 11 * (random.random(shape) < 0.2), np.ones(shape)

    at_once = simulate("rare failures", draw, claimed=0, truth=-1.2)[0]
    firm = simulate("rare failures", draw, claimed=0, truth=-1.2, firm=True)[0]
    assert (at_once, firm) == pytest.approx((0.8**3, 0.8**6), abs=0.02)


@pytest.mark.parametrize("pairs", [2, 3, 5])
def test_the_failure_rate_that_pairs_could_miss_is_clopper_and_pearsons_limit(pairs):
    expected = stats.binomtest(0, pairs, alternative="less").proportion_ci(0.95).high
    found = decide(Effect(100.0, pairs, 1.0), 0, pairs)
    assert (found.verdict, found.provisional) == ("supported", True)
    assert f"up to {expected:.0%} of seeds" in found.detail
    assert str(decide(Effect(100.0, 6, 1.0), 0, pairs)) == "supported"


def test_the_usual_t_interval_fails_the_same_simulation():
    gains = np.random.default_rng(0).normal(size=(2000, LAST))
    looks = [stats.ttest_1samp(gains[:, :n], 0, axis=1).confidence_interval() for n in range(FIRST, LAST + 1)]
    low, high = np.transpose(looks, (1, 2, 0))
    last = np.arange(2000), ((low > 0) | (high < 0.3)).argmax(1)
    assert np.mean((low[last] > 0) & (high[last] >= 0.3)) > 0.1


def test_a_real_effect_is_found():
    supported, *_ = simulate(
        "effect of 1", lambda r, shape: (1 + r.normal(size=shape), np.ones(shape)), truth=1
    )
    assert supported > 0.95


@pytest.mark.parametrize(("planned", "percent"), [(3, 0), (10, 0), (3, -30), (3, 50)])
def test_relative_effects_hold_with_a_noisy_baseline(planned, percent):
    supported, covered, _ = simulate(f"{percent}%", proportional(percent), planned, 8, percent, relative=True)
    assert covered >= 0.94
    assert supported <= 0.03 or percent > 0


@pytest.mark.slow
@pytest.mark.parametrize("spreads", [(1, 1, 0), (1, 2, 1), (0, 1, 0.3), (0, 1, 3), (1, 10, 0)])
def test_intervals_over_seeds_and_test_rows_hold(spreads):
    supported, covered, _ = simulate(f"seeds, rows, both {spreads}", with_rows(spreads))
    assert supported <= 0.03
    assert covered >= 0.94


@pytest.mark.slow
@pytest.mark.parametrize("gain", [0, 5])
def test_relative_intervals_over_test_rows_hold(gain):
    draw = with_rows((0.1, 1, 0.1), gain)
    supported, covered, _ = simulate("relative over rows", draw, claimed=3, truth=10 * gain, relative=True)
    assert covered >= 0.94
    assert supported <= 0.03 or gain > 0


def test_skewed_scores_are_harmless_but_rare_large_losses_are_not():
    def both(random, shape):
        return random.exponential(size=shape) - random.exponential(size=shape), np.ones(shape)

    def losses(random, shape):
        return 1 - random.exponential(size=shape), np.ones(shape)

    assert simulate("both rows exponential", both)[0] <= 0.03
    assert simulate("exponential losses", losses)[0] == pytest.approx(0.12, abs=0.05)


@pytest.mark.parametrize("planned", [2, 3, 10])
def test_the_sequence_holds_far_beyond_forty_seeds(planned):
    gains, n = np.random.default_rng(1).normal(size=(4000, 1000)), np.arange(1, 1001)
    mean = (gains.cumsum(1) / n)[:, 1:]
    sem = np.sqrt((((gains**2).cumsum(1) / n)[:, 1:] - mean**2) / n[:-1])
    missed = abs(mean) > sem * [standard_errors(int(seeds), planned) for seeds in n[1:]]
    assert 0.035 < missed.any(1).mean() < 0.055


@pytest.mark.parametrize("seeds", [2, 3, 6, 10, 40])
@pytest.mark.parametrize("rows", [{}, {"row_variance": 5.0, "rows": 3}])
def test_the_planned_interval_is_at_most_half_as_wide_again_as_the_usual_one(seeds, rows):
    effect = Effect(0.0, seeds, 1.0, **rows)
    assert 1 < effect.interval(seeds)[1] / effect.fixed_interval()[1] <= 1.5


def test_the_mean_and_its_error_are_scipys():
    values = (1e6 + np.random.default_rng(0).normal(size=7)).tolist()
    assert mean_and_sem(values) == pytest.approx((np.mean(values), stats.sem(values)), rel=1e-9)


def test_the_rows_variance_is_the_part_that_more_seeds_cannot_lower():
    random = np.random.default_rng(0)
    table = 2 * random.normal(size=5000) + 3 * random.normal(size=(3, 5000))
    effect = Effect.of(table.mean(1), [0.0] * 3, by_row=(table, 0 * table))
    assert effect.row_variance == pytest.approx(2**2 / 5000, rel=0.1)


def test_bonferroni_intervals_cover_a_whole_family_where_plain_ones_do_not():
    values = np.random.default_rng(0).normal(size=(2000, 11, 3))
    families = [[Effect.of(row, [0.0] * 3) for row in f] for f in (values[:, 1:] - values[:, :1]).tolist()]

    def all_covered(size):
        bounds = np.array([[effect.fixed_interval(size) for effect in family] for family in families])
        return (bounds.prod(2) <= 0).all(1).mean()

    assert 0.94 < all_covered(10) < 0.97
    assert all_covered(1) < 0.75
