"""Define the couplings Φ(v, p), which score a prediction p against a network's output v. Higher is better.

The input v is a tensor or a tuple of tensors, and the leading axes of its first tensor are the batch.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from ebmlab.errors import InputError
from ebmlab.fenchel_young.calculus import (
    Input,
    dot,
    map_tensors,
    require_row_values,
    tensors,
    value_and_gradient,
)
from ebmlab.fenchel_young.waiting import can_read, may_have_any

MAX_ENUMERATED_OUTPUTS = 4096


class Coupling(nn.Module):
    """This is the base class of the couplings Φ(v, p), which score a prediction p against an input v.

    A subclass defines `forward(v, p)`, which maps a p of shape `(..., k)` to values of shape `(...)` and
    treats the rows independently. It may override `value_and_gradient` for speed. It must override `size`
    if k differs from the length of the last axis of v's first tensor.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> class Distance(fy.Coupling):
        ...     def forward(self, v, p):
        ...         return -(p - v).square().sum(-1)
        >>> fy.Argmax(Distance(), fy.NoOmega(fy.Box())).solve(torch.tensor([0.25, 2.0])).p
        tensor([0.2500, 1.0000])
    """

    def size(self, v: Input) -> int:
        """Return the length of a prediction.

        Args:
            v: The input of Φ.

        Returns:
            The length k of the last axis of p.
        """
        return tensors(v)[0].shape[-1]

    def value_and_gradient(self, v: Input, p: Tensor) -> tuple[Tensor, Tensor]:
        """Evaluate Φ and its gradient with respect to p. The solvers call this in every iteration.

        Args:
            v: The input of Φ, with batch axes `(...)`.
            p: Predictions, of shape `(..., k)`.

        Returns:
            The values, of shape `(...)`, and the gradients, of shape `(..., k)`.
        """
        return value_and_gradient(self, v, p)

    def difference(self, v: Input, p: Tensor, q: Tensor) -> Tensor:
        """Return Φ(v, p) - Φ(v, q), of shape `(...)`, for p and q of shape `(..., k)`."""
        return self(v, p) - self(v, q)

    def finite_problem(self, v: Input) -> "FiniteProblem":
        """Replace the -inf scores in v's first tensor by zeros, and record them as masked classes.

        An entry masks its class only if it reaches Φ's gradient in p. For example, `v.exp()` absorbs it.
        """
        first = tensors(v)[0]
        if not _may_have_masked_class(first) or first.shape[-1] != self.size(v):
            return FiniteProblem(self, v, None)
        with torch.no_grad():
            _, slopes = self.value_and_gradient(v, torch.full_like(first, 0.5))
        masked = first.isneginf() & (slopes.isneginf() | slopes.isnan())
        if not may_have_any(masked):
            return FiniteProblem(self, v, None)
        finite_v = map_tensors(lambda tensor: tensor.masked_fill(masked, 0) if tensor is first else tensor, v)
        return FiniteProblem(self, finite_v, masked)


class FiniteProblem(NamedTuple):
    """Holds a coupling and an input without -inf scores, and the classes that those scores masked.

    At any p that is zero on the masked classes, `phi(v, p)` equals the original Φ.
    """

    phi: Coupling
    v: Input
    masked: Tensor | None  # This has the shape of p, and is None if no class is masked.

    def fill_infeasible(self, values: Tensor, p: Tensor, infinity: float) -> Tensor:
        """Replace by `infinity` the value of each row whose p has weight on a masked class."""
        if self.masked is None:
            return values
        return values.masked_fill((self.masked & (p != 0)).any(-1), infinity)


class FunctionCoupling(Coupling):
    """Wraps a user's function or module as a coupling, and checks the shape of its result."""

    def __init__(self, function: Callable[[Input, Tensor], Tensor], size: int | None) -> None:
        super().__init__()
        self.function = function
        self._size = size

    def size(self, v: Input) -> int:
        return self._size or super().size(v)

    def forward(self, v: Input, p: Tensor) -> Tensor:
        return require_row_values("phi", self.function(v, p), p)


class LinearCoupling(Coupling):
    """This is the base class of the couplings that are linear in p. A subclass defines only `scores`.

        Φ(v, p) = <scores(v), p>

    With a built-in Ω, the argmax of such a coupling has a closed form.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> class Halved(fy.LinearCoupling):
        ...     def scores(self, v):
        ...         return v / 2
        >>> fy.Argmax(Halved(), fy.Gini())(torch.tensor([-1.0, 1.0]))
        tensor([0.2500, 0.7500])
    """

    def scores(self, v: Input) -> Tensor:
        """Compute the vector that multiplies p. A score of -inf masks its class.

        Args:
            v: The input of Φ, with batch axes `(...)`.

        Returns:
            The scores, of shape `(..., k)`.
        """
        raise NotImplementedError

    def size(self, v: Input) -> int:
        return self.scores(v).shape[-1]

    def forward(self, v: Input, p: Tensor) -> Tensor:
        """Evaluate Φ.

        Args:
            v: The input of Φ, with batch axes `(...)`.
            p: Predictions, of shape `(..., k)`.

        Returns:
            The values, of shape `(...)`.
        """
        return dot(self.scores(v), p)

    def value_and_gradient(self, v: Input, p: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.scores(v)
        return dot(scores, p), scores

    def difference(self, v: Input, p: Tensor, q: Tensor) -> Tensor:
        return dot(self.scores(v), p - q)

    def finite_problem(self, v: Input) -> FiniteProblem:
        """Replace the -inf entries of `scores(v)` by zeros, and record them as masked classes."""
        scores = self.scores(v)
        if not _may_have_masked_class(scores):
            return FiniteProblem(self, v, None)
        masked = scores.isneginf()
        return FiniteProblem(Bilinear(), scores.masked_fill(masked, 0), masked)


class Bilinear(LinearCoupling):
    """Scores p by its dot product with v, which gives the ordinary Fenchel-Young losses.

        Φ(v, p) = <v, p>

    Both v and p have shape `(..., k)`.
    """

    def scores(self, v: Input) -> Tensor:
        if not isinstance(v, Tensor):
            raise InputError(f"Bilinear takes one tensor as v, not a {type(v).__name__}")
        return v


class Rectifier(LinearCoupling):
    """Scores p by a linear map of the rectified input.

        Φ(v, p) = <relu(v), U p>

    The input v has shape `(..., d)`, and p has shape `(..., k)`.

    Args:
        weight: The matrix U, of shape `(d, k)`. Pass an `nn.Parameter` to learn it. If it has no negative
            entry, Φ is convex in v for every p ≥ 0.
    """

    weight: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight if isinstance(weight, nn.Parameter) else nn.Buffer(weight)

    def scores(self, v: Input) -> Tensor:
        return v.relu() @ self.weight.to(v.dtype)


class Maxout(LinearCoupling):
    """Scores a single output by the largest entry of the input.

        Φ(v, p) = p · max(v)

    The input v has shape `(..., d)`, and p has shape `(..., 1)`.
    """

    def scores(self, v: Input) -> Tensor:
        return v.amax(-1, keepdim=True)


class LogSumExp(LinearCoupling):
    """Scores a single output by a smooth maximum of the input.

        Φ(v, p) = p · temperature · log Σ exp(v / temperature)

    The input v has shape `(..., d)`, and p has shape `(..., 1)`.

    Args:
        temperature: A positive number. As it tends to zero, this coupling tends to `Maxout`.
    """

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        if not 0 < temperature < math.inf:
            raise InputError(f"temperature must be positive and finite, not {temperature}")
        self.temperature = temperature

    def scores(self, v: Input) -> Tensor:
        # This changes no value. It blocks the gradient of -inf entries, which is NaN if a row has no others.
        v = v.masked_fill(v.isneginf(), -math.inf)
        return self.temperature * (v / self.temperature).logsumexp(-1, keepdim=True)


class Probabilistic(LinearCoupling):
    """Scores a distribution p over a finite list of outputs by its expected energy.

        Φ(v, p) = Σ p(y) · energy(v, y), where the sum is over the rows y of `outputs`

    The prediction p has shape `(..., k)`. With `Shannon(Simplex())`, the Fenchel-Young loss is the negative
    log-likelihood of a conditional random field.

    Args:
        energy: A function or module that maps v and outputs of shape `(..., d)` to scores of shape `(...)`.
            A higher score makes an output likelier, and -inf forbids it.
        outputs: Every possible output, as a matrix of shape `(k, d)` with at most 4096 rows.
    """

    outputs: Tensor

    def __init__(self, energy: Callable[[Input, Tensor], Tensor], outputs: Tensor) -> None:
        super().__init__()
        if outputs.dim() != 2 or not 0 < len(outputs) <= MAX_ENUMERATED_OUTPUTS:
            raise InputError(
                f"outputs must be a matrix with 1 to {MAX_ENUMERATED_OUTPUTS} rows, "
                f"but it has shape {tuple(outputs.shape)}"
            )
        self.energy = energy
        self.outputs = nn.Buffer(outputs)

    def size(self, v: Input) -> int:
        return len(self.outputs)

    def scores(self, v: Input) -> Tensor:
        first = tensors(v)[0]
        outputs = self.outputs.to(first.dtype)
        return torch.stack([self.energy(v, y.expand(*first.shape[:-1], -1)) for y in outputs], -1)


class Quadratic(Coupling):
    """Scores each label, and each pair of labels through a full matrix of interactions.

        Φ((u, U), p) = <u, p> + ½ <p, U p>

    The scores u have shape `(..., k)`, and the matrix U has shape `(..., k, k)`. Φ is concave in p if U is
    negative semidefinite.
    """

    def size(self, v: Input) -> int:
        if not _is_tuple_of(v, 2) or not _is_interaction_matrix(*v):
            raise InputError(
                f"Quadratic takes v = (u, U) of shapes (..., k) and (..., k, k), not {_describe_shapes(v)}"
            )
        return v[0].shape[-1]

    def forward(self, v: Input, p: Tensor) -> Tensor:
        """Evaluate Φ.

        Args:
            v: The pair (u, U), of shapes `(..., k)` and `(..., k, k)`.
            p: Predictions, of shape `(..., k)`.

        Returns:
            The values, of shape `(...)`.
        """
        u, matrix = v
        return dot(u + dot(matrix, p.unsqueeze(-2)) / 2, p)

    def value_and_gradient(self, v: Input, p: Tensor) -> tuple[Tensor, Tensor]:
        u, matrix = v
        interactions = dot(matrix + matrix.mT, p.unsqueeze(-2)) / 2
        return dot(u + interactions / 2, p), u + interactions


class Pairwise(Coupling):
    """Scores each label, and each pair of labels through a low-rank matrix of interactions.

        Φ((u, A), p) = <u, p> - ½ ‖Aᵀ p‖²

    The scores u have shape `(..., k)`, and the factor A has shape `(..., k, rank)`. This is `Quadratic` with
    U = -A Aᵀ, so it is always concave in p. U is never formed, so the cost is linear in k.
    """

    def size(self, v: Input) -> int:
        if not _is_tuple_of(v, 2) or not _is_factor(*v):
            raise InputError(
                f"Pairwise takes v = (u, A) of shapes (..., k) and (..., k, rank), not {_describe_shapes(v)}"
            )
        return v[0].shape[-1]

    def forward(self, v: Input, p: Tensor) -> Tensor:
        """Evaluate Φ.

        Args:
            v: The pair (u, A), of shapes `(..., k)` and `(..., k, rank)`.
            p: Predictions, of shape `(..., k)`.

        Returns:
            The values, of shape `(...)`.
        """
        u, factor = v
        loadings = dot(factor.mT, p.unsqueeze(-2))
        return dot(u, p) - dot(loadings, loadings) / 2

    def value_and_gradient(self, v: Input, p: Tensor) -> tuple[Tensor, Tensor]:
        u, factor = v
        loadings = dot(factor.mT, p.unsqueeze(-2))
        gradient = u - (factor.mT * loadings.unsqueeze(-1)).sum(-2)
        return dot(u, p) - dot(loadings, loadings) / 2, gradient

    def difference(self, v: Input, p: Tensor, q: Tensor) -> Tensor:
        u, factor = v
        # The shortcut below is for rank one, and a subclass may have changed the formula.
        if type(self) is not Pairwise or factor.shape[-1] > 1:
            return super().difference(v, p, q)
        a = factor.squeeze(-1)
        # The difference of a quadratic is its gradient at the midpoint times the step.
        midpoint_gradient = torch.addcmul(u, a, dot(a, p + q).unsqueeze(-1), value=-0.5)
        return dot(midpoint_gradient, p - q)


class Spen(Coupling):
    """Scores p as a structured prediction energy network (SPEN) does: by label scores and a learnt prior.

        Φ((u, W, b, w), p) = <u, p> - <w, softplus(W p + b)>

    The scores u have shape `(..., k)`. All rows share W of shape `(hidden, k)`, and b and w of shape
    `(hidden,)`. In a grid of models these three have leading axes `(...)` of their own, and u then has shape
    `(..., rows, k)`.

    Args:
        concave: If True, w goes through a softplus first, which makes Φ concave in p.
    """

    def __init__(self, concave: bool = False) -> None:
        super().__init__()
        self.concave = concave

    def size(self, v: Input) -> int:
        if not _is_tuple_of(v, 4) or v[0].shape[-1] != v[1].shape[-1]:
            raise InputError(
                f"Spen takes v = (u, W, b, w) with W of shape (hidden, k), not {_describe_shapes(v)}"
            )
        return v[0].shape[-1]

    def forward(self, v: Input, p: Tensor) -> Tensor:
        """Evaluate Φ.

        Args:
            v: The tuple (u, W, b, w), of shapes `(..., k)`, `(hidden, k)`, `(hidden,)` and `(hidden,)`.
            p: Predictions, of shape `(..., k)`.

        Returns:
            The values, of shape `(...)`.
        """
        u = v[0]
        preactivations, output_weight = self._prior_layers(v, p)
        return dot(u, p) - dot(output_weight, softplus(preactivations))

    def value_and_gradient(self, v: Input, p: Tensor) -> tuple[Tensor, Tensor]:
        u, weight, _, _ = v
        preactivations, output_weight = self._prior_layers(v, p)
        value = dot(u, p) - dot(output_weight, softplus(preactivations))
        gradient = u - (output_weight * preactivations.sigmoid()) @ weight
        return value, gradient

    def _prior_layers(self, v: Input, p: Tensor) -> tuple[Tensor, Tensor]:
        """Return W p + b, and the weights of the output layer in a shape that broadcasts against it."""
        _, weight, bias, output_weight = v
        if weight.dim() > 2:
            bias = bias.unsqueeze(-2)
            output_weight = output_weight.unsqueeze(-2)
        preactivations = p @ weight.mT + bias
        if self.concave:
            output_weight = softplus(output_weight)
        return preactivations, output_weight


class InputConvex(Coupling):
    """Scores p by minus an input-convex network with two hidden layers (Amos et al., 2017).

    The network reads both v and p. It is convex in p, so Φ is concave in p. Unlike the scores of the other
    couplings, v holds features here, and an entry of -inf masks nothing.

    Args:
        features: The length of the last axis of v.
        outputs: The length k of p.
        hidden: The width of each hidden layer.
    """

    def __init__(self, features: int, outputs: int, hidden: int = 16) -> None:
        super().__init__()
        self.context = nn.Sequential(nn.Linear(features, hidden), nn.Tanh())
        self.first = nn.Linear(hidden + outputs, hidden)
        self.skip = nn.Linear(hidden + outputs, hidden)
        self.linear_term = nn.Linear(hidden, outputs)
        # Convexity needs non-negative weights, so these go through a softplus. They start near 1 / hidden.
        self.second_weight = nn.Parameter(torch.randn(hidden, hidden) / 2 - math.log(hidden))
        self.output_weight = nn.Parameter(torch.randn(hidden) / 2 - math.log(hidden))

    def size(self, v: Input) -> int:
        return self.linear_term.out_features

    def finite_problem(self, v: Input) -> FiniteProblem:
        """Return the problem unchanged, because v holds features and cannot mask a class."""
        return FiniteProblem(self, v, None)

    def forward(self, v: Input, p: Tensor) -> Tensor:
        """Evaluate Φ.

        Args:
            v: Features, of shape `(..., features)`.
            p: Predictions, of shape `(..., outputs)`.

        Returns:
            The values, of shape `(...)`.
        """
        context = self.context(v)
        joint = torch.cat([context, p], -1)
        first_layer = softplus(self.first(joint))
        second_layer = softplus(first_layer @ softplus(self.second_weight) + self.skip(joint))
        return dot(self.linear_term(context), p) - second_layer @ softplus(self.output_weight)


def _may_have_masked_class(scores: Tensor) -> bool:
    """Return True if any score is -inf, or if the scores cannot be read."""
    if not can_read(scores):
        return True
    # The minimum is quick to find and usually settles it. It does not if it is a NaN.
    if not scores.numel() or scores.detach().amin().item() > -math.inf:
        return False
    return bool(scores.isneginf().any())


def _is_tuple_of(v: Input, length: int) -> bool:
    return not isinstance(v, Tensor) and len(v) == length


def _is_interaction_matrix(u: Tensor, matrix: Tensor) -> bool:
    return matrix.shape[-2:] == (*u.shape[-1:], *u.shape[-1:])


def _is_factor(u: Tensor, factor: Tensor) -> bool:
    """Return whether the factor has a row for each label, and has either u's batch axes or none."""
    return factor.dim() in (2, u.dim() + 1) and factor.shape[-2] == u.shape[-1]


def _describe_shapes(v: Input) -> str:
    return ", ".join(str(tuple(tensor.shape)) for tensor in tensors(v))
