"""Tests the compiled rank-one solver against the one that is written in PyTorch."""

import shutil

import pytest
import torch

from ebmlab import fenchel_young as fy
from ebmlab.fenchel_young import rank_one

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="no compiler, so no compiled solver")


def problem(labels, scale):
    u, a = torch.randn(2, 3, 20, labels, generator=torch.Generator().manual_seed(labels))
    return u, scale * a


@pytest.mark.parametrize("omega", [fy.Gini(), fy.Gini(scale=0.3), fy.SquaredNorm(fy.Box(), 2.0)])
@pytest.mark.parametrize("labels", [1, 3, 14, 175])
@pytest.mark.parametrize("scale", [0.0, 0.2, 5.0, 100.0])
def test_the_compiled_solver_equals_the_plain_one(omega, labels, scale):
    u, a = problem(labels, scale)
    exact = fy.Argmax(fy.Pairwise(), omega).solve((u.double(), a.double()[..., None]))
    solution = rank_one.solve_compiled(omega, u, a, 1e-5, 100)
    assert solution.converged.all()
    torch.testing.assert_close(solution.p.double(), exact.p, rtol=0, atol=2e-5)


def test_it_reports_the_plain_residual_when_cut_short(monkeypatch):
    u, a = problem(14, 3.0)
    a[0, 0, 5] = torch.nan
    argmax = fy.Argmax(fy.Pairwise(), fy.Gini(), fy.RankOneRoot(iterations=2))
    compiled = argmax.solve((u.mT.contiguous().mT, a[..., None]))
    monkeypatch.setattr(rank_one, "load_compiled", lambda _: None)
    plain = argmax.solve((u, a[..., None]))
    assert not plain.converged.all()
    assert torch.equal(compiled.converged, plain.converged)
    torch.testing.assert_close(compiled.residual, plain.residual, rtol=0, atol=1e-3, equal_nan=True)


def test_other_cases_are_left_to_pytorch():
    class Shifted(fy.Gini):
        pass

    u, a = problem(3, 1.0)
    for omega, v in [(Shifted(), u), (fy.Gini(fy.Simplex()), u), (fy.Shannon(), u), (fy.Gini(), u.double())]:
        assert rank_one.solve_compiled(omega, v, a, 1e-5, 100) is None
