"""Empirical Rademacher complexity: the mean over random signs σ of sup_f (1/m) Σ σ_n f(x_n)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from ebmlab.errors import InputError, require_positive

Activation = Literal["relu", "swish", "identity"]
# Each with its Lipschitz constant. None of them makes a value larger in size.
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], float]] = {
    "relu": (functional.relu, 1.0),
    "swish": (functional.silu, 1.1),
    "identity": (lambda z: z, 1.0),
}
_DRAWS_AT_ONCE = 32


class FunctionClass(Protocol):
    """Real functions, each given by a row of parameters."""

    def random(self, count: int, generator: torch.Generator | None) -> Tensor:
        """`(count, P)` members of the class, of its typical size."""

    def project(self, parameters: Tensor) -> Tensor:
        """Bring each row into the class."""

    def __call__(self, parameters: Tensor, x: Tensor) -> Tensor:
        """The values `(count, m)` of each function on each example."""


@dataclass(frozen=True)
class Units:
    """The functions activation(u·x + b) with ‖(u, b)‖ ≤ `radius`. A row of parameters is (u, b)."""

    inputs: int
    radius: float = 1.0
    activation: Activation = "relu"

    def __post_init__(self) -> None:
        require_positive(inputs=self.inputs, radius=self.radius)
        if self.activation not in _ACTIVATIONS:
            raise InputError(f"activation must be one of {', '.join(_ACTIVATIONS)}, not {self.activation!r}")

    def random(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        return self.radius * functional.normalize(torch.randn(count, self.inputs + 1, generator=generator))

    def project(self, parameters: Tensor) -> Tensor:
        return parameters.renorm(2, 0, self.radius)

    def __call__(self, parameters: Tensor, x: Tensor) -> Tensor:
        return _ACTIVATIONS[self.activation][0](torch.addmm(parameters[:, -1:], parameters[:, :-1], x.T))

    def rademacher_upper_bound(self, x: Tensor) -> float:
        """By the contraction lemma and Jensen's inequality."""
        lipschitz = _ACTIVATIONS[self.activation][1]
        return lipschitz * self.radius * math.sqrt(float(x.square().sum()) + len(x)) / len(x)


@dataclass(frozen=True)
class Estimate:
    """A Monte Carlo estimate of a Rademacher complexity."""

    value: float
    standard_error: float  # over the draws of signs


def rademacher(
    functions: FunctionClass,
    x: Tensor,
    draws: int | Tensor = 64,
    restarts: int = 4,
    steps: int = 30,
    generator: torch.Generator | None = None,
) -> Estimate:
    """A lower estimate on the sample `x`: projected gradient ascent can miss each supremum.

    `draws` is the number of random sign vectors, or the vectors themselves as `(draws, m)`.
    """
    require_positive(restarts=restarts, steps=steps)

    def suprema(signs: Tensor) -> Tensor:
        starts = (functions.random(len(signs), generator).to(x) for _ in range(restarts))
        return torch.stack([_ascend(functions, start, x, signs, steps) for start in starts]).amax(0)

    return _mean_over_signs(suprema, x, draws, generator)


def finite_rademacher(
    values: Tensor, draws: int | Tensor = 128, generator: torch.Generator | None = None
) -> Estimate:
    """For the class of just the D functions with these `(m, D)` values. Any class that has them has more."""
    # Centring on the mean function changes no expectation, and keeps every draw non-negative.
    centred = values - values.mean(1, keepdim=True)
    return _mean_over_signs(lambda signs: (signs @ centred).amax(1).clamp(min=0), values, draws, generator)


def _mean_over_signs(
    suprema: Callable[[Tensor], Tensor], x: Tensor, draws: int | Tensor, generator: torch.Generator | None
) -> Estimate:
    count = draws if isinstance(draws, int) else len(draws)
    if count < 2 or not len(x):
        raise InputError(f"it takes at least 2 draws and 1 example, not {count} and {len(x)}")
    if isinstance(draws, Tensor) and (draws.shape[1:] != (len(x),) or (draws.abs() != 1).any()):
        raise InputError(f"the sign vectors must be (draws, {len(x)}) and hold only -1 and 1")
    found = []
    for first in range(0, count, _DRAWS_AT_ONCE):
        size = min(_DRAWS_AT_ONCE, count - first)
        if isinstance(draws, Tensor):
            signs = draws[first : first + size]
        else:
            signs = 2 * torch.randint(2, (size, len(x)), generator=generator, dtype=torch.int8) - 1
        found.append(suprema(signs.to(x)).detach().cpu().double() / len(x))
    values = torch.cat(found)
    return Estimate(float(values.mean()), float(values.std()) / math.sqrt(count))


@torch.enable_grad()
def _ascend(functions: FunctionClass, parameters: Tensor, x: Tensor, signs: Tensor, steps: int) -> Tensor:
    """The best Σ σ_n f(x_n) on the way, for each row. Steps start as long as the parameters, and shrink."""
    best, length = x.new_full((len(signs),), -math.inf), parameters.norm(dim=1, keepdim=True)
    for step in range(steps + 1):
        parameters = parameters.detach().requires_grad_()
        sums = (signs * functions(parameters, x)).sum(1)
        best = best.maximum(sums.detach())
        (gradient,) = torch.autograd.grad(sums.sum(), parameters)
        move = length * (1 - step / steps) * functional.normalize(gradient)
        parameters = functions.project(parameters.detach() + move)
    return best
