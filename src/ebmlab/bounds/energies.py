"""Define the four joint energies E(x, y) that the theorems cover, and predict by minimising over y."""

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

PairEnergy = Callable[[Tensor, Tensor], Tensor]  # it maps a batch of x and a batch of y to their energies
MAX_FEATURES = 256
CHANCE_PAIRS = 100_000  # the number of random pairs from which the chance energy is estimated
NEWTON_SCHULZ_STEPS = 40  # each step reduces the largest error by a third
GRID_REFINEMENTS = 4  # each refinement makes the grid in the search for y four times finer
GRAPHS = Graphs("the projection")


class InnerModel(nn.Module):
    """Compute G(x) = Σᵢ wᵢ φᵢ(x), in which each feature φᵢ is a neuron from the class `units`.

    It maps inputs of shape `(B, inputs)` to outputs of shape `(B,)`. Row i of the parameter `rows` holds
    the weights and the bias of φᵢ, and `head` holds w.
    """

    def __init__(self, units: Units, width: int, weight_bound: float, feature_norm: float) -> None:
        super().__init__()
        require_positive(weight_bound=weight_bound, feature_norm=feature_norm)
        if not 2 <= width <= MAX_FEATURES:
            raise InputError(f"width must be from 2 to {MAX_FEATURES}, not {width}")
        self.units = units
        self.weight_bound = weight_bound
        self.feature_norm = feature_norm
        self.rows = nn.Parameter(units.random(width))
        self.head = nn.Linear(width, 1, bias=False)
        self.project()

    def forward(self, x: Tensor) -> Tensor:
        features = self.units(self.rows, x).T
        return self.head(features).squeeze(-1)

    @torch.no_grad()
    def project(self) -> None:
        """Move the weights back into the model's class. Call this after each optimiser step.

        Afterwards, every |wᵢ| ≤ `weight_bound`, and ‖φ(x)‖ ≤ `feature_norm` for every x with ‖x‖ ≤ 1.
        """
        self.head.weight.clamp_(-self.weight_bound, self.weight_bound)
        # ‖φ(x)‖ is at most the largest singular value times ‖(x, 1)‖, which is at most √2. Clipping the
        # singular values makes no row longer, so the rows stay in the class of units.
        largest_singular_value = self.feature_norm / math.sqrt(2)
        self.rows.copy_(clip_singular_values(self.units.project(self.rows), largest_singular_value))


def clip_singular_values(matrix: Tensor, limit: float) -> Tensor:
    """Return the matrix with every singular value above `limit` lowered to it."""
    if matrix.is_cpu:
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        return left * values.clamp(max=limit) @ right
    (clipped,) = GRAPHS.run(limit, partial(_clip_without_svd, limit), matrix)
    return clipped


def _clip_without_svd(limit: float, matrix: Tensor) -> tuple[Tensor]:
    """Clip singular values with matrix products alone, because an SVD on a GPU makes the CPU wait.

    For a matrix M with singular values σ, the symmetric matrix H = [[0, M], [Mᵀ, 0]] has the eigenvalues ±σ.
    Clipping those gives (|H + limit| - |H - limit|) / 2, whose upper right block is the result. The absolute
    value of a symmetric matrix S is S sign(S). Newton-Schulz iteration finds that sign for all eigenvalues
    but those that are too small to matter.

    The result is a tuple, as `Graphs.run` needs.
    """
    rows, columns = matrix.shape
    precise = matrix.float() if matrix.is_mps else matrix.double()  # Apple's GPUs have no float64
    upper_right = functional.pad(precise, (rows, 0, 0, columns))
    shift = torch.diag(upper_right.new_full((rows + columns,), limit))
    shifted = torch.stack([shift, -shift]) + upper_right + upper_right.T  # H + limit and H - limit
    sign = shifted / (upper_right.norm() + limit)  # the iteration needs eigenvalues within [-1, 1]
    for _ in range(NEWTON_SCHULZ_STEPS):
        sign = torch.baddbmm(sign, sign @ sign.mT, sign, beta=1.5, alpha=-0.5)
    absolute_plus, absolute_minus = shifted @ sign
    clipped = (absolute_plus - absolute_minus)[:rows, rows:] / 2
    return (clipped.to(matrix.dtype),)


class JointEnergy(nn.Module, ABC):
    """Compare the output G(x) of an inner model with a target y. Joint energies subclass this.

    G(x) = Σᵢ wᵢ φᵢ(x) is a linear head on one layer of neurons. The two things that are compared are called
    the energy's sides. The left side is G(x). The right side is y, or a second inner model's output G₂(y).
    A subclass defines `compare` and `bound`.

    The weights start within the limits below. To keep them there during training, call `project()` on each
    model in the list `inner` after every optimiser step.

    Args:
        inputs: The length of x.
        width: D, the number of features of each inner model, from 2 to 256.
        weight_bound: ‖w‖∞, the largest absolute weight of the head.
        feature_norm: A, the largest norm of the features, for inputs of norm at most 1.
        radius: The largest norm of one neuron's weights and bias together.
        activation: "relu", "swish" or "identity". The theorems need non-negative features, as ReLU gives.

    Attributes:
        inner: The inner models: one, or two if `transforms_y`.
        theorem: The number of the paper's theorem that covers this energy.
        needs_labels: Whether y must be -1 or 1.
        transforms_y: Whether y goes through an inner model of its own.
    """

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
        input_sizes = [inputs, 1] if self.transforms_y else [inputs]
        self.inner = [
            InnerModel(Units(size, radius, activation), width, weight_bound, feature_norm)
            for size in input_sizes
        ]
        # The ModuleList registers their parameters, and the plain list keeps their type for type checkers.
        self.models = nn.ModuleList(self.inner)

    @staticmethod
    @abstractmethod
    def compare(left: Tensor, right: Tensor) -> Tensor:
        """Compute the energies from their two sides.

        Args:
            left: G(x), with shape `(B,)`.
            right: y or G₂(y), with shape `(B,)`.

        Returns:
            The energies, with shape `(B,)`.
        """

    @staticmethod
    @abstractmethod
    def bound(inner: Sequence[Constants], samples: int, target_bound: float, delta: float) -> Bound:
        """Compute the generalisation bound of the theorem that covers this energy.

        Args:
            inner: The constants of each inner model.
            samples: m, the number of training examples.
            target_bound: B, the largest |y|. Only Theorems 1 and 2 use it.
            delta: δ, in (0, 1).

        Returns:
            The bound on the expected energy minus the mean training energy.
        """

    def inner_inputs(self, x: Tensor, y: Tensor) -> list[Tensor]:
        """Return the input of each inner model: `x`, and also `y` as a column if there is a second model."""
        y = one_per_row(y, len(x), "y")
        return [x, y[:, None]] if self.transforms_y else [x]

    def sides(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two sides that the energy compares, each with shape `(B,)`."""
        y = one_per_row(y, len(x), "y")
        left = self.inner[0](x)
        right = self.inner[1](y[:, None]) if self.transforms_y else y
        return left, right

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """Compute the energy of each pair (x, y).

        Args:
            x: The inputs, with shape `(B, inputs)`.
            y: The targets, with shape `(B,)` or `(B, 1)`.

        Returns:
            The energies, with shape `(B,)`.
        """
        return self.compare(*self.sides(x, y))

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        """Compute the training loss, which by default is the mean energy.

        An override must call each inner model exactly once, so that its features can be captured.

        Args:
            x: The inputs, with shape `(B, inputs)`.
            y: The targets, with shape `(B,)` or `(B, 1)`.

        Returns:
            The loss, as a scalar.
        """
        return self(x, y).mean()

    @classmethod
    def chance(cls, left: Tensor, right: Tensor) -> float:
        """Estimate the mean energy of unrelated pairs, by pairing the two sides, each `(B,)`, at random."""
        left_rows, right_rows = torch.randint(
            len(left), (2, CHANCE_PAIRS), generator=stream(0, "chance pairs")
        )
        return float(cls.compare(left[left_rows], right[right_rows]).mean())


class SquaredEnergy(JointEnergy):
    """Compute the regression energy E(x, y) = ½ (G(x) - y)², which Theorem 1 covers.

    `JointEnergy` describes the inner model G, and how to train it.

    Args:
        inputs: The length of x.
        width: D, the number of features of G, from 2 to 256.
        weight_bound: ‖w‖∞, the largest absolute weight of the head.
        feature_norm: A, the largest norm of the features, for inputs of norm at most 1.
        radius: The largest norm of one neuron's weights and bias together.
        activation: "relu", "swish" or "identity". The theorems need non-negative features, as ReLU gives.

    Example:
        >>> energy = SquaredEnergy(inputs=3)
        >>> energy(torch.randn(5, 3), torch.randn(5)).shape
        torch.Size([5])
    """

    theorem: ClassVar = 1

    @staticmethod
    def compare(left: Tensor, right: Tensor) -> Tensor:
        return (left - right).square() / 2

    @staticmethod
    def bound(inner: Sequence[Constants], samples: int, target_bound: float, delta: float) -> Bound:
        return squared_regression_bound(inner[0], samples, target_bound, delta)


class AbsoluteEnergy(JointEnergy):
    """Compute the regression energy E(x, y) = |G(x) - y|, which Theorem 2 covers.

    `JointEnergy` describes the inner model G, and how to train it.

    Args:
        inputs: The length of x.
        width: D, the number of features of G, from 2 to 256.
        weight_bound: ‖w‖∞, the largest absolute weight of the head.
        feature_norm: A, the largest norm of the features, for inputs of norm at most 1.
        radius: The largest norm of one neuron's weights and bias together.
        activation: "relu", "swish" or "identity". The theorems need non-negative features, as ReLU gives.
    """

    theorem: ClassVar = 2

    @staticmethod
    def compare(left: Tensor, right: Tensor) -> Tensor:
        return (left - right).abs()

    @staticmethod
    def bound(inner: Sequence[Constants], samples: int, target_bound: float, delta: float) -> Bound:
        return absolute_regression_bound(inner[0], samples, target_bound, delta)


class ClassificationEnergy(JointEnergy):
    """Compute the classification energy E(x, y) = -y G(x), for labels y = ±1, which Theorem 3 covers.

    `JointEnergy` describes the inner model G, and how to train it.

    Args:
        inputs: The length of x.
        width: D, the number of features of G, from 2 to 256.
        weight_bound: ‖w‖∞, the largest absolute weight of the head.
        feature_norm: A, the largest norm of the features, for inputs of norm at most 1.
        radius: The largest norm of one neuron's weights and bias together.
        activation: "relu", "swish" or "identity". The theorems need non-negative features, as ReLU gives.
    """

    theorem: ClassVar = 3
    needs_labels: ClassVar = True

    @staticmethod
    def compare(left: Tensor, right: Tensor) -> Tensor:
        return -left * right

    @staticmethod
    def bound(inner: Sequence[Constants], samples: int, target_bound: float, delta: float) -> Bound:
        return classification_bound(inner[0], samples, delta)

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        """Compute the mean negative log-likelihood of the labels, which is log(1 + exp(2 E(x, y))).

        Minimising the mean energy instead would only push the weights to their limits.

        Args:
            x: The inputs, with shape `(B, inputs)`.
            y: The labels, -1 or 1, with shape `(B,)` or `(B, 1)`.

        Returns:
            The loss, as a scalar.
        """
        return functional.softplus(2 * self(x, y)).mean()


class ImplicitEnergy(JointEnergy):
    """Compute the implicit regression energy E(x, y) = ½ (G₁(x) - G₂(y))², which Theorem 4 covers.

    Several values of y can have the same G₂(y), so one x can have several answers. `JointEnergy` describes
    the inner models, and how to train them.

    Args:
        inputs: The length of x.
        width: D, the number of features of each inner model, from 2 to 256.
        weight_bound: ‖w‖∞, the largest absolute weight of the head.
        feature_norm: A, the largest norm of the features, for inputs of norm at most 1.
        radius: The largest norm of one neuron's weights and bias together.
        activation: "relu", "swish" or "identity". The theorems need non-negative features, as ReLU gives.
    """

    theorem: ClassVar = 4
    transforms_y: ClassVar = True
    margin: ClassVar = 0.1

    compare = staticmethod(SquaredEnergy.compare)

    @staticmethod
    def bound(inner: Sequence[Constants], samples: int, target_bound: float, delta: float) -> Bound:
        return implicit_regression_bound(inner[0], inner[1], samples, delta)

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        """Compute the mean energy, plus a hinge that keeps the two models from collapsing to one constant.

            mean E(x, y) + max(0, margin - (Var G₁(x) + Var G₂(y)) / 2)

        Two equal constants would give every pair an energy of zero. The hinge holds the mean energy of
        unrelated pairs above `margin`.

        Args:
            x: The inputs, with shape `(B, inputs)`.
            y: The targets, with shape `(B,)` or `(B, 1)`.

        Returns:
            The loss, as a scalar.
        """
        left, right = self.sides(x, y)
        # This is the mean energy over all pairings, without the part that is due to the sides' means.
        unrelated_energy = (left.var(correction=0) + right.var(correction=0)) / 2
        return self.compare(left, right).mean() + functional.relu(self.margin - unrelated_energy)


@torch.no_grad()
def minimise_among(energy: PairEnergy, x: Tensor, candidates: Tensor) -> Tensor:
    """Predict for each x the candidate y that has the lowest energy.

    Args:
        energy: A function of `x` and of targets of shape `(B,)` that gives energies, `(B,)` or `(B, 1)`.
        x: The inputs, with shape `(B, ...)`.
        candidates: The values of y to try, with shape `(K,)`, or `(B, K)` if each x has its own.

    Returns:
        The best candidate for each x, with shape `(B,)`.

    Example:
        >>> x = torch.tensor([0.3, -2.0])
        >>> minimise_among(lambda x, y: -x * y, x, candidates=torch.tensor([-1.0, 1.0]))
        tensor([ 1., -1.])
    """
    candidates = candidates.to(x).expand(len(x), -1)
    energies = torch.stack([one_per_row(energy(x, y), len(x)) for y in candidates.T], dim=1)
    return candidates.gather(1, energies.argmin(1, keepdim=True)).squeeze(1)


def minimise_between(energy: PairEnergy, x: Tensor, low: float, high: float, points: int = 65) -> Tensor:
    """Predict for each x the y in an interval that has the lowest energy, by a grid search.

    The search tries an even grid, and then finer grids around the best point, down to 1/256 of the first
    grid's spacing. The energy need not be convex, but a minimum that is narrower than the first grid's
    spacing can be missed.

    Args:
        energy: A function of `x` and of targets of shape `(B,)` that gives energies, `(B,)` or `(B, 1)`.
        x: The inputs, with shape `(B, ...)`.
        low: The smallest y.
        high: The largest y.
        points: The number of points in the first grid, at least 2.

    Returns:
        The best y for each x, with shape `(B,)`.

    Example:
        >>> x = torch.tensor([0.25, 3.0])
        >>> minimise_between(lambda x, y: (x - y).square(), x, low=-1, high=1)
        tensor([0.2500, 1.0000])
    """
    if not low < high:
        raise InputError(f"low must be below high, but they are {low} and {high}")
    if points < 2:
        raise InputError(f"points must be at least 2, not {points}")
    best = minimise_among(energy, x, torch.linspace(low, high, points))
    spacing = (high - low) / (points - 1)
    for _ in range(GRID_REFINEMENTS):
        finer_grid = best[:, None] + torch.linspace(-spacing, spacing, 9).to(best)
        best = minimise_among(energy, x, finer_grid.clamp(low, high))
        spacing /= 4
    return best
