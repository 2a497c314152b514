"""Turn a table's cells into the numbers that its energy takes, and turn samples back into cells.

Here a row has one entry for each column, and a category is an index into its column's list.
"""

import math
from dataclasses import replace
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from ebmlab.data.columns import MAX_STANDARD_VALUE, centre_and_spread, describe_columns
from ebmlab.files.preprocessing import Preprocessing, rescale
from ebmlab.files.tables.table import ParsedTable

Array = NDArray[np.float64]

# This comes first in each column's categories, and stands for all that the training table does not have.
OTHER = "(any other category)"
MAX_DECIMALS = 8
MAX_LEVELS = 256  # A column with more different values than this is not treated as discrete.
COMMON_SHARE = 0.05  # A value that this many rows have, such as a zero, attracts the samples near it.
COMMON_REACH = 0.04  # in standard deviations


class NumberForm(TypedDict):
    """Describe how a numeric column's values look, so that samples can look the same.

    Attributes:
        low, high: The range of the training values.
        decimals: How many decimals they have, or None if they have many.
        levels: The values that repeat. A sample within `reach` of the nearest one takes its value.
        reach: That distance, which is infinite for a discrete column.
    """

    low: float
    high: float
    decimals: int | None
    levels: list[float]
    reach: float


class TableCoding(Preprocessing, total=False):
    """Add what a model of whole rows must remember to the usual preprocessing.

    Attributes:
        other_category: The category that stands for any unknown one.
        forms: For each column, the form of its numbers, or None if it has none.
    """

    other_category: str
    forms: list[NumberForm | None]


def with_other_category(table: ParsedTable, reference: ParsedTable | None = None) -> ParsedTable:
    """Put `OTHER` before each nominal feature's categories, and in place of those that `reference` lacks."""
    reference = reference or table
    known = {reference.names[column]: set(words) for column, words in reference.categories.items()}
    values = table.values.copy()
    categories = dict(table.categories)
    for column in categories.keys() & set(table.features):
        seen = known.get(table.names[column], set())
        categories[column] = [OTHER, *(word if word in seen else OTHER for word in categories[column])]
        values[:, column] += 1
    return replace(table, values=values, categories=categories)


def category_counts(columns: Preprocessing) -> list[int]:
    """Return each column's number of categories, or 0 if it is numeric."""
    return [len(columns["categories"].get(name, ())) for name in columns["features"]]


def from_indicators(x: Array, columns: Preprocessing) -> Array:
    """Replace each block of indicator columns, as the table readers give them, with the category's index."""
    cells = np.empty((len(x), len(columns["features"])))
    start = 0
    for column, count in enumerate(category_counts(columns)):
        # A number takes one column. So do two categories, whose indicator is the index itself.
        width = count if count > 2 else 1
        block = x[:, start : start + width]
        cells[:, column] = block @ np.arange(count) if count > 2 else block[:, 0]
        start += width
    return cells


def fit_coding(table: ParsedTable, cells: Array) -> TableCoding:
    """Estimate how to standardise the numeric columns, from the training rows `cells` of `table`."""
    coding = TableCoding(**describe_columns(table))
    coding.update({"labels": list(table.label_names), "other_category": OTHER})
    coding.update({"shift": [], "scale": [], "forms": []})
    for count, column in zip(category_counts(coding), cells.T, strict=True):
        values = column[~np.isnan(column)]
        shift, scale, form = 0.0, 1.0, None
        if not len(values):
            scale = math.inf
        elif not count:
            shift, spread = centre_and_spread(values)
            # In a constant column, any other value is unusual, so it must not be scaled away.
            scale = spread or min(abs(shift), 1.0) or 1.0
            form = _form_of(values, scale)
        coding["shift"].append(shift)
        coding["scale"].append(scale)
        coding["forms"].append(form)
    return coding


def encode(cells: Array, coding: TableCoding) -> NDArray[np.float32]:
    """Standardise the numbers of some rows. A column that was empty in training becomes missing."""
    x = rescale(cells.copy(), coding).clip(-MAX_STANDARD_VALUE, MAX_STANDARD_VALUE)
    x[:, np.isinf(coding["scale"])] = np.nan
    return x


def decode(x: Array, coding: TableCoding) -> Array:
    """Invert `encode` for samples, and give their numbers the form that the training rows had."""
    with np.errstate(over="ignore"):
        cells = x * np.where(np.isinf(coding["scale"]), np.nan, coding["scale"]) + coding["shift"]
    for column, form in enumerate(coding["forms"]):
        if form:
            cells[:, column] = _in_form(cells[:, column], form)
    return cells


def log_scales(coding: TableCoding) -> Array:
    """Return what each column's scale takes from a log density. An empty column takes nothing."""
    return np.nan_to_num(np.log(coding["scale"]), posinf=0)


def _form_of(values: Array, scale: float) -> NumberForm:
    distinct, counts = np.unique(values, return_counts=True)
    # If few values occur only once, new rows will seldom bring new ones.
    is_discrete = len(distinct) <= MAX_LEVELS and (counts == 1).sum() <= COMMON_SHARE * len(values)
    is_common = counts >= max(COMMON_SHARE * len(values), 2)
    with np.errstate(over="ignore"):
        exact = (n for n in range(MAX_DECIMALS + 1) if (distinct.round(n) == distinct).all())
        decimals = next(exact, None)
    return NumberForm(
        low=float(distinct[0]),
        high=float(distinct[-1]),
        decimals=decimals,
        levels=(distinct if is_discrete else distinct[is_common]).tolist(),
        reach=math.inf if is_discrete else COMMON_REACH * scale,
    )


def _in_form(values: Array, form: NumberForm) -> Array:
    values = values.clip(form["low"], form["high"])
    if form["levels"]:
        levels = np.array(form["levels"])
        nearest = levels[np.searchsorted(levels[:-1] / 2 + levels[1:] / 2, values)]
        values = np.where(np.abs(values - nearest) <= form["reach"], nearest, values)
    # Adding zero turns the -0.0 of a rounded negative number into 0.0.
    return values if form["decimals"] is None else values.round(form["decimals"]) + 0.0
