"""A fully connected energy."""

import math
from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from ebmlab.errors import InputError, require_positive

ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU}


class MlpEnergy(nn.Module):
    """`depth` hidden layers on the flattened input. The defaults are the paper's Swiss-roll network."""

    kind = "energy"

    def __init__(
        self,
        input_shape: Sequence[int] = (2,),
        width: int = 1000,
        depth: int = 2,
        activation: Literal["relu", "silu"] = "relu",
    ) -> None:
        super().__init__()
        require_positive(width=width, depth=depth)
        if activation not in ACTIVATIONS:
            raise InputError(f"activation must be relu or silu, not {activation!r}")
        self.trunk = nn.Sequential(nn.Flatten())
        for inputs in (math.prod(input_shape), *[width] * (depth - 1)):
            self.trunk.extend([nn.Linear(inputs, width), ACTIVATIONS[activation]()])
        self.head = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.trunk(x)).squeeze(-1)
