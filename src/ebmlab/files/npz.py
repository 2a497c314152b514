"""Read NumPy's npz and npy files, without unpickling anything."""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.files.limits import MAX_VALUES, check_file


class Header(NamedTuple):
    """Hold what an array declares about itself, before any of its values are read."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        """Count the values. An empty axis counts as 1, so that it cannot hide a huge one."""
        return math.prod(max(length, 1) for length in self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def npz_headers(path: Path) -> dict[str, Header]:
    """Read each array's shape and dtype, so that a file can be refused before anything is allocated."""
    headers = {}
    with _opened(path) as archive:
        for member in archive.namelist():
            if not member.endswith(".npy"):
                continue
            with archive.open(member) as file:
                if npy.read_magic(file) == (1, 0):
                    shape, _, dtype = npy.read_array_header_1_0(file)
                else:
                    shape, _, dtype = npy.read_array_header_2_0(file)
            headers[member.removesuffix(".npy")] = Header(shape, dtype)
    return headers


def npz_arrays(path: Path, keys: Iterable[str]) -> list[NDArray]:
    """Read the arrays with exactly these names. Check their sizes with `npz_headers` first."""
    with _opened(path) as archive:
        return [npy.read_array(archive.open(f"{key}.npy"), allow_pickle=False) for key in keys]


def read_arrays(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Read the named numeric arrays of an npz file, within the limits for tables. Case is ignored."""
    check_file(path)
    headers = npz_headers(path)
    stored_names = {}
    for key in (*required, *optional):
        found = [name for name in headers if name.lower() == key.lower()]
        if not found and key in optional:
            continue
        if len(found) != 1:
            contents = ", ".join(list(headers)[:12]) or "nothing"
            raise InputError(f"{path} must hold one array called {key}, but holds {contents}.")
        dtype = headers[found[0]].dtype
        if dtype.kind not in "biuf":
            raise InputError(f"{path}: {found[0]} must be a dense array of numbers, not {dtype}.")
        stored_names[key] = found[0]
    size = sum(headers[name].size for name in stored_names.values())
    if size > MAX_VALUES:
        raise InputError(f"{path} declares {size:,} values, past the limit of {MAX_VALUES:,}.")
    return dict(zip(stored_names, npz_arrays(path, stored_names.values()), strict=True))


def npy_array(path: Path) -> NDArray:
    """Memory-map an npy file, so that its size can be checked before anything is allocated."""
    try:
        return npy.open_memmap(path, mode="r")
    except (ValueError, OSError) as error:
        raise InputError(f"{path} is not an npy file of numbers: {error}") from None


@contextmanager
def _opened(path: Path) -> Iterator[ZipFile]:
    """Open an npz file, and turn any failure to read it into an `InputError`."""
    try:
        with ZipFile(path) as archive:
            yield archive
    except (BadZipFile, zlib.error, ValueError, EOFError, OSError, RuntimeError, OverflowError) as error:
        raise InputError(f"{path} is not a readable npz file of plain arrays: {error}.") from None
