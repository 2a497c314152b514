"""The part of a Langevin step that follows the noise, in PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Energy = Callable[[Tensor], Tensor]


class Limits(NamedTuple):
    grad_clip: float | None
    bounds: tuple[float, float] | None
    reflect: bool

    def clip(self, gradient: Tensor) -> Tensor:
        return gradient if self.grad_clip is None else gradient.clamp(-self.grad_clip, self.grad_clip)

    def confine(self, x: Tensor) -> Tensor:
        if self.bounds is None:
            return x
        low, high = self.bounds
        if self.reflect:
            folded = high - ((x - low).remainder(2 * (high - low)) - (high - low)).abs()
            x = torch.where((x < low) | (x > high), folded, x)
        return x.clamp(low, high)


def eager_step(energy: Energy, x: Tensor, step_size: float, limits: Limits) -> Tensor:
    x = limits.confine(x)
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(energy(x.requires_grad_()).sum(), x)
    return limits.confine(x.detach().sub(limits.clip(gradient), alpha=step_size))
