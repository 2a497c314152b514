"""Prediction: the y of least energy for each x."""

from collections.abc import Callable

import torch
from torch import Tensor

from ebmlab.errors import InputError

Energy = Callable[[Tensor, Tensor], Tensor]


@torch.no_grad()
def minimise_among(energy: Energy, x: Tensor, candidates: Tensor) -> Tensor:
    """The best of `candidates`, which are `(K,)`, or `(B, K)` if each x has its own."""
    candidates = candidates.to(x).expand(len(x), -1)
    energies = torch.stack([energy(x, y) for y in candidates.T], dim=1)
    return candidates.gather(1, energies.argmin(1, keepdim=True)).squeeze(1)


def minimise_between(energy: Energy, x: Tensor, low: float, high: float, points: int = 65) -> Tensor:
    """The best y in [low, high]: a grid of `points`, then finer ones, to 1/256 of the first one's spacing.

    The energy need not be convex, but a well that is narrower than that spacing can be missed.
    """
    if not low < high or points < 2:
        raise InputError(f"it takes low < high and at least 2 points, not [{low}, {high}] and {points}")
    best, spacing = minimise_among(energy, x, torch.linspace(low, high, points)), (high - low) / (points - 1)
    for _ in range(4):
        around = best[:, None] + torch.linspace(-spacing, spacing, 9).to(best)
        best, spacing = minimise_among(energy, x, around.clamp(low, high)), spacing / 4
    return best
