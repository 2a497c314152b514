"""Loading our C code, which is optional and is called through ctypes."""

import ctypes
from functools import cache
from importlib.util import find_spec


@cache
def load_compiled(module: str) -> ctypes.CDLL | None:
    """The shared library, or None if the install had no compiler."""
    spec = find_spec(module)
    return ctypes.CDLL(spec.origin) if spec else None
