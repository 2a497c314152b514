import math

import numpy as np
import pytest
import torch
from scipy import stats

from ebmlab.errors import DivergenceError
from ebmlab.metrics.plane import PlaneGrid
from ebmlab.sampling import PartitionEstimate, estimate_log_partition


def estimate(energy, shape, bounds, seed=0, **settings):
    generator = torch.Generator().manual_seed(seed)
    return estimate_log_partition(energy, shape, bounds, generator=generator, **settings)


@pytest.mark.parametrize("dimensions", [1, 8])
def test_gaussians_against_the_closed_form(dimensions):
    deviations = torch.linspace(0.3, 1.5, dimensions)
    inside = stats.norm.cdf(3 / deviations) - stats.norm.cdf(-2 / deviations)
    exact = np.log(math.sqrt(2 * math.pi) * deviations.numpy() * inside).sum()
    result = estimate(lambda x: (x / deviations).square().sum(1) / 2, (dimensions,), (-2, 3), chains=512)
    assert result.log_partition == pytest.approx(exact, abs=0.05)
    assert result.effective_sample_size > 300
    assert 0.5 < result.acceptance_rate < 0.9


def test_far_apart_modes_against_the_grid():
    def energy(x):
        squares = ((x[:, None] - torch.tensor([[-2.0, -2], [2, 1]])) / torch.tensor([[0.2], [0.5]])).square()
        return -(torch.tensor([2.0, 0]) - squares.sum(-1) / 2).logsumexp(1)

    grid = PlaneGrid((-4, 4), 200)
    result = estimate(energy, (2,), (-4, 4), chains=1024, levels=300)
    assert result.log_partition == pytest.approx(grid.log_partition(grid.energies(energy)), abs=0.05)


def test_too_few_levels_show_in_the_sample_size_and_flatter_the_likelihood():
    exact = 10 * math.log(math.sqrt(2 * math.pi) * 0.1)
    hasty = estimate(lambda x: (x / 0.1).square().sum(1) / 2, (10,), (-1, 1), levels=3)
    assert hasty.effective_sample_size < 10
    assert hasty.log_partition < exact


def test_the_effective_sample_size_of_known_weights():
    weights = torch.tensor([1.0, 1, 2], dtype=torch.float64)
    result = PartitionEstimate(weights.log() + 5000, 1.0)
    assert result.effective_sample_size == pytest.approx(16 / 6)
    assert result.log_partition == pytest.approx(5000 + math.log(4 / 3))


def test_an_undefined_energy_is_refused():
    with pytest.raises(DivergenceError, match="not finite"):
        estimate(lambda x: x.log().sum(1), (2,), (-1, 1), levels=3)
