"""Define the structured energies, which are networks that map features x to the input v of an `Argmax`.

The argmax turns v into a prediction p in [0, 1]^k, such as the probabilities of k labels.
"""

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
    """Extends `nn.Linear` to a grid of models, whose weight and bias have a leading grid axis.

    With such parameters, it maps `(B, in)` or `(grid, B, in)` to `(grid, B, out)`.
    """

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dim() == 2:
            return super().forward(x)
        if x.dim() == 3:
            return torch.baddbmm(self.bias.unsqueeze(1), x, self.weight.mT)
        # The whole grid shares x, so one large product replaces many small ones.
        joint = torch.addmm(self.bias.flatten(), x, self.weight.flatten(0, 1).T)
        return joint.unflatten(1, self.bias.shape).transpose(0, 1)


class StructuredEnergy(nn.Module):
    """This is the base class of the networks that predict through an argmax.

    A subclass sets `self.argmax` and defines `forward(x)`, which maps features of shape `(B, features)` to
    the input v of that argmax. `GridSearch` runs a subclass of your own under `torch.vmap`, so it must not
    update buffers, and any weights of its coupling must be returned as part of v.

    Attributes:
        argmax: The layer that turns v into a prediction.
        feature_layer: The name of the submodule whose input the diversity regulariser reads. The default,
            None, means the last linear layer.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> class Logistic(fy.StructuredEnergy):
        ...     def __init__(self, features, outputs):
        ...         super().__init__()
        ...         self.linear = torch.nn.Linear(features, outputs)
        ...         self.argmax = fy.Argmax(fy.Bilinear(), fy.Shannon())
        ...     def forward(self, x):
        ...         return self.linear(x)
        >>> Logistic(8, 3).predict(torch.zeros(5, 8)).shape
        torch.Size([5, 3])
    """

    kind = "structured energy"
    feature_layer: str | None = None
    argmax: Argmax

    def predict(self, x: Tensor) -> Tensor:
        """Return the argmax for each row of x, without a gradient. Label j is on when p[j] > 0.5.

        Args:
            x: Features, of shape `(B, features)`.

        Returns:
            The predictions p, of shape `(B, outputs)`.

        Raises:
            InputError: If a missing or infinite value in x reaches the scores.
            DivergenceError: If x is finite and the predictions are not.
        """
        with torch.no_grad():
            v = self(x)
            solution = self.argmax.solve(v)
        # A NaN must not get through, because it would be read as "off", which scores well on most data.
        solved = solution.residual.isfinite().all()
        # An infinite x can also give a score of -inf, which the solver would take for a masked class.
        suspicious = not solved or not tensors(v)[0].isfinite().all()
        if suspicious and not x.isfinite().all():
            raise InputError("x has missing or infinite values. Impute or drop them first")
        if not solved:
            raise DivergenceError("the model's predictions are not finite, because its training diverged")
        return solution.p


class LinearEnergy(StructuredEnergy):
    """Scores each label by a linear function of the features.

        Φ = <u, p>, where u = W x + b

    Args:
        features: The number of input features.
        outputs: The number of labels, k.
        omega: The regulariser on the box, `gini` or `shannon`.
    """

    def __init__(self, features: int, outputs: int, omega: OmegaName = "gini") -> None:
        super().__init__()
        require_positive(features=features, outputs=outputs)
        self.unary = StackableLinear(features, outputs)
        self.argmax = Argmax(Bilinear(), _build_omega(omega))

    def forward(self, x: Tensor) -> Tensor:
        """Compute the input of the argmax.

        Args:
            x: Features, of shape `(B, features)`.

        Returns:
            The scores u, of shape `(B, outputs)`.
        """
        return self.unary(x)


class UnaryEnergy(StructuredEnergy):
    """Scores each label by a network with one hidden ReLU layer. The labels do not interact.

        Φ = <u, p>, where u = W₂ relu(W₁ x + b₁) + b₂

    Args:
        features: The number of input features.
        outputs: The number of labels, k.
        hidden: The width of the hidden layer. None gives min(100, features / 3). `"auto"` gives one unit
            for each label, but at least 128 and at most 1024.
        omega: The regulariser on the box, `gini` or `shannon`.
    """

    def __init__(self, features: int, outputs: int, hidden: Width = None, omega: OmegaName = "gini") -> None:
        super().__init__()
        self.unary = _build_unary_network(features, outputs, hidden)
        self.argmax = Argmax(Bilinear(), _build_omega(omega))

    def forward(self, x: Tensor) -> Tensor:
        """Compute the input of the argmax.

        Args:
            x: Features, of shape `(B, features)`.

        Returns:
            The scores u, of shape `(B, outputs)`.
        """
        return self.unary(x)


class PairwiseEnergy(StructuredEnergy):
    """Adds low-rank interactions between the labels to the scores of `UnaryEnergy`.

        Φ = <u, p> - ½ ‖Aᵀ p‖², where the matrix A is an affine function of x

    Args:
        features: The number of input features.
        outputs: The number of labels, k.
        hidden: The width of the hidden layer that gives u, as for `UnaryEnergy`.
        rank: The number of columns of A.
        omega: The regulariser on the box, `gini` or `shannon`.
        solver: `auto`, `coordinate_ascent` or `projected_gradient`. At rank one, `auto` is `RankOneRoot`.
        iterations: The solver's largest number of iterations.
        tolerance: The residual at which the solver stops.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> model = fy.PairwiseEnergy(features=12, outputs=4)
        >>> x, y = torch.randn(32, 12), torch.randint(2, (32, 4))
        >>> fy.FenchelYoungLoss()(model.argmax, model(x), y).mean().backward()
        >>> model.predict(x).shape
        torch.Size([32, 4])
    """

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
        self.unary = _build_unary_network(features, outputs, hidden)
        self.factor = StackableLinear(features, rank * outputs)
        with torch.no_grad():
            # Start near the unary model at any size, but not at A = 0, where A's gradient vanishes.
            for parameter in self.factor.parameters():
                parameter.div_(math.sqrt(rank * outputs))
        self.rank = rank
        self.argmax = Argmax(Pairwise(), _build_omega(omega), SOLVERS[solver](iterations, tolerance))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the input of the argmax.

        Args:
            x: Features, of shape `(B, features)`.

        Returns:
            The scores u, of shape `(B, outputs)`, and the factor A, of shape `(B, outputs, rank)`.
        """
        return self.unary(x), self.factor(x).unflatten(-1, (self.rank, -1)).mT


class SpenEnergy(StructuredEnergy):
    """Adds a learnt prior over label sets to the scores of `UnaryEnergy`, which makes a SPEN.

        Φ = <u, p> - Ψ(p), where Ψ(p) = <w, softplus(W p + b)>

    SPEN stands for structured prediction energy network. The prior Ψ does not see x. It need not be convex,
    so the solver may find only a local maximum, and the Fenchel-Young loss can then be negative.

    Args:
        features: The number of input features.
        outputs: The number of labels, k.
        hidden: The width of the hidden layer that gives u, as for `UnaryEnergy`.
        prior_hidden: The number of softplus units in Ψ.
        omega: The regulariser on the box, `gini` or `shannon`.
        iterations: The largest number of iterations of `ProjectedGradient`.
        tolerance: The residual at which that solver stops.
    """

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
        self.unary = _build_unary_network(features, outputs, hidden)
        self.prior = nn.Linear(outputs, prior_hidden)
        self.prior_weight = nn.Parameter((2 * torch.rand(prior_hidden) - 1) / math.sqrt(prior_hidden))
        self.argmax = Argmax(
            Spen(self._concave), _build_omega(omega), ProjectedGradient(iterations, tolerance)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Compute the input of the argmax.

        Args:
            x: Features, of shape `(B, features)`.

        Returns:
            The scores u, of shape `(B, outputs)`, and the prior's weights: W of shape
            `(prior_hidden, outputs)`, and b and w of shape `(prior_hidden,)`.
        """
        return self.unary(x), self.prior.weight, self.prior.bias, self.prior_weight


class ConcaveSpenEnergy(SpenEnergy):
    """Restricts `SpenEnergy` to a Φ that is concave in p, so that the solver finds the global maximum.

        Φ = <u, p> - Ψ(p), where Ψ(p) = <softplus(w), softplus(W p + b)>

    Args:
        features: The number of input features.
        outputs: The number of labels, k.
        hidden: The width of the hidden layer that gives u, as for `UnaryEnergy`.
        prior_hidden: The number of softplus units in Ψ.
        omega: The regulariser on the box, `gini` or `shannon`.
        iterations: The largest number of iterations of `ProjectedGradient`.
        tolerance: The residual at which that solver stops.
    """

    _concave = True


# These models accept parameters with a leading grid axis. A grid runs any other under the slower `vmap`.
STACKABLE = (LinearEnergy, UnaryEnergy, PairwiseEnergy, SpenEnergy, ConcaveSpenEnergy)


def _build_unary_network(features: int, outputs: int, hidden: Width) -> nn.Sequential:
    require_positive(features=features, outputs=outputs)
    if hidden is None:
        width = min(100, max(features // 3, 1))
    elif hidden == "auto":
        # With fewer units than labels, the labels' scores could not vary independently.
        width = min(max(outputs, 128), 1024)
    else:
        width = hidden
    require_positive(hidden=width)
    return nn.Sequential(StackableLinear(features, width), nn.ReLU(), StackableLinear(width, outputs))


def _build_omega(name: str) -> Omega:
    if name not in ("gini", "shannon"):
        raise InputError(f"omega must be gini or shannon, not {name!r}")
    return Gini() if name == "gini" else Shannon()
