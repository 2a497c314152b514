"""Tests that a class whose score is -inf behaves as if it had been removed from the problem."""

import math

import pytest
import torch

from ebmlab import fenchel_young as fy
from ebmlab.errors import InputError

LOSS = fy.FenchelYoungLoss()
MASKED = torch.tensor([[0, 1, 0, 0, 1], [1, 0, 1, 0, 0], [0, 0, 0, 1, 1]]).bool()


class Ball(fy.Domain):
    def project(self, p):
        return p / p.norm(dim=-1, keepdim=True).clamp(min=1)


class HalfSimplex(fy.Domain):
    def project(self, p):
        return fy.Simplex().project(2 * p) / 2


def tsallis(domain):
    return fy.Omega(lambda p: p.abs().pow(1.5).sum(-1), domain)


def entropy(domain):
    return fy.Omega(lambda p: (p * p.log()).sum(-1), domain)


SETS = (fy.Box(), fy.Simplex())
OMEGAS = {
    f"{make.__name__} {type(domain).__name__}": make(domain)
    for make, domains in [
        (fy.Gini, [*SETS, fy.Reals(), Ball(), HalfSimplex()]),
        (fy.Shannon, SETS),
        (fy.NoOmega, SETS),
        (tsallis, [*SETS, fy.Reals()]),
        (entropy, [fy.Simplex()]),
    ]
    for domain in domains
}
# Each entry has a coupling, and a function that makes its v from scores u and a factor with a row per class.
COUPLINGS = {
    "bilinear": (fy.Bilinear(), lambda u, a: u),
    "rank one": (fy.Pairwise(), lambda u, a: (u, a[..., :1])),
    "rank three": (fy.Pairwise(), lambda u, a: (u, a)),
    "quadratic": (fy.Quadratic(), lambda u, a: (u, -a @ a.mT)),
    "own": (lambda v, p: (v[0] * p).sum(-1) - (v[1] * p).sum(-1).cosh(), lambda u, a: (u, a[..., 0])),
}


def inputs(dtype=torch.float32):
    u = torch.randn(3, 5, dtype=dtype).masked_fill(MASKED, -math.inf)
    return u.requires_grad_(), (torch.randn(3, 5, 3, dtype=dtype) / 2).requires_grad_()


def cut(tensor):
    """Remove the masked classes, which leaves three in each row."""
    return tensor[~MASKED].unflatten(0, (3, 3))


def assert_as_if_absent(argmax, make, dtype):
    """Check that masking and removing classes give the same predictions, losses and gradients."""
    u, a = inputs(dtype)
    domain = argmax.omega.domain
    weights = torch.randn(3, 3, dtype=dtype)
    y = torch.zeros_like(u).masked_scatter(~MASKED, domain.project(torch.randn(3, 3, dtype=dtype)))
    losses = [LOSS, fy.EnergyLoss()]
    if domain in SETS and isinstance(argmax.omega, fy.Gini):
        losses += [fy.PerceptronLoss(), fy.CrossEntropyLoss(), fy.CrossEntropyLoss(unrolled_steps=3)]
    results = []
    for v, target, kept in ((make(u, a), y, cut), (make(cut(u), cut(a)), cut(y), torch.clone)):
        p = argmax(v)
        assert p.count_nonzero() == kept(p).count_nonzero()
        values = [
            (weights * kept(p)).sum(-1),
            argmax.conjugate(v),
            *(loss(argmax, v, target) for loss in losses),
        ]
        options = {"retain_graph": True, "materialize_grads": True}
        results.append([(value, torch.autograd.grad(value.sum(), (u, a), **options)) for value in values])
    tolerance = 1e-3 if dtype == torch.float32 else 1e-7
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)
    assert not any(gradient[MASKED].any() for _, gradients in results[0] for gradient in gradients)


@pytest.mark.parametrize("omega", OMEGAS.values(), ids=OMEGAS)
@pytest.mark.parametrize(
    ("coupling", "dtype"),
    [
        *((name, torch.float32) for name in COUPLINGS),
        ("bilinear", torch.float64),
        ("rank one", torch.float64),
    ],
    ids=str,
)
def test_a_masked_class_is_as_if_absent(coupling, omega, dtype):
    phi, make = COUPLINGS[coupling]
    assert_as_if_absent(fy.Argmax(phi, omega), make, dtype)


@pytest.mark.parametrize("name", ["rank three", "quadratic"])
@pytest.mark.parametrize("domain", [fy.Box(), fy.Reals()], ids=repr)
def test_a_masked_class_is_as_if_absent_under_coordinate_ascent(name, domain):
    phi, make = COUPLINGS[name]
    assert_as_if_absent(fy.Argmax(phi, fy.Gini(domain), fy.CoordinateAscent()), make, torch.float64)


def test_a_masked_class_is_as_if_absent_in_a_spen():
    u = inputs()[0][0]
    weight = torch.randn(4, 5)
    rest = torch.randn(2, 4)
    kept = ~MASKED[0]
    argmax = fy.Argmax(fy.Spen(concave=True), fy.Gini())
    whole, part = (argmax.conjugate((u[k], weight[:, k], *rest)) for k in (slice(None), kept))
    torch.testing.assert_close((whole, torch.autograd.grad(whole, u)), (part, torch.autograd.grad(part, u)))


@pytest.mark.parametrize("loss", [LOSS, fy.PerceptronLoss(), fy.EnergyLoss()], ids=repr)
def test_a_target_on_a_masked_class_has_an_infinite_loss_and_no_gradient(loss):
    u, _ = inputs()
    values = loss(fy.Argmax(fy.Bilinear(), fy.Shannon(fy.Simplex())), u, torch.eye(5)[0])
    (gradient,) = torch.autograd.grad(values.sum(), u)
    assert (values == math.inf).tolist() == [False, True, False]
    assert not gradient[1].any()
    assert gradient.isfinite().all()


@pytest.mark.parametrize("omega", [name for name, omega in OMEGAS.items() if omega.domain in SETS])
@pytest.mark.parametrize("coupling", ["bilinear", "rank one", "rank three"])
def test_a_row_with_every_class_masked_predicts_zeros_and_spoils_no_other(coupling, omega):
    phi, make = COUPLINGS[coupling]
    u, a = inputs()
    argmax = fy.Argmax(phi, OMEGAS[omega])
    on_box = OMEGAS[omega].domain == fy.Box()
    others = argmax(make(u, a))[1:]
    u.data[0] = -math.inf
    v = make(u, a)
    p = argmax(v)
    conjugate = argmax.conjugate(v)
    loss = LOSS(argmax, v, torch.zeros(5) if on_box else torch.eye(5)[3])
    torch.testing.assert_close(p, torch.cat([torch.zeros(1, 5), others]))
    assert [conjugate[0].item(), loss[0].item()] == ([0, 0] if on_box else [-math.inf, math.inf])
    total = p.square().sum() + conjugate.sum() + loss.sum()
    for gradient in torch.autograd.grad(total, (u, a), materialize_grads=True):
        assert gradient.isfinite().all()
        assert not gradient[0].any()
    assert argmax.unconverged_calls == 0


def test_an_enumerated_output_can_be_forbidden():
    phi = fy.Probabilistic(
        lambda v, y: (v * y).sum(-1) + y[..., 0].log(), torch.tensor([[1.0, 0], [0, 1], [1, 1]])
    )
    v = torch.randn(4, 2)
    expected = torch.stack([v[:, 0], v.sum(-1)]).logsumexp(0)
    torch.testing.assert_close(fy.Argmax(phi, fy.Shannon(fy.Simplex())).conjugate(v), expected)


@pytest.mark.parametrize("phi", [fy.Maxout(), fy.LogSumExp()], ids=repr)
def test_a_pooled_score_leaves_masked_entries_out(phi):
    argmax = fy.Argmax(phi, fy.Shannon())
    u, _ = inputs()
    torch.testing.assert_close(argmax.conjugate(u), argmax.conjugate(cut(u)))
    u.data[0] = -math.inf
    assert torch.autograd.grad(LOSS(argmax, u, torch.zeros(1)).sum(), u)[0][0].tolist() == [0] * 5


def test_an_infinity_that_phi_absorbs_is_no_mask():
    p = fy.Argmax(lambda v, p: (v.exp() * p).sum(-1), fy.Gini())(torch.tensor([-math.inf, 0]))
    assert p.tolist() == [0.5, 1]


def test_plain_regression_and_the_divergence_leave_masked_classes_out():
    u, a = inputs(torch.float64)
    y = (~MASKED) / 3
    argmax = fy.Argmax(fy.Bilinear(), fy.Gini())
    loss = fy.SquaredErrorLoss(project=False)
    torch.testing.assert_close(loss(argmax, u, y), loss(argmax, cut(u), cut(y)))
    argmax = fy.Argmax(fy.Pairwise(), fy.Gini())
    torch.testing.assert_close(argmax.bregman(y, argmax.solve((u, a)).p, (u, a)), LOSS(argmax, (u, a), y))
    assert argmax.bregman(y, y, (u, a)).tolist() == [0] * 3


@pytest.mark.parametrize("omega", ["Gini Simplex", "Shannon Simplex", "Gini Reals"])
def test_the_closed_forms_still_run_under_vmap(omega):
    argmax = fy.Argmax(fy.Bilinear(), OMEGAS[omega])
    u, _ = inputs()
    mapped, plain = (torch.autograd.grad(f(u).square().sum(), u) for f in (torch.vmap(argmax), argmax))
    torch.testing.assert_close(mapped, plain)


def test_a_domain_without_zeros_is_refused():
    class Above(fy.Domain):
        def project(self, p):
            return p.clamp(min=1)

    with pytest.raises(InputError, match="masked"):
        fy.Argmax(fy.Bilinear(), fy.Gini(Above()))(inputs()[0])


def test_an_infinite_feature_does_not_pass_for_a_mask():
    model = fy.LinearEnergy(1, 1)
    with pytest.raises(InputError, match="infinite"):
        model.predict(-math.inf * model.unary.weight.detach())
