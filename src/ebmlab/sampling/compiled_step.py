"""A Langevin step as one compiled graph, which a GPU replays with one launch."""

import warnings
from collections import deque
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ebmlab.sampling.langevin_step import Energy, Limits, eager_step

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
            return _compile()(energy, x, x.new_full((), step_size), limits).clone()  # a replay overwrites it
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
    result = eager_step(energy, x, step_size, limits)  # first, in case the energy itself is at fault
    _refused.append(energy)
    warnings.warn(f"this energy runs uncompiled: {reason}", RuntimeWarning, stacklevel=5)
    return result


@cache
def _compile() -> Callable[..., Tensor]:
    return torch.compile(_step, mode="reduce-overhead", fullgraph=True, dynamic=False)


def _step(energy: Energy, x: Tensor, step_size: Tensor, limits: Limits) -> Tensor:
    x = limits.confine(x)
    gradient = torch.func.grad(lambda x: energy(x).sum())(x)
    return limits.confine(x - step_size * limits.clip(gradient))
