"""Hold multilabel data that is ready for training, whatever its source."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.files.preprocessing import Preprocessing
from ebmlab.randomness import stream_seed


@dataclass(frozen=True, eq=False)
class MultilabelData:
    """Finite features (rows, d) and labels (rows, k) of 0 and 1, all float32.

    `dropped_train` and `dropped_test` count the rows that were left out for having no label.
    """

    name: str
    x_train: NDArray[np.float32]
    y_train: NDArray[np.float32]
    x_test: NDArray[np.float32]
    y_test: NDArray[np.float32]
    label_names: tuple[str, ...]
    dropped_train: int
    dropped_test: int
    digest: str
    preprocessing: Preprocessing

    def for_validation(self, share: float = 0.2) -> "MultilabelData":
        """The set for tuning: a fixed share of the training rows replaces the test rows."""
        x, y, held = self.x_train, self.y_train, held_out_mask(len(self.x_train), share, "validation rows")
        if not 0 < held.sum() < len(held):
            raise InputError(f"{self.name} has too few training rows to hold some out for validation.")
        return replace(self._split(x, y, held), name=f"{self.name} (validation)")

    def folds(self, count: int, seed: int) -> Iterator["MultilabelData"]:
        """Training and test rows together, shuffled into parts that are each the test set once."""
        x, y = np.concatenate([self.x_train, self.x_test]), np.concatenate([self.y_train, self.y_test])
        parts = _ranks(len(x), seed, "folds") % count
        return (self._split(x, y, parts == part) for part in range(count))

    def _split(self, x: NDArray[Any], y: NDArray[Any], held: NDArray[np.bool_]) -> "MultilabelData":
        parts = replace(self, x_train=x[~held], y_train=y[~held], x_test=x[held], y_test=y[held])
        return replace(parts, dropped_train=0, dropped_test=0)


def held_out_mask(size: int, share: float, purpose: str = "test rows") -> NDArray[np.bool_]:
    return _ranks(size, 0, purpose) < round(size * share)


def _ranks(size: int, seed: int, purpose: str) -> NDArray[np.int64]:
    # RandomState's streams are frozen, so no NumPy release moves a split.
    return np.random.RandomState(stream_seed(seed, purpose) % 2**32).permutation(size)
