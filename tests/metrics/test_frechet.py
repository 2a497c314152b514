"""The Fréchet distance agrees with independent formulas, also on badly scaled features."""

import mpmath
import numpy as np
import pytest
import torch
from scipy import linalg

from ebmlab.errors import InputError
from ebmlab.metrics import frechet_distance
from ebmlab.metrics.images import discrimination_log_loss, relative_variety


@pytest.mark.parametrize("seed", range(5))
def test_it_equals_the_matrix_square_root_formula(seed):
    random = np.random.default_rng(seed)
    a, b = (random.normal(size=(n, 6)) @ random.normal(size=(6, 6)) + random.normal(size=6) for n in (50, 80))
    first, second = np.cov(a.T), np.cov(b.T)
    expected = ((a.mean(0) - b.mean(0)) ** 2).sum() + np.trace(
        first + second - 2 * linalg.sqrtm(first @ second)
    )
    assert frechet_distance(a, b) == pytest.approx(expected.real, rel=1e-9)
    assert frechet_distance(torch.tensor(b, requires_grad=True), a.tolist()) == pytest.approx(expected.real)


def test_few_samples_warn_and_match_the_nuclear_norm_form():
    a, b = np.random.default_rng(0).normal(size=(2, 20, 300))
    x, y = ((z - z.mean(0)) / 19**0.5 for z in (a, b))
    expected = ((a.mean(0) - b.mean(0)) ** 2).sum() + (x**2 + y**2).sum() - 2 * linalg.norm(x @ y.T, "nuc")
    with pytest.warns(RuntimeWarning, match="20 samples"):
        distances = [frechet_distance(a, b), frechet_distance(a, a)]
    assert distances == pytest.approx([expected, 0], abs=1e-5)


@pytest.mark.parametrize("span", [2, 4, 8])
@pytest.mark.parametrize("noise", [1e-6, 1e-3, 1])
def test_near_sets_with_features_of_any_scale_match_100_digit_arithmetic(span, noise):
    random = np.random.default_rng(span)
    a, scales = random.normal(size=(40, 6)) @ random.normal(size=(6, 6)), np.logspace(-span, span, 6)
    b = a + noise * random.normal(size=a.shape) * (scales < scales.max() ** 0.5)
    a, b = a * scales, b * scales
    with mpmath.workdps(100):
        first, second = (mpmath.matrix(np.cov(x.T)) for x in (a, b))
        root = mpmath.cholesky(first)
        overlap = sum(map(mpmath.sqrt, mpmath.eigsy(root.T * second * root, eigvals_only=True)))
        spread = float(sum(first[i, i] + second[i, i] for i in range(6)) - 2 * overlap)
    assert frechet_distance(a, b) == pytest.approx(spread + np.square(a.mean(0) - b.mean(0)).sum(), rel=1e-4)


def test_one_dimension_has_a_closed_form():
    assert frechet_distance([[-1.0], [1.0]], [[1.0], [5.0]]) == pytest.approx(9 + 2)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (np.ones((1, 2)), "n >= 2"),
        (np.ones(5), "shape"),
        (np.full((5, 2), np.nan), "finite"),
        (np.ones((5, 3)), "differ"),
    ],
)
def test_bad_features_are_refused(bad, cause):
    with pytest.raises(InputError, match=cause):
        frechet_distance(bad, np.ones((5, 2)))


def test_the_log_loss_is_balanced_cross_entropy():
    real, generated = torch.randn(30), torch.randn(10) + 1
    logits, labels = -torch.cat([real, generated.repeat(3)]), torch.arange(60) < 30
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.float())
    assert discrimination_log_loss(real, generated) == pytest.approx(float(expected))
    assert discrimination_log_loss(torch.zeros(3), torch.zeros(3)) == pytest.approx(np.log(2))


def test_identical_samples_have_no_variety():
    real = torch.rand(50, 1, 4, 4)
    assert relative_variety(real[:1].repeat(9, 1, 1, 1), real) == pytest.approx(0, abs=1e-6)
    assert relative_variety(real / 2, real) == pytest.approx(0.5)
