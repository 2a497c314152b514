"""Tests the exact likelihood and the likeliest label set against brute force."""

import math
from itertools import product

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from ebmlab.errors import InputError
from ebmlab.fenchel_young import (
    Argmax,
    Bilinear,
    FenchelYoungLoss,
    Gini,
    LikelihoodLoss,
    Pairwise,
    Quadratic,
    Tsallis,
    likeliest_labels,
)

SETS = torch.tensor(list(product((0.0, 1.0), repeat=4)), dtype=torch.float64)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


@pytest.mark.parametrize("dense", [False, True])
def test_the_likelihood_and_the_likeliest_set_are_those_of_brute_force(dense):
    # This is a grid of 3 models and 5 rows.
    u = normal(3, 5, 4)
    factor = normal(3, 5, 4, 2, seed=1)
    matrix = -factor @ factor.mT
    y = SETS[:5]
    argmax = Argmax(Quadratic() if dense else Pairwise(), Gini())
    v = u, matrix if dense else factor
    scores = torch.stack([u @ s + s @ matrix @ s / 2 for s in SETS], -1)
    expected = -scores.log_softmax(-1).diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(LikelihoodLoss()(argmax, v, y), expected)
    assert torch.equal(likeliest_labels(argmax, v), SETS[scores.argmax(-1)])
    assert not torch.equal(likeliest_labels(argmax, v) > 0.5, argmax(v) > 0.5)


def test_without_couplings_it_is_logistic_regression_and_masks_hold():
    u = normal(16, 4)
    y = SETS
    argmax = Argmax(Bilinear(), Gini())
    each = binary_cross_entropy_with_logits(u, y, reduction="none")
    torch.testing.assert_close(LikelihoodLoss()(argmax, u, y), each.sum(1))
    u[:, 0] = -math.inf
    torch.testing.assert_close(
        LikelihoodLoss()(argmax, u, y), each[:, 1:].sum(1).where(y[:, 0] == 0, math.inf)
    )
    assert torch.equal(likeliest_labels(argmax, u), (u > 0).double())


def test_the_fenchel_young_loss_charges_for_any_coupling_along_which_the_labels_vary():
    """At the best u, the expected loss is aᵀ Cov(y) a / 2 - Ω(E y), so a = 0 beats even the true a."""
    fields = normal(4)
    a = 1.5 * normal(4, 1, seed=1)
    probabilities = (SETS @ fields - (SETS @ a)[:, 0] ** 2 / 2).softmax(0)
    mean = probabilities @ SETS
    argmax = Argmax(Pairwise(), Gini())
    covariance = SETS.T.cov(aweights=probabilities, correction=0)

    def expected(loss, u, a):
        return probabilities @ loss(argmax, (u.expand(16, 4), a.expand(16, 4, 1)), SETS)

    minima = []
    for factor in (0 * a, a):
        u = (2 * mean - 1 + factor @ (factor.T @ mean)).requires_grad_()
        minima.append(expected(FenchelYoungLoss(), u, factor))
        assert torch.autograd.grad(minima[-1], u)[0].abs().max() < 1e-4  # The loss is convex in u.
        formula = (factor.T @ covariance @ factor).item() / 2 + (mean * (1 - mean)).sum().item()
        assert minima[-1].item() == pytest.approx(formula)
    assert minima[0] < minima[1]
    truth = fields.requires_grad_(), a.requires_grad_()
    assert all(g.abs().max() < 1e-12 for g in torch.autograd.grad(expected(LikelihoodLoss(), *truth), truth))


@pytest.mark.parametrize(
    ("omega", "y", "cause"),
    [
        (Gini(), torch.zeros(11), "up to 10 labels, not 11"),
        (Gini(), torch.full((3,), 0.5), "labels of 0 and 1"),
        (Tsallis(2), torch.eye(3)[0], "on Box"),
    ],
)
def test_what_cannot_be_enumerated_is_refused(omega, y, cause):
    with pytest.raises(InputError, match=cause):
        LikelihoodLoss()(Argmax(Bilinear(), omega), torch.zeros_like(y), y)
