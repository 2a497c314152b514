"""Checkpoints: tensors and primitives only, written atomically.

The format is our own, not Lightning's, so that it does not change with Lightning's releases.
"""

from pathlib import Path
from typing import Any

import torch

from ebmlab.atomic import replacing
from ebmlab.errors import InputError
from ebmlab.records.stored import FORMAT


def save(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save({"format": FORMAT, **content}, file)


def load(path: Path) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch.load reports a damaged file in many types
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} is damaged ({cause}). Delete it to train that part again.") from None
    if (found := content.pop("format")) > FORMAT:
        raise InputError(f"{path} has format {found}, which needs a newer ebmlab")
    return content
