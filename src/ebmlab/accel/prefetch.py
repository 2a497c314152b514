"""A step's rows and noise, drawn on the CPU for many steps at once: each copy to a GPU waits for the GPU."""

from collections.abc import Callable

import torch
from torch import Tensor

STEPS_AHEAD = 200  # a multiple of the shipped `log_every`, whose steps wait anyway
Plan = dict[str | int, Tensor]  # of int64 tensors


class Ahead:
    """Keeps the plans of the coming steps on a device. They are the same on every device."""

    def __init__(self) -> None:
        self._plans: dict[tuple[int, torch.device], Plan] = {}

    def take(self, step: int, stop: int, device: torch.device, draw: Callable[[range], list[Plan]]) -> Plan:
        """The plan of `step`. If it is not at hand, `draw` gives those from there to at most `stop`."""
        if device.type == "cpu":
            return draw(range(step, step + 1))[0]
        if (step, device) not in self._plans:
            steps = range(step, min(stop, (step // STEPS_AHEAD + 1) * STEPS_AHEAD))
            plans = draw(steps)
            parts = [part.flatten() for plan in plans for part in plan.values()]
            sent = iter(torch.cat(parts).to(device).split([len(part) for part in parts]))
            self._plans = {
                (later, device): {name: next(sent).view(part.shape) for name, part in plan.items()}
                for later, plan in zip(steps, plans, strict=True)
            }
        return self._plans.pop((step, device))

    def forget(self) -> None:
        self._plans = {}
