"""This module reads an inpainting mask, in whichever usual form its author saved it."""

from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ebmlab.data.image_stacks import Stack, scaled_to_bytes, usual_range
from ebmlab.data.images import channels_last
from ebmlab.data.new_images import image_sources
from ebmlab.data.pixels import PixelReader, Size
from ebmlab.errors import InputError
from ebmlab.files.npz import npy_array, npz_headers, read_arrays

SAME_COLOUR = 24  # Two colours count as one if no channel differs by more than this, out of 255.
NEARLY_ALL = 0.9  # Lossy formats and soft edges may spoil the remaining share of the pixels.
MAX_STROKE_COLOURS = 8
MAX_LABELS = 4  # A mask with at most this many values besides black numbers its regions.
MAX_GREY_SHARE = 0.25  # With more pixels between black and white than this, it is a picture and not a mask.
ADVICE = "The mask must be white where the image is missing, and black elsewhere"


def read_mask(mask: Any, image: NDArray[np.uint8], original_size: Size) -> NDArray[np.bool_]:
    """Find the pixels of an image that a mask marks as missing.

    An opaque mask marks what is light on black. A partly transparent one is either a stroke on an empty
    layer, which marks what is opaque, or a copy of the image with a hole, which marks what is transparent.

    Args:
        mask: An image file, an npy or npz file, a Pillow image or an array, of any size.
        image: The image at the model's size, shaped `(height, width, channels)`.
        original_size: Its width and height before it was scaled and cropped.

    Returns:
        An array shaped `(height, width)`. A pixel is true if the mask marks any part of it.

    Raises:
        InputError: The mask is ambiguous, marks nothing or everything, or has other proportions.
    """
    stack = _as_stack(mask)
    colours = stack.colours[0]
    size = (image.shape[1], image.shape[0])
    _require_same_proportions((colours.shape[1], colours.shape[0]), original_size, size)
    if not np.isfinite(colours).all():
        raise InputError(f"the mask has NaN or infinite values. {ADVICE}.")
    if stack.alpha is None or stack.alpha.min() == stack.alpha.max():
        marked = _light_part(colours)
    else:
        marked = _drawn_or_erased_part(colours, stack.alpha[0, ..., 0], image)
    # Averaging over each pixel's area keeps a thin stroke from vanishing when the mask shrinks.
    coverage = ImageOps.fit(Image.fromarray(marked.astype(np.float32)), size, Image.Resampling.BOX)
    missing = np.asarray(coverage) > 0
    if missing.all() or not missing.any():
        extent = "all" if missing.any() else "none"
        raise InputError(f"the mask marks {extent} of the image, once both have the model's size. {ADVICE}.")
    return missing


def _as_stack(mask: Any) -> Stack:
    """Decode a mask as a stack of one image, at its own size and in its own scale."""
    if isinstance(mask, Image.Image):
        is_deep_grey = mask.mode[0] in "IF"
        return _stack_of_array(np.asarray(mask if is_deep_grey else mask.convert("RGBA")))
    if isinstance(mask, torch.Tensor):
        return _stack_of_array(mask.numpy(force=True))
    if isinstance(mask, list | tuple) and len(mask) == 1 and isinstance(mask[0], str | PathLike):
        mask = mask[0]
    if not isinstance(mask, str | PathLike):
        return _stack_of_array(np.asarray(mask))

    path = Path(mask).expanduser()
    if path.suffix.lower() == ".npy" and path.is_file():
        return _stack_of_array(npy_array(path))
    if path.suffix.lower() == ".npz" and path.is_file():
        keys = list(npz_headers(path))
        key = keys[0] if len(keys) == 1 else "mask"
        return _stack_of_array(read_arrays(path, [key])[key])
    sources, _ = image_sources(path)
    if len(sources) != 1:
        raise InputError(f"inpainting takes one mask, but {path} has {len(sources)}")
    [(_, stack)] = PixelReader(path, "white", pixel_range=None, frames=None).stacks(sources)
    return stack


def _stack_of_array(array: NDArray) -> Stack:
    if array.dtype.kind not in "biuf":
        raise InputError(f"the mask must hold numbers or booleans, not {array.dtype}")
    if array.ndim == 2:
        array = array[..., None]
    is_one_image = array.ndim == 3 and (array.shape[0] in (1, 3, 4) or array.shape[2] in (1, 3, 4))
    if is_one_image:
        array = array[None]
    if array.ndim != 4 or len(array) != 1:
        raise InputError(f"inpainting takes one mask, shaped (height, width), not an array of {array.shape}")
    return Stack.of("the mask", array.dtype.name, channels_last("the mask", array, alpha=True))


def _require_same_proportions(mask: Size, original: Size, model: Size) -> None:
    """Refuse a mask that was drawn neither over the original image nor over the model's crop of it."""
    # Resizing may have rounded each side by a pixel.
    mismatch = abs(mask[0] * original[1] - mask[1] * original[0])
    if mask != model and mismatch > max(*mask, *original):
        raise InputError(
            f"the mask is {mask[0]} × {mask[1]} pixels and the image {original[0]} × {original[1]}, so it is "
            "unclear how they line up. Give the mask the image's proportions."
        )


def _light_part(colours: NDArray) -> NDArray[np.bool_]:
    """Return what is light in an opaque mask, whatever the scale of its values."""
    values = colours.max(2).astype(np.float64)
    black, white = values.min(), values.max()
    if black == white or black > white / 4:
        raise InputError(f"the mask does not have both a dark part and a light one. {ADVICE}.")
    lightness = (values - black) / (white - black)
    if len(np.unique(values)) <= MAX_LABELS + 1:
        return lightness > 1 / 8
    if (abs(lightness - 0.5) < 0.25).mean() > MAX_GREY_SHARE:
        raise InputError(
            f"much of the mask is neither black nor white, so it looks like a picture. {ADVICE}."
        )
    return lightness >= 0.5


def _drawn_or_erased_part(colours: NDArray, alpha: NDArray, image: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Decide whether a partly transparent mask is a stroke or a copy with a hole, and return that part."""
    bounds = usual_range(colours.min(), colours.max())
    if bounds is None:
        raise InputError(f"the mask's colours are not in a usual range, such as 0 to 255. {ADVICE}.")
    rgb = np.broadcast_to(scaled_to_bytes(colours, bounds), (*alpha.shape, 3))
    opaque = alpha > (int(alpha.min()) + int(alpha.max())) / 2
    paint = rgb[opaque].astype(int)
    is_small = opaque.mean() <= 0.5

    usual_colour = np.median(paint, axis=0)
    if (abs(paint - usual_colour).max(1) <= SAME_COLOUR).all():
        # A large black, grey or white area might just as well be a sheet with a hole in it.
        is_vivid = np.ptp(usual_colour) > 2 * SAME_COLOUR
        if is_small or (is_vivid and not _shows_the_image(rgb, opaque, image)):
            return opaque
    elif _shows_the_image(rgb, opaque, image):
        return ~opaque
    elif is_small and _has_few_colours(paint):
        return opaque
    raise InputError(
        "it is unclear whether the mask's opaque part or its transparent part is missing, because it is "
        f"neither a stroke on an empty layer nor a copy of the image with a hole. {ADVICE}, if it is opaque."
    )


def _shows_the_image(rgb: NDArray[np.uint8], opaque: NDArray[np.bool_], image: NDArray[np.uint8]) -> bool:
    """Return whether the opaque part of a mask has the image's own pixels."""
    layer = Image.fromarray(np.dstack([rgb, 255 * opaque.astype(np.uint8)]))
    layer = ImageOps.fit(layer, (image.shape[1], image.shape[0]))
    solid = np.asarray(layer)[..., 3] >= 250
    copy = np.atleast_3d(np.asarray(layer.convert("L" if image.shape[2] == 1 else "RGB")))
    differences = abs(copy.astype(int) - image)[solid].max(1)
    return bool(solid.any() and (differences <= SAME_COLOUR).mean() >= NEARLY_ALL)


def _has_few_colours(paint: NDArray) -> bool:
    """Return whether nearly all of these `(n, 3)` pixels have one of a few exact colours, as strokes do."""
    _, counts = np.unique(paint, axis=0, return_counts=True)
    return bool(np.sort(counts)[-MAX_STROKE_COLOURS:].sum() >= NEARLY_ALL * len(paint))
