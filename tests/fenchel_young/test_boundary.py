"""Tests a user's Ω with infinite derivatives on the boundary, against closed forms and the entmax package."""

import math

import entmax
import pytest
import torch
from torch.nn import functional

from ebmlab import fenchel_young as fy

LOSS = fy.FenchelYoungLoss()


class Orthant(fy.Domain):
    def project(self, p):
        return p.relu()


def tsallis(alpha, domain):
    return fy.Omega(lambda p: (p.abs().pow(alpha).sum(-1) - 1) / (alpha * (alpha - 1)), domain)


def entropy(p):
    return (p * p.log()).sum(-1)


# Each entry has an Ω, and an independent implementation of its argmax.
ORACLES = {
    **{
        f"entmax {alpha}": (tsallis(alpha, fy.Simplex()), entmax.EntmaxBisect(alpha, n_iter=60))
        for alpha in (1.1, 1.25, 2.0, 3.0)
    },
    "entmax 1.5": (tsallis(1.5, fy.Simplex()), entmax.entmax15),
    "not separable": (
        fy.Omega(lambda p: p.square().sum(-1) / 2 + 10 * p.sum(-1).square(), fy.Simplex()),
        entmax.sparsemax,
    ),
    "softmax": (fy.Omega(entropy, fy.Simplex()), lambda v: v.softmax(-1)),
    "sigmoid": (fy.Omega(lambda p: entropy(p) + entropy(1 - p)), torch.sigmoid),
    "box": (tsallis(1.25, fy.Box()), lambda v: (v / 4).clamp(0, 1) ** 4),
    "reals": (tsallis(1.5, fy.Reals()), lambda v: v * v.abs() / 4),
    "steeper reals": (tsallis(1.4, fy.Reals()), lambda v: 0.4**2.5 * v * v.abs() ** 1.5),
    "own domain": (tsallis(1.75, Orthant()), lambda v: (0.75 * v).relu() ** (4 / 3)),
}


@pytest.fixture(params=[torch.float32, torch.float64], ids=str)
def v(request):
    return (2 * torch.randn(12, 20, dtype=request.param)).requires_grad_()


def assert_agree(ours, theirs, v):
    """Check that two functions agree at v in value and in gradient. `theirs` is given v in float64."""
    found = ours(v)
    expected = theirs(v.double()).to(v.dtype)
    weights = torch.randn_like(found)
    tolerance = 3e-4 if v.dtype == torch.float32 else 1e-7
    gradients = [torch.autograd.grad(values, v, weights) for values in (found, expected)]
    torch.testing.assert_close(
        (found, gradients[0]), (expected, gradients[1]), atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize(("omega", "oracle"), ORACLES.values(), ids=ORACLES)
def test_the_argmax_and_its_gradient(omega, oracle, v):
    argmax = fy.Argmax(fy.Bilinear(), omega)
    v.data[:, 0] = 0
    assert_agree(argmax, oracle, v)
    assert argmax.unconverged_calls == 0


@pytest.mark.parametrize("alpha", [1.25, 1.5, 2.0])
@pytest.mark.parametrize("masked", [0, 5])
def test_the_tsallis_loss_matches_the_entmax_package(alpha, masked, v):
    argmax = fy.Argmax(fy.Bilinear(), tsallis(alpha, fy.Simplex()))
    classes = torch.randint(15, (12,))
    v.data[:, 20 - masked :] = -math.inf
    assert_agree(
        lambda v: LOSS(argmax, v, functional.one_hot(classes, 20)),
        lambda v: entmax.entmax_bisect_loss(v[:, : 20 - masked], classes, alpha, 60),
        v,
    )


def test_an_entropy_written_plainly_gives_cross_entropy(v):
    argmax = fy.Argmax(fy.Bilinear(), ORACLES["softmax"][0])
    classes = torch.randint(20, (12,))
    assert_agree(
        lambda v: LOSS(argmax, 20 * v, functional.one_hot(classes, 20)),
        lambda v: functional.cross_entropy(20 * v, classes, reduction="none"),
        v,
    )
    assert_agree(argmax.conjugate, lambda v: v.logsumexp(-1), v)


def test_a_barrier_keeps_the_argmax_inside():
    v = torch.randn(64, 5, dtype=torch.float64)
    p = fy.Argmax(fy.Bilinear(), fy.Omega(lambda p: -p.log().sum(-1), fy.Simplex())).solve(v).p
    assert (v + 1 / p).std(-1).max() < 1e-8


def test_gradients_reach_the_parameters_of_omega(v):
    alpha = torch.tensor(1.4, dtype=v.dtype, requires_grad=True)
    assert_agree(
        lambda alpha: fy.Argmax(fy.Bilinear(), tsallis(alpha, fy.Simplex()))(v),
        lambda alpha: entmax.entmax_bisect(v.double(), alpha, n_iter=60),
        alpha,
    )


@pytest.mark.parametrize("domain", [fy.Box(), fy.Simplex()], ids=repr)
def test_a_coupling_may_be_singular_on_the_boundary(domain):
    def phi(v, p):
        return (v * p - p.pow(1.5)).sum(-1)

    v = torch.randn(8, 5, dtype=torch.float64, requires_grad=True)
    own = fy.Omega(lambda p: (p.pow(1.5) + p.square() - p).sum(-1), domain)
    assert_agree(fy.Argmax(phi, fy.Gini(domain)), fy.Argmax(fy.Bilinear(), own), v)


def test_an_infinite_gradient_at_a_zero_of_p_is_ignored_and_a_nan_elsewhere_is_not_hidden(v):
    argmax = fy.Argmax(fy.Bilinear(), tsallis(1.5, fy.Simplex()))
    assert_agree(lambda v: argmax(v).pow(0.9), lambda v: entmax.entmax15(v).clamp(min=1e-300).pow(0.9), v)
    assert torch.autograd.grad(argmax(v).sum() * math.nan, v)[0].isnan().any(-1).all()


def test_unrolled_steps_have_the_same_gradient():
    argmax = fy.Argmax(fy.Bilinear(), tsallis(1.5, fy.Simplex()))
    v = torch.tensor([1.0, 0.5, -3.0], dtype=torch.float64, requires_grad=True)
    assert_agree(lambda v: argmax.unrolled(v, 80, 0.25), entmax.entmax15, v)


def test_at_a_tie_sparsemax_has_the_jacobian_of_its_own_support(v):
    # These scores are a shifted point of the simplex, so its zeros lie on the threshold, up to rounding.
    scores = entmax.sparsemax(torch.randn(200, 6, dtype=v.dtype) / 2) + torch.randn(200, 1, dtype=v.dtype)
    p = fy.Argmax(fy.Bilinear(), fy.Gini(fy.Simplex(), 0.5))(scores.requires_grad_())
    weights = torch.arange(6)
    mean = (weights * p.sign()).sum(-1, keepdim=True) / p.sign().sum(-1, keepdim=True)
    torch.testing.assert_close(
        torch.autograd.grad((p * weights).sum(), scores)[0], (weights - mean) * p.sign()
    )
