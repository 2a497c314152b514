"""Hold multilabel data that is ready for training, whatever its source."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from ebmlab.data.splits import Hashes, SplitBy, folds_by_content, split_by_content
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
        row_hashes: For data from a file, a uint64 hash of each row's raw features, under "train" and "test".
        split_by: How further splits are drawn: by each row's "content", or by its "position".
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
    row_hashes: Mapping[str, Hashes] = field(default_factory=dict, kw_only=True)
    split_by: SplitBy = field(default="position", kw_only=True)

    def for_validation(self, share: float = 0.2) -> "MultilabelData":
        """Return the data for tuning, in which a fixed share of the training rows replaces the test rows."""
        hashes = self.row_hashes.get("train")
        if self.split_by == "content":
            held = mask_by_content(self.name, self.row_hashes["train"], share, "validation")
        else:
            held = mask_by_position(len(self.x_train), share, "validation")
        if held.all() or not held.any():
            raise InputError(f"{self.name} has too few training rows to hold some out for validation.")
        return replace(
            self._split(self.x_train, self.y_train, hashes, held), name=f"{self.name} (validation)"
        )

    def folds(self, count: int, seed: int) -> Iterator["MultilabelData"]:
        """Pool the training and test rows, and yield `count` splits in which each row is tested once."""
        x = np.concatenate([self.x_train, self.x_test])
        y = np.concatenate([self.y_train, self.y_test])
        hashes = None
        if self.row_hashes:
            hashes = np.concatenate([self.row_hashes["train"], self.row_hashes["test"]])
        if self.split_by == "content" and hashes is not None:
            fold_of_row = folds_by_content(self.name, hashes, count, seed)
        else:
            fold_of_row = _permutation(len(x), seed, "folds") % count
        return (self._split(x, y, hashes, fold_of_row == fold) for fold in range(count))

    def _split(
        self, x: NDArray, y: NDArray, hashes: Hashes | None, held: NDArray[np.bool_]
    ) -> "MultilabelData":
        return replace(
            self,
            x_train=x[~held],
            y_train=y[~held],
            x_test=x[held],
            y_test=y[held],
            dropped_train=0,
            dropped_test=0,
            row_hashes={} if hashes is None else {"train": hashes[~held], "test": hashes[held]},
        )


def mask_by_content(name: str, hashes: Hashes, share: float, split: str) -> NDArray[np.bool_]:
    """Mark about `share` of the rows for the "test" or "validation" split, each by its own hash."""
    held = np.zeros(len(hashes), bool)
    held[split_by_content(name, hashes, {split: share}, f"{split} rows")[split]] = True
    return held


def mask_by_position(size: int, share: float, split: str) -> NDArray[np.bool_]:
    """Mark exactly `share` of the rows for the "test" or "validation" split, by a fixed shuffle."""
    return _permutation(size, 0, f"{split} rows") < round(size * share)


def _permutation(size: int, seed: int, purpose: str) -> NDArray[np.int64]:
    # RandomState's streams are frozen, so no NumPy release changes the split.
    return np.random.RandomState(stream_seed(seed, purpose) % 2**32).permutation(size)
