"""NumPy archives, sized from their headers before any array is read, and never unpickled."""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from ebmlab.data.formats.table import MAX_VALUES, Labels, Table, check_file, check_shape, label_count
from ebmlab.errors import InputError


def read_npz(path: Path, labels: Labels) -> Table:
    x, y = read_arrays(path, ("X", "Y")).values()
    if x.ndim != 2 or y.ndim != 2 or len(x) != len(y):
        raise InputError(f"{path}: X and Y must be matrices with equal rows, not {x.shape} and {y.shape}.")
    if labels is not None and label_count(labels) != y.shape[1]:
        raise InputError(f"{path} holds its {y.shape[1]} labels in Y, but labels is {labels!r}. Omit it.")
    check_shape(path, len(x), x.shape[1] + y.shape[1])
    names = [f"{key}[:, {column}]" for key, array in (("X", x), ("Y", y)) for column in range(array.shape[1])]
    return Table(path, np.hstack([x, y], dtype=np.float64), names, range(x.shape[1], len(names)))


def read_arrays(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """The named numeric arrays, in the order asked for. Upper and lower case are the same."""
    check_file(path)
    try:
        with ZipFile(path) as archive:
            members = _members(path, archive.namelist(), required, optional)
            size = sum(_size(path, archive, member) for member in members.values())
            if size > MAX_VALUES:
                raise InputError(f"{path} declares {size:,} values, past the limit of {MAX_VALUES:,}.")
            arrays = {}
            for key, member in members.items():
                with archive.open(member) as file:
                    arrays[key] = npy.read_array(file, allow_pickle=False)
            return arrays
    except InputError:
        raise
    except (BadZipFile, zlib.error, ValueError, EOFError, OSError, RuntimeError, OverflowError) as error:
        raise InputError(f"{path} is not a readable npz file: {error}.") from None


def _members(
    path: Path, names: list[str], required: Sequence[str], optional: Sequence[str]
) -> dict[str, str]:
    members = {}
    for key in (*required, *optional):
        found = [name for name in names if name.lower() == f"{key.lower()}.npy"]
        if len(found) > 1 or (not found and key in required):
            held = ", ".join(name.removesuffix(".npy") for name in names[:12]) or "nothing"
            raise InputError(f"{path} must hold one array called {key}, but holds {held}.")
        if found:
            members[key] = found[0]
    return members


def _size(path: Path, archive: ZipFile, member: str) -> int:
    with archive.open(member) as file:
        version = npy.read_magic(file)
        shape, _, dtype = (npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0)(
            file
        )
    if dtype.kind not in "biuf":
        raise InputError(
            f"{path}: {member.removesuffix('.npy')} must be a dense array of numbers, not {dtype}."
        )
    return math.prod(max(length, 1) for length in shape)
