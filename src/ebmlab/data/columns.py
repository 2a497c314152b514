"""Hash, split and scale a table of numeric and categorical columns, whose missing values stay missing."""

import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ebmlab.data.scaling import sparse_aware_scales
from ebmlab.data.splits import Hashes, hash_rows, split_by_content
from ebmlab.errors import InputError
from ebmlab.files.preprocessing import Preprocessing
from ebmlab.files.tables.table import ParsedTable

TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1
TUNING_SHARE = 0.2
# Training squares a standardised value in float32. A density's tails make such a value an outlier anyway.
MAX_STANDARD_VALUE = 1e12
WINSORISED_SHARE = 0.025  # at each end
# Features that this many rows share are a common case, such as one category, and not copies of an example.
COMMON_ROWS = 10


class Examples(NamedTuple):
    """Hold features `(rows, features)`, their targets `(rows,)`, and each row's hash."""

    x: NDArray
    y: NDArray[np.float64]
    hashes: Hashes

    @classmethod
    def of(cls, table: ParsedTable, y: NDArray[np.float64], reference: ParsedTable | None = None) -> Self:
        """Take a table's unscaled features. A test table gets the training table as its `reference`."""
        return cls(table.feature_array(reference), y, hash_table(table, y))

    def select(self, rows: NDArray) -> "Examples":
        """Return the rows with these indices, or those that a mask marks."""
        return Examples(self.x[rows], self.y[rows], self.hashes[rows])

    def joined(self, others: "Examples") -> "Examples":
        """Return these rows, followed by the others."""
        return Examples(*(np.concatenate(pair) for pair in zip(self, others, strict=True)))


def check_test_settings(test_path: str | None, test_share: float | None) -> None:
    """Refuse settings of a user's file that contradict each other or cannot hold rows out."""
    if test_share is not None and test_path is not None:
        raise InputError("Set test_path or test_share, not both.")
    if test_share is not None and not 0 < test_share < 1:
        raise InputError(f"test_share is {test_share}, but must lie between 0 and 1.")


def table_paths(path: str, test_path: str | None) -> list[Path]:
    """Return the path of a user's table, and that of its test rows if they are in another file."""
    paths = [Path(each).expanduser() for each in (path, test_path) if each is not None]
    if len(paths) == 2 and paths[0].resolve() == paths[1].resolve():
        raise InputError(f"path and test_path are both {path}. Omit test_path to hold rows out.")
    return paths


def hash_table(table: ParsedTable, target: NDArray[np.float64] | None = None) -> Hashes:
    """Hash each row's features, which decides its split and so keeps copies of an example together.

    Rows with common features get a hash each, which also depends on the target. Otherwise a table with only
    a few different rows of features would have whole categories held out, and never trained on.
    """
    features = table.features
    categories = {
        i: table.categories[column] for i, column in enumerate(features) if column in table.categories
    }
    hashes = hash_rows(table.values[:, features], categories)
    _, group, group_sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    is_common = group_sizes[group] >= COMMON_ROWS
    common = hashes[is_common]
    if target is not None:
        common += hash_rows(target[is_common, None], first_column=len(features))
    hashes[is_common] = common + hash_rows(_earlier_equals(common)[:, None], first_column=len(features) + 1)
    return hashes


def hold_out(
    name: str, hashes: Hashes, share: float, purpose: str
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the rows to keep and about `share` of them to hold out, each in a random order."""
    if len(np.unique(hashes)) < 2:
        raise InputError(f"{name} has too few different rows to hold some out for {purpose}. Add more.")
    rows = split_by_content(name, hashes, {"test": share}, f"table {purpose}")
    return rows["train"], rows["test"]


def fit_columns(table: ParsedTable, x: NDArray[np.float64]) -> Preprocessing:
    """Describe a table's columns, and estimate how to standardise them.

    Missing values stay NaN, for the network to see. A column that is constant or empty in training says
    nothing, so it gets an infinite scale, which makes any new value zero.

    Args:
        table: The table, for its names and categories.
        x: The training rows of `table.feature_array()`.
    """
    shift, deviations = np.transpose([centre_and_spread(column) for column in x.T])
    with np.errstate(over="ignore"):
        scale = np.where(deviations > 0, sparse_aware_scales(x, deviations), np.inf)
    preprocessing = describe_columns(table)
    preprocessing.update({"fill": [math.nan] * x.shape[1], "shift": shift.tolist(), "scale": scale.tolist()})
    return preprocessing


def describe_columns(table: ParsedTable) -> Preprocessing:
    """Return the names of a table's features, their categories, and which of them are percentages."""
    nominal = [column for column in table.features if column in table.categories]
    names = Counter(table.names[column] for column in table.features)
    if repeated := [table.names[column] for column in nominal if names[table.names[column]] > 1]:
        raise InputError(f"{table.path} has several columns called {repeated[0]!r}. Rename them.")
    preprocessing = Preprocessing(
        features=[table.names[column] for column in table.features],
        categories={table.names[column]: list(table.categories[column]) for column in nominal},
    )
    if table.percentages:
        preprocessing["percentages"] = table.percentage_names
    return preprocessing


def centre_and_spread(values: NDArray[np.float64]) -> tuple[float, float]:
    """Return a column's mean and standard deviation, after pulling in the most extreme 2.5% at each end.

    So a few wild values do not squeeze the others together. Missing values are ignored, and a constant
    column has a spread of exactly 0.
    """
    values = np.sort(values[~np.isnan(values)])
    if not len(values):
        return 0.0, 0.0
    if values[0] == values[-1]:
        return float(values[0]), 0.0
    extremes = math.ceil(WINSORISED_SHARE * len(values))
    if values[extremes] < values[-1 - extremes]:
        values = values.clip(values[extremes], values[-1 - extremes])
    size = np.abs(values).max()  # Dividing by it keeps the squares within float64.
    return float(size * np.mean(values / size)), float(size * np.std(values / size))


def _earlier_equals(hashes: Hashes) -> NDArray[np.intp]:
    """Count, for each hash, how many earlier ones equal it."""
    order = np.argsort(hashes, kind="stable")
    counts = np.empty_like(order)
    counts[order] = np.arange(len(order)) - np.searchsorted(hashes[order], hashes[order])
    return counts
