"""NumPy arrays: reading them from an npz or npy file, and digests of values and of files."""

import hashlib
import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike, NDArray

from ebmlab.errors import InputError


def digest(*arrays: ArrayLike) -> str:
    """A fingerprint of a data set's values, whatever file they came from."""
    hasher = hashlib.sha256()
    for array in map(np.ascontiguousarray, arrays):
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(array.reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()[:16]


def file_digest(path: Path) -> str:
    """Its SHA-256. A file is read again only once it has changed."""
    status = path.stat()
    return _content_digest(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=2**20)
def _content_digest(path: Path, *_: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
