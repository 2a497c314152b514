"""Estimate the empirical Rademacher complexity of a class F of functions by Monte Carlo.

On m examples, R_m(F) is the mean over random signs σ of the supremum over f in F of (1/m) Σₙ σₙ f(xₙ).
It measures how well the class can fit pure noise.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from ebmlab.errors import InputError, require_positive

Activation = Literal["relu", "swish", "identity"]
_DRAWS_PER_BATCH = 32  # this limits the memory that an estimate takes


class _ActivationFunction(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    lipschitz_constant: float


# All of these have |activation(z)| ≤ |z|, on which an inner model's limit on its feature norm relies.
_ACTIVATIONS = {
    "relu": _ActivationFunction(functional.relu, 1.0),
    "swish": _ActivationFunction(functional.silu, 1.1),
    "identity": _ActivationFunction(lambda z: z, 1.0),
}


class FunctionClass(Protocol):
    """Define what `rademacher` needs from a class of real functions to estimate its complexity.

    Each function is given by a row of P parameters, and the methods handle many functions at once. Any
    object with these three methods will do. `Units` is an example.
    """

    def random(self, count: int, generator: torch.Generator | None) -> Tensor:
        """Draw random functions from the class, from which the gradient ascent starts.

        The ascent's first step is as long as the parameters, so they should have a typical size.

        Args:
            count: The number of functions.
            generator: The source of randomness, or None for PyTorch's global generator.

        Returns:
            Their parameters, with shape `(count, P)`.
        """

    def project(self, parameters: Tensor) -> Tensor:
        """Move each row of parameters back into the class, after a step of gradient ascent.

        Args:
            parameters: Shape `(count, P)`.

        Returns:
            Parameters of the same shape that all belong to the class.
        """

    def __call__(self, parameters: Tensor, x: Tensor) -> Tensor:
        """Evaluate each function on each example, differentiably in the parameters.

        Args:
            parameters: Shape `(count, P)`.
            x: The examples, with shape `(m, ...)`.

        Returns:
            The values, with shape `(count, m)`.
        """


@dataclass(frozen=True)
class Units:
    """Represent the class of single neurons, activation(u·x + b), whose parameters have ‖(u, b)‖ ≤ `radius`.

    This is a `FunctionClass`. A row of parameters is u followed by b.

    Args:
        inputs: The length of x.
        radius: The largest Euclidean norm of the parameters.
        activation: "relu", "swish" or "identity".

    Example:
        >>> units = Units(inputs=2)
        >>> units(units.random(5), torch.randn(100, 2)).shape
        torch.Size([5, 100])
    """

    inputs: int
    radius: float = 1.0
    activation: Activation = "relu"

    def __post_init__(self) -> None:
        require_positive(inputs=self.inputs, radius=self.radius)
        if self.activation not in _ACTIVATIONS:
            raise InputError(f"activation must be one of {', '.join(_ACTIVATIONS)}, not {self.activation!r}")

    def random(self, count: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw parameters uniformly from the sphere of `radius`.

        Args:
            count: The number of neurons.
            generator: The source of randomness. By default it is PyTorch's global generator.

        Returns:
            The parameters, with shape `(count, inputs + 1)`.
        """
        return self.radius * functional.normalize(torch.randn(count, self.inputs + 1, generator=generator))

    def project(self, parameters: Tensor) -> Tensor:
        """Shrink each row of parameters whose norm exceeds `radius` to that norm.

        Args:
            parameters: Shape `(count, inputs + 1)`.

        Returns:
            The projected parameters, with the same shape.
        """
        return parameters.renorm(p=2, dim=0, maxnorm=self.radius)

    def __call__(self, parameters: Tensor, x: Tensor) -> Tensor:
        """Evaluate each neuron on each example.

        Args:
            parameters: Shape `(count, inputs + 1)`.
            x: The examples, with shape `(m, inputs)`.

        Returns:
            The activations, with shape `(count, m)`.
        """
        biases = parameters[:, -1:]
        weights = parameters[:, :-1]
        return _ACTIVATIONS[self.activation].apply(torch.addmm(biases, weights, x.T))

    def rademacher_upper_bound(self, x: Tensor) -> float:
        """Bound the class's Rademacher complexity from above, in closed form.

            R_m(F) ≤ L × radius × √(Σₙ (‖xₙ‖² + 1)) / m

        L is the activation's Lipschitz constant. This follows from the contraction lemma and Jensen's
        inequality.

        Args:
            x: The examples, with shape `(m, inputs)`.

        Returns:
            The upper bound.
        """
        lipschitz_constant = _ACTIVATIONS[self.activation].lipschitz_constant
        return lipschitz_constant * self.radius * math.sqrt(float(x.square().sum()) + len(x)) / len(x)


@dataclass(frozen=True)
class Estimate:
    """Hold a Monte Carlo estimate of a Rademacher complexity.

    Args:
        value: The mean of the suprema, over the draws of random signs.
        standard_error: The standard error of that mean.
    """

    value: float
    standard_error: float


def rademacher(
    functions: FunctionClass,
    x: Tensor,
    draws: int | Tensor = 64,
    restarts: int = 4,
    steps: int = 30,
    generator: torch.Generator | None = None,
) -> Estimate:
    """Estimate the empirical Rademacher complexity of a class of functions, from below.

        R_m(F) = mean over signs σ of the supremum over f in F of (1/m) Σₙ σₙ f(xₙ)

    Projected gradient ascent searches for each supremum. It can miss one, so this is a lower estimate.

    Args:
        functions: The class F.
        x: The examples, with shape `(m, ...)`.
        draws: The number of random sign vectors, at least 2. It may also be the vectors themselves, as a
            tensor of shape `(draws, m)` that holds -1 and 1.
        restarts: The number of random starting points for each sign vector.
        steps: The number of steps in each ascent.
        generator: The source of the signs and the starting points. By default it is PyTorch's global one.

    Returns:
        The estimate, with its standard error.

    Example:
        >>> generator = torch.Generator().manual_seed(0)
        >>> units = Units(inputs=3)
        >>> x = torch.randn(100, 3, generator=generator)
        >>> 0 < rademacher(units, x, generator=generator).value < units.rademacher_upper_bound(x)
        True
    """
    require_positive(restarts=restarts, steps=steps)

    def suprema(signs: Tensor) -> Tensor:
        results = []
        for _ in range(restarts):
            start = functions.random(len(signs), generator).to(x)
            results.append(_ascend(functions, start, x, signs, steps))
        return torch.stack(results).amax(0)

    return _mean_over_signs(suprema, x, draws, generator)


def finite_rademacher(
    values: Tensor, draws: int | Tensor = 128, generator: torch.Generator | None = None
) -> Estimate:
    """Estimate the empirical Rademacher complexity of a finite set of functions, given their values.

    Each supremum is an exact maximum over the D functions. Any class that contains them is at least as
    complex, so a layer's own features give a lower estimate for the class that they come from.

    Args:
        values: The value of each function on each example, with shape `(m, D)`.
        draws: The number of random sign vectors, at least 2. It may also be the vectors themselves, as a
            tensor of shape `(draws, m)` that holds -1 and 1.
        generator: The source of the signs. By default it is PyTorch's global generator.

    Returns:
        The estimate, with its standard error.

    Example:
        >>> values = torch.tensor([[1.0, -1.0]])  # on one example, these two functions fit either sign
        >>> finite_rademacher(values)
        Estimate(value=1.0, standard_error=0.0)
    """
    # Subtracting the mean function does not change the expectation, and keeps every draw non-negative.
    centred = values - values.mean(1, keepdim=True)

    def suprema(signs: Tensor) -> Tensor:
        return (signs @ centred).amax(1).clamp(min=0)

    return _mean_over_signs(suprema, values, draws, generator)


def _mean_over_signs(
    suprema: Callable[[Tensor], Tensor], x: Tensor, draws: int | Tensor, generator: torch.Generator | None
) -> Estimate:
    """Average `suprema`, which maps sign vectors `(n, m)` to the n largest sums Σ σ f(x), and divide by m."""
    count = draws if isinstance(draws, int) else len(draws)
    if count < 2 or len(x) == 0:
        raise InputError(
            f"a Rademacher estimate needs at least 2 draws and 1 example, but it got {count} and {len(x)}"
        )
    if isinstance(draws, Tensor) and (draws.shape[1:] != (len(x),) or (draws.abs() != 1).any()):
        raise InputError(f"the sign vectors must have shape (draws, {len(x)}) and hold only -1 and 1")
    batches = []
    for first in range(0, count, _DRAWS_PER_BATCH):
        size = min(_DRAWS_PER_BATCH, count - first)
        if isinstance(draws, Tensor):
            signs = draws[first : first + size]
        else:
            signs = 2 * torch.randint(2, (size, len(x)), generator=generator, dtype=torch.int8) - 1
        batches.append(suprema(signs.to(x)).detach().cpu().double() / len(x))
    values = torch.cat(batches)
    return Estimate(float(values.mean()), float(values.std()) / math.sqrt(count))


@torch.enable_grad()
def _ascend(functions: FunctionClass, parameters: Tensor, x: Tensor, signs: Tensor, steps: int) -> Tensor:
    """Maximise Σₙ σₙ f(xₙ) for each row of signs, and return the best value seen along the way.

    The gradient is normalised. The first step is as long as the parameters, and later ones shrink linearly.
    """
    best = x.new_full((len(signs),), -math.inf)
    first_step_length = parameters.norm(dim=1, keepdim=True)
    for step in range(steps + 1):
        parameters = parameters.detach().requires_grad_()
        sums = (signs * functions(parameters, x)).sum(1)
        best = best.maximum(sums.detach())
        (gradient,) = torch.autograd.grad(sums.sum(), parameters)
        move = first_step_length * (1 - step / steps) * functional.normalize(gradient)
        parameters = functions.project(parameters.detach() + move)
    return best
