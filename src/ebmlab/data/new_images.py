"""Read new images for a trained model."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ebmlab.data.image_folders import ImageSearch
from ebmlab.data.image_stacks import Stack
from ebmlab.data.images import check_size
from ebmlab.data.pixels import PixelReader, Source, joined
from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.npz import npy_array, npz_arrays, npz_headers


def read_new_images(source: Any, reader: PixelReader, channels: int) -> tuple[list[str], torch.Tensor]:
    """Read images at the size and with the channels that a trained model takes.

    Args:
        source: An image file, a folder, an npz or npy file, a list of those, or an array.
        reader: A reader with the model's size, background and pixel ranges.
        channels: The model's number of channels, 1 or 3.

    Returns:
        A name for each image, and the images as uint8 shaped `(n, channels, height, width)`.
    """
    if isinstance(source, str | PathLike):
        source = [source]
    if isinstance(source, list | tuple) and all(isinstance(item, str | PathLike) for item in source):
        if not source:
            raise InputError("the list of images is empty")
        paths = [Path(item).expanduser() for item in source]
        reader = replace(reader, path=paths[0])
        sources = [found for path in paths for found in _sources(path)]
    else:
        array = source.numpy(force=True) if isinstance(source, torch.Tensor) else np.asarray(source)
        sources = [Stack.of_array("images", array)]
    parts = reader.read(sources)
    names = [name for item, part in zip(sources, parts, strict=True) for name in _names(item, len(part))]
    images = joined(parts)
    if images.shape[3] > channels:
        # Pillow converts all the images at once, as one tall picture.
        grey = Image.fromarray(images.reshape(-1, *images.shape[2:])).convert("L")
        images = np.asarray(grey).reshape(*images.shape[:3], 1)
    return names, torch.tensor(images).permute(0, 3, 1, 2).expand(-1, channels, -1, -1).contiguous()


def _names(source: Source, count: int) -> list[str]:
    """Name the `count` images of one file or array."""
    if isinstance(source, Path) and count == 1:
        return [str(source)]
    name = source.name if isinstance(source, Stack) else str(source)
    return [f"{name}[{i}]" for i in range(count)]


def _sources(path: Path) -> Sequence[Source]:
    """Return the image files or the arrays of images that a path stands for."""
    if not path.exists():
        raise MissingDataError(f"{path} does not exist")
    if path.is_dir():
        with ImageSearch(path) as search:
            return search.images(path)
    if path.suffix.lower() == ".npy":
        array = npy_array(path)
        check_size(str(path), array.nbytes)
        return [Stack.of_array(path.name, np.array(array))]
    if path.suffix.lower() != ".npz":
        return [path]
    headers = npz_headers(path)
    keys = [key for key, header in headers.items() if len(header.shape) > 2]
    if not keys:
        raise InputError(f"{path} holds no array of images, shaped (n, height, width) with any channels")
    check_size(str(path), sum(headers[key].nbytes for key in keys))
    return list(map(Stack.of_array, keys, npz_arrays(path, keys)))
