"""This form of spectral normalisation bounds a layer's true operator norm.

The usual method (Miyato et al.) divides by the norm of the kernel flattened into a matrix. The norm of a
3 × 3 convolution as an operator on images can be up to 3 times larger than that. Here the power iteration
runs on the convolution itself.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d
from torch.nn.grad import conv2d_input
from torch.nn.utils import parametrize

from ebmlab.randomness import stream

INITIAL_ITERATIONS = 50
ITERATIONS_PER_UPDATE = 5
RESTART_WEIGHT = 0.01  # how much of the random starting vector is mixed in before each update


class OperatorNorm(nn.Module):
    """This parametrisation rescales a layer's weight so that its largest singular value is `norm`.

    The power iteration advances once for each change of the weight, however often the layer is called. So a
    sampler's chain sees one fixed energy in training and in evaluation mode, and no result depends on how
    many calls came before it.

    Args:
        layer: The layer whose weight is rescaled.
        shape: The shape of one input to the layer: `(channels, height, width)`, or `(features,)`.
        norm: The operator norm that the layer should have on such inputs.

    Attributes:
        start: The random vector from which the power iteration began.
        vector: The current estimate of the top right singular vector.
        followed: The checksum of the weight for which `vector` was last updated.
    """

    def __init__(self, layer: nn.Conv2d | nn.Linear, shape: Sequence[int], norm: float) -> None:
        super().__init__()
        self.norm = norm
        # A linear layer is treated as a 1 × 1 convolution on an image of one pixel.
        self.stride = getattr(layer, "stride", 1)
        self.padding = getattr(layer, "padding", 0)
        size = (1, *shape) if len(shape) == 3 else (1, *shape, 1, 1)
        # A separate stream means that a seed gives the same initial weights with or without the norm.
        start = _normalise(torch.randn(size, generator=stream(0, "power iteration")))
        self.start = nn.Buffer(start, persistent=False)
        self.vector = nn.Buffer(self._power_iteration(layer.weight.detach(), start, INITIAL_ITERATIONS))
        self.followed = nn.Buffer(checksum(layer.weight))

    def forward(self, weight: Tensor) -> Tensor:
        if self.training:
            self.follow(weight)
        # Autograd saves the vector, and `follow` may overwrite it before the backward pass, so pass a copy.
        output = self._convolve(weight, self.vector.clone())
        return weight * (self.norm / output.norm().clamp_min(1e-12))

    @torch.no_grad()
    def follow(self, weight: Tensor) -> None:
        """Update the singular vector, if `weight` has changed since the last update."""
        current = checksum(weight)
        unchanged = current == self.followed
        # On a GPU, reading the flag would synchronise, so the update is computed and then discarded.
        if unchanged.is_cpu and unchanged:
            return
        # The vector has lost every direction but the top one. Mixing in the start lets another overtake it.
        perturbed = self.vector + RESTART_WEIGHT * self.start
        updated = self._power_iteration(weight, perturbed, ITERATIONS_PER_UPDATE)
        self.vector.copy_(torch.where(unchanged, self.vector, updated))
        self.followed.copy_(current)

    def _power_iteration(self, weight: Tensor, vector: Tensor, iterations: int) -> Tensor:
        for _ in range(iterations):
            output = self._convolve(weight, vector)
            transposed = conv2d_input(vector.shape, _as_kernel(weight), output, self.stride, self.padding)
            vector = _normalise(transposed)
        return vector

    def _convolve(self, weight: Tensor, vector: Tensor) -> Tensor:
        return conv2d(vector, _as_kernel(weight), None, self.stride, self.padding).to(weight.dtype)


def hold_norm(layer: nn.Conv2d | nn.Linear, shape: Sequence[int], norm: float) -> nn.Module:
    """Fix the layer's operator norm on inputs of `shape`, and return it. A `norm` of 0 changes nothing."""
    if norm:
        parametrize.register_parametrization(layer, "weight", OperatorNorm(layer, shape, norm))
    return layer


def operator_norms(module: nn.Module) -> Iterator[tuple[OperatorNorm, Tensor]]:
    """Yield each `OperatorNorm` inside the module, together with the raw weight that it rescales."""
    for part in module.modules():
        if not isinstance(part, parametrize.ParametrizationList):
            continue
        first = part[0]
        if isinstance(first, OperatorNorm):
            yield first, part.original


def checksum(weight: Tensor) -> Tensor:
    """Sum the weight's bit patterns as integers, which gives the same result in any order on any device."""
    return weight.detach().float().view(torch.int32).sum()


def _as_kernel(weight: Tensor) -> Tensor:
    return weight if weight.ndim == 4 else weight[..., None, None]


def _normalise(vector: Tensor) -> Tensor:
    return vector / vector.norm().clamp_min(1e-12)
