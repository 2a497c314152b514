"""Remember which rows a model was trained on, so that a run which starts from it is not scored on them.

A data set is a dataclass. It keeps a split such as "test" in a field `test`, or in `x_test` and `y_test`.
Data from files also has `row_hashes`, which were taken before any scaling. Other rows are hashed here.
"""

from dataclasses import is_dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.data.splits import Hashes, hash_image, hash_rows
from ebmlab.errors import InputError

Dataset = TypeVar("Dataset")
MIN_ROWS = 2  # that a held-out split must keep


def hashes_of(dataset: Any, split: str) -> Hashes | None:
    """Hash each row of a split. Return None if the data does not keep such a split in the usual way."""
    if split in getattr(dataset, "row_hashes", {}):
        return dataset.row_hashes[split]
    fields = _fields_of(dataset, split)
    if not fields:
        return None
    inputs = next(iter(fields.values()))
    if isinstance(inputs, tuple):
        inputs = inputs[0]
    if isinstance(inputs, Tensor):
        inputs = inputs.numpy(force=True)
    if not isinstance(inputs, np.ndarray) or inputs.dtype.kind not in "biuf":
        return None
    if inputs.ndim == 4 and inputs.dtype == np.uint8:
        has_channels_last = inputs.shape[3] in (1, 3)
        images = inputs if has_channels_last else inputs.transpose(0, 2, 3, 1)
        return np.array([hash_image(image) for image in images], np.uint64)
    return hash_rows(inputs.reshape(len(inputs), -1))


def without_trained_rows(dataset: Dataset, trained: Hashes) -> tuple[Dataset, list[str]]:
    """Remove the held-out rows whose hashes are among `trained`.

    Returns:
        The remaining data, and a note for each split that has lost rows.

    Raises:
        InputError: A split has too few rows left.
    """
    notes: list[str] = []
    if not len(trained):
        return dataset, notes
    for split in ("test", "validation"):
        hashes = hashes_of(dataset, split)
        if hashes is None:
            continue
        kept = ~np.isin(hashes, trained)
        if kept.all():
            continue
        counts = f"{len(kept) - kept.sum():,} of the {len(kept):,} held-out rows"
        if split == "validation":
            counts = counts.replace("held-out", "validation")
        if kept.sum() < MIN_ROWS:
            raise InputError(
                f"init_from was trained on {counts}, which leaves too few to score on. Add new rows, or "
                "train the earlier run with the same split, such as evaluation.split=validation."
            )
        dataset = _keep_rows(dataset, split, kept)
        notes.append(f"{counts} were left out, because init_from was trained on them.")
    return dataset, notes


def to_stored(*hashes: Hashes) -> Tensor:
    """Join arrays of hashes into the tensor that model.pt keeps, which takes 8 bytes a row."""
    return torch.from_numpy(np.unique(np.concatenate(hashes)).view(np.int64))


def from_stored(hashes: Tensor) -> Hashes:
    """Invert `to_stored`."""
    return hashes.numpy(force=True).view(np.uint64)


def _fields_of(dataset: Any, split: str) -> dict[str, Any]:
    """Return the fields that hold a split, with its inputs first."""
    if not is_dataclass(dataset):
        return {}
    fields = {name: getattr(dataset, name, None) for name in (split, f"x_{split}", f"y_{split}")}
    return {name: value for name, value in fields.items() if value is not None}


def _keep_rows(dataset: Any, split: str, kept: NDArray[np.bool_]) -> Any:
    changes: dict[str, Any] = {}
    for name, value in _fields_of(dataset, split).items():
        changes[name] = tuple(part[kept] for part in value) if isinstance(value, tuple) else value[kept]
    if split in getattr(dataset, "row_hashes", {}):
        changes["row_hashes"] = {**dataset.row_hashes, split: dataset.row_hashes[split][kept]}
    return replace(dataset, **changes)
