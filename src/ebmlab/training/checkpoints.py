"""Write checkpoint files atomically, verify them when they are read, and never run code from them."""

import pickle
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from ebmlab.errors import InputError
from ebmlab.files.atomic import replacing
from ebmlab.store.records import FORMAT

State = dict[str, Any]  # tensors and primitives, which load with weights_only=True

# What NumPy's numbers and arrays are pickled with. None of these can run other code.
_SAFE_GLOBALS: list[Any] = [
    list,
    np.ndarray,
    np.dtype,
    np.zeros(1).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *(getattr(np.dtypes, name) for name in np.dtypes.__all__),
]


class DamagedError(InputError):
    """A file is not as it was written."""


class UnsafeContentError(InputError):
    """A file holds Python objects, which cannot be loaded without running code."""


class RestoreError(InputError):
    """A model or a checkpoint does not give back all that training had learnt."""


def save(path: Path, content: State, keep_previous: bool = False) -> None:
    """Write `content` atomically. With `keep_previous`, the file that it replaces stays as a fallback."""
    with replacing(path) as draft, draft.open("wb") as file:
        try:
            torch.save(content | {"format": FORMAT}, file)
        except RuntimeError as error:  # torch hides a full disk behind its failure to end the archive.
            raise error.__context__ or error from None
        if keep_previous and path.exists():
            path.replace(path.with_suffix(".previous.pt"))


def safe_load(source: Path | IO[bytes], map_location: str | Callable[..., Any] = "cpu") -> Any:
    """Load tensors, primitives and NumPy values. Anything else raises `pickle.UnpicklingError`."""
    # On leaving, torch would also forget the names that the user had allowed themselves.
    added = [name for name in _SAFE_GLOBALS if name not in torch.serialization.get_safe_globals()]
    with torch.serialization.safe_globals(added):
        return torch.load(source, map_location=map_location, weights_only=True)


def load(path: Path) -> State:
    """Read a file that `save` wrote, after checking that it is whole."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but never reads them.
            if archive.testzip():
                raise ValueError("a checksum is wrong")
        content = safe_load(path)
    except pickle.UnpicklingError:
        message = f"{path} holds more than tensors and primitives, so it is not loaded"
        raise UnsafeContentError(message) from None
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # A damaged file can raise errors of many types.
        cause = str(error).partition("\n")[0]
        raise DamagedError(f"{path} is damaged ({cause})") from None
    if (found := content.pop("format", FORMAT)) > FORMAT:
        raise InputError(f"{path} has format {found}, which needs a newer ebmlab")
    return content


def recover(path: Path) -> State | None:
    """Return the last good content that was saved at `path`, and leave it there. Set damaged files aside."""
    for candidate in filter(Path.exists, (path, path.with_suffix(".previous.pt"))):
        try:
            content = load(candidate)
        except DamagedError as error:
            warnings.warn(f"{error}, so the run resumes from its last good state", stacklevel=1)
            candidate.replace(candidate.with_suffix(".damaged"))
            continue
        candidate.replace(path)
        return content
    return None
