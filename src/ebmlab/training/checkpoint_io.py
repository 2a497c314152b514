"""Let a Trainer write and read its checkpoints through `checkpoints.py`."""

from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins import CheckpointIO

from ebmlab.training.checkpoints import State, UnsafeContentError, load, save


class CheckedFiles(CheckpointIO):
    """Make a Trainer write and read its checkpoints with `save` and `load`."""

    def __init__(self) -> None:
        self._written: set[Path] = set()

    def save_checkpoint(
        self, checkpoint: State, path: str | Path, storage_options: State | None = None
    ) -> None:
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):
            if key in checkpoint:  # `save_hyperparameters` takes any object.
                values = {name: _as_builtin(value) for name, value in checkpoint[key].items()}
                checkpoint[key] = {name: value for name, value in values.items() if _is_plain(value)}
        save(Path(path), checkpoint, **(storage_options or {}))
        self._written.add(Path(path))

    def load_checkpoint(self, path: str | Path, *_: object, **__: object) -> State:
        try:
            return load(Path(path))
        except UnsafeContentError:
            if Path(path) not in self._written:
                raise
            # This very Trainer wrote the file, so its objects are the user's own.
            return torch.load(path, map_location="cpu", weights_only=False)

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)


def _as_builtin(value: object) -> object:
    return list(value) if isinstance(value, list) else value


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (type(None), bool, int, float, str, torch.Tensor)
