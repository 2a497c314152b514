"""Masked layers (Germain et al. 2015), in which a column's output sees only the columns before it.

Every unit has a depth, which is the number of columns that it may depend on.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from ebmlab.regression.layers import MemberLinear, shared_dropout

ALL = slice(None)


class MaskedLinear(MemberLinear):
    """A linear layer for each member, which connects each output to the inputs that are no deeper than it.

    Args:
        input_depths: Shape `(members, inputs)`.
        output_depths: Shape `(members, outputs)`.
        gain: A factor on the initial weights.
    """

    def __init__(self, input_depths: Tensor, output_depths: Tensor, gain: float = 1.0) -> None:
        members, inputs = input_depths.shape
        super().__init__(members, inputs, output_depths.shape[1], gain)
        self.mask: Tensor = nn.Buffer((input_depths[:, :, None] <= output_depths[:, None]).float())

    def forward(self, x: Tensor, members: slice = ALL, outputs: slice = ALL) -> Tensor:
        """Map `(members, B, inputs)` to `(members, B, outputs)`, for all members and outputs or for some."""
        tensors: list[Tensor] = [self.weight, self.bias, self.mask]
        if (members, outputs) != (ALL, ALL):  # Even a whole slice would cost a copy in the backward pass.
            tensors = [tensor[members, :, outputs] for tensor in tensors]
        weight, bias, mask = tensors
        return torch.baddbmm(bias, x, weight * mask)


class MaskedTrunk(nn.Module):
    """A masked residual network for each member, from `(B, inputs)` to `(members, B, width)`."""

    def __init__(self, input_depths: Tensor, hidden_depths: Tensor, blocks: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.first = MaskedLinear(input_depths, hidden_depths)
        self.inner = nn.ModuleList(MaskedLinear(hidden_depths, hidden_depths) for _ in range(blocks))
        self.outer = nn.ModuleList(MaskedLinear(hidden_depths, hidden_depths) for _ in range(blocks))

    def forward(self, x: Tensor, members: slice = ALL) -> Tensor:
        state = self.first(x.expand(len(self.first.mask[members]), -1, -1), members)
        for inner, outer in zip(self.inner, self.outer, strict=True):
            units = shared_dropout(silu(inner(state, members)), self.dropout if self.training else 0)
            state = state + outer(units, members)
        return silu(state)
