"""Checkpoints: tensors and primitives only, written atomically.

The format is our own, not Lightning's, so that it does not change with Lightning's releases.
"""

import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from ebmlab.atomic import replacing
from ebmlab.errors import InputError
from ebmlab.records import FORMAT


class DamagedError(InputError):
    """A file is not as it was written."""


def save(path: Path, content: dict[str, Any], keep_previous: bool = False) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        try:
            torch.save({"format": FORMAT, **content}, file)
        except RuntimeError as error:  # torch hides a full disk behind its failure to end the archive
            raise error.__context__ or error from None
        if keep_previous and path.exists():
            path.replace(_previous(path))


def load(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but never reads them
            if archive.testzip():
                raise ValueError("a checksum is wrong")
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(f"{path} holds more than tensors and primitives, so it is not loaded") from None
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # a damaged file is reported in many types
        cause = str(error).partition("\n")[0]
        raise DamagedError(f"{path} is damaged ({cause})") from None
    if (found := content.pop("format")) > FORMAT:
        raise InputError(f"{path} has format {found}, which needs a newer ebmlab")
    return content


def recover(path: Path) -> dict[str, Any] | None:
    """The last good content saved at `path`, if any. A damaged file is set aside."""
    for candidate in filter(Path.exists, (path, _previous(path))):
        try:
            return load(candidate)
        except DamagedError as error:
            warnings.warn(f"{error}, so the run goes on from its last good state", stacklevel=1)
            candidate.replace(candidate.with_suffix(".damaged"))
    return None


def _previous(path: Path) -> Path:
    return path.with_suffix(".previous.pt")
