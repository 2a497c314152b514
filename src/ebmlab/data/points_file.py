"""Read a user's points from a CSV or npy file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ebmlab.data.points import BOX, COORDINATES, MAX_POINTS, Extent, PointSet
from ebmlab.data.splits import Hashes, SplitBy, check_split_by, hash_rows, split_by_content
from ebmlab.errors import InputError
from ebmlab.files.limits import check_file
from ebmlab.files.npz import npy_array
from ebmlab.files.tables.delimited import read_columns

MIN_POINTS = 20
MIN_POINTS_IN_SPLIT = 2


@dataclass(frozen=True)
class PointsFile:
    """Load your own points on the plane from a CSV or npy file.

    A fifth of the points are held out for validation and a fifth for testing, whatever the run's seed.

    Args:
        path: A .csv, .tsv or .txt file, or a .npy file of an `(n, 2)` array. It needs 20 points or more.
        columns: The names of two CSV columns, if the file has more.
        box: The rectangle (left, right, bottom, top) on which the density is defined. By default, it is
            the points' range, extended by a sixth on each side.
        decimal: "." or ",", for a CSV file whose numbers do not show which it uses.
        split_by: With "content", a hash of each point decides whether it is held out, so it stays
            on its side as the data changes, and the shares are approximate. With "position", the shares are
            exact, but any change to the data can move any point.

    Example:
        >>> np.save("points.npy", np.random.default_rng(0).random((100, 2)))
        >>> data = PointsFile("points.npy", box=(0, 1, 0, 1)).load(".")
        >>> len(data.train) + len(data.validation) + len(data.test), data.extent
        (100, (0.0, 1.0, 0.0, 1.0))
    """

    kind: ClassVar = "points"
    provenance: ClassVar = ("path", "columns", "decimal")

    path: Path
    columns: tuple[str, str] | None = None
    box: Extent | None = None
    decimal: str | None = None
    split_by: SplitBy = "content"

    def __post_init__(self) -> None:
        check_split_by(self.split_by)

    def load(self, data_dir: Path) -> PointSet:
        """Read, scale and split the points.

        Args:
            data_dir: Unused, because `path` says where the file is.

        Returns:
            Float32 tensors `train`, `validation` and `test`, shaped `(n, 2)`. They are scaled so that the
            box, which is kept as `extent`, becomes [-4, 4]².

        Raises:
            InputError: The file is missing, broken or ambiguous, or has too few or too many points.
        """
        path = Path(self.path).expanduser()
        points, names, percentages = read_points(path, self.columns, self.decimal)
        if len(points) < MIN_POINTS:
            raise InputError(f"{path} has {len(points)} points, and at least {MIN_POINTS} are needed.")
        low, high = self._corners(path, points)
        scaled = BOX[0] + (BOX[1] - BOX[0]) * (points - low) / (high - low)
        hashes = hash_rows(points)
        rows = self._split(path, hashes)
        return PointSet(
            path.name,
            train=torch.from_numpy(scaled[rows["train"]]).float(),
            validation=torch.from_numpy(scaled[rows["validation"]]).float(),
            test=torch.from_numpy(scaled[rows["test"]]).float(),
            extent=(float(low[0]), float(high[0]), float(low[1]), float(high[1])),
            names=names,
            percentages=percentages,
            row_hashes={split: hashes[own] for split, own in rows.items()},
        )

    def _split(self, path: Path, hashes: Hashes) -> dict[str, NDArray]:
        """Return the indices of each split's points, shuffled."""
        if self.split_by == "content":
            shares = {"validation": 0.2, "test": 0.2}
            return split_by_content(
                str(path), hashes, shares, "points", minimum=MIN_POINTS_IN_SPLIT, unit="points"
            )
        order = np.random.default_rng(0).permutation(len(hashes))
        fifth = len(order) // 5
        return {
            "train": order[: -2 * fifth],
            "validation": order[-2 * fifth : -fifth],
            "test": order[-fifth:],
        }

    def _corners(self, path: Path, points: NDArray) -> tuple[NDArray, NDArray]:
        """Return the lower left and the upper right corner of the box."""
        least, most = points.min(0), points.max(0)
        if (least == most).any():
            raise InputError(f"{path}: one coordinate is the same for all points, so they have no density.")
        if self.box is None:
            margin = (most - least) / 6
            return least - margin, most + margin
        low, high = np.reshape(self.box, (2, 2)).T
        if (least < low).any() or (most > high).any():
            reach = f"[{least[0]:g}, {most[0]:g}, {least[1]:g}, {most[1]:g}]"
            raise InputError(f"box (left, right, bottom, top) must hold the points of {path}: {reach}.")
        return low, high


class FilePoints(NamedTuple):
    """Hold unscaled `(n, 2)` points, their columns' names, and the names of those with percent signs."""

    values: NDArray[np.float64]
    names: Sequence[str]
    percentages: Sequence[str]


def read_points(path: Path, columns: Sequence[str] | None = None, decimal: str | None = None) -> FilePoints:
    """Read a file's points, and check that they are finite."""
    check_file(path)
    if path.suffix.lower() == ".npy":
        if columns or decimal:
            raise InputError(f"columns and decimal are for CSV files, but {path} is npy.")
        points = npy_array(path)
        table = None
        if points.dtype.kind not in "iuf" or points.shape[1:] != (2,):
            raise InputError(f"{path} must hold numbers shaped (n, 2), not {points.dtype} {points.shape}.")
    elif path.suffix.lower() in (".csv", ".tsv", ".txt"):
        table = read_columns(path, 2, columns, decimal)
        points = table.values
    else:
        raise InputError(f"{path} must be a .csv, .tsv, .txt or .npy file.")
    if len(points) > MAX_POINTS:
        raise InputError(f"{path} has {len(points):,} points, past the limit of {MAX_POINTS:,}.")
    bad_rows = np.flatnonzero(~np.isfinite(points).all(1))
    if len(bad_rows):
        place = f"line {table.lines[bad_rows[0]]}" if table else f"row {bad_rows[0] + 1}"
        raise InputError(f"{path}, {place}: a coordinate is missing or not finite.")
    if table:
        return FilePoints(points, table.names, table.percentage_names)
    return FilePoints(np.array(points, np.float64), COORDINATES, percentages=())
