"""Check an estimator's X by scikit-learn's rules, and let a DataFrame have categorical columns."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array, validate_data

from ebmlab.errors import InputError
from ebmlab.files.tables.columns import FEW_CATEGORIES
from ebmlab.files.tables.table import ParsedTable

Categories = dict[int, list[Any]]  # the values of each categorical column, by its position
RandomState = int | np.random.RandomState | None


def find_categories(X: Any) -> Categories:
    """Return the values of each column of a DataFrame that holds text or has the dtype `category`."""
    if not isinstance(X, pd.DataFrame):
        return {}
    categories = {}
    for position, (name, column) in enumerate(X.items()):
        if column.dtype.kind in "mM":
            raise InputError(f"column {name!r} holds dates or durations. Convert it to numbers, or drop it.")
        is_declared = isinstance(column.dtype, pd.CategoricalDtype)
        present = column.dropna()
        # Text has the kind "U" if Arrow stores it.
        has_text = column.dtype.kind in "OU" and any(isinstance(value, str) for value in present)
        if not (is_declared or has_text):
            continue
        values = sorted(present.unique(), key=str)
        if not is_declared and len(values) > max(FEW_CATEGORIES, len(column) / 2):
            raise InputError(
                f"column {name!r} has {len(values):,} different texts, like an identifier. Drop it, "
                'convert it to numbers, or mark it with astype("category").'
            )
        if values:
            categories[position] = values
    return categories


def read_table(
    estimator: BaseEstimator, X: Any, categories: Categories, fitting: bool, unknown: float = np.nan
) -> ParsedTable:
    """Check X, and return it as a table. A category that is not among `categories` gets the code `unknown`.

    While `fitting`, this records the number and the names of the columns on the estimator. Afterwards it
    compares them.
    """
    checks: dict[str, Any] = {
        "dtype": np.float64,
        "ensure_all_finite": "allow-nan",
        "ensure_min_samples": 2 if fitting else 1,
    }
    if categories or isinstance(X, pd.DataFrame):
        validate_data(estimator, X, reset=fitting, skip_check_array=True)
        values = check_array(_as_numbers(pd.DataFrame(X), categories, unknown), estimator=estimator, **checks)
    else:
        values = validate_data(estimator, X, reset=fitting, **checks)
    names = getattr(estimator, "feature_names_in_", [f"X[:, {i}]" for i in range(values.shape[1])])
    texts = {position: list(map(str, found)) for position, found in categories.items()}
    return ParsedTable(Path("X"), values, list(names), labels=(), categories=texts)


def seed_of(random_state: RandomState) -> int:
    """Return an integer as it is, and otherwise draw a seed."""
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


def _as_numbers(frame: pd.DataFrame, categories: Categories, unknown: float) -> np.ndarray:
    """Return a frame's cells as numbers, with a category's index in its place, and NaN for missing values."""
    values = np.empty(frame.shape)
    for position, (name, column) in enumerate(frame.items()):
        if position in categories:
            codes = pd.Index(categories[position], dtype=object).get_indexer(column.astype(object))
            values[:, position] = np.select([column.isna(), codes < 0], [np.nan, unknown], codes)
            continue
        try:
            values[:, position] = column.to_numpy(np.float64, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise InputError(f"column {name!r} must hold numbers: {error}") from None
    return values
