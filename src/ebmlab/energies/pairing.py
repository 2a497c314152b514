"""Telling how far two paired runs drift apart, and how far rounding alone takes them."""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn

from ebmlab.randomness import stream

SKETCH_SIZE = 256


@torch.no_grad()
def nudge_weights(module: nn.Module, generator: torch.Generator | None = None) -> None:
    """Move each weight to the next float up or down: the smallest change there is."""
    for weights in module.parameters():
        towards = torch.where(torch.rand(weights.shape, generator=generator) < 0.5, -math.inf, math.inf)
        weights.copy_(weights.nextafter(towards.to(weights)))


@torch.no_grad()
def sketch_weights(module: nn.Module) -> Tensor:
    """A fixed random projection of the weights (a count sketch), which keeps distances to about 5%.

    It is in float64, so that a difference of one float32 ulp survives the sums.
    """
    weights = torch.cat([weights.flatten() for weights in module.parameters()]).cpu()
    # Odd buckets count negatively.
    sums = torch.bincount(_buckets(len(weights)), weights.double(), minlength=2 * SKETCH_SIZE)
    return sums[::2] - sums[1::2]


@lru_cache(maxsize=1)
def _buckets(count: int) -> Tensor:
    return torch.randint(2 * SKETCH_SIZE, (count,), generator=stream(0, "sketch"), dtype=torch.int16)
