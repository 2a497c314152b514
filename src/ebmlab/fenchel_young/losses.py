"""Define the losses that train an `Argmax`. A call `loss(argmax, v, y)` gives one value for each row."""

import math
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.fenchel_young.argmax import Argmax
from ebmlab.fenchel_young.calculus import Input, dot, in_full_precision
from ebmlab.fenchel_young.couplings import LinearCoupling
from ebmlab.fenchel_young.domains import Box, Simplex
from ebmlab.fenchel_young.omegas import NoOmega, QuadraticOmega


@dataclass(frozen=True)
class FenchelYoungLoss:
    """Computes the generalized Fenchel-Young loss of Blondel et al. (2022).

        L(v, y) = max over p of [Φ(v, p) - Ω(p)] + Ω(y) - Φ(v, y)

    The loss is zero where the argmax equals y. By the envelope theorem, its gradient needs the argmax but
    not the argmax's derivative.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> argmax = fy.Argmax(fy.Bilinear(), fy.Gini())
        >>> v, y = torch.tensor([[0.0, 0.0], [1.0, -1.0]]), torch.tensor([[1, 0], [1, 0]])
        >>> fy.FenchelYoungLoss()(argmax, v, y)
        tensor([0.5000, 0.0000])
    """

    kind: ClassVar[str] = "structured loss"

    @in_full_precision
    def __call__(self, argmax: Argmax, v: Input, y: Tensor) -> Tensor:
        """Compute the loss of each row.

        Args:
            argmax: The layer that holds Φ, Ω and the solver.
            v: The input of Φ, with batch axes `(...)`.
            y: Targets in the domain, of shape `(..., k)`.

        Returns:
            The losses, of shape `(...)`. A row whose target has weight on a masked class gets +inf.
        """
        y = argmax.check(v, y)
        problem, p = argmax.maximise(v, y)
        losses = problem.phi.difference(problem.v, p, y) - argmax.omega.difference(p, y)
        return problem.fill_infeasible(losses, y, math.inf)


@dataclass(frozen=True)
class PerceptronLoss:
    """Computes the generalized perceptron loss, which is the Fenchel-Young loss with Ω = 0.

        L(v, y) = max over p of Φ(v, p) - Φ(v, y)

    The maximum is over the domain of the layer's Ω, and the values of Ω are not used.
    """

    kind: ClassVar[str] = "structured loss"

    @in_full_precision
    def __call__(self, argmax: Argmax, v: Input, y: Tensor) -> Tensor:
        """Compute the loss of each row.

        Args:
            argmax: The layer that holds Φ, the domain and the solver.
            v: The input of Φ, with batch axes `(...)`.
            y: Targets in the domain, of shape `(..., k)`.

        Returns:
            The losses, of shape `(...)`. A row whose target has weight on a masked class gets +inf.
        """
        y = argmax.check(v, y)
        problem, p = argmax.maximise(v, y, NoOmega(argmax.omega.domain))
        return problem.fill_infeasible(problem.phi.difference(problem.v, p, y), y, math.inf)


@dataclass(frozen=True)
class EnergyLoss:
    """Computes the energy loss, which only raises the score of the target.

        L(v, y) = -Φ(v, y)

    Nothing lowers the scores of other outputs, so the loss has no lower bound. It serves as a baseline.
    """

    kind: ClassVar[str] = "structured loss"

    @in_full_precision
    def __call__(self, argmax: Argmax, v: Input, y: Tensor) -> Tensor:
        """Compute the loss of each row.

        Args:
            argmax: The layer that holds Φ and the domain.
            v: The input of Φ, with batch axes `(...)`.
            y: Targets in the domain, of shape `(..., k)`.

        Returns:
            The losses, of shape `(...)`. A row whose target has weight on a masked class gets +inf.
        """
        y = argmax.check(v, y)
        problem = argmax.phi.finite_problem(v)
        return problem.fill_infeasible(-problem.phi(problem.v, y), y, math.inf)


@dataclass(frozen=True)
class CrossEntropyLoss:
    """Computes the cross-entropy between the target and the argmax p, and differentiates through the argmax.

        L(v, y) = -Σ y log p                           on the simplex
        L(v, y) = -Σ [y log p + (1 - y) log(1 - p)]    on the box

    Args:
        epsilon: The smallest probability that enters a logarithm, in (0, 0.5). A sparse argmax can give the
            target a probability of exactly zero, which would make the loss infinite.
        unrolled_steps: If given, p comes from this many ascent steps under plain autograd, in place of the
            solver and implicit differentiation.
        step_size: The size of those steps, where 1 is a full step.
    """

    kind: ClassVar[str] = "structured loss"
    epsilon: float = 1e-3
    unrolled_steps: int | None = None
    step_size: float = 0.2

    def __post_init__(self) -> None:
        if not 0 < self.epsilon < 0.5:
            raise InputError(f"epsilon must be in (0, 0.5), not {self.epsilon}")
        if self.unrolled_steps is not None and self.unrolled_steps < 1:
            raise InputError(f"unrolled_steps must be positive, not {self.unrolled_steps}")
        if not self.step_size > 0:
            raise InputError(f"step_size must be positive, not {self.step_size}")

    @in_full_precision
    def __call__(self, argmax: Argmax, v: Input, y: Tensor) -> Tensor:
        """Compute the loss of each row.

        Args:
            argmax: The layer that predicts p. Its domain must be `Box()` or `Simplex()`.
            v: The input of Φ, with batch axes `(...)`.
            y: Targets in the domain, of shape `(..., k)`.

        Returns:
            The losses, of shape `(...)`.
        """
        domain = argmax.omega.domain
        if not isinstance(domain, Box | Simplex):
            raise InputError(
                f"cross-entropy needs probabilities, so the domain must be Box() or Simplex(), not {domain}"
            )
        y = argmax.check(v, y)
        p = argmax.unrolled(v, self.unrolled_steps, self.step_size) if self.unrolled_steps else argmax(v)
        losses = -dot(y, p.clamp(min=self.epsilon).log())
        if isinstance(domain, Box):
            return losses - dot(1 - y, (1 - p).clamp(min=self.epsilon).log())
        return losses


@dataclass(frozen=True)
class SquaredErrorLoss:
    """Computes the squared distance between the target and the argmax p, and differentiates through p.

        L(v, y) = ‖p - y‖²

    Args:
        project: If False, p is the prediction before it is clipped to the domain. This gives plain
            least-squares regression, whose gradient does not vanish where the prediction is clipped. It
            needs a `LinearCoupling`, and `Gini` or `SquaredNorm` as Ω.
    """

    kind: ClassVar[str] = "structured loss"
    project: bool = True

    @in_full_precision
    def __call__(self, argmax: Argmax, v: Input, y: Tensor) -> Tensor:
        """Compute the loss of each row.

        Args:
            argmax: The layer that predicts p.
            v: The input of Φ, with batch axes `(...)`.
            y: Targets in the domain, of shape `(..., k)`.

        Returns:
            The losses, of shape `(...)`.
        """
        y = argmax.check(v, y)
        if self.project:
            p = argmax(v)
        elif isinstance(argmax.phi, LinearCoupling) and isinstance(argmax.omega, QuadraticOmega):
            p = argmax.omega.unconstrained(argmax.phi.scores(v))
            masked = argmax.phi.finite_problem(v).masked
            if masked is not None:
                p = p.masked_fill(masked, 0)
        else:
            raise InputError("project=False needs a unary energy, with Gini or SquaredNorm as omega")
        return (p - y).square().sum(-1)
