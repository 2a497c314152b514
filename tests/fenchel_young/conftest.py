"""Defines the `case` fixture, which runs a test on every coupling with random inputs that suit it."""

import itertools
from dataclasses import dataclass

import pytest
import torch

from ebmlab import fenchel_young as fy
from ebmlab.randomness import seeded

ROWS = 24
K = 4  # This is the length of v, and for most couplings of p.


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


# Each entry has a function that builds the coupling, and one that draws an input v for it.
COUPLINGS = {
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
    """Holds a coupling, a function that draws its inputs, and the domain of its predictions."""

    name: str
    phi: object
    draw: object
    domain: fy.Domain

    def argmax(self, omega=None, solver=None):
        return fy.Argmax(self.phi, omega or fy.Gini(self.domain), solver)

    def points(self, v):
        """Draw random points of the domain, about half of whose coordinates are on its boundary."""
        return self.domain.project(0.7 * normal(*self.argmax().solve(v).p.shape) + 0.5)


@pytest.fixture(autouse=True)
def fixed_draws():
    with seeded(0, "test"):
        yield


@pytest.fixture(params=COUPLINGS)
def case(request, fixed_draws):
    build_phi, draw = COUPLINGS[request.param]
    domain = fy.Simplex() if request.param == "probabilistic" else fy.Box()
    return Case(request.param, build_phi(), draw, domain)
