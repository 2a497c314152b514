"""Query NVIDIA's driver, which answers even where PyTorch cannot use it. This imports no torch."""

import ctypes
from pathlib import Path

# These constants are from cuda.h.
_COMPUTE_MODE = 20
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76
_EXCLUSIVE_PROCESS = 3

Version = tuple[int, int]  # the major and the minor number


def has_gpu_driver() -> bool:
    """Return whether a driver is installed. Asking torch takes seconds, which most machines can be spared."""
    return _library() is not None or Path("/dev/kfd").exists()  # That is AMD's, which torch also calls cuda.


def cuda_version() -> Version | None:
    """Return the newest CUDA that the driver supports, or None if there is no driver or it sees no card."""
    number = _ask("cuDriverGetVersion")
    return None if number is None else (number // 1000, number % 1000 // 10)


def compute_capability(index: int) -> Version | None:
    """Return a card's compute capability, or None if the driver does not tell it."""
    major = _attribute(index, _CAPABILITY_MAJOR)
    minor = _attribute(index, _CAPABILITY_MINOR)
    return None if major is None or minor is None else (major, minor)


def is_exclusive(index: int) -> bool:
    """Return whether a card is in Exclusive_Process mode, in which it takes one process at a time."""
    return _attribute(index, _COMPUTE_MODE) == _EXCLUSIVE_PROCESS


def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _attribute(index: int, attribute: int) -> int | None:
    handle = _ask("cuDeviceGet", index)
    return None if handle is None else _ask("cuDeviceGetAttribute", attribute, handle)


def _ask(name: str, *arguments: int) -> int | None:
    """Call a function that writes an integer to its first argument. Return that, or None on any error."""
    library = _library()
    if library is None or not hasattr(library, name) or library.cuInit(0) != 0:
        return None
    answer = ctypes.c_int()
    status = getattr(library, name)(ctypes.byref(answer), *arguments)
    return answer.value if status == 0 else None
