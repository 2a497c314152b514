from itertools import permutations

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cosine

from ebmlab.diversity import Decorrelation, RepellingTerm, ScaleFreeSpread, VarianceCovariance


def scale_free(f):
    spreads = [sum((a - b) ** 2 for a, b in permutations(row, 2)) for row in f]
    return -np.mean(spreads / (2 * f.shape[1] * (f**2).sum(1)))


def repelling(f):
    return np.mean([(1 - cosine(a, b)) ** 2 for a, b in permutations(f, 2)])


def decorrelation(f):
    return np.mean([np.corrcoef(a, b)[0, 1] ** 2 for a, b in permutations(f.T, 2)])


def variance_covariance(f):
    covariances = sum(np.cov(a, b)[0, 1] ** 2 for a, b in permutations(f.T, 2))
    return np.maximum(0, 1 - f.std(0, ddof=1)).mean() + covariances / f.shape[1] / 25


ORACLES = {
    ScaleFreeSpread(): scale_free,
    RepellingTerm(): repelling,
    Decorrelation(): decorrelation,
    VarianceCovariance(): variance_covariance,
}
every_regulariser = pytest.mark.parametrize("regulariser", ORACLES, ids=lambda r: type(r).__name__)


@every_regulariser
@pytest.mark.parametrize("shape", [(9, 4), (5, 11)])
def test_each_grid_entry_is_the_definition(regulariser, shape):
    features = np.random.default_rng(0).normal(0.3, 0.9, (3, *shape))
    expected = [ORACLES[regulariser](entry) for entry in features]
    assert regulariser(torch.from_numpy(features)).tolist() == pytest.approx(expected, rel=1e-3)


@every_regulariser
@pytest.mark.parametrize("features", [torch.zeros(4, 3), torch.ones(1, 3), torch.ones(4, 1), torch.eye(3, 5)])
def test_dead_features_and_single_rows_give_finite_gradients(regulariser, features):
    features = features.clone().requires_grad_()
    regulariser(features).backward()
    assert features.grad.isfinite().all()


@every_regulariser
def test_larger_features_cannot_drive_it_down(regulariser):
    features = torch.rand(8, 6, generator=torch.Generator().manual_seed(0))
    assert regulariser(1e4 * features) >= -1
