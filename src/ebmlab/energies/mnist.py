"""The convolutional energy of Laakom et al.'s MNIST experiment."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ebmlab.errors import InputError


class MnistEnergy(nn.Module):
    """Four strided convolutions and two linear layers, with Swish: `(B, *input_shape) -> (B,)`.

    The paper's network has `width=32`: 76,993 parameters and 64 features, the input of `head`.
    """

    kind = "energy"

    def __init__(self, width: int = 32, input_shape: Sequence[int] = (1, 28, 28)) -> None:
        super().__init__()
        if width < 2:
            raise InputError(f"width must be at least 2, not {width}")
        if len(input_shape) != 3 or min(input_shape) < 1:
            raise InputError(f"input_shape must be (channels, height, width), not {tuple(input_shape)}")
        # The first layer's padding adds 4 to a side, and each layer halves it, rounding up.
        rows, columns = (math.ceil((side + 4) / 16) for side in input_shape[1:])
        self.trunk = nn.Sequential(
            nn.Conv2d(input_shape[0], width // 2, 5, stride=2, padding=4),
            nn.SiLU(),
            nn.Conv2d(width // 2, width, 3, stride=2, padding=1),
            nn.SiLU(),
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            nn.SiLU(),
            nn.Conv2d(2 * width, 2 * width, 3, stride=2, padding=1),
            nn.SiLU(),
            nn.Flatten(),
            nn.Linear(rows * columns * 2 * width, 2 * width),
            nn.SiLU(),
        )
        self.head = nn.Linear(2 * width, 1)

    def forward(self, x: Tensor) -> Tensor:
        # PyTorch's convolutions train about a third faster in this layout.
        return self.head(self.trunk(x.to(memory_format=torch.channels_last))).squeeze(-1)
