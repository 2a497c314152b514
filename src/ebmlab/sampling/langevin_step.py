"""One step of a chain in PyTorch, eager or compiled, and how its size changes along the chain."""

import warnings
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ebmlab.energies import Energy, energy_values
from ebmlab.errors import InputError

Schedule = Literal["constant", "linear", "geometric"]


def check_schedule(schedule: Schedule, final_share: float) -> None:
    if schedule not in ("constant", "linear", "geometric"):
        raise InputError(f"schedule must be constant, linear or geometric, not {schedule!r}")
    if not 0 < final_share <= 1:
        raise InputError(f"final_share must be in (0, 1], not {final_share}")


def step_share(schedule: Schedule, final_share: float, step: int, steps: int) -> float:
    """The factor on the step size: 1 at the first step and, unless constant, `final_share` at the last."""
    if schedule == "constant" or steps < 2:
        return 1.0
    along = step / (steps - 1)
    return 1 + (final_share - 1) * along if schedule == "linear" else final_share**along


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


class ChainPlan(NamedTuple):
    """What a backend needs to know of a Langevin sampler."""

    steps: int
    step_size: float
    noise: float
    tied: bool  # whether the noise follows the schedule
    schedule: Schedule
    final_share: float
    limits: Limits

    def share(self, step: int) -> float:
        return step_share(self.schedule, self.final_share, step, self.steps)


def value_and_gradient(energy: Energy, x: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        value = energy_values(energy, x := x.detach().requires_grad_())
        (gradient,) = torch.autograd.grad(value.sum(), x, materialize_grads=True)
    return value.detach(), gradient


def eager_step(energy: Energy, x: Tensor, step_size: float, limits: Limits) -> Tensor:
    x = limits.confine(x)
    return limits.confine(x.sub(limits.clip(value_and_gradient(energy, x)[1]), alpha=step_size))


# A failed compilation takes seconds, and PyTorch would try it again at every step.
_refused: deque[Energy] = deque(maxlen=8)


def compiled_step(energy: Energy, x: Tensor, step_size: float, limits: Limits) -> Tensor:
    """As `eager_step`, which it becomes, with a warning, for an energy that does not compile."""
    if any(energy is refused for refused in _refused):
        return eager_step(energy, x, step_size, limits)
    try:
        # The step size goes as a tensor, since each new number would compile again.
        with torch.no_grad():
            torch.compiler.cudagraph_mark_step_begin()
            result = step_compiler()(energy, x, x.new_full((), step_size), limits)
            return result.clone()  # a replay overwrites it
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
    result = eager_step(energy, x, step_size, limits)  # first, in case the energy itself is at fault
    _refused.append(energy)
    warnings.warn(f"this energy runs uncompiled: {reason}", RuntimeWarning, stacklevel=5)
    return result


@cache
def step_compiler() -> Callable[..., Tensor]:
    return torch.compile(_step, mode="reduce-overhead", fullgraph=True, dynamic=False)


def _step(energy: Energy, x: Tensor, step_size: Tensor, limits: Limits) -> Tensor:
    x = limits.confine(x)
    gradient = torch.func.grad(lambda x: energy_values(energy, x).sum())(x)
    return limits.confine(x - step_size * limits.clip(gradient))
