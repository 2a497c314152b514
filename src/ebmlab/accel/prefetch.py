"""Draw the random indices of many training steps at once, and copy them to the GPU together.

The indices are drawn on the CPU, so that they are the same on every device. Each copy to a GPU makes the CPU
wait, so one copy serves many steps.
"""

from collections.abc import Callable

import torch
from torch import Tensor

STEPS_AHEAD = 200  # a multiple of the default `log_every`, since a step that logs has to wait anyway
# A plan holds the random choices of one step, such as its rows and its crops, as int64 tensors.
Plan = dict[str | int, Tensor]


class Ahead:
    """Cache the plans of the coming steps on a device."""

    def __init__(self) -> None:
        self._plans: dict[tuple[int, torch.device], Plan] = {}

    def take(self, step: int, stop: int, device: torch.device, draw: Callable[[range], list[Plan]]) -> Plan:
        """Return the plan of `step` on `device`. If it is not cached, prefetch it with the following ones.

        Args:
            step: The step whose plan is wanted.
            stop: The first step that must not be prefetched.
            device: Where the plan is needed. On the CPU, nothing is prefetched.
            draw: A function that draws the plans of a range of steps on the CPU.
        """
        if device.type == "cpu":
            return draw(range(step, step + 1))[0]
        if (step, device) not in self._plans:
            next_multiple = (step // STEPS_AHEAD + 1) * STEPS_AHEAD
            steps = range(step, min(stop, next_multiple))
            plans = _copy_together(draw(steps), device)
            self._plans = {(later, device): plan for later, plan in zip(steps, plans, strict=True)}
        return self._plans.pop((step, device))

    def forget(self) -> None:
        """Drop the cached plans."""
        self._plans = {}


def _copy_together(plans: list[Plan], device: torch.device) -> list[Plan]:
    """Copy all tensors of the plans to the device in one transfer."""
    flat = [tensor.flatten() for plan in plans for tensor in plan.values()]
    copies = iter(torch.cat(flat).to(device).split([len(tensor) for tensor in flat]))
    return [{name: next(copies).view(tensor.shape) for name, tensor in plan.items()} for plan in plans]
