"""From image files and arrays, of any depth and scale, to opaque 8-bit pixels that keep their contrast."""

import re
import struct
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence

from ebmlab.data.images import channels_last, check_size
from ebmlab.errors import InputError

Background = Literal["white", "black", "grey"]
Frames = Literal["first", "all"] | None
Range = tuple[float, float]  # the values of black and of white
Size = tuple[int, int]  # (width, height), as Pillow has it

BACKGROUNDS = {"white": 255, "black": 0, "grey": 128}
EIGHT_BITS, SIXTEEN_BITS = (0, 255), (0, 65535)
OVERSHOOT = 0.05  # of a range: what resampling or rounding may add to floats
FAINT = 1 / 8  # of a range, or of the contrast that an image could have
LISTED = 10
DEEP_COLOUR = "16-bit colour"
DEEP_COLOUR_MODE = re.compile(r"(RGB[AX]?|LA|CMYK);16[BLN]")
# These formats' other frames are previews and layers, not further images.
ONE_PICTURE = ("MPO", "PSD")
UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error)


class Stack(NamedTuple):
    """Images `(n, height, width, channels)` as they were saved. Stacks of one `kind` share a range."""

    name: str
    kind: str
    colours: NDArray
    alpha: NDArray[np.uint8] | None  # None where all is opaque

    @classmethod
    def of(cls, name: str, kind: str, array: NDArray) -> "Stack":
        if array.shape[3] in (1, 3):
            return cls(name, kind, array, None)
        alpha = array[..., -1:]
        if not (bounds := _usual_range(alpha.min(), alpha.max())):
            raise InputError(f"{name} has a fourth channel that is no opacity. Save three channels.")
        alpha = _to_bytes(alpha, bounds)
        return cls(name, kind, array[..., :-1], None if alpha.min() == 255 else alpha)

    @classmethod
    def of_array(cls, name: str, array: NDArray) -> "Stack":
        if array.dtype.kind not in "biuf":
            raise InputError(f"{name} must hold numbers, not {array.dtype}")
        height, width = array.shape[1:] if array.ndim == 3 else (0, 0)
        if (width in (3, 4) and height > 16) or (width > 4 * height > 0 and len(array) == height):
            raise InputError(f"{name} has shape {array.shape}, but its first axis must count the images")
        array = channels_last(name, array, alpha=True)
        # One split may have been divided by 255, and another not.
        bounds = _usual_range(array[..., :3].min(), array[..., :3].max())
        return cls.of(name, array.dtype.name + ("" if bounds == EIGHT_BITS else f" in {bounds}"), array)

    def names(self) -> list[str]:
        count = len(self.colours)
        return [f"{self.name}[{row}]" for row in range(count)] if count > 1 else [self.name]


Source = Path | Stack


@dataclass
class _Findings:
    """What one pass over the images has shown."""

    extremes: dict[str, list[NDArray]] = field(default_factory=lambda: defaultdict(list))
    names: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    transparent: int = 0
    hidden: list[str] = field(default_factory=list)  # by the background
    faded: list[str] = field(default_factory=list)  # by scaling and cropping


@dataclass(frozen=True)
class PixelReader:
    """Reads the images of `path` at `size`, or else at their own. `draft` decodes large JPEGs small."""

    path: Path
    background: Background
    pixel_range: Range | None
    frames: Frames
    size: Size | None = None
    draft: bool = False
    # By type of number: the ranges that reading has found, or those of a model's training images.
    ranges: dict[str, Range] = field(default_factory=dict)
    for_trained_model: bool = False

    def __post_init__(self) -> None:
        if self.background not in BACKGROUNDS:
            raise InputError(f"background must be white, black or grey, not {self.background!r}")
        if self.frames not in (None, "first", "all"):
            raise InputError(f"frames must be first or all, not {self.frames!r}")
        if (given := self.pixel_range) and not (len(given) == 2 and 0 < given[1] - given[0] < np.inf):
            raise InputError(f"pixel_range must be the value of black, then a larger one for white: {given}")

    def read(self, sources: Sequence[Source]) -> list[NDArray[np.uint8]]:
        """Each source's images, as `(n, height, width, 1 or 3)`."""
        # The ranges show only once every image is decoded. Most data has 8 bits, and needs no second pass.
        images, found = self._render(sources, {"uint8": EIGHT_BITS})
        ranges = {kind: self._range(kind, found) for kind in found.names}
        for kind, bounds in ranges.items():  # a type that comes in two scales has no range
            alike = {ranges[other] for other in ranges if _number_type(other) == _number_type(kind)}
            self.ranges.update({_number_type(kind): bounds} if len(alike) == 1 else {})
        if {(0, 1), (-1, 1)} <= {*ranges.values()}:
            raise InputError(
                f"{self.path}: only some splits reach -1. If all share a scale, set pixel_range."
            )
        if ranges != {"uint8": EIGHT_BITS}:
            images, found = self._render(sources, ranges)
        if self.background == "white" and len(found.hidden) > found.transparent / 2:
            report(
                self.path,
                "transparent pixels are black, as most drawings are white like this",
                found.hidden[:1],
            )
            images, found = replace(self, background="black")._render(sources, ranges)
        if found.hidden:
            raise InputError(
                f"{self.path}: these images would vanish into what shows through their transparent pixels: "
                f"{_listed(found.hidden)}. Set background to white, black or grey, whichever shows them all."
            )
        report(self.path, "these are almost blank once scaled and cropped to size", found.faded)
        return images

    def stacks(self, sources: Iterable[Source]) -> Iterator[tuple[int, Stack]]:
        """Each stack with the number of its source. Files that fail are named together, at the end."""
        failures = []
        for number, source in enumerate(sources):
            try:
                for stack in [source] if isinstance(source, Stack) else self._decode(source):
                    yield number, stack
            except (*UNREADABLE, Image.DecompressionBombError) as error:
                failures.append(f"{source} ({error})")
        if failures:
            raise InputError(f"these files cannot be read as images: {_listed(failures)}")

    def _decode(self, file: Path) -> Iterator[Stack]:
        with Image.open(file) as image:
            several = getattr(image, "is_animated", False) and image.format not in ONE_PICTURE
            if several and not self.frames:
                raise ValueError("it has several frames: set frames to first or all")
            if self.draft and self.size:
                image.draft(None, (4 * max(self.size),) * 2)
            if several and self.frames == "all":
                for number, frame in enumerate(ImageSequence.Iterator(image)):
                    yield _upright(f"{file}[{number}]", frame)
            else:
                yield _upright(str(file), image)

    def _render(self, sources: Sequence[Source], ranges: dict[str, Range]) -> tuple[list[NDArray], _Findings]:
        parts: list[list[NDArray]] = [[] for _ in sources]
        found, count = _Findings(), 0
        for number, stack in self.stacks(sources):
            count += len(stack.colours)
            if self.size:
                check_size(str(self.path), count * self.size[0] * self.size[1] * stack.colours.shape[3])
            extremes = np.stack([stack.colours.min((1, 2, 3)), stack.colours.max((1, 2, 3))], 1)
            if stack.alpha is not None and stack.kind in ("uint8", DEEP_COLOUR):
                extremes[:] = 0, np.iinfo(extremes.dtype).max  # a drawing's ink says nothing of the range
            found.extremes[stack.kind].append(extremes)
            found.names[stack.kind] += stack.names()
            if stack.kind in ranges:
                stack = stack._replace(colours=_to_bytes(stack.colours, ranges[stack.kind]))
                parts[number].append(self._fit(stack, found))
        return [joined(part) for part in parts if part], found

    def _fit(self, stack: Stack, found: _Findings) -> NDArray[np.uint8]:
        count, height, width, channels = stack.colours.shape
        size = self.size or (width, height)
        if stack.alpha is None and size == (width, height):
            return stack.colours
        fitted = np.empty((count, size[1], size[0], channels), np.uint8)
        for row, (name, colours) in enumerate(zip(stack.names(), stack.colours, strict=True)):
            image = Image.fromarray(colours if channels == 3 else colours[..., 0])
            # Some programs leave an unused alpha channel at zero.
            if stack.alpha is not None and (stack.alpha[row].any() or not _contrast(image)):
                image = self._flatten(name, image, stack.alpha[row, ..., 0], found)
            small = ImageOps.fit(image, size)
            if _contrast(small) < FAINT * 255 and _contrast(small) < FAINT * _contrast(image):
                found.faded.append(name)
            fitted[row] = np.atleast_3d(np.asarray(small))
        return fitted

    def _flatten(self, name: str, image: Image.Image, alpha: NDArray, found: _Findings) -> Image.Image:
        layer = image.convert("RGBA")
        layer.putalpha(Image.fromarray(alpha))

        def on(colour: str) -> Image.Image:
            return Image.alpha_composite(Image.new("RGBA", image.size, colour), layer).convert(image.mode)

        flat = on(self.background)
        found.transparent += alpha.min() < alpha.max()
        # Only the solid ink counts, as soft edges can leave an outline of a drawing that is gone.
        ink = np.asarray(flat)[alpha >= 0.9 * alpha.max()].astype(np.int16) - BACKGROUNDS[self.background]
        if abs(ink).max() < FAINT * 255 and 3 * _contrast(flat) < max(map(_contrast, map(on, BACKGROUNDS))):
            found.hidden.append(name)
        return flat

    def _range(self, kind: str, found: _Findings) -> Range:
        """The range that the user gives, or else the usual one that holds these images and shows them."""
        extremes, names = np.concatenate(found.extremes[kind]), np.array(found.names[kind], object)
        if (unsound := ~np.isfinite(extremes).all(1)).any():
            raise InputError(f"{self.path}: there are NaN or infinite pixels in {_listed(names[unsound])}")
        bounds = _usual_range(extremes.min(), extremes.max())
        # Beside deeper images, the setting is not meant for those of 8 bits.
        if self.pixel_range and (kind != "uint8" or all("uint8" in other for other in found.names)):
            bounds = self.pixel_range
        elif self.for_trained_model and kind != DEEP_COLOUR:
            return self._trained_range(kind, extremes)
        (low, high), (least, most) = bounds or SIXTEEN_BITS, extremes.astype(float).T
        level, varied = (high - low) / 255, least < most
        black = varied & (most <= low + level)
        # Bytes are not rescaled, so a pale image loses nothing.
        faint = varied & (most - (low if level == 1 else least) < FAINT * (high - low))
        doubtful = not bounds or (not self.pixel_range and (black.any() or faint.sum() > varied.sum() / 2))
        if kind == DEEP_COLOUR and (doubtful or (low, high) != SIXTEEN_BITS):
            raise InputError(
                f"{self.path}: only the top 8 bits of a 16-bit colour file can be read ({_listed(names)}). "
                "Set pixel_range=[0,65535] if they use all 16, or else save them in an npz file."
            )
        if doubtful:
            blank = f"In [{low}, {high}], {_listed(names[faint])} would be almost blank. " if bounds else ""
            raise InputError(
                f"{self.path}: its {extremes.dtype.name} pixels run from {least.min():g} to {most.max():g}. "
                f"{blank}Set pixel_range to the values of black and white, as in [0,4095] for 12 bits."
            )
        clipped = (least < low - level) | (most > high + level)
        report(self.path, f"these are clipped to [{low:g}, {high:g}]", names[clipped])
        report(self.path, f"these are faint in [{low:g}, {high:g}]", names[faint])
        return low, high

    def _trained_range(self, kind: str, extremes: NDArray) -> Range:
        """No guess from the values: an image must be read alike whichever others come with it."""
        bounds = ({"uint8": EIGHT_BITS, "bool": (0, 1)} | self.ranges).get(_number_type(kind))
        least, most = float(extremes.min()), float(extremes.max())
        if bounds:
            low, high = bounds
            slack, level = OVERSHOOT * (high - low), (high - low) / 255
            if low - slack <= least and most <= high + slack and not least < most <= low + level:
                return low, high
        trained = f"takes them from {bounds[0]:g} to {bounds[1]:g}" if bounds else "was not trained on such"
        raise InputError(
            f"{self.path}: its {extremes.dtype.name} pixels run from {least:g} to {most:g}, and the model "
            f"{trained}. Set pixel_range to the values of black and white, such as [0,1] or [-1,1]."
        )


def _number_type(kind: str) -> str:
    return "float" if kind.startswith("float") else kind.partition(" in ")[0]


def joined(parts: Sequence[NDArray]) -> NDArray:
    """Images of one size end to end, in colour if any are."""
    channels = max(part.shape[3] for part in parts)
    if len(parts) == 1:
        return parts[0]
    return np.concatenate([np.broadcast_to(part, (*part.shape[:3], channels)) for part in parts])


def _listed(names: Iterable[object]) -> str:
    texts = list(map(str, names))
    return ", ".join(texts[:LISTED]) + (f" and {len(texts) - LISTED:,} more" if texts[LISTED:] else "")


def report(path: Path, finding: str, names: Iterable[object]) -> None:
    if text := _listed(names):
        warnings.warn(f"{path}: {finding}: {text}", RuntimeWarning, stacklevel=2)


def _upright(name: str, image: Image.Image) -> Stack:
    # Pillow keeps only the top byte of 16-bit colour, and says so only in its plan for decoding.
    halved = DEEP_COLOUR_MODE.search(str(getattr(image, "tile", [])[:1]))
    image = ImageOps.exif_transpose(image)
    clear = image.info.get("transparency")
    deep = image.mode[0] in "IF"
    if not deep and (image.mode not in ("L", "RGB") or clear is not None):
        image = image.convert("RGBA")
    array = np.atleast_3d(np.asarray(image))[None]
    if halved:
        return Stack.of(name, DEEP_COLOUR, array * np.uint16(257))
    alpha = np.uint8(255) * (array != clear) if deep and clear is not None else None
    return Stack.of(name, "uint8", array) if not deep else Stack(name, array.dtype.name, array, alpha)


def _usual_range(least: np.number, most: np.number) -> Range | None:
    whole, low, high = least.dtype.kind != "f", float(least), float(most)
    # Each has a sign of its own: else [-1, 1] would take in centred data, and 16 bits would take in 12 or 14.
    signs = {(0, 1): True, (-1, 1): low <= -0.75, EIGHT_BITS: True, SIXTEEN_BITS: whole and high >= 2**14}
    for (black, white), shown in signs.items():
        slack = 0 if whole else OVERSHOOT * (white - black)
        if shown and black - slack <= low and high <= white + slack:
            return black, white
    return None


def _to_bytes(array: NDArray, bounds: Range) -> NDArray[np.uint8]:
    low, high = bounds
    if array.dtype == np.uint8 and bounds == EIGHT_BITS:
        return array
    if array.dtype.name == "uint16" and bounds == SIXTEEN_BITS:
        return (array >> 8).astype(np.uint8)
    values: NDArray = array.astype(np.float32 if abs(low) <= 1 <= high else np.float64)
    values -= low
    values *= 255 / (high - low)
    return values.round(out=values).clip(0, 255, out=values).astype(np.uint8)


def _contrast(image: Image.Image) -> int:
    return int(np.ptp(np.reshape(image.getextrema(), (-1, 2)), axis=1).max())
