"""What a trained model must remember of its data, so that it takes and gives values as the user has them."""

from typing import TypedDict

import numpy as np
from numpy.typing import NDArray


class Preprocessing(TypedDict, total=False):
    """Plain values, kept in model.pt. A data set's `preprocessing` has the keys that apply to it."""

    features: list[str]  # the columns of a file, before any become indicators
    categories: dict[str, list[str]]  # of the nominal ones
    fill: list[float]  # this and the next two are for each column that the network gets
    shift: list[float]
    scale: list[float]  # infinite where the column was empty in training
    labels: list[str]
    classes: list[str]
    pixel_ranges: dict[str, list[float]]  # black and white, for each type of number that the images had
    action_low: list[float]
    action_high: list[float]
    target: str


def rescale(x: NDArray[np.float64], preprocessing: Preprocessing) -> NDArray[np.float32]:
    """Fill in and scale the columns. It overwrites `x`."""
    if "fill" in preprocessing:
        np.copyto(x, preprocessing["fill"], where=np.isnan(x))
    with np.errstate(all="ignore"):
        x -= preprocessing["shift"]
        x /= preprocessing["scale"]
        x[:, np.isinf(preprocessing["scale"])] = 0
        return x.astype(np.float32)
