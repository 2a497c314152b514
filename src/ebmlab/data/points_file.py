"""Read a user's points from a CSV or npy file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from ebmlab.data.points import BOX, COORDINATES, MAX_POINTS, Extent, PointSet
from ebmlab.errors import InputError
from ebmlab.files.limits import check_file
from ebmlab.files.npz import npy_array
from ebmlab.files.tables.delimited import read_columns

MIN_POINTS = 20


def read_points(
    path: Path, columns: Sequence[str] | None = None, decimal: str | None = None
) -> tuple[NDArray, list[str]]:
    """An `(n, 2)` array of finite numbers, and the names of its columns."""
    check_file(path)
    if path.suffix.lower() == ".npy":
        if columns or decimal:
            raise InputError(f"columns and decimal are for CSV files, but {path} is npy.")
        points, names, places = npy_array(path), list(COORDINATES), None
        if points.dtype.kind not in "iuf" or points.shape[1:] != (2,):
            raise InputError(f"{path} must hold numbers shaped (n, 2), not {points.dtype} {points.shape}.")
    elif path.suffix.lower() in (".csv", ".tsv", ".txt"):
        points, names, places = read_columns(path, 2, columns, decimal)
    else:
        raise InputError(f"{path} must be a .csv, .tsv, .txt or .npy file.")
    if len(points) > MAX_POINTS:
        raise InputError(f"{path} has {len(points):,} points, past the limit of {MAX_POINTS:,}.")
    if len(unsound := np.flatnonzero(~np.isfinite(points).all(1))):
        place = f"line {places[unsound[0]]}" if places else f"row {unsound[0] + 1}"
        raise InputError(f"{path}, {place}: a coordinate is missing or not finite.")
    return np.array(points, np.float64), names


@dataclass(frozen=True)
class PointsFile:
    """A CSV or npy file of points, split at random into 60% for training and 20% each to validate and test.

    Args:
        columns: The names of two CSV columns, if the file has more.
        box: The declared (left, right, bottom, top). By default, the points' range and a sixth more each way.
        decimal: "." or ",", for a CSV file whose numbers do not show which it uses.
    """

    kind: ClassVar = "points"
    provenance: ClassVar = ("path", "columns", "decimal")

    path: Path
    columns: tuple[str, str] | None = None
    box: Extent | None = None
    decimal: str | None = None

    def load(self, data_dir: Path) -> PointSet:
        path = Path(self.path).expanduser()
        points, names = read_points(path, self.columns, self.decimal)
        if len(points) < MIN_POINTS:
            raise InputError(f"{path} has {len(points)} points, and at least {MIN_POINTS} are needed.")
        low, high = self._corners(path, points)
        scaled = BOX[0] + (BOX[1] - BOX[0]) * (points - low) / (high - low)
        shuffled = torch.from_numpy(np.random.default_rng(0).permutation(scaled)).float()
        held_out = len(points) // 5
        train, validation, test = shuffled.split([len(points) - 2 * held_out, held_out, held_out])
        left, bottom, right, top = map(float, (*low, *high))
        return PointSet(path.name, train, validation, test, (left, right, bottom, top), names=names)

    def _corners(self, path: Path, points: NDArray) -> tuple[NDArray, NDArray]:
        least, most = points.min(0), points.max(0)
        if (least == most).any():
            raise InputError(f"{path}: one coordinate is the same for all points, so they have no density.")
        if self.box is None:
            return least - (most - least) / 6, most + (most - least) / 6
        low, high = np.reshape(self.box, (2, 2)).T
        if (least < low).any() or (most > high).any():
            reach = f"[{least[0]:g}, {most[0]:g}, {least[1]:g}, {most[1]:g}]"
            raise InputError(f"box (left, right, bottom, top) must hold the points of {path}: {reach}.")
        return low, high
