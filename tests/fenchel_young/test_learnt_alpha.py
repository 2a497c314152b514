"""Tests a learnt entmax α, down to α = 1, against the definition evaluated in 80-digit arithmetic."""

import math
from decimal import Decimal, localcontext
from functools import cache

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from ebmlab import fenchel_young as fy

# Every number here is exact in float32, so both dtypes have the same true answer.
SCORES = [0.25, -0.375, 1.125, 0.0, 0.875, -9.0]
WEIGHTS = [1.0, -2.0, 0.5, 3.0, -1.0, 2.0]
TARGET = [0.5, 0.0, 0.125, 0.25, 0.125, 0.0]
ALPHAS = [1, 1 + 2**-23, 1 + 2**-17, 1 + 2**-10, 1 + 2**-5, 1 + 2**-4, 1.1875, 1.25, 1.5, 2.5]
TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-12}


def exact_entmax(alpha):
    """Bisect for the threshold at which the probabilities sum to one."""
    a = alpha - 1
    z = [a * (Decimal(score) - Decimal(max(SCORES))) for score in SCORES]
    low = Decimal(-1)
    high = -(Decimal(len(z)) ** -a)
    for _ in range(130):
        threshold = (low + high) / 2
        p = [max(value - threshold, Decimal(0)) ** (1 / a) for value in z]
        if sum(p) > 1:
            low = threshold
        else:
            high = threshold
    return p


def exact_values(alpha):
    """Return <WEIGHTS, p>, and the loss of TARGET."""

    def objective(q):
        omega = (sum(entry**alpha for entry in q) - sum(q)) / (alpha * (alpha - 1))
        return sum(entry * Decimal(score) for entry, score in zip(q, SCORES, strict=True)) - omega

    p = exact_entmax(alpha)
    weighted = sum(entry * Decimal(weight) for entry, weight in zip(p, WEIGHTS, strict=True))
    return weighted, objective(p) - objective([Decimal(entry) for entry in TARGET])


@cache
def exact_values_and_slopes(alpha):
    """Return a value and its derivative in α, for the mapping and then for the loss."""
    with localcontext(prec=80):
        step = Decimal("1e-18")
        # Both points lie above α, because the definition is 0/0 at α = 1.
        near = exact_values(Decimal(alpha) + step)
        far = exact_values(Decimal(alpha) + 2 * step)
        return [(float(a), float((b - a) / step)) for a, b in zip(near, far, strict=True)]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("value", ALPHAS)
def test_the_mapping_and_the_loss_have_the_exact_value_and_gradient(value, dtype):
    scores, weights, target = torch.tensor([SCORES, WEIGHTS, TARGET], dtype=dtype)
    learnt = torch.tensor(value, dtype=dtype, requires_grad=True)
    functions = [
        lambda alpha: fy.entmax(scores, alpha) @ weights,
        lambda alpha: fy.EntmaxLoss(alpha)(scores, target),
    ]
    for function, (exact, exact_slope) in zip(functions, exact_values_and_slopes(value), strict=True):
        found = function(learnt)
        (slope,) = torch.autograd.grad(found, learnt)
        assert found.item() == pytest.approx(exact, abs=TOLERANCES[dtype])
        assert slope.item() == pytest.approx(exact_slope, abs=TOLERANCES[dtype])
        assert function(value).item() == pytest.approx(exact, abs=TOLERANCES[dtype])


def test_rows_with_very_different_alphas_do_not_affect_each_other():
    scores, weights = torch.tensor([SCORES, WEIGHTS])
    alphas = torch.tensor(ALPHAS, requires_grad=True)
    values = fy.entmax(scores.expand(len(ALPHAS), -1), alphas[:, None]) @ weights
    (slopes,) = torch.autograd.grad(values.sum(), alphas)
    expected = torch.tensor([exact_values_and_slopes(alpha)[0] for alpha in ALPHAS])
    torch.testing.assert_close(torch.stack([values, slopes], -1), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("value", [1, 1.00001, 1.01, 1.2])
@pytest.mark.parametrize("scale", [0.1, 3, 50])
def test_float32_matches_float64_on_long_rows_with_masks(value, scale):
    scores = scale * torch.randn(4, 3000)
    scores[:, ::7] = -math.inf
    scores[3] = -math.inf
    weights = torch.randn_like(scores)
    results = []
    for dtype in (torch.float32, torch.float64):
        alpha = torch.full((4, 1), value).to(dtype).requires_grad_()
        p = fy.entmax(scores.to(dtype), alpha)
        (slope,) = torch.autograd.grad(p, alpha, weights.to(dtype))
        results.append((p.float(), slope.float()))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("value", [1.001, 1.1, 1.25, 1.5, 3])
def test_first_and_second_derivatives_in_the_scores_and_alpha(value):
    scores = torch.randn(3, 4, dtype=torch.float64, requires_grad=True)
    alpha = torch.tensor(value, dtype=torch.float64, requires_grad=True)

    def loss(scores, alpha):
        return fy.EntmaxLoss(alpha, reduction="none")(scores, torch.tensor([0, -100, 3]))

    for function in (fy.entmax, loss):
        assert gradcheck(function, (scores, alpha), fast_mode=True)
        assert gradgradcheck(function, (scores, alpha), fast_mode=True)


@pytest.mark.parametrize("label_smoothing", [0, 0.1])
def test_a_loss_follows_its_parameter_and_keeps_its_other_options(label_smoothing):
    scores = torch.randn(3, 5, 2, dtype=torch.float64, requires_grad=True)
    classes = torch.tensor([[0, 1], [2, -100], [3, 1]])
    mask = (torch.arange(5) < 4).view(1, 5, 1).repeat(3, 1, 2)
    mask[0, :, 0] = False
    options = {"weight": torch.rand(5).double(), "label_smoothing": label_smoothing}
    learnt = fy.EntmaxLoss(torch.nn.Parameter(torch.tensor([1.9])), **options).double()
    learnt.load_state_dict({"alpha": torch.tensor([1.25]), "weight": options["weight"]})

    def fixed(alpha):
        return fy.EntmaxLoss(alpha, **options)(scores, classes, mask)

    found = learnt(scores, classes, mask)
    scores_gradient, slope = torch.autograd.grad(found, (scores, *learnt.parameters()))
    torch.testing.assert_close(found, fixed(1.25))
    torch.testing.assert_close(scores_gradient, torch.autograd.grad(fixed(1.25), scores)[0])
    torch.testing.assert_close(slope[0], (fixed(1.25 + 1e-6) - fixed(1.25 - 1e-6)) / 2e-6)
