"""Images in an npz file, in whichever layout and range they were saved."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ebmlab.data.labelled import check_size
from ebmlab.errors import InputError

# For each split, the names that its array may have, in any case.
NAMES = {
    "train": ("x_train", "train_images", "train", "images", "x", "arr_0"),
    "validation": ("x_validation", "x_valid", "x_val", "val_images", "validation"),
    "test": ("x_test", "test_images", "test"),
}
CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
RANGES = ((0, 1), (-1, 1), (0, 255))


def read_image_arrays(path: Path) -> dict[str, NDArray[np.uint8]]:
    """Each split that the file has, as `(n, height, width, channels)`. Other arrays are not read."""
    try:
        with zipfile.ZipFile(path) as archive, np.load(path) as file:
            keys = _keys(path, file.files)
            check_size(str(path), sum(archive.getinfo(f"{key}.npy").file_size for key in keys.values()))
            arrays = {split: file[key] for split, key in keys.items()}
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is neither a folder nor an npz file of plain arrays: {error}") from error
    names = {split: f"{path}: {key}" for split, key in keys.items()}
    return {split: _as_bytes(names[split], _channels_last(names[split], x)) for split, x in arrays.items()}


def _keys(path: Path, held: list[str]) -> dict[str, str]:
    found = {split: [key for key in held if key.lower() in names] for split, names in NAMES.items()}
    if len(held) == 1:
        return {"train": held[0]}
    if not found["train"] or any(len(keys) > 1 for keys in found.values()):
        raise InputError(
            f"{path} must hold one array called images, or x_train with an optional x_validation and "
            f"x_test, but holds {', '.join(held[:12]) or 'nothing'}"
        )
    return {split: keys[0] for split, keys in found.items() if keys}


def _channels_last(name: str, array: NDArray) -> NDArray:
    if array.ndim == 3:
        return array[..., None]
    for axis in (3, 1):
        if array.ndim == 4 and array.shape[axis] in CHANNELS:
            return np.moveaxis(array, axis, 3)
    raise InputError(
        f"{name} has shape {array.shape}; it needs (n, height, width), with 1, 3 or 4 channels first or last"
    )


def _as_bytes(name: str, array: NDArray) -> NDArray[np.uint8]:
    if array.dtype.kind not in "biuf" or not array.size:
        raise InputError(f"{name} must hold numbers, but has shape {array.shape} and type {array.dtype}")
    if array.dtype == np.uint8:
        return array
    least, most = float(array.min()), float(array.max())
    if array.dtype.name == "uint16" and most > 255:
        return (array >> 8).astype(np.uint8)
    for low, high in RANGES:
        if low <= least and most <= high:
            values = array.astype(np.float32)
            values -= low
            values *= 255 / (high - low)
            return values.round(out=values).astype(np.uint8)
    raise InputError(f"{name} runs from {least:g} to {most:g}: save pixels in [0, 255], [0, 1] or [-1, 1]")
