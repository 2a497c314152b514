"""Describe a data set's preprocessing, so that a trained model works in the user's own units."""

from typing import TypedDict

import numpy as np
from numpy.typing import NDArray


class Preprocessing(TypedDict, total=False):
    """Hold the plain values that model.pt keeps about the data. A data set has only the keys that apply.

    Attributes:
        features: The names of a table's feature columns, before any become indicator columns.
        categories: The categories of each nominal feature.
        percentages: The features that were written with a percent sign, if there were any.
        fill: For each column that the network gets, what replaces a missing value.
        shift: For each of those columns, what is subtracted.
        scale: For each of those columns, the divisor. It is infinite if no training row had a value.
        labels: The names of a multilabel data set's labels, or that of a regression's target.
        target_shift, target_scale: What standardises a regression's target.
        classes: The names of the classes of labelled images.
        pixel_ranges: For each dtype that the images had, the values of black and white.
        action_low, action_high: The bounds of a policy's actions, in the environment's units.
        target: The kind of target that a task of the bounds experiment has.
    """

    features: list[str]
    categories: dict[str, list[str]]
    percentages: list[str]
    fill: list[float]
    shift: list[float]
    scale: list[float]
    labels: list[str]
    target_shift: float
    target_scale: float
    classes: list[str]
    pixel_ranges: dict[str, list[float]]
    action_low: list[float]
    action_high: list[float]
    target: str


def rescale(x: NDArray[np.float64], preprocessing: Preprocessing) -> NDArray[np.float32]:
    """Fill in missing values and scale the columns of `x`, which is overwritten. The result is float32."""
    if "fill" in preprocessing:
        np.copyto(x, preprocessing["fill"], where=np.isnan(x))
    with np.errstate(all="ignore"):
        x -= preprocessing["shift"]
        x /= preprocessing["scale"]
        x[:, np.isinf(preprocessing["scale"])] = 0
        return x.astype(np.float32)
