"""Losses of an argmax: `loss(argmax, v, y) -> (...)`, one value a row."""

import math
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.fenchel_young.argmax import Argmax
from ebmlab.fenchel_young.calculus import Input, dot, in_full_precision
from ebmlab.fenchel_young.couplings import LinearCoupling
from ebmlab.fenchel_young.omegas import Box, NoOmega, QuadraticOmega, Simplex


@dataclass(frozen=True)
class FenchelYoungLoss:
    """conjugate(v) + Ω(y) - Φ(v, y). Its gradient needs the argmax, but not the argmax's derivative."""

    kind: ClassVar[str] = "structured loss"

    @in_full_precision
    def __call__(self, argmax: Argmax, v: Input, y: Tensor) -> Tensor:
        y = argmax.check(v, y)
        problem, p = argmax.maximise(v, y)
        return problem.fill(
            problem.phi.difference(problem.v, p, y) - argmax.omega.difference(p, y), y, math.inf
        )


@dataclass(frozen=True)
class PerceptronLoss:
    """max over p of Φ(v, p), less Φ(v, y): the Fenchel-Young loss with Ω = 0 on the same domain."""

    kind: ClassVar[str] = "structured loss"

    @in_full_precision
    def __call__(self, argmax: Argmax, v: Input, y: Tensor) -> Tensor:
        y = argmax.check(v, y)
        problem, p = argmax.maximise(v, y, NoOmega(argmax.omega.domain))
        return problem.fill(problem.phi.difference(problem.v, p, y), y, math.inf)


@dataclass(frozen=True)
class EnergyLoss:
    """-Φ(v, y). Nothing pushes other outputs down, so it is unbounded below."""

    kind: ClassVar[str] = "structured loss"

    @in_full_precision
    def __call__(self, argmax: Argmax, v: Input, y: Tensor) -> Tensor:
        y, problem = argmax.check(v, y), argmax.phi.unmask(v)
        return problem.fill(-problem.phi(problem.v, y), y, math.inf)


@dataclass(frozen=True)
class CrossEntropyLoss:
    """The cross-entropy of the argmax: per label on the box, categorical on the simplex.

    A sparse argmax can be exactly wrong, so probabilities are clipped below at `epsilon`.
    `unrolled_steps` replaces implicit differentiation by autograd through steps of `step_size`.
    """

    kind: ClassVar[str] = "structured loss"
    epsilon: float = 1e-3
    unrolled_steps: int | None = None
    step_size: float = 0.2

    def __post_init__(self) -> None:
        if not 0 < self.epsilon < 0.5:
            raise InputError(f"epsilon must be in (0, 0.5), not {self.epsilon}")
        if (self.unrolled_steps is not None and self.unrolled_steps < 1) or not self.step_size > 0:
            raise InputError("unrolled_steps and step_size must be positive")

    @in_full_precision
    def __call__(self, argmax: Argmax, v: Input, y: Tensor) -> Tensor:
        domain = argmax.omega.domain
        if not isinstance(domain, Box | Simplex):
            raise InputError(f"cross-entropy needs probabilities: Box() or Simplex(), not {domain}")
        y = argmax.check(v, y)
        p = argmax.unrolled(v, self.unrolled_steps, self.step_size) if self.unrolled_steps else argmax(v)
        loss = -dot(y, p.clamp(min=self.epsilon).log())
        if isinstance(domain, Box):
            return loss - dot(1 - y, (1 - p).clamp(min=self.epsilon).log())
        return loss


@dataclass(frozen=True)
class SquaredErrorLoss:
    """‖p - y‖², for the argmax p.

    With `project=False`, p is a unary model's output before it is clipped to the domain. That is
    plain least-squares regression, whose gradient does not vanish where the output is clipped.
    """

    kind: ClassVar[str] = "structured loss"
    project: bool = True

    @in_full_precision
    def __call__(self, argmax: Argmax, v: Input, y: Tensor) -> Tensor:
        y = argmax.check(v, y)
        if self.project:
            p = argmax(v)
        elif isinstance(argmax.phi, LinearCoupling) and isinstance(argmax.omega, QuadraticOmega):
            p = argmax.omega.unconstrained(argmax.phi.scores(v))
            p = p if (masked := argmax.phi.unmask(v).masked) is None else p.masked_fill(masked, 0)
        else:
            raise InputError("project=False needs a unary energy, with Gini or SquaredNorm as omega")
        return (p - y).square().sum(-1)
