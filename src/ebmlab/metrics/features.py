"""Two sets of features, checked, and the size of the blocks in which their pairs are visited."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ebmlab.errors import InputError

BLOCK = 1024  # rows a side, so that memory does not grow with the number of pairs


def feature_sets(a: ArrayLike | Tensor, b: ArrayLike | Tensor, least: int) -> tuple[Tensor, Tensor]:
    """Both as float64 `(n, d)` tensors on the CPU, each with at least `least` rows."""
    first, second = (as_float64(features) for features in (a, b))
    for rows in (first, second):
        if rows.ndim != 2 or len(rows) < least or not rows.numel():
            raise InputError(f"features must have shape (n, d) with n >= {least}, not {tuple(rows.shape)}")
        if not rows.isfinite().all():
            raise InputError("features must be finite")
    if first.shape[1] != second.shape[1]:
        raise InputError(f"the feature sizes differ: {first.shape[1]} and {second.shape[1]}")
    return first, second


def as_float64(values: ArrayLike | Tensor) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().double()
    return torch.from_numpy(np.array(values, np.float64))
