import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from ebmlab.bounds import (
    Bound,
    Constants,
    absolute_regression_bound,
    classification_bound,
    finite_rademacher,
    implicit_regression_bound,
    output_bound,
    squared_regression_bound,
    theta_lower_bound,
)
from ebmlab.errors import InputError

# S = 0.5 √(4 × 25 - 36) = 4, and D ‖w‖∞ R = 0.2.
INNER = Constants(width=4, weight_bound=0.5, feature_norm=5, theta=6, tau=0.9, rademacher=0.1)


def lemma(w, phi):
    half_spread = sum((a - b) ** 2 for a in phi for b in phi) / 2
    return output_bound(len(phi), np.abs(w).max(), np.linalg.norm(phi), math.sqrt(half_spread))


def test_the_lemma_holds_for_non_negative_features_and_equal_weights_attain_it():
    rng = np.random.default_rng(0)
    for _ in range(500):
        width = rng.integers(1, 12)
        phi = rng.lognormal(size=width) * (rng.random(width) < rng.random()) * 10.0 ** rng.integers(-3, 4)
        w = rng.normal(size=width)
        assert abs(w @ phi) <= lemma(w, phi) * (1 + 1e-9)
        equal = np.full(width, w[0])
        assert abs(equal @ phi) == pytest.approx(lemma(equal, phi))


def test_the_lemma_fails_for_any_features_of_mixed_sign():
    rng = np.random.default_rng(1)
    for _ in range(100):
        phi = rng.lognormal(size=6) * [1, -1, *rng.choice([-1, 1], 4)]
        assert np.sign(phi) @ phi > lemma(np.sign(phi), phi) * 1.001


def test_diversity_shrinks_s_by_at_most_the_root_of_the_width():
    rng = np.random.default_rng(2)
    for phi in rng.lognormal(sigma=3, size=(100, 9)):
        assert lemma(np.ones(9), phi) >= np.linalg.norm(phi) * (1 - 1e-9)
    assert lemma(np.ones(9), np.eye(9)[0]) == pytest.approx(output_bound(9, 1, 1, 0) / 3)


def test_the_theorems_match_a_calculation_by_hand():
    delta = 2 / math.e**2  # with 100 examples, c = 0.1
    second = Constants(width=1, weight_bound=1, feature_norm=3, theta=0, tau=0.5, rademacher=0.3)  # S = 3
    for bound, expected in [
        (squared_regression_bound(INNER, 100, 2, delta), (4.8, 1.8, 0.9)),
        (absolute_regression_bound(INNER, 100, 2, delta), (0.8, 0.6, 0.9)),
        (classification_bound(INNER, 100, delta), (0.8, 0.4, 0.9)),
        (implicit_regression_bound(INNER, second, 100, delta), (28, 2.5, 0.45)),
    ]:
        assert (bound.complexity, bound.concentration, bound.probability / (1 - delta)) == pytest.approx(
            expected
        )
        assert bound.value == pytest.approx(expected[0] + expected[1])


def test_theorem_3_fails_more_often_than_it_states():
    # One constant feature and fair coins for labels: the gap is the mean of the labels.
    samples = 10_000
    complexity = finite_rademacher(torch.ones(samples, 1), draws=2).value
    inner = Constants(width=1, weight_bound=1, feature_norm=1, theta=0, tau=1, rademacher=complexity)
    bound = classification_bound(inner, samples, delta=0.05)
    failure = stats.binom.sf(samples * (1 + bound.value) / 2, samples, 0.5)
    assert (1 - bound.probability, failure) == pytest.approx((0.05, 0.087), abs=2e-3)
    assert stats.binom.sf(samples * (1 + 2 * bound.value) / 2, samples, 0.5) < 0.05


def test_a_bound_is_vacuous_once_it_reaches_chance():
    assert not Bound(0.2, 0.1, 0.9).is_vacuous(train_energy=-0.4, chance_energy=0)
    assert Bound(0.2, 0.3, 0.9).is_vacuous(train_energy=-0.4, chance_energy=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: replace(INNER, theta=10.1), "no 4 features of norm at most 5 reach theta=10.1"),
        (lambda: replace(INNER, tau=0), "tau"),
        (lambda: replace(INNER, rademacher=math.nan), "rademacher"),
        (lambda: classification_bound(INNER, 0), "samples"),
        (lambda: classification_bound(INNER, 10, delta=1), "delta"),
        (lambda: squared_regression_bound(INNER, 10, -1), "target_bound"),
        (lambda: theta_lower_bound(torch.ones(0, 3)), "not empty"),
    ],
)
def test_impossible_constants_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize(("examples", "tau", "delta"), [(59, 0.95, 0.05), (400, 0.95, 0.05), (300, 0.5, 0.2)])
@pytest.mark.parametrize("law", [stats.uniform, stats.halfcauchy], ids=["uniform", "cauchy"])
def test_the_confidence_bound_covers_and_is_not_slack(law, examples, tau, delta):
    # Features (z, 0) have ϑ = z.
    z = torch.as_tensor(law.rvs(size=(3000, examples), random_state=0))
    lower = theta_lower_bound(torch.stack([z, 0 * z], dim=-1), tau, delta)
    misses = float((lower > law.ppf(1 - tau)).double().mean())
    assert 0.6 * delta < misses < delta + 3 * math.sqrt(delta / 3000)


def test_the_confidence_bound_covers_with_ties():
    # ϑ at τ = 0.95 is 1, as 6% of the examples are there.
    z = 1.0 + (torch.rand(2000, 200, generator=torch.Generator().manual_seed(0)) > 0.06)
    assert (theta_lower_bound(torch.stack([z, 0 * z], dim=-1)) > 1.5).double().mean() <= 0.05


def test_too_few_examples_show_no_diversity():
    features = torch.tensor([[3.0, 0.0]]).expand(59, 2)
    assert theta_lower_bound(features) == 3
    assert theta_lower_bound(features[:58]) == 0
    assert theta_lower_bound(features, tau=1) == 0
