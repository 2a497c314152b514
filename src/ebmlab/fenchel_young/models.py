"""Structured energies: networks x -> v, each with the `argmax` that turns v into p in [0, 1]^k."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from ebmlab.errors import DivergenceError, InputError, require_positive
from ebmlab.fenchel_young.argmax import Argmax
from ebmlab.fenchel_young.calculus import tensors
from ebmlab.fenchel_young.couplings import Bilinear, Pairwise, Spen
from ebmlab.fenchel_young.omegas import Gini, Omega, Shannon
from ebmlab.fenchel_young.solvers import AutoSolver, CoordinateAscent, ProjectedGradient

Width = int | Literal["auto"] | None
OmegaName = Literal["gini", "shannon"]
SolverName = Literal["auto", "coordinate_ascent", "projected_gradient"]
SOLVERS: dict[str, type[AutoSolver | CoordinateAscent | ProjectedGradient]] = {
    "auto": AutoSolver,
    "coordinate_ascent": CoordinateAscent,
    "projected_gradient": ProjectedGradient,
}


class StackableLinear(nn.Linear):
    """A linear layer that also runs with a leading grid axis on its weight and bias."""

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dim() == 2:
            return super().forward(x)
        if x.dim() == 3:
            return torch.baddbmm(self.bias.unsqueeze(1), x, self.weight.mT)
        # The whole grid shares x, so one large product replaces many small ones.
        joint = torch.addmm(self.bias.flatten(), x, self.weight.flatten(0, 1).T)
        return joint.unflatten(1, self.bias.shape).transpose(0, 1)


class StructuredEnergy(nn.Module):
    """A subclass sets `argmax` and defines `forward(x) -> v`.

    The diversity regulariser reads the input of `feature_layer`: by default, the last linear layer.
    """

    kind = "structured energy"
    feature_layer: str | None = None
    argmax: Argmax

    def predict(self, x: Tensor) -> Tensor:
        """The argmax for each row of x, with no gradient. Label j is on when p[j] > 0.5."""
        with torch.no_grad():
            p, residual, *_ = self.argmax.solve(v := self(x))
        # A NaN would be decoded as "off", which scores well on most data. An infinite x can pass for a mask.
        solved = residual.isfinite().all()
        if not (solved and tensors(v)[0].isfinite().all()) and not x.isfinite().all():
            raise InputError("x has missing or infinite values")
        if not solved:
            raise DivergenceError("the model's predictions are not finite: its weights have run away")
        return p


class LinearEnergy(StructuredEnergy):
    """Φ = <u, p>, with u affine in x."""

    def __init__(self, features: int, outputs: int, omega: OmegaName = "gini") -> None:
        super().__init__()
        require_positive(features=features, outputs=outputs)
        self.unary = StackableLinear(features, outputs)
        self.argmax = Argmax(Bilinear(), _omega(omega))

    def forward(self, x: Tensor) -> Tensor:
        return self.unary(x)


class UnaryEnergy(StructuredEnergy):
    """Φ = <u, p>, with u from one hidden ReLU layer, by default of width min(100, features / 3).

    `hidden="auto"` is one unit a label, from 128 to 1024.
    """

    def __init__(self, features: int, outputs: int, hidden: Width = None, omega: OmegaName = "gini") -> None:
        super().__init__()
        self.unary = _network(features, outputs, hidden)
        self.argmax = Argmax(Bilinear(), _omega(omega))

    def forward(self, x: Tensor) -> Tensor:
        return self.unary(x)


class PairwiseEnergy(StructuredEnergy):
    """Φ = <u, p> - ½ ‖Aᵀ p‖², with u as in `UnaryEnergy` and the `rank` columns of A affine in x."""

    feature_layer = "unary.2"

    def __init__(
        self,
        features: int,
        outputs: int,
        hidden: Width = None,
        rank: int = 1,
        omega: OmegaName = "gini",
        solver: SolverName = "auto",
        iterations: int = 100,
        tolerance: float = 1e-3,
    ) -> None:
        super().__init__()
        require_positive(rank=rank)
        if solver not in SOLVERS:
            raise InputError(f"solver must be one of {', '.join(SOLVERS)}, not {solver!r}")
        self.unary = _network(features, outputs, hidden)
        self.factor = StackableLinear(features, rank * outputs)
        with torch.no_grad():
            # Start near the unary model at any size, but not at A = 0, where A's gradient vanishes.
            for parameter in self.factor.parameters():
                parameter.div_(math.sqrt(rank * outputs))
        self.rank = rank
        self.argmax = Argmax(Pairwise(), _omega(omega), SOLVERS[solver](iterations, tolerance))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.unary(x), self.factor(x).unflatten(-1, (self.rank, -1)).mT


class SpenEnergy(StructuredEnergy):
    """Φ = <u, p> - Ψ(p), where Ψ has `prior_hidden` softplus units and does not see x."""

    feature_layer = "unary.2"
    _concave = False

    def __init__(
        self,
        features: int,
        outputs: int,
        hidden: Width = None,
        prior_hidden: int = 16,
        omega: OmegaName = "gini",
        iterations: int = 100,
        tolerance: float = 1e-3,
    ) -> None:
        super().__init__()
        require_positive(prior_hidden=prior_hidden)
        self.unary = _network(features, outputs, hidden)
        self.prior = nn.Linear(outputs, prior_hidden)
        self.prior_weight = nn.Parameter((2 * torch.rand(prior_hidden) - 1) / math.sqrt(prior_hidden))
        self.argmax = Argmax(Spen(self._concave), _omega(omega), ProjectedGradient(iterations, tolerance))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.unary(x), self.prior.weight, self.prior.bias, self.prior_weight


class ConcaveSpenEnergy(SpenEnergy):
    """A SPEN whose Ψ has non-negative output weights, so that the solver finds the global maximum."""

    _concave = True


# These take stacked parameters as they are. A grid runs any other model under the slower `vmap`.
STACKABLE = (LinearEnergy, UnaryEnergy, PairwiseEnergy, SpenEnergy, ConcaveSpenEnergy)


def _network(features: int, outputs: int, hidden: Width) -> nn.Sequential:
    require_positive(features=features, outputs=outputs)
    if hidden == "auto":  # with fewer units than labels, the labels' scores could not vary apart
        hidden = min(max(outputs, 128), 1024)
    width = min(100, max(features // 3, 1)) if hidden is None else hidden
    require_positive(hidden=width)
    return nn.Sequential(StackableLinear(features, width), nn.ReLU(), StackableLinear(width, outputs))


def _omega(name: str) -> Omega:
    if name not in ("gini", "shannon"):
        raise InputError(f"omega must be gini or shannon, not {name!r}")
    return Gini() if name == "gini" else Shannon()
