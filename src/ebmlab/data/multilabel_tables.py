"""Split, impute and scale parsed tables."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ebmlab.data.multilabel import MultilabelData, held_out_mask
from ebmlab.data.scaling import sparse_aware_scales
from ebmlab.errors import InputError
from ebmlab.files.arrays import digest
from ebmlab.files.preprocessing import Preprocessing, rescale
from ebmlab.files.tables.table import ParsedTable

TEST_SHARE = 0.2


def prepare(
    name: str,
    tables: Sequence[ParsedTable],
    drop_unlabelled: bool,
    standardise: bool,
    test_share: float = TEST_SHARE,
    standardise_sparse: bool = True,
) -> MultilabelData:
    """Split one table or take two, drop unlabelled rows, then impute and scale as the training rows say."""
    parts = [(table.feature_array(tables[0]), table.label_array()) for table in tables]
    if len(parts) == 1:
        x, y = parts[0]
        held_out = held_out_mask(len(x), test_share)
        parts = [(x[~held_out], y[~held_out]), (x[held_out], y[held_out])]
    kept = [(y.sum(axis=1) > 0) | (not drop_unlabelled) for _, y in parts]
    for role, rows in zip(("training", "test"), kept, strict=True):
        if not rows.any():
            cause = "none of them has a label" if len(rows) else f"test_share is {test_share}"
            raise InputError(f"{name} leaves no {role} rows: {cause}.")
    (x_train, y_train), (x_test, y_test) = (
        (x[rows], y[rows]) for (x, y), rows in zip(parts, kept, strict=True)
    )
    preprocessing = _preprocessing(tables[0], x_train, standardise, standardise_sparse)
    arrays = [
        rescale(x_train, preprocessing),
        y_train.astype("f4"),
        rescale(x_test, preprocessing),
        y_test.astype("f4"),
    ]
    if not all(np.isfinite(array).all() for array in arrays):
        raise InputError(f"{name} has features too large for float32. Rescale them.")
    names, dropped = tables[0].label_names, (int((~kept[0]).sum()), int((~kept[1]).sum()))
    return MultilabelData(
        name, arrays[0], arrays[1], arrays[2], arrays[3], names, *dropped, digest(*arrays), preprocessing
    )


def _preprocessing(
    table: ParsedTable, train: NDArray[np.float64], standardise: bool, standardise_sparse: bool
) -> Preprocessing:
    from sklearn.preprocessing import StandardScaler  # slow to import

    # A feature that no training row has carries no information.
    unseen = np.isnan(train).all(axis=0)
    train[:, unseen] = 0
    with np.errstate(all="ignore"):
        scaler = StandardScaler().fit(train)
        if not standardise_sparse:
            scaler.scale_ = sparse_aware_scales(train, scaler.scale_)
    shift, scale = (scaler.mean_, scaler.scale_) if standardise else (np.zeros(train.shape[1]), 1.0)
    nominal = [column for column in table.features if column in table.categories]
    return Preprocessing(
        features=[table.names[column] for column in table.features],
        categories={table.names[column]: list(table.categories[column]) for column in nominal},
        fill=scaler.mean_.tolist(),
        shift=shift.tolist(),
        scale=np.where(unseen, np.inf, scale).tolist(),
        labels=list(table.label_names),
    )
