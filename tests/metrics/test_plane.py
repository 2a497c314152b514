"""The grid on the plane and the Jensen-Shannon distance agree with closed forms and scikit-learn."""

import math

import numpy as np
import pytest
import torch
from sklearn.neighbors import KernelDensity

from ebmlab.errors import InputError
from ebmlab.metrics.plane import PlaneGrid, js_distance

GRID = PlaneGrid((-4, 4), 100)
MEAN, DEVIATION = torch.tensor([1.0, -0.5]), torch.tensor([0.3, 0.6])


def gaussian(x):
    return ((x - MEAN) / DEVIATION).square().sum(1) / 2 + 7


def test_the_grid_integrates_and_samples_a_gaussian():
    energies = GRID.energies(gaussian)
    assert GRID.log_partition(energies) == pytest.approx(math.log(2 * math.pi * 0.18) - 7, abs=1e-5)
    x = GRID.sample(energies, 20000, torch.Generator().manual_seed(0)).float()
    torch.testing.assert_close((x.mean(0), x.std(0)), (MEAN, DEVIATION), atol=0.015, rtol=0)
    up, across = divmod(int(energies.argmin()), GRID.size)
    assert GRID.ticks[[across, up]].tolist() == pytest.approx(MEAN.tolist(), abs=0.05)


def test_the_kernel_density_is_scikit_learns():
    points = torch.randn(40, 2, generator=torch.Generator().manual_seed(0)) * DEVIATION + MEAN
    theirs = np.exp(KernelDensity(bandwidth=0.3).fit(points).score_samples(GRID.centres))
    np.testing.assert_allclose(GRID.kernel_density(points, 0.3).flatten(), theirs, atol=1e-5)


def test_the_distance_is_a_root_in_nats():
    a, b = torch.tensor([[1.0, 0]]), torch.tensor([[0.0, 1]])
    assert (js_distance(a, a), js_distance(a, b)) == pytest.approx((0, math.sqrt(math.log(2))))
    with pytest.raises(InputError, match="one shape"):
        js_distance(a, b.T)


@pytest.mark.parametrize("difference", [1e-3, 1e-6, 1e-10])
def test_near_densities_keep_their_digits(difference):
    a = torch.tensor([1 + difference, 1 - difference], dtype=torch.float64)
    assert js_distance(a, a.flip(0)) == pytest.approx(difference / math.sqrt(2), rel=1e-4, abs=0)


def test_the_last_float_of_a_tail_is_harmless():
    a, b = torch.tensor([[1, 0, 5e-324], [0, 1, 0]], dtype=torch.float64)
    assert js_distance(a, b) == pytest.approx(math.sqrt(math.log(2)))
