"""Tests the solvers against each other, SciPy and brute force."""

import itertools

import pytest
import torch
from scipy.optimize import linprog, minimize

from ebmlab import fenchel_young as fy
from ebmlab.fenchel_young.calculus import map_tensors

OMEGAS = [
    *(omega(domain, 0.7) for omega in (fy.Gini, fy.Shannon) for domain in (fy.Box(), fy.Simplex())),
    *(fy.SquaredNorm(domain, 0.7) for domain in (fy.Box(), fy.Simplex(), fy.Reals())),
]


def pairwise_input(rows, k, rank=1, scale=1.0):
    return torch.randn(rows, k, dtype=torch.float64), scale * torch.randn(rows, k, rank, dtype=torch.float64)


def test_argmax_beats_every_point_of_a_mesh(case):
    argmax = case.argmax()
    v = case.draw()
    p = argmax.solve(v).p
    for point in itertools.product((0, 0.4, 1), repeat=p.shape[-1]):
        y = case.domain.project(torch.tensor(point, dtype=p.dtype)).expand_as(p)
        assert (argmax.objective(v, y) <= argmax.objective(v, p) + 1e-9).all()


def test_hand_written_gradients_match_autograd(case):
    phi = case.argmax().phi
    v = case.draw()
    p = case.points(v)
    torch.testing.assert_close(phi.value_and_gradient(v, p), fy.Coupling.value_and_gradient(phi, v, p))
    torch.testing.assert_close(phi.difference(v, p, p.flip(0)), phi(v, p) - phi(v, p.flip(0)))


@pytest.mark.parametrize("omega", [fy.Gini, fy.Shannon])
def test_float32_under_inference_mode_matches_float64(case, omega):
    argmax = case.argmax(omega(case.domain))
    v = case.draw()
    expected = argmax.solve(v).p
    argmax.float()
    with torch.inference_mode():
        solution = argmax.solve(map_tensors(torch.Tensor.float, v))
    assert solution.converged.all()
    torch.testing.assert_close(solution.p, expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("omega", OMEGAS, ids=repr)
@pytest.mark.parametrize("scale", [0, 0.3, 2])
def test_exact_solvers_match_projected_gradient(omega, scale):
    v = pairwise_input(30, 7, scale=scale)
    general = fy.Argmax(fy.Pairwise(), omega, fy.ProjectedGradient(3000)).solve(v)
    root = fy.Argmax(fy.Pairwise(), omega, fy.RankOneRoot()).solve(v)
    assert general.converged.all()
    assert root.residual.max() < 1e-9
    assert root.iterations < 25
    torch.testing.assert_close(root.p, general.p)
    if not scale:
        torch.testing.assert_close(fy.Argmax(fy.Bilinear(), omega, fy.ClosedForm()).solve(v[0]).p, general.p)


@pytest.mark.parametrize("omega", [fy.Gini(), fy.Shannon(), fy.NoOmega()], ids=repr)
def test_root_copes_with_many_labels_and_large_factors_in_float32(omega):
    v = pairwise_input(40, 2000, scale=5)
    argmax = fy.Argmax(fy.Pairwise(), omega)
    single = argmax.solve(map_tensors(torch.Tensor.float, v))
    assert single.converged.all()
    assert single.iterations < 40
    torch.testing.assert_close(argmax.objective(v, single.p.double()), argmax.conjugate(v), rtol=1e-6, atol=0)


@pytest.mark.parametrize("omega", [fy.Gini(), fy.SquaredNorm(), fy.NoOmega()], ids=repr)
def test_coordinate_ascent_matches_scipy(omega):
    u, factor = pairwise_input(4, 5, rank=6, scale=0.5)
    skew = torch.randn(4, 5, 5, dtype=torch.float64)
    dense = (u, skew - skew.mT - factor @ factor.mT)
    argmax = fy.Argmax(fy.Pairwise(), omega, fy.CoordinateAscent())
    p = argmax.solve((u, factor)).p
    torch.testing.assert_close(fy.Argmax(fy.Quadratic(), omega, fy.CoordinateAscent()).solve(dense).p, p)
    for row in range(4):
        result = minimize(
            lambda q, row=row: -float(argmax.objective((u[row], factor[row]), torch.from_numpy(q))),
            [0.5] * 5,
            bounds=[(0, 1)] * 5 if omega.domain == fy.Box() else None,
        )
        assert p[row].numpy() == pytest.approx(result.x, abs=1e-3)


@pytest.mark.parametrize("domain", [fy.Box(), fy.Simplex()], ids=repr)
@pytest.mark.parametrize("scale", [0, 0.1, 3])
def test_hard_rank_one_argmax_has_no_duality_gap(domain, scale):
    u, factor = pairwise_input(200, 12, scale=scale)
    u[100:] = u[100:].round()
    factor[100:] = factor[100:].round()
    solution = fy.Argmax(fy.Pairwise(), fy.NoOmega(domain)).solve((u, factor))
    gradient = fy.Pairwise().value_and_gradient((u, factor), solution.p)[1]
    best = gradient.relu().sum(-1) if domain == fy.Box() else gradient.amax(-1)
    torch.testing.assert_close(domain.project(solution.p), solution.p)
    assert (best - (gradient * solution.p).sum(-1)).max() < 1e-10


def test_own_domain_and_own_size():
    class Cube(fy.Domain):
        def project(self, p):
            return p.clamp(-2, 3)

    weight = torch.randn(4, 2, dtype=torch.float64)
    v = torch.randn(4, dtype=torch.float64)
    p = fy.Argmax(lambda v, p: (v @ weight * p).sum(-1), fy.NoOmega(Cube()), size=2)(v)
    assert p.numpy() == pytest.approx(linprog(-(v @ weight).numpy(), bounds=(-2, 3)).x)


@pytest.mark.parametrize("solver", [fy.RankOneRoot, fy.ProjectedGradient, fy.CoordinateAscent])
def test_rows_are_independent_even_of_a_broken_row(solver):
    u, factor = pairwise_input(12, 6)
    u[3, 0] = torch.nan
    argmax = fy.Argmax(fy.Pairwise(), fy.Gini(), solver(tolerance=1e-2))
    together = argmax.solve((u.view(3, 4, 6), factor.view(3, 4, 6, 1)))
    alone = torch.stack([argmax.solve(v).p for v in zip(u, factor, strict=True)])
    torch.testing.assert_close(together.p.view(12, 6), alone, equal_nan=True)
    assert together.converged.flatten().tolist() == [row != 3 for row in range(12)]
    assert together.iterations < 50


@pytest.mark.parametrize("solver", [fy.RankOneRoot, fy.ProjectedGradient, fy.CoordinateAscent])
def test_non_convergence_is_logged_without_flooding(solver, caplog):
    argmax = fy.Argmax(fy.Pairwise(), fy.Gini(), solver(iterations=1))
    v = pairwise_input(30, 9)
    for _ in range(12):
        solution = argmax.solve(v)
    assert solution.residual[~solution.converged].min() > 1e-10
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 2
    assert "did not converge" in caplog.text


def test_backtracking_climbs_a_rugged_spen():
    v = (torch.randn(50, 6), 8 * torch.randn(9, 6), torch.randn(9), torch.randn(9))
    layers = [fy.Argmax(fy.Spen(), fy.Gini(), fy.ProjectedGradient(n, 1e-3)) for n in (1, 2, 3, 5, 9, 500)]
    start = layers[0].objective(v, torch.full((50, 6), 0.5))
    assert all((argmax.conjugate(v) >= start).all() for argmax in layers)
    assert layers[-1].solve(v).converged.all()


def hard_maximum(u, a, domain):
    """Maximise a rank-one Φ by brute force, over every segment between two vertices."""
    k = u.shape[-1]
    corners = torch.tensor([*itertools.product((0, 1), repeat=k)]) if domain == fy.Box() else torch.eye(k)
    linear = u @ corners.double().T
    loading = a @ corners.double().T
    rise = linear[:, None] - linear[..., None]
    span = loading[:, None] - loading[..., None]
    share = ((rise - loading[..., None] * span) / span.square()).nan_to_num().clamp(0, 1)
    return (linear[..., None] + share * rise - (loading[..., None] + share * span).square() / 2).amax((1, 2))


@pytest.mark.parametrize("domain", [fy.Box(), fy.Simplex()], ids=repr)
@pytest.mark.parametrize("score", [-1e4, -1e9, torch.finfo().min])
def test_a_huge_negative_score_leaves_the_hard_argmax_exact(domain, score):
    u, factor = pairwise_input(300, 8)
    u[:, 5:] = score
    solution = fy.Argmax(fy.Pairwise(), fy.NoOmega(domain)).solve((u.float(), factor.float()))
    assert solution.converged.all()
    assert not solution.p[:, 5:].any()
    value = fy.Pairwise()((u, factor), solution.p.double())
    torch.testing.assert_close(value, hard_maximum(u[:, :5], factor[:, :5, 0], domain), atol=1e-5, rtol=0)


@pytest.mark.parametrize("score", [-1e9, torch.finfo().min])
@pytest.mark.parametrize(
    ("solver", "omega"),
    [
        *itertools.product((fy.RankOneRoot, fy.ProjectedGradient), OMEGAS[:4]),
        (fy.ProjectedGradient, fy.NoOmega()),
        (fy.CoordinateAscent, fy.Gini()),
        (fy.CoordinateAscent, fy.NoOmega()),
    ],
    ids=repr,
)
def test_a_huge_negative_score_is_as_if_its_class_were_absent(solver, omega, score):
    u, factor = pairwise_input(100, 8)
    u[:, 5:] = score
    solution = fy.Argmax(fy.Pairwise(), omega, solver(100, 1e-4)).solve((u.float(), factor.float()))
    exact = fy.Argmax(fy.Pairwise(), omega)
    absent = (u[:, :5], factor[:, :5])
    usual = fy.Argmax(fy.Pairwise(), omega, solver(100, 1e-4)).solve(map_tensors(torch.Tensor.float, absent))
    assert solution.converged.sum() >= usual.converged.sum() - 2
    assert not solution.p[:, 5:].any()
    shortfall = exact.conjugate(absent) - exact.objective(absent, solution.p[:, :5].double())
    assert shortfall[solution.converged].abs().max() < 1e-3
