"""Tests the propositions of Blondel et al. on each coupling that meets their assumptions."""

import itertools
import math

import pytest
import torch

from ebmlab import fenchel_young as fy
from ebmlab.fenchel_young.calculus import dot, map_tensors, tensors

LOSS = fy.FenchelYoungLoss()
SLACK = 1e-8
CONVEX_IN_V = ["bilinear", "quadratic", "rectifier", "maxout", "log-sum-exp"]
# The plain SPEN is not concave in p. Its random weights here leave Φ - Ω concave, as a test confirms.
CONCAVE_IN_P = [
    *CONVEX_IN_V,
    "rank one",
    "rank three",
    "input-convex",
    "probabilistic",
    "concave spen",
    "own",
]
SMOOTH = [name for name in CONCAVE_IN_P if name not in ("rectifier", "maxout")]
OMEGAS = {
    "gini": fy.Gini,
    "shannon": fy.Shannon,
    "squared norm": fy.SquaredNorm,
    "own": lambda domain: fy.Omega(lambda p: (p.square() + p.pow(4) - p).sum(-1), domain),
    "tsallis": lambda domain: fy.Omega(lambda p: (p.pow(1.5) - p).sum(-1) / 0.75, domain),
}
each_omega = pytest.mark.parametrize("omega", OMEGAS.values(), ids=OMEGAS)


def on_couplings(names):
    """Restrict the `case` fixture to the named couplings."""
    return pytest.mark.parametrize("case", names, indirect=True)


def shifted(v, direction, size):
    """Return v + size · direction, for a tensor or a tuple of them."""
    moved = tuple(a + size * b for a, b in zip(tensors(v), tensors(direction), strict=True))
    return moved[0] if isinstance(v, torch.Tensor) else moved


def assert_gradient_matches_finite_differences(function, v):
    leaves = map_tensors(lambda tensor: tensor.clone().requires_grad_(), v)
    weights = torch.randn_like(function(v))
    gradients = torch.autograd.grad((weights * function(leaves)).sum(), tensors(leaves))
    for _ in range(2):
        direction = map_tensors(torch.randn_like, v)
        change = function(shifted(v, direction, 1e-5)) - function(shifted(v, direction, -1e-5))
        slope = sum((a * b).sum() for a, b in zip(gradients, tensors(direction), strict=True))
        torch.testing.assert_close(slope, (weights * change).sum() / 2e-5, atol=1e-4, rtol=1e-4)


def strong_concavity(case, v):
    """Return the strong concavity of Φ - Ω with Gini: 2, minus what a SPEN's negative weights can undo."""
    if case.name != "spen":
        return 2
    _, weight, _, output = v
    return 2 - torch.linalg.eigvalsh(weight.T * (-output).relu() @ weight / 4).max()


@each_omega
def test_loss_is_positive_except_at_the_argmax(case, omega):
    argmax = case.argmax(omega(case.domain))
    v = case.draw()
    solution = argmax.solve(v)
    y = case.points(v)
    assert solution.converged.all()
    assert LOSS(argmax, v, solution.p).abs().max() < SLACK
    loss = LOSS(argmax, v, y)
    elsewhere = (y - solution.p).norm(dim=-1) > 1e-3
    assert loss.min() > -SLACK
    assert loss[elsewhere].min() > 1e-7


@each_omega
def test_envelope_gradient(case, omega):
    argmax = case.argmax(omega(case.domain))
    v = case.draw()
    y = case.points(v)
    assert_gradient_matches_finite_differences(lambda v: LOSS(argmax, v, y), v)


@each_omega
def test_implicit_gradient(case, omega):
    argmax = case.argmax(omega(case.domain), fy.AutoSolver(tolerance=1e-12))
    assert_gradient_matches_finite_differences(argmax, case.draw())


@pytest.mark.parametrize("omega", [fy.Gini, fy.Shannon])
def test_implicit_and_unrolled_cross_entropy_agree(case, omega):
    argmax = case.argmax(omega(case.domain))
    v = map_tensors(torch.Tensor.requires_grad_, case.draw())
    y = case.points(v)
    inputs = [*tensors(v), *argmax.parameters()]
    implicit, unrolled = (
        torch.autograd.grad(loss(argmax, v, y).sum(), inputs, materialize_grads=True)
        for loss in (fy.CrossEntropyLoss(), fy.CrossEntropyLoss(unrolled_steps=60, step_size=0.25))
    )
    torch.testing.assert_close(implicit, unrolled, atol=1e-3, rtol=1e-3)


def test_envelope_gradient_equals_the_gradient_through_the_argmax(case):
    argmax = case.argmax()
    v = map_tensors(torch.Tensor.requires_grad_, case.draw())
    inputs = [*tensors(v), *argmax.parameters()]
    envelope = torch.autograd.grad(argmax.conjugate(v).sum(), inputs)
    torch.testing.assert_close(envelope, torch.autograd.grad(argmax.objective(v, argmax(v)).sum(), inputs))


def test_lower_bound(case):
    argmax = case.argmax()
    v = case.draw()
    y = case.points(v)
    gamma = strong_concavity(case, v)
    assert gamma > 0
    assert (LOSS(argmax, v, y) >= gamma / 2 * (y - argmax(v)).square().sum(-1) - SLACK).all()


@on_couplings(CONCAVE_IN_P)
@each_omega
def test_upper_bound(case, omega):
    argmax = case.argmax(omega(case.domain))
    v = case.draw()
    y = case.points(v).requires_grad_()
    (scores,) = torch.autograd.grad(case.phi(v, y).sum(), y)
    ordinary = LOSS(fy.Argmax(fy.Bilinear(), argmax.omega), scores, y)
    assert (LOSS(argmax, v, y) <= ordinary + SLACK).all()


@on_couplings(CONVEX_IN_V)
@pytest.mark.parametrize("omega", [fy.Gini, fy.Shannon])
def test_conjugate_is_convex(case, omega):
    conjugate = case.argmax(omega(case.domain)).conjugate
    a = case.draw()
    b = case.draw()
    for share in (0.2, 0.5):
        mixture = shifted(a, shifted(b, a, -1), share)
        assert (conjugate(mixture) <= (1 - share) * conjugate(a) + share * conjugate(b) + SLACK).all()


@on_couplings(["bilinear", "quadratic"])
def test_loss_is_convex_when_phi_is_linear_in_v(case):
    argmax = case.argmax()
    a = case.draw()
    b = case.draw()
    y = case.points(a)
    middle = shifted(a, shifted(b, a, -1), 0.5)
    assert (2 * LOSS(argmax, middle, y) <= LOSS(argmax, a, y) + LOSS(argmax, b, y) + SLACK).all()


def test_loss_is_not_convex_in_a_factor():
    argmax = fy.Argmax(fy.Pairwise(), fy.Gini())
    u = torch.ones(1)
    y = torch.zeros(1)
    assert LOSS(argmax, (u, torch.zeros(1, 1)), y) > LOSS(argmax, (u, torch.ones(1, 1)), y)
    assert LOSS(argmax, (u, torch.zeros(1, 1)), y) > LOSS(argmax, (u, -torch.ones(1, 1)), y)


def test_conjugate_reverses_order(case):
    v = case.draw()
    domain = case.domain
    # On the box and the simplex, each of these is at most the next.
    omegas = [fy.Shannon(domain, 2), fy.Gini(domain, 2), fy.Gini(domain), fy.SquaredNorm(domain, 2)]
    conjugates = torch.stack([case.argmax(omega).conjugate(v) for omega in omegas])
    assert (conjugates.diff(dim=0) <= SLACK).all()
    assert (conjugates.diff(dim=0).amin(1) < -1e-3).all()


def test_conjugate_is_as_continuous_as_phi(case):
    argmax = case.argmax()
    a = case.draw()
    b = shifted(a, shifted(case.draw(), a, -1), 0.1)
    points = [argmax(a), argmax(b), *(case.points(a) for _ in range(5))]
    changes = torch.stack([case.phi(a, p) - case.phi(b, p) for p in points])
    assert ((argmax.conjugate(a) - argmax.conjugate(b)).abs() <= changes.abs().amax(0) + SLACK).all()


@on_couplings(SMOOTH)
def test_smoothness(case):
    argmax = case.argmax()
    gamma = 2
    whole = case.draw()
    parts = [tensor[0] if len(tensor) == len(tensors(whole)[0]) else tensor for tensor in tensors(whole)]
    a = torch.cat([part.flatten() for part in parts])

    def unpack(flat):
        pieces = flat.split([part.numel() for part in parts])
        v = tuple(piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True))
        return v[0] if len(v) == 1 else v

    def joint(z):
        return case.phi(unpack(z[: len(a)]), z[len(a) :])

    def state(flat):
        flat = flat.clone().requires_grad_()
        return argmax.solve(unpack(flat)).p, torch.autograd.grad(argmax.conjugate(unpack(flat)), flat)[0]

    # Most of these Φ are smooth only on bounded sets, so β is measured where the two points are.
    for b in a + 0.05 * torch.randn(3, len(a), dtype=a.dtype):
        p, gradient_a = state(a)
        q, gradient_b = state(b)
        corners = [torch.cat(pair) for pair in itertools.product((a, b), (p, q))]
        hessians = [torch.autograd.functional.hessian(joint, z, vectorize=True) for z in corners]
        beta = torch.linalg.matrix_norm(torch.stack(hessians), 2).max()
        assert (p - q).norm() <= beta / gamma * (a - b).norm() + SLACK
        assert (gradient_a - gradient_b).norm() <= (beta + beta**2 / gamma) * (a - b).norm() + SLACK


@on_couplings(["bilinear", "quadratic"])
def test_hamming_calibration_by_enumeration(case):
    argmax = case.argmax()
    v = case.draw()
    rows, k = tensors(v)[0].shape
    labels = torch.tensor(list(itertools.product((0.0, 1.0), repeat=k)), dtype=torch.float64)
    law = (2 * torch.randn(rows, len(labels), dtype=torch.float64)).softmax(-1)
    hamming_risks = law @ torch.cdist(labels, labels, p=1)
    decoded = torch.cdist((argmax(v) > 0.5).double(), labels).argmin(-1)
    excess_hamming = hamming_risks[range(rows), decoded] - hamming_risks.amin(-1)

    def risk(v):
        return dot(law, torch.stack([LOSS(argmax, v, y) for y in labels], -1))

    # This v predicts the marginals. It minimises the risk over u, and over U ⪯ 0 too, where the
    # risk's gradient in U is minus half the labels' covariance.
    best = 2 * law @ labels - 1
    best = best if case.name == "bilinear" else (best, torch.zeros_like(v[1]))
    # Hamming is <ŷ, 1 - 2y> + Σ y, so V = -2I. The loss's gradient is (p, p pᵀ / 2) less a constant.
    sigma = 2 * math.sqrt(k)
    smoothness = 1 / 2 if case.name == "bilinear" else (1 + k) / 2
    assert excess_hamming.max() > 0.5
    assert (excess_hamming.square() / (8 * sigma**2 * smoothness) <= risk(v) - risk(best)).all()


@on_couplings(["bilinear", "quadratic", "rank one", "log-sum-exp", "input-convex", "concave spen"])
def test_bregman_divergence_is_the_loss_at_the_input_that_predicts_q(case):
    argmax = case.argmax()
    v = case.draw()
    p = case.points(v)
    q = argmax.solve(v).p
    torch.testing.assert_close(argmax.bregman(p, q, v), LOSS(argmax, v, p))
    assert argmax.bregman(q, q, v).abs().max() < SLACK


@on_couplings(["bilinear", "rank one", "log-sum-exp"])
def test_bregman_divergence_finds_that_input(case):
    argmax = case.argmax()
    v = case.draw()
    p = case.points(v)
    q = 0.1 + 0.8 * case.points(v)
    divergence = argmax.bregman(p, q, v)
    squared = (p - q).square().sum(-1)
    assert (divergence >= squared - 1e-4).all()
    if case.name != "rank one":
        torch.testing.assert_close(divergence, squared, atol=1e-4, rtol=0)
