"""A sampler's bounds are either the same for all coordinates or differ from column to column."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ebmlab.errors import InputError

Limit = float | tuple[float, ...]
Bounds = tuple[Limit, Limit]  # (low, high)
# Two numbers, or two tensors that broadcast against a batch.
Walls = tuple[Any, Any]


def checked_bounds(bounds: Any, finite: bool = False, may_meet: bool = False) -> Bounds:
    """Check (low, high), and return it with any array or list of limits as a tuple.

    With `may_meet`, low may equal high, as it may for noise that should be constant.
    """
    rule = (
        f"bounds must be {'finite ' if finite else ''}(low, high) with low < high, where each is a number "
        f"or has one for each column, not {bounds}"
    )
    try:
        low, high = (np.array(_plain(limit), float) for limit in bounds)
        width = high - low
    except (TypeError, ValueError):
        raise InputError(rule) from None
    is_ordered = width >= 0 if may_meet else width > 0
    if width.ndim > 1 or not is_ordered.all() or (finite and not np.isfinite(width).all()):
        raise InputError(rule)
    if width.ndim == 0:
        return bounds
    low, high = np.broadcast_arrays(low, high)
    return tuple(low.tolist()), tuple(high.tolist())


def differ_by_column(bounds: Bounds | None) -> bool:
    """Tell whether checked bounds have a limit for each column."""
    return bounds is not None and isinstance(bounds[0], tuple)


def widths(bounds: Bounds) -> list[float]:
    """Return high - low for each column, or a single width if the bounds are the same for all."""
    low, high = map(_plain, bounds)
    return np.atleast_1d(np.subtract(high, low)).tolist()


def walls_for(bounds: Bounds, x: Tensor) -> Walls:
    """Return checked bounds in the form that arithmetic with the batch `x` needs."""
    if not differ_by_column(bounds):
        return bounds
    low, high = x.new_tensor(bounds)
    if x.ndim < 2 or x.shape[-1] != len(low):
        raise InputError(
            f"bounds has limits for {len(low)} columns, but the batch has shape {tuple(x.shape)}"
        )
    return low, high


def fill_uniform(x: Tensor, bounds: Bounds, generator: torch.Generator | None) -> Tensor:
    """Overwrite the batch `x` with uniform noise between checked bounds, and return it."""
    low, high = walls_for(bounds, x)
    if differ_by_column(bounds):
        return x.uniform_(generator=generator).mul_(high - low).add_(low)
    return x.uniform_(low, high, generator=generator)


def _plain(limit: Any) -> Any:
    return limit.tolist() if isinstance(limit, Tensor) else limit
