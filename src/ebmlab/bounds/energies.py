"""The four joint energies that the theorems cover, `energy(x, y) -> (B,)`, and prediction with them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebmlab.accel.graphs import Graphs
from ebmlab.bounds.complexity import Activation, Units
from ebmlab.bounds.theorems import (
    Bound,
    Constants,
    absolute_regression_bound,
    classification_bound,
    implicit_regression_bound,
    squared_regression_bound,
)
from ebmlab.energies import one_per_row
from ebmlab.errors import InputError, require_positive
from ebmlab.randomness import stream

Energy = Callable[[Tensor, Tensor], Tensor]
MAX_FEATURES = 256
CHANCE_PAIRS = 100_000
SIGN_STEPS = 40  # each takes a third off the largest error
GRAPHS = Graphs("the projection")


class InnerModel(nn.Module):
    """G(x) = Σ w_i φ_i(x), with each φ_i one of `units`: `(B, inputs) -> (B,)`.

    After `project`, |w_i| ≤ `weight_bound`, and ‖φ(x)‖ ≤ `feature_norm` wherever ‖x‖ ≤ 1.
    """

    def __init__(self, units: Units, width: int, weight_bound: float, feature_norm: float) -> None:
        super().__init__()
        require_positive(weight_bound=weight_bound, feature_norm=feature_norm)
        if not 2 <= width <= MAX_FEATURES:
            raise InputError(f"width must be from 2 to {MAX_FEATURES}, not {width}")
        self.units, self.weight_bound, self.feature_norm = units, weight_bound, feature_norm
        self.rows = nn.Parameter(units.random(width))
        self.head = nn.Linear(width, 1, bias=False)
        self.project()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.units(self.rows, x).T).squeeze(-1)

    @torch.no_grad()
    def project(self) -> None:
        self.head.weight.clamp_(-self.weight_bound, self.weight_bound)
        # ‖φ(x)‖ ≤ the largest singular value times ‖(x, 1)‖. Clipping singular values lengthens no row.
        self.rows.copy_(clip_singular_values(self.units.project(self.rows), self.feature_norm / math.sqrt(2)))


def clip_singular_values(matrix: Tensor, limit: float) -> Tensor:
    if matrix.is_cpu:
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        return left * values.clamp(max=limit) @ right
    return GRAPHS.run(limit, partial(_clip_by_products, limit), matrix)[0]


def _clip_by_products(limit: float, matrix: Tensor) -> tuple[Tensor]:
    """An SVD waits for its device, and products do not.

    H = [[0, M], [Mᵀ, 0]] has the eigenvalues ±σ, and clipping them is (|H + limit| - |H - limit|) / 2.
    |S| is S sign(S), and Newton-Schulz steps find the sign of all but eigenvalues too small to matter.
    """
    rows, columns = matrix.shape
    corner = functional.pad(matrix.float() if matrix.is_mps else matrix.double(), (rows, 0, 0, columns))
    shift = torch.diag(corner.new_full((rows + columns,), limit))
    shifted = torch.stack([shift, -shift]) + corner + corner.T
    sign = shifted / (corner.norm() + limit)
    for _ in range(SIGN_STEPS):
        sign = torch.baddbmm(sign, sign @ sign.mT, sign, beta=1.5, alpha=-0.5)
    above, below = shifted @ sign
    return (((above - below)[:rows, rows:] / 2).to(matrix.dtype),)


class JointEnergy(nn.Module, ABC):
    """Compares G(x) with y, or with G2(y). `x` is `(B, inputs)` and `y` is `(B,)` or `(B, 1)`."""

    kind: ClassVar = "joint energy"
    theorem: ClassVar[int]
    needs_labels: ClassVar[bool] = False
    transforms_y: ClassVar[bool] = False

    def __init__(
        self,
        inputs: int,
        width: int = 16,
        weight_bound: float = 1.0,
        feature_norm: float = 2.0,
        radius: float = 1.0,
        activation: Activation = "relu",
    ) -> None:
        super().__init__()
        sizes = [inputs, 1] if self.transforms_y else [inputs]
        self.inner = [
            InnerModel(Units(n, radius, activation), width, weight_bound, feature_norm) for n in sizes
        ]
        self.models = nn.ModuleList(self.inner)  # registers them; the list keeps their type

    @staticmethod
    @abstractmethod
    def compare(left: Tensor, right: Tensor) -> Tensor:
        """The energy, from its two sides."""

    @staticmethod
    @abstractmethod
    def bound(inner: Sequence[Constants], samples: int, target_bound: float, delta: float) -> Bound:
        """Its theorem, given the constants of each inner model."""

    def inner_inputs(self, x: Tensor, y: Tensor) -> list[Tensor]:
        return [x, one_per_row(y, len(x), "y")[:, None]][: len(self.inner)]

    def sides(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        y = one_per_row(y, len(x), "y")
        return self.inner[0](x), self.inner[1](y[:, None]) if self.transforms_y else y

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.compare(*self.sides(x, y))

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        """What training minimises. It calls each inner model once."""
        return self(x, y).mean()

    @classmethod
    def chance(cls, left: Tensor, right: Tensor) -> float:
        """The mean energy when the two sides are paired at random."""
        i, j = torch.randint(len(left), (2, CHANCE_PAIRS), generator=stream(0, "chance pairs"))
        return float(cls.compare(left[i], right[j]).mean())


class SquaredEnergy(JointEnergy):
    """½ (G(x) - y)²."""

    theorem: ClassVar = 1

    @staticmethod
    def compare(left: Tensor, right: Tensor) -> Tensor:
        return (left - right).square() / 2

    @staticmethod
    def bound(inner: Sequence[Constants], samples: int, target_bound: float, delta: float) -> Bound:
        return squared_regression_bound(inner[0], samples, target_bound, delta)


class AbsoluteEnergy(JointEnergy):
    """|G(x) - y|."""

    theorem: ClassVar = 2

    @staticmethod
    def compare(left: Tensor, right: Tensor) -> Tensor:
        return (left - right).abs()

    @staticmethod
    def bound(inner: Sequence[Constants], samples: int, target_bound: float, delta: float) -> Bound:
        return absolute_regression_bound(inner[0], samples, target_bound, delta)


class ClassificationEnergy(JointEnergy):
    """-y G(x), for y = ±1."""

    theorem: ClassVar = 3
    needs_labels: ClassVar = True

    @staticmethod
    def compare(left: Tensor, right: Tensor) -> Tensor:
        return -left * right

    @staticmethod
    def bound(inner: Sequence[Constants], samples: int, target_bound: float, delta: float) -> Bound:
        return classification_bound(inner[0], samples, delta)

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        """The negative log-likelihood over the two labels. The mean energy would only grow the weights."""
        return functional.softplus(2 * self(x, y)).mean()


class ImplicitEnergy(JointEnergy):
    """½ (G1(x) - G2(y))², which can give one x several answers."""

    theorem: ClassVar = 4
    transforms_y: ClassVar = True
    margin: ClassVar = 0.1

    compare = staticmethod(SquaredEnergy.compare)

    @staticmethod
    def bound(inner: Sequence[Constants], samples: int, target_bound: float, delta: float) -> Bound:
        return implicit_regression_bound(inner[0], inner[1], samples, delta)

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        """Two equal constants have no energy at all, so unrelated pairs are held above a margin."""
        left, right = self.sides(x, y)
        # The mean over all pairs, less the part that an offset between the sides would give.
        unrelated = (left.var(correction=0) + right.var(correction=0)) / 2
        return self.compare(left, right).mean() + functional.relu(self.margin - unrelated)


@torch.no_grad()
def minimise_among(energy: Energy, x: Tensor, candidates: Tensor) -> Tensor:
    """The best of `candidates`, which are `(K,)`, or `(B, K)` if each x has its own."""
    candidates = candidates.to(x).expand(len(x), -1)
    energies = torch.stack([one_per_row(energy(x, y), len(x)) for y in candidates.T], dim=1)
    return candidates.gather(1, energies.argmin(1, keepdim=True)).squeeze(1)


def minimise_between(energy: Energy, x: Tensor, low: float, high: float, points: int = 65) -> Tensor:
    """The best y in [low, high]: a grid of `points`, then finer ones, to 1/256 of the first one's spacing.

    The energy need not be convex, but a well that is narrower than that spacing can be missed.
    """
    if not low < high or points < 2:
        raise InputError(f"it takes low < high and at least 2 points, not [{low}, {high}] and {points}")
    best, spacing = minimise_among(energy, x, torch.linspace(low, high, points)), (high - low) / (points - 1)
    for _ in range(4):
        around = best[:, None] + torch.linspace(-spacing, spacing, 9).to(best)
        best, spacing = minimise_among(energy, x, around.clamp(low, high)), spacing / 4
    return best
