"""Seeded simulations. With 2,000 trials, a true 95% coverage shows as 93.5 to 96.5%."""

import numpy as np
import pytest
from scipy import stats

from ebmlab.reports.results import decide
from ebmlab.reports.statistics import Effect, mean_and_sem, relative_effect

TRIALS = 2000


def coverage(effects, truth):
    return np.mean([low <= truth <= high for low, high in (effect.interval() for effect in effects)])


def supported(effects):
    """The share of verdicts that support a claim of next to nothing, the easiest to support."""
    # Deciding an inconclusive one is slow, and only a positive lower bound can give support.
    return np.mean(
        [effect.interval()[0] > 0 and decide(effect, 1e-9)[0] == "supported" for effect in effects]
    )


def test_the_mean_and_its_error_are_scipys():
    values = (1e6 + np.random.default_rng(0).normal(size=7)).tolist()
    assert mean_and_sem(values) == pytest.approx((np.mean(values), stats.sem(values)), rel=1e-9)


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_intervals_over_seeds_cover_and_seldom_support_a_null_effect(seeds):
    effects = [Effect.of(trial) for trial in np.random.default_rng(0).normal(size=(TRIALS, seeds)).tolist()]
    assert 0.935 < coverage(effects, 0) < 0.965
    assert 0.015 < supported(effects) < 0.035


@pytest.mark.parametrize(
    ("seeds", "spreads"),
    [(2, (1, 1, 0)), (3, (1, 2, 1)), (3, (0, 1, 0.3)), (10, (0, 1, 3)), (3, (1, 10, 0))],
    ids=["two seeds", "both matter", "rows alone", "mostly noise", "mostly rows"],
)
def test_intervals_over_seeds_and_test_rows_cover_and_seldom_support_a_null_effect(seeds, spreads):
    random, shapes = np.random.default_rng(0), ((seeds, 1), (1, 40), (seeds, 40))
    tables = sum(s * random.normal(size=(TRIALS, *shape)) for s, shape in zip(spreads, shapes, strict=True))
    effects = [Effect.of(table.mean(1).tolist(), table) for table in tables]
    assert 0.94 < coverage(effects, 0) < 0.98
    assert supported(effects) < 0.035


def test_the_rows_variance_is_the_part_that_more_seeds_cannot_lower():
    random = np.random.default_rng(0)
    table = 2 * random.normal(size=5000) + 3 * random.normal(size=(3, 5000))
    assert Effect.of(table.mean(1).tolist(), table).row_variance == pytest.approx(2**2 / 5000, rel=0.1)


@pytest.mark.parametrize(("seeds", "percent"), [(3, 0), (50, 0), (3, -30), (10, 50)])
def test_relative_intervals_cover_even_with_a_noisy_baseline(seeds, percent):
    shared, *own = np.exp(0.2 * np.random.default_rng(0).normal(size=(3, TRIALS, seeds)))
    base, ours = shared * own[0], shared * own[1] * (1 + percent / 100)
    effects = list(map(relative_effect, ours - base, base))
    assert 0.93 < coverage(effects, percent) < 0.965
    if percent <= 0:
        assert supported(effects) < 0.035


def test_relative_intervals_cover_over_test_rows_too():
    random = np.random.default_rng(0)
    base = 10 + 3 * random.normal(size=(TRIALS, 1, 40)) + 0.1 * random.normal(size=(TRIALS, 3, 40))
    gains = 5 + random.normal(size=(TRIALS, 1, 40)) + 0.1 * random.normal(size=(TRIALS, 3, 40))
    effects = [relative_effect(g.mean(1), b.mean(1), (g, b)) for g, b in zip(gains, base, strict=True)]
    assert 0.935 < coverage(effects, 50) < 0.97


def test_bonferroni_intervals_cover_a_whole_family_where_plain_ones_do_not():
    values = np.random.default_rng(0).normal(size=(TRIALS, 11, 3))
    families = [list(map(Effect.of, family)) for family in (values[:, 1:] - values[:, :1]).tolist()]

    def all_covered(size):
        intervals = np.array([[effect.interval(family=size) for effect in family] for family in families])
        return (intervals.prod(2) <= 0).all(1).mean()

    assert 0.94 < all_covered(10) < 0.97
    assert all_covered(1) < 0.75
