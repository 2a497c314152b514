"""This module takes a Langevin chain's gradient step in eager or compiled PyTorch, and schedules its size."""

import warnings
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ebmlab.accel.graphs import first_line
from ebmlab.energies import Energy, energy_values
from ebmlab.errors import InputError
from ebmlab.sampling.limits import Walls

Schedule = Literal["constant", "linear", "geometric"]


def check_schedule(schedule: Schedule, final_share: float) -> None:
    """Raise `InputError` unless the two settings describe a schedule of step sizes."""
    if schedule not in ("constant", "linear", "geometric"):
        raise InputError(f"schedule must be constant, linear or geometric, not {schedule!r}")
    if not 0 < final_share <= 1:
        raise InputError(f"final_share must be in (0, 1], not {final_share}")


def step_share(schedule: Schedule, final_share: float, step: int, steps: int) -> float:
    """Return the factor on the step size at `step`, which counts from 0, in a chain of `steps`.

    It is 1 at the first step. Unless the schedule is constant, it falls to `final_share` at the last.
    """
    if schedule == "constant" or steps < 2:
        return 1.0
    progress = step / (steps - 1)
    if schedule == "linear":
        return 1 + (final_share - 1) * progress
    return final_share**progress


class Limits(NamedTuple):
    """Holds the limits on a chain's gradient and on its position."""

    grad_clip: float | None
    bounds: Walls | None
    reflect: bool

    def clip(self, gradient: Tensor) -> Tensor:
        """Clip each entry of the gradient."""
        return gradient if self.grad_clip is None else gradient.clamp(-self.grad_clip, self.grad_clip)

    def confine(self, x: Tensor) -> Tensor:
        """Bring each coordinate back within the bounds, by reflecting or by clamping it."""
        if self.bounds is None:
            return x
        low, high = self.bounds
        if self.reflect:
            reflected = high - offset_from_upper_wall(x, low, high).abs()
            x = torch.where((x < low) | (x > high), reflected, x)
        return x.clamp(low, high)  # rounding can leave even a reflected value just outside


def offset_from_upper_wall(x: Tensor, low: float | Tensor, high: float | Tensor) -> Tensor:
    """Return the signed distance from `high` of a point that bounces between two walls.

    Bouncing repeats with a period of twice the box's width. After any number of bounces, `x` ends up at
    `high` minus the absolute value of the result. The result is positive after an odd number of bounces.
    """
    width = high - low
    return (x - low).remainder(2 * width) - width


class ChainPlan(NamedTuple):
    """Holds the settings of a Langevin sampler, in the form that its backends take."""

    steps: int
    step_size: float
    noise: float  # the standard deviation at the first step
    tied: bool  # whether the noise falls with the step size
    schedule: Schedule
    final_share: float
    limits: Limits

    def share(self, step: int) -> float:
        """Return the factor on the step size at `step`."""
        return step_share(self.schedule, self.final_share, step, self.steps)


def value_and_gradient(energy: Energy, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return E(x) with shape `(B,)` and ∇E(x) with the shape of `x`, both detached from the graph."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        value = energy_values(energy, x)
        (gradient,) = torch.autograd.grad(value.sum(), x, materialize_grads=True)
    return value.detach(), gradient


def eager_step(energy: Energy, x: Tensor, step_size: float, limits: Limits) -> Tensor:
    """Take one step down the clipped gradient, from an `x` to which the noise has already been added."""
    x = limits.confine(x)
    _, gradient = value_and_gradient(energy, x)
    return limits.confine(x.sub(limits.clip(gradient), alpha=step_size))


# A failed compilation takes seconds, and PyTorch would try it again at every step.
_failed_to_compile: deque[Energy] = deque(maxlen=8)


def compiled_step(energy: Energy, x: Tensor, step_size: float, limits: Limits) -> Tensor:
    """Take the step of `eager_step` with `torch.compile`. If the energy does not compile, warn and go on."""
    if any(energy is failed for failed in _failed_to_compile):
        return eager_step(energy, x, step_size, limits)
    try:
        with torch.no_grad():
            torch.compiler.cudagraph_mark_step_begin()
            # The step size is passed as a tensor, since each new Python number would compile again.
            result = step_compiler()(energy, x, x.new_full((), step_size), limits)
            return result.clone()  # on a GPU, the next step overwrites the original
    except Exception as error:
        reason = first_line(error)
    # If the energy itself is at fault, this raises its error before the compiler gets the blame.
    result = eager_step(energy, x, step_size, limits)
    _failed_to_compile.append(energy)
    warnings.warn(f"this energy runs uncompiled: {reason}", RuntimeWarning, stacklevel=5)
    return result


@cache
def step_compiler() -> Callable[..., Tensor]:
    """Return the compiled step. It is made on first use, because importing the compiler is slow."""
    return torch.compile(_functional_step, mode="reduce-overhead", fullgraph=True, dynamic=False)


def _functional_step(energy: Energy, x: Tensor, step_size: Tensor, limits: Limits) -> Tensor:
    """Take the step of `eager_step` with `torch.func.grad`, which compiles into a single graph."""
    x = limits.confine(x)
    gradient = torch.func.grad(lambda x: energy_values(energy, x).sum())(x)
    return limits.confine(x - step_size * limits.clip(gradient))
