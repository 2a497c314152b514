"""The closed forms of the regression energy, against SciPy's t distribution and numerical integration."""

import doctest
import importlib
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy import integrate, stats

from ebmlab.randomness import seeded
from ebmlab.regression import RegressionEnergy, TiltedMixture

LOCATIONS = np.array([-1.0, 2.0])
SCALES = np.array([0.3, 1.5])
# These have a flat piece, a steep one, and two modes within one component.
KNOTS = np.array([[0.0, 0.0, 9.0, -1.0, 2.0], [3.0, 1.0, 0.5, 1.0, -2.0]])
DENSITY = TiltedMixture(*map(torch.tensor, (LOCATIONS, SCALES, KNOTS)))
LEVELS = np.linspace(0, 1, 5)
BASE = stats.t(4, LOCATIONS, SCALES)
KINKS = np.sort(BASE.ppf(LEVELS[1:-1, None]).ravel())


def unnormalised(y):
    tilts = [np.interp(u, LEVELS, knots) for u, knots in zip(BASE.cdf(y), KNOTS, strict=True)]
    return BASE.pdf(y) @ np.exp(-np.array(tilts))


def integral(function, end=np.inf):
    edges = [-np.inf, *KINKS[end > KINKS], end]
    return sum(integrate.quad(function, low, high)[0] for low, high in pairwise(edges))


@pytest.fixture(scope="module")
def partition():
    return integral(unnormalised)


def test_the_energy_partition_function_and_mean(partition):
    y = np.array([-1e3, -1.1, 0.0, 2.5, 40.0])
    assert DENSITY.energy(torch.tensor(y)).numpy() == pytest.approx(-np.log([*map(unnormalised, y)]))
    assert DENSITY.log_partition.item() == pytest.approx(np.log(partition), abs=1e-7)
    assert DENSITY.mean().item() == pytest.approx(integral(lambda y: y * unnormalised(y)) / partition)


def test_quantiles_cut_off_their_share_of_the_integral(partition):
    levels = [1e-4, 0.3, 0.95]
    quantiles = DENSITY.quantile(torch.tensor(levels, dtype=torch.float64)).tolist()
    assert [integral(unnormalised, end) / partition for end in quantiles] == pytest.approx(levels)


def test_samples_follow_the_density():
    samples = DENSITY.sample(100_000, torch.Generator().manual_seed(0))
    assert stats.kstest(samples, lambda y: DENSITY.cdf(torch.tensor(y)).numpy()).pvalue > 0.01


@pytest.mark.parametrize("knots", [KNOTS, 0 * KNOTS], ids=["tilted", "flat"])
def test_gradients_match_finite_differences(knots):
    arguments = [torch.tensor(values, requires_grad=True) for values in (LOCATIONS, SCALES, knots)]
    y = torch.tensor([-1.1, 0.3, 7.0], dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda *given: TiltedMixture(*given).log_density(y), arguments)


def test_an_ensemble_weighs_its_members_equally_whatever_their_partition_functions():
    members = TiltedMixture(*(torch.tensor(values[:, None]) for values in (LOCATIONS, SCALES, KNOTS)))
    y = torch.linspace(-3, 3, 7, dtype=torch.float64)
    torch.testing.assert_close(members.averaged().log_density(y).exp(), members.log_density(y).exp().mean(0))


def test_a_calibrated_network_is_normalised_and_has_the_loss_that_calibration_reports():
    with seeded(0, "test"), torch.no_grad():
        energy = RegressionEnergy(2, width=8).double().eval()
        energy.head.weight *= 30
        x = torch.randn(50, 2, dtype=torch.float64)
        y = 5 * torch.randn(50, dtype=torch.float64)
        loss = energy.calibrate(x, y)
        assert energy.widening > 1
        assert energy(x, y).mean().item() == pytest.approx(loss)
        grid = torch.linspace(-9, 9, 4001, dtype=torch.float64).sinh()
        density = (-energy(x[:1].expand(len(grid), 2), grid)).exp()
    assert integrate.trapezoid(density, grid) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("name", ["regression.distribution", "regression.energy", "estimators.regressor"])
def test_the_examples_print_what_they_show(name):
    results = doctest.testmod(importlib.import_module(f"ebmlab.{name}"), verbose=False)
    assert results.attempted > 0
    assert results.failed == 0
