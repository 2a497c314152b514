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
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def size(self) -> int:
        return math.prod(max(length, 1) for length in self.shape)


def npz_headers(path: Path) -> dict[str, Header]:
    """What each array declares, so that a file can be refused before anything is allocated."""
    headers = {}
    with _opened(path) as archive:
        for member in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(member) as file:
                old = npy.read_magic(file) == (1, 0)
                shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
            headers[member.removesuffix(".npy")] = Header(shape, dtype)
    return headers


def npz_arrays(path: Path, keys: Iterable[str]) -> list[NDArray]:
    with _opened(path) as archive:
        return [npy.read_array(archive.open(f"{key}.npy"), allow_pickle=False) for key in keys]


def read_arrays(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """The named numeric arrays of an npz file, in the order asked for. Upper and lower case are the same."""
    check_file(path)
    headers, stored = npz_headers(path), {}
    for key in (*required, *optional):
        found = [name for name in headers if name.lower() == key.lower()]
        if len(found) > 1 or (not found and key in required):
            held = ", ".join(list(headers)[:12]) or "nothing"
            raise InputError(f"{path} must hold one array called {key}, but holds {held}.")
        if found:
            stored[key] = found[0]
            if (dtype := headers[found[0]].dtype).kind not in "biuf":
                raise InputError(f"{path}: {found[0]} must be a dense array of numbers, not {dtype}.")
    if (size := sum(headers[name].size for name in stored.values())) > MAX_VALUES:
        raise InputError(f"{path} declares {size:,} values, past the limit of {MAX_VALUES:,}.")
    return dict(zip(stored, npz_arrays(path, stored.values()), strict=True))


def npy_array(path: Path) -> NDArray:
    """Mapped, so that nothing is allocated yet."""
    try:
        return npy.open_memmap(path, mode="r")
    except (ValueError, OSError) as error:
        raise InputError(f"{path} is not an npy file of numbers: {error}") from None


@contextmanager
def _opened(path: Path) -> Iterator[ZipFile]:
    try:
        with ZipFile(path) as archive:
            yield archive
    except (BadZipFile, zlib.error, ValueError, EOFError, OSError, RuntimeError, OverflowError) as error:
        raise InputError(f"{path} is not a readable npz file of plain arrays: {error}.") from None
