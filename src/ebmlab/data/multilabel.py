"""Hold multilabel data that is ready for training, whatever its source."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.files.preprocessing import Preprocessing
from ebmlab.randomness import stream_seed


@dataclass(frozen=True, eq=False)
class MultilabelData:
    """Hold the training and test rows of a multilabel data set.

    Attributes:
        name: The name that records and reports show.
        x_train, x_test: Finite float32 features, shaped `(rows, features)`.
        y_train, y_test: Float32 labels of 0 and 1, shaped `(rows, labels)`.
        label_names: The name of each label.
        dropped_train, dropped_test: How many rows were left out because they have no label.
        digest: A hash of the arrays as they were loaded.
        preprocessing: How the file's columns became these features.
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
        """Return the data for tuning, in which a fixed share of the training rows replaces the test rows."""
        held = held_out_mask(len(self.x_train), share, "validation rows")
        if held.all() or not held.any():
            raise InputError(f"{self.name} has too few training rows to hold some out for validation.")
        return replace(self._split(self.x_train, self.y_train, held), name=f"{self.name} (validation)")

    def folds(self, count: int, seed: int) -> Iterator["MultilabelData"]:
        """Pool the training and test rows, and yield `count` splits in which each row is tested once."""
        x = np.concatenate([self.x_train, self.x_test])
        y = np.concatenate([self.y_train, self.y_test])
        fold_of_row = _permutation(len(x), seed, "folds") % count
        return (self._split(x, y, fold_of_row == fold) for fold in range(count))

    def _split(self, x: NDArray, y: NDArray, held: NDArray[np.bool_]) -> "MultilabelData":
        parts = replace(self, x_train=x[~held], y_train=y[~held], x_test=x[held], y_test=y[held])
        return replace(parts, dropped_train=0, dropped_test=0)


def held_out_mask(size: int, share: float, purpose: str) -> NDArray[np.bool_]:
    """Mark `share` of `size` rows, which are the same for every seed."""
    return _permutation(size, 0, purpose) < round(size * share)


def _permutation(size: int, seed: int, purpose: str) -> NDArray[np.int64]:
    # RandomState's streams are frozen, so no NumPy release moves a split.
    return np.random.RandomState(stream_seed(seed, purpose) % 2**32).permutation(size)
