"""Split, impute and scale parsed tables, as both the Mulan sets and a user's file need."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ebmlab.data.multilabel import MultilabelData, mask_by_content, mask_by_position
from ebmlab.data.scaling import sparse_aware_scales
from ebmlab.data.splits import Hashes, SplitBy, hash_rows
from ebmlab.errors import InputError
from ebmlab.files.arrays import digest
from ebmlab.files.preprocessing import Preprocessing, rescale
from ebmlab.files.tables.table import ParsedTable

TEST_SHARE = 0.2


class _Examples(NamedTuple):
    """Hold unscaled features, their labels, and a hash of each row's features."""

    x: NDArray[np.float64]
    y: NDArray[np.int64]
    hashes: Hashes

    def select(self, rows: NDArray[np.bool_]) -> "_Examples":
        return _Examples(self.x[rows], self.y[rows], self.hashes[rows])


def prepare(
    name: str,
    tables: Sequence[ParsedTable],
    *,
    drop_unlabelled: bool,
    standardise: bool,
    standardise_sparse: bool = True,
    test_share: float = TEST_SHARE,
    split_by: SplitBy = "position",
) -> MultilabelData:
    """Turn tables into data for training. Missing values and scales come from the training rows alone.

    `tables` holds a training and a test table, or one table of which `test_share` is held out.
    The other arguments are those of `MultilabelFile`.
    """
    parts = [
        _Examples(table.feature_array(reference=tables[0]), table.label_array(), _hashes(table))
        for table in tables
    ]
    if len(parts) == 1:
        parts = _hold_out(name, parts[0], test_share, split_by)
    train, dropped_train = _kept_rows(name, "training", parts[0], drop_unlabelled)
    test, dropped_test = _kept_rows(name, "test", parts[1], drop_unlabelled)

    preprocessing = _fit_preprocessing(tables[0], train.x, standardise, standardise_sparse)
    x_train, x_test = rescale(train.x, preprocessing), rescale(test.x, preprocessing)
    y_train, y_test = train.y.astype(np.float32), test.y.astype(np.float32)
    if not (np.isfinite(x_train).all() and np.isfinite(x_test).all()):
        raise InputError(f"{name} has features too large for float32. Rescale them.")
    return MultilabelData(
        name=name,
        x_train=x_train,
        y_train=y_train,
        x_test=x_test,
        y_test=y_test,
        label_names=tables[0].label_names,
        dropped_train=dropped_train,
        dropped_test=dropped_test,
        digest=digest(x_train, y_train, x_test, y_test),
        preprocessing=preprocessing,
        row_hashes={"train": train.hashes, "test": test.hashes},
        split_by=split_by,
    )


def _hashes(table: ParsedTable) -> Hashes:
    """Hash the features of each row as the file has them, before categories become indicators."""
    features = table.features
    categories = {
        i: table.categories[column] for i, column in enumerate(features) if column in table.categories
    }
    # Adding a row with a feature 0 shifts a LIBSVM file's columns, so the hash uses the features' numbers.
    numbered = re.fullmatch(r"feature (\d{1,9})", table.names[features[0]])
    return hash_rows(table.values[:, features], categories, first_column=int(numbered[1]) if numbered else 0)


def _hold_out(name: str, examples: _Examples, test_share: float, split_by: SplitBy) -> list[_Examples]:
    """Split one table into training and test examples."""
    if split_by == "content":
        held = mask_by_content(name, examples.hashes, test_share, "test")
    else:
        held = mask_by_position(len(examples.x), test_share, "test")
    if held.all() or not held.any():
        empty = "training" if held.all() else "test"
        raise InputError(f"{name} leaves no {empty} rows: test_share is {test_share}.")
    return [examples.select(~held), examples.select(held)]


def _kept_rows(name: str, role: str, examples: _Examples, drop_unlabelled: bool) -> tuple[_Examples, int]:
    """Return the examples to use, and the number that were dropped for having no label."""
    if not drop_unlabelled:
        return examples, 0
    labelled = examples.y.sum(axis=1) > 0
    if not labelled.any():
        raise InputError(f"{name} leaves no {role} rows: none of them has a label.")
    return examples.select(labelled), int((~labelled).sum())


def _fit_preprocessing(
    table: ParsedTable, train: NDArray[np.float64], standardise: bool, standardise_sparse: bool
) -> Preprocessing:
    """Estimate each column's fill value, shift and scale. Empty columns of `train` are set to zero."""
    from sklearn.preprocessing import StandardScaler  # slow to import

    # A feature that no training row has carries no information, so it gets an infinite scale.
    empty = np.isnan(train).all(axis=0)
    train[:, empty] = 0
    with np.errstate(all="ignore"):
        scaler = StandardScaler().fit(train)
        scale = scaler.scale_ if standardise_sparse else sparse_aware_scales(train, scaler.scale_)
    shift = scaler.mean_
    if not standardise:
        shift = np.zeros_like(shift)
        scale = np.ones_like(scale)
    nominal = [column for column in table.features if column in table.categories]
    preprocessing = Preprocessing(
        features=[table.names[column] for column in table.features],
        categories={table.names[column]: list(table.categories[column]) for column in nominal},
        fill=scaler.mean_.tolist(),
        shift=shift.tolist(),
        scale=np.where(empty, np.inf, scale).tolist(),
        labels=list(table.label_names),
    )
    if table.percentages:
        preprocessing["percentages"] = table.percentage_names
    return preprocessing
