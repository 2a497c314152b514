"""Decode image files and arrays into stacks of pixels, still in the scale that they were saved in."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence

from ebmlab.data.images import channels_last, check_size
from ebmlab.errors import InputError

Frames = Literal["first", "all"] | None
Range = tuple[float, float]  # the values of black and of white

EIGHT_BITS = (0, 255)
SIXTEEN_BITS = (0, 65535)
OVERSHOOT = 0.05  # the share of a range by which resampling or rounding may push floats past its ends
DEEP_COLOUR = "16-bit colour"
DEEP_COLOUR_MODE = re.compile(r"(RGB[AX]?|LA|CMYK);16[BLN]")
# In these formats, frames after the first are previews or layers, and not further images.
ONE_PICTURE_FORMATS = ("MPO", "PSD")
# A slice of an array has at most this many images, and this many bytes unless one image is larger.
SLICE_IMAGES = 256
SLICE_BYTES = 2**24


class Stack(NamedTuple):
    """Hold images of one size and dtype, as they were saved.

    Attributes:
        name: The name of the file or the array.
        kind: The dtype, with the range that an array appears to use. Stacks of one kind share a range.
        colours: The pixels, shaped `(n, height, width, 1 or 3)`.
        alpha: The opacity, shaped `(n, height, width, 1)`, or None if every pixel is opaque.
        first_row: If this is a slice of a larger array, the index there of its first image.
    """

    name: str
    kind: str
    colours: NDArray
    alpha: NDArray[np.uint8] | None
    first_row: int | None = None

    @classmethod
    def of(cls, name: str, kind: str, array: NDArray) -> "Stack":
        """Separate the colours of an `(n, height, width, channels)` array from any alpha channel."""
        if array.shape[3] in (1, 3):
            return cls(name, kind, array, None)
        alpha = array[..., -1:]
        bounds = usual_range(alpha.min(), alpha.max())
        if bounds is None:
            raise InputError(f"{name} has a fourth channel that is not an opacity. Save three channels.")
        alpha = scaled_to_bytes(alpha, bounds)
        return cls(name, kind, array[..., :-1], None if alpha.min() == 255 else alpha)

    @classmethod
    def of_array(cls, name: str, array: NDArray) -> "Stack":
        """Check a user's array of images, whose channels may come first or last."""
        _check_array(name, array.shape, array.dtype)
        array = channels_last(name, array, alpha=True)
        return cls.of(name, _array_kind(array[..., :3].min(), array[..., :3].max()), array)

    def names(self) -> list[str]:
        """Return a name for each image."""
        return image_names(self.name, self.first_row, len(self.colours))


class SlicedArray:
    """Read an array of images a slice at a time, so that it need not fit in memory.

    Args:
        name: The name of the file or the array.
        shape: The shape of the whole array.
        dtype: Its dtype.
        slices: A function from a number of rows to consecutive slices of that length. It is called once for
            each pass over the images.
    """

    def __init__(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype, slices: Callable[[int], Iterable[NDArray]]
    ) -> None:
        _check_array(name, shape, dtype)
        self.name = name
        self._slices = slices
        image_bytes = math.prod(shape[1:]) * dtype.itemsize
        check_size(f"each image of {name}", image_bytes)
        self._rows = min(max(SLICE_BYTES // image_bytes, 1), SLICE_IMAGES)
        extremes = np.array([(part[..., :3].min(), part[..., :3].max()) for part in self._parts()])
        self._kind = _array_kind(extremes.min(), extremes.max())

    def __str__(self) -> str:
        return self.name

    def __iter__(self) -> Iterator[Stack]:
        for number, part in enumerate(self._parts()):
            yield Stack.of(self.name, self._kind, part)._replace(first_row=number * self._rows)

    def _parts(self) -> Iterator[NDArray]:
        return (channels_last(self.name, part, alpha=True) for part in self._slices(self._rows))


def image_names(name: str, first_row: int | None, count: int) -> list[str]:
    """Name the `count` images of a stack. A file's only image has no index."""
    if first_row is None and count == 1:
        return [name]
    return [f"{name}[{(first_row or 0) + row}]" for row in range(count)]


def _check_array(name: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse an array that does not hold images along its first axis."""
    if dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers, not {dtype}")
    if len(shape) == 3:
        count, height, width = shape
        is_one_colour_image = width in (3, 4) and height > 16
        has_images_last = count == height and width > 4 * height > 0
        if is_one_colour_image or has_images_last:
            raise InputError(f"{name} has shape {shape}, but its first axis must count the images")
    channels_last(name, np.broadcast_to(False, shape), alpha=True)


def _array_kind(least: np.number, most: np.number) -> str:
    # The range is part of the kind, because one split may have been divided by 255 and another not.
    bounds = usual_range(least, most)
    return least.dtype.name if bounds == EIGHT_BITS else f"{least.dtype.name} in {bounds}"


def number_type(kind: str) -> str:
    """Return the dtype in a stack's kind. All widths of float count as one."""
    return "float" if kind.startswith("float") else kind.partition(" in ")[0]


def decode(file: Path, frames: Frames, min_side: int | None) -> Iterator[Stack]:
    """Yield a stack of one image for each wanted frame. A JPEG may be decoded as small as `min_side`."""
    with Image.open(file) as image:
        has_frames = getattr(image, "is_animated", False) and image.format not in ONE_PICTURE_FORMATS
        if has_frames and not frames:
            raise ValueError("it has several frames: set frames to first or all")
        if min_side:
            image.draft(None, (min_side, min_side))
        if has_frames and frames == "all":
            for number, frame in enumerate(ImageSequence.Iterator(image)):
                yield _stack_of_image(f"{file}[{number}]", frame)
        else:
            yield _stack_of_image(str(file), image)


def _stack_of_image(name: str, image: Image.Image) -> Stack:
    """Turn an image upright, and take its pixels at their full depth."""
    # Pillow keeps only the top byte of 16-bit colour. That shows only in `tile`, before the image is loaded.
    lost_low_byte = DEEP_COLOUR_MODE.search(str(getattr(image, "tile", [])[:1]))
    image = ImageOps.exif_transpose(image)
    transparent_value = image.info.get("transparency")
    is_deep_grey = image.mode[0] in "IF"
    if not is_deep_grey and (image.mode not in ("L", "RGB") or transparent_value is not None):
        image = image.convert("RGBA")
    array = np.atleast_3d(np.asarray(image))[None]
    if lost_low_byte:
        return Stack.of(name, DEEP_COLOUR, array * np.uint16(257))
    if not is_deep_grey:
        return Stack.of(name, "uint8", array)
    alpha = None
    if transparent_value is not None:
        alpha = np.where(array == transparent_value, 0, 255).astype(np.uint8)
    return Stack(name, array.dtype.name, array, alpha)


def usual_range(least: np.number, most: np.number) -> Range | None:
    """Return the first of the usual pixel ranges that holds these extreme values, if any does."""
    is_integer = least.dtype.kind != "f"
    low, high = float(least), float(most)
    candidates: list[Range] = [(0, 1)]
    if low <= -0.75:  # otherwise, any centred data would pass for [-1, 1]
        candidates.append((-1, 1))
    candidates.append(EIGHT_BITS)
    if is_integer and high >= 2**14:  # otherwise, 12 or 14 bits would pass for 16
        candidates.append(SIXTEEN_BITS)
    for black, white in candidates:
        slack = 0 if is_integer else OVERSHOOT * (white - black)
        if black - slack <= low and high <= white + slack:
            return black, white
    return None


def scaled_to_bytes(array: NDArray, bounds: Range) -> NDArray[np.uint8]:
    """Map `bounds` onto [0, 255], and clip what lies outside."""
    low, high = bounds
    if array.dtype == np.uint8 and bounds == EIGHT_BITS:
        return array
    if array.dtype.name == "uint16" and bounds == SIXTEEN_BITS:
        return (array >> 8).astype(np.uint8)
    # float32 saves memory, but is too coarse for a range that is narrow or far from zero.
    values: NDArray = array.astype(np.float32 if abs(low) <= 1 <= high else np.float64)
    values -= low
    values *= 255 / (high - low)
    return values.round(out=values).clip(0, 255, out=values).astype(np.uint8)
