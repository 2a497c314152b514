"""Mapping a box of actions to [0, 1]^k and back."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ebmlab.errors import InputError


class ActionRange:
    """The box from `low` to `high`, each a number or one number per action."""

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        self.low, self.high = np.asarray(low, np.float64), np.asarray(high, np.float64)
        if not (np.isfinite(self.high - self.low) & (self.low < self.high)).all():
            raise InputError(f"Actions need finite bounds with low below high, not {low!r} and {high!r}.")

    def to_unit(self, actions: ArrayLike) -> NDArray[np.float64]:
        """Actions outside the box are clipped, as a simulator clips them."""
        return np.clip((np.asarray(actions) - self.low) / (self.high - self.low), 0, 1)

    def from_unit(self, actions: ArrayLike) -> NDArray[np.float64]:
        return self.low + np.clip(np.asarray(actions), 0, 1) * (self.high - self.low)
