"""NumPy arrays: reading them from an npz file, and the digest of their values."""

import hashlib

import numpy as np
from numpy.typing import ArrayLike


def digest(*arrays: ArrayLike) -> str:
    hasher = hashlib.sha256()
    for array in map(np.ascontiguousarray, arrays):
        hasher.update(f"{array.dtype}{array.shape}".encode())
        hasher.update(array.reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()[:16]
