"""Tests that the losses reduce to the well-known ones in special cases, and that they refuse bad input."""

import itertools

import entmax
import pytest
import torch
from torch.nn import functional

from ebmlab import fenchel_young as fy
from ebmlab.errors import InputError

LOSS = fy.FenchelYoungLoss()


def assert_same_loss(ours, theirs, v):
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours.sum(), v), torch.autograd.grad(theirs.sum(), v))


@pytest.fixture(params=[torch.float32, torch.float64])
def v(request):
    return torch.randn(20, 5, dtype=request.param, requires_grad=True)


@pytest.mark.parametrize("loss", [LOSS, fy.CrossEntropyLoss(epsilon=1e-12)])
def test_shannon_gives_cross_entropy_and_the_logistic_loss(loss, v):
    classes = torch.randint(5, (20,))
    labels = torch.randint(2, (20, 5)).to(v.dtype)
    softmax, sigmoid = (fy.Argmax(fy.Bilinear(), fy.Shannon(domain)) for domain in (fy.Simplex(), fy.Box()))
    expected = functional.cross_entropy(v, classes, reduction="none")
    assert_same_loss(loss(softmax, v, functional.one_hot(classes, 5)), expected, v)
    expected = functional.binary_cross_entropy_with_logits(v, labels, reduction="none").sum(-1)
    assert_same_loss(loss(sigmoid, v, labels), expected, v)


def test_gini_gives_sparsemax(v):
    argmax = fy.Argmax(fy.Bilinear(), fy.Gini(fy.Simplex(), 0.5))
    classes = torch.randint(5, (20,))
    assert_same_loss(argmax(v).square(), entmax.sparsemax(v).square(), v)
    assert_same_loss(LOSS(argmax, v, functional.one_hot(classes, 5)), entmax.sparsemax_loss(v, classes), v)


def test_squared_norm_gives_least_squares(v):
    argmax = fy.Argmax(fy.Bilinear(), fy.SquaredNorm())
    y = torch.randn_like(v)
    assert_same_loss(LOSS(argmax, v, y), (v - y).square().sum(-1) / 2, v)


def test_probabilistic_gives_a_conditional_random_field(v):
    outputs = torch.tensor(list(itertools.product((0.0, 1.0), repeat=5)), dtype=v.dtype)
    phi = fy.Probabilistic(lambda v, y: (v * y).sum(-1) + y[..., 0] * y[..., 1], outputs)
    chosen = torch.randint(32, (20,))
    expected = functional.cross_entropy(
        v @ outputs.T + outputs[:, 0] * outputs[:, 1], chosen, reduction="none"
    )
    loss = LOSS(fy.Argmax(phi, fy.Shannon(fy.Simplex())), v, functional.one_hot(chosen, 32))
    assert_same_loss(loss, expected, v)


def test_unary_baseline_losses(v):
    argmax = fy.Argmax(fy.Bilinear(), fy.Gini())
    y = torch.randint(2, v.shape)
    assert_same_loss(fy.PerceptronLoss()(argmax, v, y), (-(2 * y - 1) * v).relu().sum(-1), v)
    assert_same_loss(fy.EnergyLoss()(argmax, v, y), -(v * y).sum(-1), v)
    assert_same_loss(fy.SquaredErrorLoss(project=False)(argmax, v, y), ((v + 1) / 2 - y).square().sum(-1), v)
    assert_same_loss(fy.SquaredErrorLoss()(argmax, v, y), (((v + 1) / 2).clamp(0, 1) - y).square().sum(-1), v)


def test_continuous_targets_give_squared_error_inside_the_box(v):
    argmax = fy.Argmax(fy.Bilinear(), fy.Gini())
    y = torch.rand_like(v)
    assert_same_loss(LOSS(argmax, v.tanh(), y), ((v.tanh() + 1) / 2 - y).square().sum(-1), v)


def test_cross_entropy_is_finite_where_the_prediction_is_exactly_wrong():
    loss = fy.CrossEntropyLoss(0.01)(fy.Argmax(fy.Bilinear(), fy.Gini()), torch.tensor([-9.0]), torch.ones(1))
    torch.testing.assert_close(loss, torch.tensor(100.0).log())


def test_bilinear_bregman_divergence_is_the_usual_one(v):
    p = v.softmax(-1)
    q = torch.randn_like(v).softmax(-1)
    divergence = fy.Argmax(fy.Bilinear(), fy.Shannon(fy.Simplex())).bregman(p, q)
    assert_same_loss(divergence, (v.softmax(-1) * (v.log_softmax(-1) - q.log())).sum(-1), v)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, v: LOSS(a, v, -torch.ones(3, 2)), "lie in the domain"),
        (lambda a, v: LOSS(a, v, torch.full((3, 2), torch.nan)), "finite"),
        (lambda a, v: LOSS(a, v, torch.ones(3, 1)), "has shape"),
        (lambda a, v: a.solve(v.long()), "float32 or float64"),
        (lambda a, v: a.solve((v, v)), "one tensor"),
        (lambda a, v: fy.Argmax(fy.Pairwise(), a.omega)((v, v)), "rank"),
        (lambda a, v: fy.Argmax(fy.Bilinear, a.omega), "such as Bilinear"),
        (lambda a, v: fy.Argmax(a.phi, torch.sum), "Omega"),
        (lambda a, v: fy.Argmax(lambda v, p: (v * p).sum(), a.omega)(v), "one value for each row"),
        (lambda a, v: fy.Argmax(a.phi, fy.Omega(lambda p: p.square()[:, :1]))(v), "omega must return one"),
        (lambda a, v: fy.Argmax(fy.Maxout(), a.omega).bregman(v, v), "needs a v"),
        (lambda a, v: fy.Argmax(a.phi, fy.NoOmega(fy.Reals()))(v), "no known maximum"),
        (lambda a, v: fy.Argmax(a.phi, a.omega, fy.RankOneRoot())(v), "rank one"),
        (lambda a, v: fy.CrossEntropyLoss()(fy.Argmax(a.phi, fy.SquaredNorm()), v, v), "probabilities"),
        (lambda a, v: fy.Shannon(fy.Reals()), "Shannon needs"),
        (lambda a, v: fy.Gini(scale=0), "scale"),
        (lambda a, v: fy.ProjectedGradient(iterations=0), "iterations"),
        (lambda a, v: fy.PairwiseEnergy(3, 2, rank=0), "rank"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(InputError, match=message):
        call(fy.Argmax(fy.Bilinear(), fy.Gini()), torch.zeros(3, 2))
