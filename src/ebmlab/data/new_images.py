"""Read new images for a trained model, a chunk at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ebmlab.data.image_folders import ImageSearch
from ebmlab.data.image_stacks import Range, SlicedArray
from ebmlab.data.images import check_size
from ebmlab.data.pixels import Piece, PixelReader, Source, joined
from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.npz import array_slices, npy_array, npy_slices, npz_headers, npz_slices
from ebmlab.files.preprocessing import Preprocessing

CHUNK_IMAGES = 256


class Chunk(NamedTuple):
    """Hold consecutive images, as uint8 shaped `(n, channels, height, width)`, with a name for each."""

    names: list[str]
    images: torch.Tensor


def read_in_chunks(source: Any, reader: PixelReader, channels: int) -> tuple[int, Iterator[Chunk]]:
    """Read any number of images, at the size and with the channels that a trained model takes.

    Args:
        source: An image file, a folder, an npz or npy file, a list of those, or an array.
        reader: A reader with the model's size, background and pixel ranges.
        channels: The model's number of channels, 1 or 3.

    Returns:
        The number of images, and an iterator over their chunks.

    Raises:
        InputError: An image cannot be read. All are checked before this function returns.
    """
    sources, path = image_sources(source)
    count, pieces = replace(reader, path=path or reader.path).read_in_pieces(sources)
    return count, (_chunk(group, channels) for group in _grouped(pieces))


def read_new_images(source: Any, reader: PixelReader, channels: int) -> torch.Tensor:
    """Read images as `read_in_chunks` does, but into one tensor, whose size is limited."""
    count, chunks = read_in_chunks(source, reader, channels)
    first = next(chunks).images
    check_size(f"a set of {count:,} images", count * first[0].numel())
    return torch.cat([first, *(chunk.images for chunk in chunks)])


def trained_ranges(preprocessing: Preprocessing) -> dict[str, Range]:
    """Return the pixel range of each dtype that a model was trained on, as `PixelReader` takes them."""
    return {dtype: (black, white) for dtype, (black, white) in preprocessing.get("pixel_ranges", {}).items()}


def image_sources(source: Any) -> tuple[list[Source], Path | None]:
    """Return the files and arrays that a user's input stands for, and its first path if it has one."""
    if isinstance(source, str | PathLike):
        source = [source]
    if isinstance(source, list | tuple) and all(isinstance(item, str | PathLike) for item in source):
        if not source:
            raise InputError("the list of images is empty")
        paths = [Path(item).expanduser() for item in source]
        return [found for path in paths for found in _sources_at(path)], paths[0]
    array = source.numpy(force=True) if isinstance(source, torch.Tensor) else np.asarray(source)
    return [SlicedArray("images", array.shape, array.dtype, partial(array_slices, array))], None


def _sources_at(path: Path) -> Sequence[Source]:
    if not path.exists():
        raise MissingDataError(f"{path} does not exist")
    if path.is_dir():
        with ImageSearch(path) as search:
            return search.images(path)
    if path.suffix.lower() == ".npy":
        array = npy_array(path)
        return [SlicedArray(path.name, array.shape, array.dtype, partial(npy_slices, path))]
    if path.suffix.lower() != ".npz":
        return [path]
    arrays = [
        SlicedArray(key, header.shape, header.dtype, partial(npz_slices, path, key))
        for key, header in npz_headers(path).items()
        if len(header.shape) > 2
    ]
    if not arrays:
        raise InputError(f"{path} holds no array of images, shaped (n, height, width) with any channels")
    return arrays


def _grouped(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Gather consecutive pieces until they have `CHUNK_IMAGES` images."""
    group = []
    count = 0
    for piece in pieces:
        group.append(piece)
        count += len(piece.images)
        if count >= CHUNK_IMAGES:
            yield group
            group = []
            count = 0
    if group:
        yield group


def _chunk(pieces: Sequence[Piece], channels: int) -> Chunk:
    images = joined([piece.images for piece in pieces])
    if images.shape[3] > channels:
        # Pillow converts all the images at once, as one tall picture.
        grey = Image.fromarray(images.reshape(-1, *images.shape[2:])).convert("L")
        images = np.asarray(grey).reshape(*images.shape[:3], 1)
    names = [name for piece in pieces for name in piece.names]
    return Chunk(names, torch.tensor(images).permute(0, 3, 1, 2).expand(-1, channels, -1, -1).contiguous())
