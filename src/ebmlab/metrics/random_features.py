"""An untrained network, whose features describe images of any size with no download."""

import hashlib
import math

import torch
from torch import Tensor, nn


class RandomConvolutions(nn.Sequential):
    """`(B, 3, height, width)` in [-1, 1] to 64 features: three strided convolutions, averaged over space."""

    def __init__(self) -> None:
        super().__init__()
        for inputs, outputs in ((3, 32), (32, 64), (64, 64)):
            layer = nn.utils.skip_init(nn.Conv2d, inputs, outputs, 3, stride=2, padding=1, bias=False)
            layer.weight = nn.Parameter(_signs(layer.weight.shape) * math.sqrt(2 / (9 * inputs)))
            self.extend([layer, nn.ReLU()])

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images).mean((2, 3))


def _signs(shape: torch.Size) -> Tensor:
    """From a hash, since a random generator's stream may change with the machine or the release."""
    noise = hashlib.shake_256(str(tuple(shape)).encode()).digest(shape.numel())
    return (torch.tensor(list(noise)) % 2 * 2.0 - 1).view(shape)
