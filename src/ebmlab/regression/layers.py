"""The layers of an ensemble of networks on a table's rows. A leading axis indexes the members."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

# Beyond this many standard deviations, a feature grows only logarithmically.
LINEAR_RANGE = 3.0
MAX_FEATURE = 1e4
# Each column also passes through a few sine waves, which let a small network learn its sharp effects.
MAX_WAVES_PER_COLUMN = 4
MAX_WAVES = 128  # A wide table gets fewer for each column, or none.
INITIAL_FREQUENCY_STD = 2.0


class MemberLinear(nn.Module):
    """A linear layer for each member, from `(members, B, inputs)` to `(members, B, outputs)`."""

    def __init__(self, members: int, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        limit = gain / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-limit, limit))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-limit, limit))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class TableTrunk(nn.Module):
    """A residual network for each member, from standardised rows `(B, features)` to `(members, B, width)`.

    Any input gives a finite output. A missing value, which is NaN, counts as 0 and adds a learnt vector. That
    vector starts at zero, so a column that was complete in training is simply filled with its mean.
    """

    def __init__(self, features: int, members: int, width: int, blocks: int, dropout: float) -> None:
        super().__init__()
        self.members = members
        self.dropout = dropout
        waves = min(MAX_WAVES_PER_COLUMN, MAX_WAVES // features)
        self.frequencies = nn.Parameter(INITIAL_FREQUENCY_STD * torch.randn(members, 1, features, waves))
        self.phases = nn.Parameter(2 * math.pi * torch.rand(members, 1, features, waves))
        self.first = MemberLinear(members, features * (1 + waves), width)
        self.missing = nn.Parameter(torch.zeros(members, features, width))
        self.inner = nn.ModuleList(MemberLinear(members, width, width) for _ in range(blocks))
        self.outer = nn.ModuleList(MemberLinear(members, width, width) for _ in range(blocks))

    def forward(self, x: Tensor) -> Tensor:
        is_missing = x.isnan().to(x.dtype).expand(self.members, -1, -1)
        x = compressed(x).expand(self.members, -1, -1)
        waves = torch.sin(x[..., None] * self.frequencies + self.phases).flatten(2)
        state = torch.baddbmm(self.first(torch.cat([x, waves], -1)), is_missing, self.missing)
        for inner, outer in zip(self.inner, self.outer, strict=True):
            state = state + outer(shared_dropout(silu(inner(state)), self.dropout if self.training else 0))
        return state


def compressed(x: Tensor) -> Tensor:
    """Pull far-out standardised values in, and replace missing ones with 0, so that all are moderate."""
    return LINEAR_RANGE * torch.asinh(x.nan_to_num(0).clamp(-MAX_FEATURE, MAX_FEATURE) / LINEAR_RANGE)


def shared_dropout(units: Tensor, share: float) -> Tensor:
    """Apply dropout with one mask for all members, because drawing masks is slow on a CPU."""
    if not share:
        return units
    return units * ((torch.rand_like(units[0]) > share) / (1 - share))
