"""Two columns of numbers, from CSV or npy."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap
from numpy.typing import NDArray

from ebmlab.data.formats.delimited import read_columns
from ebmlab.data.formats.limits import check_file
from ebmlab.errors import InputError

MOST_POINTS = 1_000_000


def read_points(path: Path, columns: Sequence[str] | None = None, decimal: str | None = None) -> NDArray:
    """An `(n, 2)` array of finite numbers."""
    check_file(path)
    if path.suffix.lower() == ".npy":
        if columns or decimal:
            raise InputError(f"columns and decimal are for CSV files, but {path} is npy.")
        points, places = _mapped(path), None
    elif path.suffix.lower() in (".csv", ".tsv", ".txt"):
        points, places = read_columns(path, 2, columns, decimal)
    else:
        raise InputError(f"{path} must be a .csv, .tsv, .txt or .npy file.")
    if len(points) > MOST_POINTS:
        raise InputError(f"{path} has {len(points):,} points, past the limit of {MOST_POINTS:,}.")
    if len(unsound := np.flatnonzero(~np.isfinite(points).all(1))):
        place = f"line {places[unsound[0]]}" if places else f"row {unsound[0] + 1}"
        raise InputError(f"{path}, {place}: a coordinate is missing or not finite.")
    return np.array(points, np.float64)


def _mapped(path: Path) -> NDArray:
    try:
        points = open_memmap(path, mode="r")
    except (ValueError, OSError) as error:
        raise InputError(f"{path} is not an npy file of numbers: {error}") from None
    if points.dtype.kind not in "iuf" or points.shape[1:] != (2,):
        raise InputError(f"{path} must hold numbers shaped (n, 2), not {points.dtype} {points.shape}.")
    return points
