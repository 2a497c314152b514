"""Hash arrays and files, so that a run can tell whether its inputs have changed."""

import hashlib
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ebmlab.files.watching import note_input


def digest(*arrays: ArrayLike) -> str:
    """Hash the dtypes, shapes and values of arrays, whatever file they came from."""
    hasher = hashlib.sha256()
    for array in map(np.ascontiguousarray, arrays):
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(array.reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()[:16]


def file_digest(path: Path) -> str:
    """Return a file's SHA-256. The file is read again only if it has changed."""
    note_input(path)
    status = path.stat()
    return _content_digest(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=2**20)
def _content_digest(path: Path, *status: int) -> str:
    """Hash a file. `status` only serves as part of the cache's key."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
