"""Read NumPy's npz and npy files, without unpickling anything."""

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from ebmlab.errors import InputError
from ebmlab.files.limits import MAX_VALUES, check_file

MAX_FORTRAN_BYTES = 2**30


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
                shape, _, dtype = _read_header(file)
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


def npz_slices(path: Path, key: str, rows: int) -> Iterator[NDArray]:
    """Read a numeric array of an npz file `rows` rows at a time."""
    with _opened(path) as archive, archive.open(f"{key}.npy") as file:
        shape, is_fortran, dtype = _read_header(file)
        if not is_fortran:
            yield from _read_slices(file, shape, dtype, rows)
            return
    # In Fortran order, each row is spread over the whole array.
    if Header(shape, dtype).nbytes > MAX_FORTRAN_BYTES:
        raise InputError(
            f"{path}: {key} is in Fortran order, and too large to read at once. "
            "Save it as an npy file, or after np.ascontiguousarray."
        )
    (array,) = npz_arrays(path, [key])
    yield from array_slices(array, rows)


def npy_slices(path: Path, rows: int) -> Iterator[NDArray]:
    """Read the numeric array of an npy file `rows` rows at a time. Check it with `npy_array` first."""
    with path.open("rb") as file:
        shape, is_fortran, dtype = _read_header(file)
        if is_fortran:
            yield from array_slices(npy_array(path), rows)
        else:
            # Pages that are read through a memory map would all count as this process's memory.
            yield from _read_slices(file, shape, dtype, rows)


def array_slices(array: NDArray, rows: int) -> Iterator[NDArray]:
    return (array[start : start + rows] for start in range(0, len(array), rows))


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read an array's shape, whether it is in Fortran order, and its dtype."""
    if npy.read_magic(file) == (1, 0):
        return npy.read_array_header_1_0(file)
    return npy.read_array_header_2_0(file)


def _read_slices(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, rows: int) -> Iterator[NDArray]:
    for start in range(0, shape[0], rows):
        slice_shape = (min(rows, shape[0] - start), *shape[1:])
        content = file.read(math.prod(slice_shape) * dtype.itemsize)
        yield np.frombuffer(content, dtype).reshape(slice_shape)


@contextmanager
def _opened(path: Path) -> Iterator[ZipFile]:
    """Open an npz file, and turn any failure to read it into an `InputError`."""
    try:
        with ZipFile(path) as archive:
            yield archive
    except (BadZipFile, zlib.error, ValueError, EOFError, OSError, RuntimeError, OverflowError) as error:
        raise InputError(f"{path} is not a readable npz file of plain arrays: {error}.") from None
