"""Couplings Φ(v, p): energies that a prediction p maximises.

v is a tensor or a tuple of tensors. The leading axes of its first tensor are the batch.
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
from ebmlab.fenchel_young.waiting import out_of_sight, possibly

MAX_ENUMERATED_OUTPUTS = 4096


class Coupling(nn.Module):
    """`forward(v, p) -> (...)`. Override the other methods for speed, or another size of p."""

    def size(self, v: Input) -> int:
        """The length of p."""
        return tensors(v)[0].shape[-1]

    def value_and_gradient(self, v: Input, p: Tensor) -> tuple[Tensor, Tensor]:
        """Φ and its gradient in p."""
        return value_and_gradient(self, v, p)

    def difference(self, v: Input, p: Tensor, q: Tensor) -> Tensor:
        """Φ(v, p) - Φ(v, q)."""
        return self(v, p) - self(v, q)

    def unmask(self, v: Input) -> "Unmasked":
        """The same problem without infinities. -inf in v's first tensor masks a class, if Φ passes it on."""
        first = tensors(v)[0]
        if _has_no_mask(first) or first.shape[-1] != self.size(v):
            return Unmasked(self, v, None)
        with torch.no_grad():
            slopes = self.value_and_gradient(v, torch.full_like(first, 0.5))[1]
        masked = first.isneginf() & ~(slopes > -math.inf)
        if not possibly(masked):
            return Unmasked(self, v, None)
        return Unmasked(self, map_tensors(lambda t: t.masked_fill(masked, 0) if t is first else t, v), masked)


class Unmasked(NamedTuple):
    """A coupling and its input, which stand for the masked ones wherever p is zero on `masked`."""

    phi: Coupling
    v: Input
    masked: Tensor | None

    def fill(self, values: Tensor, p: Tensor, infinity: float) -> Tensor:
        """Row-wise `values`, but `infinity` where p has weight on a masked class."""
        return (
            values if self.masked is None else values.masked_fill((self.masked & (p != 0)).any(-1), infinity)
        )


class FunctionCoupling(Coupling):
    """A user's function or module."""

    def __init__(self, function: Callable[[Input, Tensor], Tensor], size: int | None) -> None:
        super().__init__()
        self.function = function
        self._size = size

    def size(self, v: Input) -> int:
        return self._size or super().size(v)

    def forward(self, v: Input, p: Tensor) -> Tensor:
        return require_row_values("phi", self.function(v, p), p)


class LinearCoupling(Coupling):
    """<scores(v), p>. A subclass defines `scores`, and its argmax has a closed form."""

    def scores(self, v: Input) -> Tensor:
        raise NotImplementedError

    def size(self, v: Input) -> int:
        return self.scores(v).shape[-1]

    def forward(self, v: Input, p: Tensor) -> Tensor:
        return dot(self.scores(v), p)

    def value_and_gradient(self, v: Input, p: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.scores(v)
        return dot(scores, p), scores

    def difference(self, v: Input, p: Tensor, q: Tensor) -> Tensor:
        return dot(self.scores(v), p - q)

    def unmask(self, v: Input) -> Unmasked:
        scores = self.scores(v)
        if _has_no_mask(scores):
            return Unmasked(self, v, None)
        return Unmasked(Bilinear(), scores.masked_fill(masked := scores.isneginf(), 0), masked)


class Bilinear(LinearCoupling):
    """<v, p>, which gives the ordinary Fenchel-Young losses."""

    def scores(self, v: Input) -> Tensor:
        if not isinstance(v, Tensor):
            raise InputError(f"Bilinear takes one tensor, not a {type(v).__name__}")
        return v


class Rectifier(LinearCoupling):
    """<relu(v), U p>, for U of shape (d, k). Pass an `nn.Parameter` to learn it."""

    weight: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight if isinstance(weight, nn.Parameter) else nn.Buffer(weight)

    def scores(self, v: Input) -> Tensor:
        return v.relu() @ self.weight.to(v.dtype)


class Maxout(LinearCoupling):
    """p · max(v), for p of length one."""

    def scores(self, v: Input) -> Tensor:
        return v.amax(-1, keepdim=True)


class LogSumExp(LinearCoupling):
    """p · temperature · log Σ exp(v / temperature), for p of length one."""

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        if not 0 < temperature < math.inf:
            raise InputError(f"temperature must be positive and finite, not {temperature}")
        self.temperature = temperature

    def scores(self, v: Input) -> Tensor:
        v = v.masked_fill(v.isneginf(), -math.inf)  # or a row of them would have a NaN gradient
        return self.temperature * (v / self.temperature).logsumexp(-1, keepdim=True)


class Probabilistic(LinearCoupling):
    """Σ p(y) energy(v, y), for a distribution p over the rows y of `outputs`."""

    outputs: Tensor

    def __init__(self, energy: Callable[[Input, Tensor], Tensor], outputs: Tensor) -> None:
        super().__init__()
        if outputs.dim() != 2 or not 0 < len(outputs) <= MAX_ENUMERATED_OUTPUTS:
            raise InputError(
                f"outputs must be a matrix of 1 to {MAX_ENUMERATED_OUTPUTS} rows, not {tuple(outputs.shape)}"
            )
        self.energy = energy
        self.outputs = nn.Buffer(outputs)

    def size(self, v: Input) -> int:
        return len(self.outputs)

    def scores(self, v: Input) -> Tensor:
        first = tensors(v)[0]
        rows = self.outputs.to(first.dtype)
        return torch.stack([self.energy(v, y.expand(*first.shape[:-1], -1)) for y in rows], -1)


class Quadratic(Coupling):
    """<u, p> + ½ <p, U p>, for v = (u, U) with U of shape (..., k, k). Concave when U ⪯ 0."""

    def size(self, v: Input) -> int:
        if isinstance(v, Tensor) or len(v) != 2 or v[1].shape[-2:] != v[0].shape[-1:] * 2:
            raise InputError(f"Quadratic takes v = (u, U) of shapes (..., k), (..., k, k), not {_shapes(v)}")
        return v[0].shape[-1]

    def forward(self, v: Input, p: Tensor) -> Tensor:
        u, matrix = v
        return dot(u + dot(matrix, p.unsqueeze(-2)) / 2, p)

    def value_and_gradient(self, v: Input, p: Tensor) -> tuple[Tensor, Tensor]:
        u, matrix = v
        field = dot(matrix + matrix.mT, p.unsqueeze(-2)) / 2
        return dot(u + field / 2, p), u + field


class Pairwise(Coupling):
    """`Quadratic` with U = -A Aᵀ, never formed, for v = (u, A) with A of shape (..., k, rank)."""

    def size(self, v: Input) -> int:
        if isinstance(v, Tensor) or len(v) != 2 or not _is_factor(*v):
            raise InputError(
                f"Pairwise takes v = (u, A) of shapes (..., k), (..., k, rank), not {_shapes(v)}"
            )
        return v[0].shape[-1]

    def forward(self, v: Input, p: Tensor) -> Tensor:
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
        if type(self) is not Pairwise or factor.shape[-1] > 1:
            return super().difference(v, p, q)
        a = factor.squeeze(-1)
        # A quadratic's difference is its gradient at the midpoint times the step.
        return dot(torch.addcmul(u, a, dot(a, p + q).unsqueeze(-1), value=-0.5), p - q)


class Spen(Coupling):
    """<u, p> - <w, softplus(W p + b)>, for v = (u, W, b, w). `concave` puts w through a softplus.

    W (hidden, k), b and w (hidden,) are shared by the rows of u. Given leading axes of their own,
    as in a grid of models, they go with u of shape (..., rows, k).
    """

    def __init__(self, concave: bool = False) -> None:
        super().__init__()
        self.concave = concave

    def size(self, v: Input) -> int:
        if isinstance(v, Tensor) or len(v) != 4 or v[0].shape[-1] != v[1].shape[-1]:
            raise InputError(f"Spen takes v = (u, W, b, w) with W of shape (hidden, k), not {_shapes(v)}")
        return v[0].shape[-1]

    def forward(self, v: Input, p: Tensor) -> Tensor:
        hidden, output = self._layers(v, p)
        return dot(v[0], p) - dot(output, softplus(hidden))

    def value_and_gradient(self, v: Input, p: Tensor) -> tuple[Tensor, Tensor]:
        hidden, output = self._layers(v, p)
        return dot(v[0], p) - dot(output, softplus(hidden)), v[0] - (output * hidden.sigmoid()) @ v[1]

    def _layers(self, v: Input, p: Tensor) -> tuple[Tensor, Tensor]:
        _, weight, bias, output = v
        if weight.dim() > 2:
            bias, output = bias.unsqueeze(-2), output.unsqueeze(-2)
        return p @ weight.mT + bias, softplus(output) if self.concave else output


class InputConvex(Coupling):
    """Minus a network of (v, p) with two hidden layers that is convex in p (Amos et al., 2017)."""

    def __init__(self, features: int, outputs: int, hidden: int = 16) -> None:
        super().__init__()
        self.context = nn.Sequential(nn.Linear(features, hidden), nn.Tanh())
        self.first = nn.Linear(hidden + outputs, hidden)
        self.skip = nn.Linear(hidden + outputs, hidden)
        self.linear_term = nn.Linear(hidden, outputs)
        # A softplus keeps these two non-negative; they start near 1 / hidden.
        self.second_weight = nn.Parameter(torch.randn(hidden, hidden) / 2 - math.log(hidden))
        self.output_weight = nn.Parameter(torch.randn(hidden) / 2 - math.log(hidden))

    def size(self, v: Input) -> int:
        return self.linear_term.out_features

    def unmask(self, v: Input) -> Unmasked:
        return Unmasked(self, v, None)  # v holds features, not scores

    def forward(self, v: Input, p: Tensor) -> Tensor:
        context = self.context(v)
        joint = torch.cat([context, p], -1)
        hidden = softplus(softplus(self.first(joint)) @ softplus(self.second_weight) + self.skip(joint))
        return dot(self.linear_term(context), p) - hidden @ softplus(self.output_weight)


def _has_no_mask(scores: Tensor) -> bool:
    if out_of_sight(scores):
        return False
    if not scores.numel() or scores.detach().amin().item() > -math.inf:
        return True
    return not scores.isneginf().any()  # the least may be a NaN


def _is_factor(u: Tensor, factor: Tensor) -> bool:
    return factor.dim() in (2, u.dim() + 1) and factor.shape[-2] == u.shape[-1]


def _shapes(v: Input) -> str:
    return ", ".join(str(tuple(tensor.shape)) for tensor in tensors(v))
