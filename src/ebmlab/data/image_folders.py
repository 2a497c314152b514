"""Finding and opening the image files in a folder, as people really keep them."""

import mimetypes
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ebmlab.errors import InputError

_NOT_PICTURES = {"BUFR", "GRIB", "HDF5", "MPEG"}  # Pillow recognises these, but cannot decode them


def subfolders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.is_dir() and not _hidden(Path(entry.name)))


def list_images(folder: Path) -> list[Path]:
    """The image files at any depth, in order. Hidden files, and those with other suffixes, are skipped."""
    formats = Image.registered_extensions()
    suffixes = {suffix for suffix, form in formats.items() if form in Image.OPEN.keys() - _NOT_PICTURES}
    # rglob follows no links, but a folder's own subfolders are often just that.
    entries = [*folder.iterdir(), *(entry for child in subfolders(folder) for entry in child.rglob("*"))]
    files = sorted(file for file in entries if not (_hidden(file.relative_to(folder)) or file.is_dir()))
    others = (file for file in files if file.suffix.lower() not in suffixes)
    if lost := [file for file in others if (mimetypes.guess_type(file.name)[0] or "").startswith("image/")]:
        message = f"{len(lost)} images, such as {lost[0]}, are skipped: convert them to PNG or JPEG"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return [file for file in files if file.suffix.lower() in suffixes]


@contextmanager
def opened(file: Path) -> Iterator[Image.Image]:
    """Pillow decodes late, so a failure anywhere in the block is put down to the file."""
    try:
        with Image.open(file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} cannot be read as an image: {error}") from error


def upright(image: Image.Image) -> Image.Image:
    """Turned as its EXIF tag says, with 8 bits a channel."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip these to white
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no fixed range; save it with 8 or 16 bits")
    return image


def _hidden(path: Path) -> bool:
    return any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in path.parts)
