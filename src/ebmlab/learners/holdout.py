"""Split off the training rows on which the grid search and the baselines choose their settings."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.randomness import stream


def holdout(size: int, fraction: float, seed: int, groups: ArrayLike | None = None) -> tuple[Tensor, Tensor]:
    """Split `size` rows at random, and return the indices to fit on and the indices to validate on.

    About `fraction` of the rows are held out, and neither side is empty. With `groups`, which names the group
    of each row, such as its episode, that fraction of the groups is held out whole.
    """
    row_groups = np.arange(size) if groups is None else np.asarray(groups)
    if row_groups.shape != (size,):
        raise InputError(
            f"groups must have one entry for each of the {size} rows, but it has shape {row_groups.shape}"
        )
    names, group_of_row = np.unique(row_groups, return_inverse=True)
    if len(names) < 2:
        unit = "sample" if groups is None else "group"
        raise InputError(f"choosing among settings needs 2 {unit}s or more, not {len(names)} {unit}")
    held_groups = min(max(round(fraction * len(names)), 1), len(names) - 1)
    ranks = torch.randperm(len(names), generator=stream(seed, "validation"))
    is_held = ranks[group_of_row] < held_groups
    return (~is_held).nonzero()[:, 0], is_held.nonzero()[:, 0]
