"""Multilabel data ready for training, and the option that reads it from a user's files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ebmlab.data.digest import digest
from ebmlab.data.formats import read_tables
from ebmlab.data.formats.table import Table
from ebmlab.errors import InputError
from ebmlab.randomness import stream_seed

TEST_SHARE = 0.2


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


@dataclass(frozen=True)
class MultilabelFile:
    """A user's file, with `test_path` or else a fixed `test_share` of its rows (0.2) as the test set.

    `labels`, `format`, `decimal`, `nominal` and `ignore` are those of `read_multilabel`.
    """

    kind: ClassVar[str] = "multilabel data"
    provenance: ClassVar[tuple[str, ...]] = ("path", "test_path")

    path: str
    labels: int | str | Sequence[str | int] | None = None
    test_path: str | None = None
    test_share: float | None = None
    drop_unlabelled: bool = False
    standardise: bool = True
    format: str | None = None
    decimal: str | None = None
    nominal: Sequence[str] = ()
    ignore: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.test_share is not None and self.test_path is not None:
            raise InputError("Set test_path or test_share, not both.")
        if self.test_share is not None and not 0 < self.test_share < 1:
            raise InputError(f"test_share is {self.test_share}, but must lie between 0 and 1.")

    def load(self, data_dir: Path) -> MultilabelData:
        paths = [Path(path).expanduser() for path in (self.path, self.test_path) if path is not None]
        if len({path.resolve() for path in paths}) < len(paths):
            raise InputError(f"path and test_path are both {self.path}. Omit test_path to hold rows out.")
        tables = read_tables(paths, self.labels, self.format, self.decimal, self.nominal, self.ignore)
        share = self.test_share or TEST_SHARE
        return prepare(paths[0].name, tables, self.drop_unlabelled, self.standardise, share)


def prepare(
    name: str,
    tables: Sequence[Table],
    drop_unlabelled: bool,
    standardise: bool,
    test_share: float = TEST_SHARE,
) -> MultilabelData:
    """Split one table or take two, drop unlabelled rows, then impute and scale as the training rows say."""
    parts = [(table.feature_array(tables[0]), table.label_array()) for table in tables]
    if len(parts) == 1:
        x, y = parts[0]
        held_out = _held_out(len(x), test_share)
        parts = [(x[~held_out], y[~held_out]), (x[held_out], y[held_out])]
    kept = [(y.sum(axis=1) > 0) | (not drop_unlabelled) for _, y in parts]
    for role, rows in zip(("training", "test"), kept, strict=True):
        if not rows.any():
            cause = "none of them has a label" if len(rows) else f"test_share is {test_share}"
            raise InputError(f"{name} leaves no {role} rows: {cause}.")
    (x_train, y_train), (x_test, y_test) = (
        (x[rows], y[rows]) for (x, y), rows in zip(parts, kept, strict=True)
    )
    with np.errstate(all="ignore"):
        _impute_and_scale(x_train, x_test, standardise)
        arrays = _single(x_train), _single(y_train), _single(x_test), _single(y_test)
    if not all(np.isfinite(array).all() for array in arrays):
        raise InputError(f"{name} has features too large for float32. Rescale them.")
    dropped = int((~kept[0]).sum()), int((~kept[1]).sum())
    return MultilabelData(name, *arrays, tables[0].label_names, *dropped, digest(*arrays))


def _single(array: np.ndarray) -> NDArray[np.float32]:
    return array.astype(np.float32)


def _held_out(size: int, share: float) -> NDArray[np.bool_]:
    # RandomState's streams are frozen, so no NumPy release moves the split.
    ranks = np.random.RandomState(stream_seed(0, "test rows") % 2**32).permutation(size)
    return ranks < round(size * share)


def _impute_and_scale(train: NDArray[np.float64], test: NDArray[np.float64], standardise: bool) -> None:
    from sklearn.preprocessing import StandardScaler  # slow to import

    # A feature that no training row has carries no information.
    unseen = np.isnan(train).all(axis=0)
    train[:, unseen] = test[:, unseen] = 0
    scaler = StandardScaler().fit(train)
    for x in (train, test):
        np.copyto(x, scaler.mean_, where=np.isnan(x))
        if standardise:
            x -= scaler.mean_
            x /= scaler.scale_
