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
from ebmlab.data.images import check_size
from ebmlab.data.pixels import PixelReader, Source, Stack, joined
from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.npz import npy_array, npz_arrays, npz_headers


def read_new_images(source: Any, reader: PixelReader, channels: int) -> tuple[list[str], torch.Tensor]:
    """Images for a trained model, as uint8 `(n, channels, height, width)`, and the name of each.

    `source` is an image file, a folder, an npz or npy file, a list of those, or an array.
    """
    several = isinstance(source, list | tuple) and all(isinstance(item, str | PathLike) for item in source)
    if several or isinstance(source, str | PathLike):
        paths = [Path(item).expanduser() for item in (source if several else [source])]
        if not paths:
            raise InputError("the list of images is empty")
        reader, sources = (
            replace(reader, path=paths[0]),
            [found for path in paths for found in _sources(path)],
        )
    else:
        array = source.numpy(force=True) if isinstance(source, torch.Tensor) else np.asarray(source)
        sources = [Stack.of_array("images", array)]
    names: list[str] = []
    parts = reader.read(sources)
    for item, part in zip(sources, parts, strict=True):
        name = item.name if isinstance(item, Stack) else str(item)
        names += (
            [name]
            if isinstance(item, Path) and len(part) == 1
            else [f"{name}[{i}]" for i in range(len(part))]
        )
    images = joined(parts)
    if images.shape[3] > channels:
        grey = Image.fromarray(images.reshape(-1, *images.shape[2:])).convert("L")
        images = np.asarray(grey).reshape(*images.shape[:3], 1)
    return names, torch.tensor(images).permute(0, 3, 1, 2).expand(-1, channels, -1, -1).contiguous()


def _sources(path: Path) -> Sequence[Source]:
    if not path.exists():
        raise MissingDataError(f"{path} does not exist")
    if path.is_dir():
        with ImageSearch(path) as search:
            return search.images(path)
    if path.suffix.lower() == ".npy":
        check_size(str(path), (array := npy_array(path)).nbytes)
        return [Stack.of_array(path.name, np.array(array))]
    if path.suffix.lower() != ".npz":
        return [path]
    headers = npz_headers(path)
    if not (keys := [key for key, header in headers.items() if len(header.shape) > 2]):
        raise InputError(f"{path} holds no array of images, shaped (n, height, width) with any channels")
    check_size(str(path), sum(headers[key].size * headers[key].dtype.itemsize for key in keys))
    return list(map(Stack.of_array, keys, npz_arrays(path, keys)))
