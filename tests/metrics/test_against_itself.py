"""A set scores perfectly against itself, however its features are scaled."""

import numpy as np
import pytest
import torch

from ebmlab import metrics
from ebmlab.metrics.distances import Moments

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot fill")
RANDOM = np.random.default_rng(0)
PLAIN = RANDOM.normal(size=(60, 8)) @ RANDOM.normal(size=(8, 8))
SETS = {
    "plain": PLAIN,
    "rank-deficient": PLAIN[:, :3] @ RANDOM.normal(size=(3, 8)),
    "fewer rows than features": PLAIN[:5],
    "duplicated rows": PLAIN[:4].repeat(15, 0),
    "one row repeated": PLAIN[:1].repeat(9, 0),
    "dead features": PLAIN * [1, 0, 1, 1, 0, 1, 1, 0],
}
UNITS = {
    "as they are": (1, 0),
    "tiny": (1e-8, 0),
    "huge": (1e8, 0),
    "mixed": (np.logspace(-8, 8, 8), 0),
    "offset": (1, 1e8),
    "tiny and offset": (1e-8, 1e8),
    "mixed and offset": (np.logspace(-8, 8, 8), np.logspace(8, -8, 8)),
}


@pytest.mark.parametrize("units", UNITS.values(), ids=UNITS)
@pytest.mark.parametrize("rows", SETS.values(), ids=SETS)
def test_in_any_order_and_precision(rows, units):
    for dtype in (torch.float32, torch.float64):
        a = torch.tensor(rows * units[0] + units[1], dtype=dtype)
        for b in (a.clone(), a.flip(0)):
            assert (metrics.frechet_distance(a, b), metrics.kernel_distance(a, b)) == (0, 0)
            assert metrics.precision_recall(a, b) == (1, 1)
            assert metrics.auroc(a[:, 0], b[:, 0]) == 0.5
            copying = metrics.check_copying(b, -a, a)
            assert (copying.share, copying.distance_ratio) == (1, 0)
        assert Moments.of(a).distance(Moments.of(a.clone())) == 0


@pytest.mark.parametrize("scales", [1, 1e8, np.logspace(-8, 8, 8)], ids=["plain", "huge", "mixed"])
@pytest.mark.parametrize("rows", SETS.values(), ids=SETS)
def test_a_shift_costs_its_square_and_no_more(rows, scales):
    a = rows * scales
    assert metrics.frechet_distance(a, a + np.eye(8)[0] * 1e-2) == pytest.approx(1e-4, rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [1e-8, 0.3, 1, 7, 1e8])
def test_a_density_whatever_its_total(scale, dtype):
    density = torch.tensor(PLAIN, dtype=dtype).relu() ** 8
    assert metrics.js_distance(scale * density, scale * density) == 0
    assert metrics.js_distance(density, scale * density) < torch.finfo(dtype).eps
