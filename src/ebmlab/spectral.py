"""Spectral normalisation of a layer as the operator that it is.

The usual kind divides by the kernel's norm as a matrix, which a 3 × 3 convolution exceeds up to 3 times.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d
from torch.nn.grad import conv2d_input
from torch.nn.utils import parametrize

from ebmlab.randomness import stream

FIRST_ITERATIONS, ITERATIONS = 50, 5
RESTART = 0.01


class OperatorNorm(nn.Module):
    """A parametrisation that gives a layer the largest singular value `norm`, on inputs of `shape`.

    Its power iteration moves once for each change of the weight, however often the layer is called. So a
    chain sees one energy in either mode, and no result depends on how many calls came before.
    """

    def __init__(self, layer: nn.Conv2d | nn.Linear, shape: Sequence[int], norm: float) -> None:
        super().__init__()
        self.norm = norm
        self.stride, self.padding = getattr(layer, "stride", 1), getattr(layer, "padding", 0)
        size = (1, *shape, 1, 1)[:4]  # a linear layer is a 1 × 1 kernel on one pixel
        # From a stream of its own, so that a seed gives the same initial weights with the norm or without.
        start = _unit(torch.randn(size, generator=stream(0, "power iteration")))
        self.start = nn.Buffer(start, persistent=False)
        self.vector = nn.Buffer(self._iterate(layer.weight.detach(), start, FIRST_ITERATIONS))
        self.followed = nn.Buffer(checksum(layer.weight))

    def forward(self, weight: Tensor) -> Tensor:
        if self.training:
            self.follow(weight)
        image = self._convolve(weight, self.vector.clone())  # `follow` must not touch what autograd saved
        return weight * (self.norm / image.norm().clamp_min(1e-12))

    @torch.no_grad()
    def follow(self, weight: Tensor) -> None:
        same = (now := checksum(weight)) == self.followed
        if same.is_cpu and same:  # elsewhere, reading it would wait for the device
            return
        # Without the start, a direction that has long been damped could grow unseen.
        moved = self._iterate(weight, self.vector + RESTART * self.start, ITERATIONS)
        self.vector.copy_(torch.where(same, self.vector, moved))
        self.followed.copy_(now)

    def _iterate(self, weight: Tensor, vector: Tensor, iterations: int) -> Tensor:
        for _ in range(iterations):
            image = self._convolve(weight, vector)
            back = conv2d_input(vector.shape, _kernel(weight), image, self.stride, self.padding)
            vector = _unit(back)
        return vector

    def _convolve(self, weight: Tensor, vector: Tensor) -> Tensor:
        return conv2d(vector, _kernel(weight), None, self.stride, self.padding).to(weight.dtype)


def hold_norm(layer: nn.Conv2d | nn.Linear, shape: Sequence[int], norm: float) -> nn.Module:
    """The layer, with that norm on inputs of `shape`. 0 leaves it free."""
    if norm:
        parametrize.register_parametrization(layer, "weight", OperatorNorm(layer, shape, norm))
    return layer


def operator_norms(module: nn.Module) -> Iterator[tuple[OperatorNorm, Tensor]]:
    """Each that the module has, with the weight that it scales."""
    for part in module.modules():
        if isinstance(part, parametrize.ParametrizationList) and isinstance(norm := part[0], OperatorNorm):
            yield norm, part.original


def checksum(weight: Tensor) -> Tensor:
    """Of its bits, whose sum is the same in any order and on any device."""
    return weight.detach().float().view(torch.int32).sum()


def _kernel(weight: Tensor) -> Tensor:
    return weight if weight.ndim == 4 else weight[..., None, None]


def _unit(vector: Tensor) -> Tensor:
    return vector / vector.norm().clamp_min(1e-12)
