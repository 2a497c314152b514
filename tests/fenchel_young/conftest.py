import itertools
from dataclasses import dataclass

import pytest
import torch

from ebmlab import fenchel_young as fy
from ebmlab.randomness import seeded

ROWS, K = 24, 4


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def quadratic_input():
    factor = normal(ROWS, K, K) / 2
    return normal(ROWS, K), -factor @ factor.mT


def spen_input():
    return normal(ROWS, K), normal(5, K), normal(5), normal(5) / 2


def probabilistic():
    outputs = torch.tensor(list(itertools.product((0.0, 1.0), repeat=2)))
    return fy.Probabilistic(lambda v, y: torch.sin(v[..., :2] * y + v[..., 2:]).sum(-1), outputs)


def own_phi(v, p):
    return (v.tanh() * p).sum(-1) - (p * v).logsumexp(-1)


def vector():
    return normal(ROWS, K)


ENERGIES = {
    "bilinear": (fy.Bilinear, vector),
    "quadratic": (fy.Quadratic, quadratic_input),
    "rank one": (fy.Pairwise, lambda: (vector(), normal(ROWS, K, 1))),
    "rank three": (fy.Pairwise, lambda: (vector(), normal(ROWS, K, 3) / 2)),
    "rectifier": (lambda: fy.Rectifier(normal(K, 3).abs() / 2), vector),
    "maxout": (fy.Maxout, vector),
    "log-sum-exp": (lambda: fy.LogSumExp(0.5), vector),
    "input-convex": (lambda: fy.InputConvex(K, 3, hidden=6).double(), vector),
    "probabilistic": (probabilistic, vector),
    "spen": (fy.Spen, spen_input),
    "concave spen": (lambda: fy.Spen(concave=True), spen_input),
    "own": (lambda: own_phi, vector),
}


@dataclass
class Case:
    name: str
    phi: object
    draw: object
    domain: fy.Domain

    def argmax(self, omega=None, solver=None):
        return fy.Argmax(self.phi, omega or fy.Gini(self.domain), solver)

    def points(self, v):
        """Random points of the domain, about half of whose coordinates are on its boundary."""
        return self.domain.project(0.7 * normal(*self.argmax().solve(v).p.shape) + 0.5)


@pytest.fixture(autouse=True)
def fixed_draws():
    with seeded(0, "test"):
        yield


@pytest.fixture(params=ENERGIES)
def case(request, fixed_draws):
    phi, draw = ENERGIES[request.param]
    return Case(request.param, phi(), draw, fy.Simplex() if request.param == "probabilistic" else fy.Box())
