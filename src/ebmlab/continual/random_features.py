"""Widen a backbone's features with a frozen, random ReLU layer, as RanPAC does (McDonnell et al., 2023)."""

import torch
from torch import Tensor, nn

from ebmlab.randomness import stream


class RandomFeatures(nn.Module):
    """Maps features `(B, inputs)` to `(B, size)` by ReLU(f W), with normal weights W that never train.

    A linear classifier on the result can draw curved boundaries between the classes. Call `draw` first.
    """

    weight: Tensor

    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(inputs, size))

    def draw(self, seed: int) -> None:
        """Draw the weights. This is done on the CPU, so that a seed gives the same ones on every device."""
        normal = torch.randn(self.weight.shape, generator=stream(seed, "random features"))
        self.weight.copy_(normal / len(normal) ** 0.5)

    def forward(self, features: Tensor) -> Tensor:
        return (features @ self.weight).relu_()
