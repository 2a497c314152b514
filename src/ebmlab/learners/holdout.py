"""The validation split on which settings are chosen."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.randomness import stream


def holdout(size: int, fraction: float, seed: int, groups: ArrayLike | None = None) -> tuple[Tensor, Tensor]:
    """Rows to fit on and rows to validate on. Rows of one group, such as an episode, stay together."""
    labels = np.arange(size) if groups is None else np.asarray(groups)
    if labels.shape != (size,):
        raise InputError(f"groups must have one entry for each of the {size} rows, not shape {labels.shape}")
    names, members = np.unique(labels, return_inverse=True)
    if len(names) < 2:
        unit = "sample" if groups is None else "group"
        raise InputError(f"choosing among settings needs 2 {unit}s or more, not {len(names)} {unit}")
    count = min(max(round(fraction * len(names)), 1), len(names) - 1)
    held = torch.randperm(len(names), generator=stream(seed, "validation"))[members] < count
    return (~held).nonzero()[:, 0], held.nonzero()[:, 0]
