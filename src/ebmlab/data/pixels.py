"""Convert images of any depth, scale and size to opaque 8-bit pixels that keep their contrast."""

import struct
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, islice
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ebmlab.data.image_stacks import (
    DEEP_COLOUR,
    EIGHT_BITS,
    OVERSHOOT,
    SIXTEEN_BITS,
    Frames,
    Range,
    SlicedArray,
    Stack,
    decode,
    image_names,
    number_type,
    scaled_to_bytes,
    usual_range,
)
from ebmlab.data.images import check_size
from ebmlab.data.splits import Hashes, hash_image
from ebmlab.errors import InputError

Background = Literal["white", "black", "grey"]
Size = tuple[int, int]  # (width, height), in Pillow's order
Source = Path | Stack | SlicedArray

BACKGROUNDS = {"white": 255, "black": 0, "grey": 128}
FAINT = 1 / 8  # an image that uses less than this share of the possible contrast is almost blank
MAX_LISTED = 10
KEPT_BYTES = 2**25  # `read_in_pieces` decodes the images again if they take more than this
DECODING_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    TypeError,
    struct.error,
    Image.DecompressionBombError,
)


class Piece(NamedTuple):
    """Hold consecutive images of one source, as uint8 shaped `(n, height, width, 1 or 3)`."""

    source: int  # its index among the sources
    names: list[str]
    images: NDArray[np.uint8]


class _Names:
    """List the names of many images, without holding a string for each image of an array."""

    def __init__(self) -> None:
        self._stacks: list[tuple[str, int | None, int]] = []

    def add(self, stack: Stack) -> None:
        self._stacks.append((stack.name, stack.first_row, len(stack.colours)))

    def __iter__(self) -> Iterator[str]:
        for name, first_row, count in self._stacks:
            yield from image_names(name, first_row, count)

    def __getitem__(self, mask: NDArray[np.bool_]) -> Iterable[str]:
        return compress(self, mask) if mask.any() else ()


@dataclass
class _Findings:
    """Collect what one pass over the images shows.

    Attributes:
        ranges: The pixel range in which the pass converts each kind of stack.
        background: The colour that it puts behind transparent pixels.
        count: How many images there are.
        extremes: For each kind of stack, the least and the greatest value of each image.
        names: For each kind of stack, the names of those images.
        transparent: How many images are partly transparent.
        hidden: The images that vanish into the background.
        faded: The images that lose their contrast when they are scaled and cropped.
        hashes: The hash of each image, or None if they are not wanted.
    """

    ranges: dict[str, Range]
    background: Background
    count: int = 0
    extremes: dict[str, list[NDArray]] = field(default_factory=lambda: defaultdict(list))
    names: dict[str, _Names] = field(default_factory=lambda: defaultdict(_Names))
    transparent: int = 0
    hidden: list[str] = field(default_factory=list)
    faded: list[str] = field(default_factory=list)
    hashes: list[int] | None = None

    def note_hash(self, image: NDArray | Image.Image) -> None:
        if self.hashes is not None:
            self.hashes.append(hash_image(np.atleast_3d(np.asarray(image))))


@dataclass(frozen=True)
class PixelReader:
    """Read image files and arrays as opaque 8-bit images.

    Attributes:
        path: The file or folder that messages name.
        background: The colour to put behind transparent pixels.
        pixel_range: The values of black and white. By default, they are inferred.
        frames: Whether to read the "first" or "all" frames of a file that has several.
        size: The (width, height) to scale and crop to. By default, images keep their size.
        draft: Whether to decode large JPEGs at a reduced size, which is faster.
        ranges: The pixel range of each dtype. `read` stores here the ranges that it used.
        for_trained_model: Whether to take the ranges from `ranges`, and never to infer them.
    """

    path: Path
    background: Background
    pixel_range: Range | None
    frames: Frames
    size: Size | None = None
    draft: bool = False
    ranges: dict[str, Range] = field(default_factory=dict)
    for_trained_model: bool = False

    def __post_init__(self) -> None:
        if self.background not in BACKGROUNDS:
            raise InputError(f"background must be white, black or grey, not {self.background!r}")
        if self.frames not in (None, "first", "all"):
            raise InputError(f"frames must be first or all, not {self.frames!r}")
        given = self.pixel_range
        if given and not (len(given) == 2 and 0 < given[1] - given[0] < np.inf):
            raise InputError(f"pixel_range must be the value of black, then a larger one for white: {given}")

    def read(self, sources: Sequence[Source]) -> list[NDArray[np.uint8]]:
        """Return each source's images, shaped `(n, height, width, 1 or 3)`."""
        pieces, _ = self._read(sources, with_hashes=False)
        return _by_source(pieces)

    def read_in_pieces(self, sources: Sequence[Source]) -> tuple[int, Iterator[Piece]]:
        """Read any number of images in bounded memory. The pixels are the same as those of `read`.

        Every image is checked before the first is returned, because all of them decide the pixel ranges and
        the background. So many images are decoded twice.

        Returns:
            The number of images, and an iterator over them in order.
        """
        pieces, found = self._read(sources, with_hashes=False, kept_bytes=KEPT_BYTES)
        if pieces:
            return found.count, iter(pieces)
        reader = replace(self, background=found.background)
        return found.count, reader._convert(sources, _Findings(found.ranges, found.background))

    def read_with_hashes(self, sources: Sequence[Source]) -> tuple[list[NDArray[np.uint8]], list[Hashes]]:
        """Return each source's images, and their hashes.

        An image is hashed once it is opaque and has 8 bits, but before it is resized. So neither its file's
        format matters, nor the size that the other images lead to.
        """
        pieces, found = self._read(sources, with_hashes=True)
        images = _by_source(pieces)
        ends = np.cumsum([len(part) for part in images])
        return images, np.split(np.array(found.hashes, np.uint64), ends[:-1])

    def _read(
        self, sources: Sequence[Source], with_hashes: bool, kept_bytes: int | None = None
    ) -> tuple[list[Piece], _Findings]:
        """Convert the images. If they take more than `kept_bytes`, only the findings are returned."""
        # The ranges are known only once every image is decoded. Most data has 8 bits and needs one pass.
        assumed: dict[str, Range] = {"uint8": EIGHT_BITS}
        pieces, found = self._render(sources, assumed, with_hashes, kept_bytes)
        ranges = {kind: self._range(kind, found) for kind in found.names}
        self._store_ranges(ranges)
        if (0, 1) in ranges.values() and (-1, 1) in ranges.values():
            raise InputError(
                f"{self.path}: only some splits reach -1. If all share a scale, set pixel_range."
            )
        if ranges != assumed:
            pieces, found = self._render(sources, ranges, with_hashes, kept_bytes)
        if self.background == "white" and len(found.hidden) > found.transparent / 2:
            finding = "transparent pixels are black, because most drawings are white, such as"
            warn_about(self.path, finding, found.hidden[:1])
            pieces, found = replace(self, background="black")._render(
                sources, ranges, with_hashes, kept_bytes
            )
        if found.hidden:
            raise InputError(
                f"{self.path}: these images would vanish into what shows through their transparent pixels: "
                f"{_listed(found.hidden)}. Set background to white, black or grey, whichever shows them all."
            )
        warn_about(self.path, "these are almost blank once scaled and cropped to size", found.faded)
        return pieces, found

    def stacks(self, sources: Iterable[Source]) -> Iterator[tuple[int, Stack]]:
        """Yield each stack with the index of its source. One error at the end names all unreadable files."""
        min_side = 4 * max(self.size) if self.draft and self.size else None
        failures = []
        for index, source in enumerate(sources):
            try:
                stacks: Iterable[Stack]
                if isinstance(source, Path):
                    stacks = decode(source, self.frames, min_side)
                else:
                    stacks = [source] if isinstance(source, Stack) else source
                for stack in stacks:
                    yield index, stack
            except DECODING_ERRORS as error:
                failures.append(f"{source} ({error})")
        if failures:
            raise InputError(f"these files cannot be read as images: {_listed(failures)}")

    def _store_ranges(self, ranges: dict[str, Range]) -> None:
        """Remember the range of each dtype, unless that dtype came in two different ranges."""
        by_type = defaultdict(list)
        for kind, bounds in ranges.items():
            by_type[number_type(kind)].append(bounds)
        for dtype, used in by_type.items():
            if len(set(used)) == 1:
                self.ranges[dtype] = used[0]

    def _render(
        self, sources: Sequence[Source], ranges: dict[str, Range], with_hashes: bool, kept_bytes: int | None
    ) -> tuple[list[Piece], _Findings]:
        """Make one pass over the images, and keep them unless they take more than `kept_bytes`."""
        found = _Findings(ranges, self.background, hashes=[] if with_hashes else None)
        pieces = []
        size = 0
        for piece in self._convert(sources, found, limited=kept_bytes is None):
            size += piece.images.nbytes
            pieces.append(piece)
            if kept_bytes is not None and size > kept_bytes:
                pieces.clear()
        return pieces, found

    def _convert(self, sources: Sequence[Source], found: _Findings, limited: bool = False) -> Iterator[Piece]:
        """Yield the images whose kind has a range in `found`. If `limited`, all must fit in memory."""
        ranges = found.ranges
        for index, stack in self.stacks(sources):
            found.count += len(stack.colours)
            if limited and self.size:
                check_size(str(self.path), found.count * self.size[0] * self.size[1] * stack.colours.shape[3])
            extremes = np.stack([stack.colours.min((1, 2, 3)), stack.colours.max((1, 2, 3))], 1)
            if stack.alpha is not None and stack.kind in ("uint8", DEEP_COLOUR):
                # The colours of a drawing on a transparent layer say nothing about the range.
                extremes[:] = 0, np.iinfo(extremes.dtype).max
            found.extremes[stack.kind].append(extremes)
            found.names[stack.kind].add(stack)
            if stack.kind in ranges:
                stack = stack._replace(colours=scaled_to_bytes(stack.colours, ranges[stack.kind]))
                yield Piece(index, stack.names(), self._fit(stack, found))

    def _fit(self, stack: Stack, found: _Findings) -> NDArray[np.uint8]:
        """Put an 8-bit stack on the background, and scale and crop it to size."""
        count, height, width, channels = stack.colours.shape
        size = self.size or (width, height)
        if stack.alpha is None and size == (width, height):
            for colours in stack.colours:
                found.note_hash(colours)
            return stack.colours
        fitted = np.empty((count, size[1], size[0], channels), np.uint8)
        for row, (name, colours) in enumerate(zip(stack.names(), stack.colours, strict=True)):
            image = Image.fromarray(colours if channels == 3 else colours[..., 0])
            # Some programs leave an unused alpha channel at zero, so that is ignored if there is a picture.
            if stack.alpha is not None and (stack.alpha[row].any() or not _contrast(image)):
                image = self._flatten(name, image, stack.alpha[row, ..., 0], found)
            found.note_hash(image)
            small = ImageOps.fit(image, size)
            if _contrast(small) < FAINT * 255 and _contrast(small) < FAINT * _contrast(image):
                found.faded.append(name)
            fitted[row] = np.atleast_3d(np.asarray(small))
        return fitted

    def _flatten(self, name: str, image: Image.Image, alpha: NDArray, found: _Findings) -> Image.Image:
        """Put an image on the background, and note whether it vanishes there."""
        layer = image.convert("RGBA")
        layer.putalpha(Image.fromarray(alpha))

        def on_background(colour: str) -> Image.Image:
            return Image.alpha_composite(Image.new("RGBA", image.size, colour), layer).convert(image.mode)

        flat = on_background(self.background)
        if alpha.min() < alpha.max():
            found.transparent += 1
        # Only the solid pixels count, because soft edges can leave the outline of a drawing that is gone.
        solid = np.asarray(flat)[alpha >= 0.9 * alpha.max()].astype(np.int16)
        if abs(solid - BACKGROUNDS[self.background]).max() < FAINT * 255:
            best_contrast = max(_contrast(on_background(colour)) for colour in BACKGROUNDS)
            if 3 * _contrast(flat) < best_contrast:
                found.hidden.append(name)
        return flat

    def _range(self, kind: str, found: _Findings) -> Range:
        """Choose the range of one kind of stack: the user's, the trained model's, or else a usual one."""
        extremes = np.concatenate(found.extremes[kind])
        names = found.names[kind]
        finite = np.isfinite(extremes).all(1)
        if not finite.all():
            raise InputError(f"{self.path}: there are NaN or infinite pixels in {_listed(names[~finite])}")
        # In a mix of depths, `pixel_range` is meant for the deeper images and not for those of 8 bits.
        is_exempt = kind == "uint8" and not all("uint8" in other for other in found.names)
        if self.pixel_range and not is_exempt:
            return self._checked_range(kind, self.pixel_range, extremes, names)
        if self.for_trained_model and kind != DEEP_COLOUR:
            return self._trained_range(kind, extremes)
        return self._checked_range(kind, usual_range(extremes.min(), extremes.max()), extremes, names)

    def _checked_range(self, kind: str, bounds: Range | None, extremes: NDArray, names: _Names) -> Range:
        """Return `bounds` if the images show in that range, and warn of those that are clipped or faint."""
        low, high = bounds or SIXTEEN_BITS
        least, most = extremes.astype(float).T
        grey_level = (high - low) / 255
        varied = least < most
        black = varied & (most <= low + grey_level)
        # Bytes are not rescaled, so a pale image loses nothing, and only a dark one counts as faint.
        spread = most - (low if grey_level == 1 else least)
        faint = varied & (spread < FAINT * (high - low))
        looks_blank = black.any() or faint.sum() > varied.sum() / 2
        doubtful = bounds is None or (looks_blank and not self.pixel_range)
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
        clipped = (least < low - grey_level) | (most > high + grey_level)
        warn_about(self.path, f"these are clipped to [{low:g}, {high:g}]", names[clipped])
        warn_about(self.path, f"these are faint in [{low:g}, {high:g}]", names[faint])
        return low, high

    def _trained_range(self, kind: str, extremes: NDArray) -> Range:
        """Return the range that the model was trained with, if the images fit it.

        Nothing is inferred from the values, so that an image is read alike whichever others come with it.
        """
        bounds = ({"uint8": EIGHT_BITS, "bool": (0, 1)} | self.ranges).get(number_type(kind))
        least, most = float(extremes.min()), float(extremes.max())
        if bounds:
            low, high = bounds
            slack = OVERSHOOT * (high - low)
            turns_black = least < most <= low + (high - low) / 255
            if low - slack <= least and most <= high + slack and not turns_black:
                return low, high
            trained = f"takes them from {low:g} to {high:g}"
        else:
            trained = "was not trained on pixels of that type"
        raise InputError(
            f"{self.path}: its {extremes.dtype.name} pixels run from {least:g} to {most:g}, and the model "
            f"{trained}. Set pixel_range to the values of black and white, such as [0,1] or [-1,1]."
        )


def joined(parts: Sequence[NDArray]) -> NDArray:
    """Concatenate arrays of images of one size. The result is in colour if any of them is."""
    if len(parts) == 1:
        return parts[0]
    channels = max(part.shape[3] for part in parts)
    return np.concatenate([np.broadcast_to(part, (*part.shape[:3], channels)) for part in parts])


def _by_source(pieces: Iterable[Piece]) -> list[NDArray]:
    """Join the pieces of each source."""
    parts = defaultdict(list)
    for piece in pieces:
        parts[piece.source].append(piece.images)
    return [joined(images) for images in parts.values()]


def warn_about(path: Path, finding: str, names: Iterable[object]) -> None:
    """Warn of a finding that applies to these names, unless there are none."""
    if text := _listed(names):
        warnings.warn(f"{path}: {finding}: {text}", RuntimeWarning, stacklevel=2)


def _listed(names: Iterable[object]) -> str:
    remaining = iter(names)
    listed = ", ".join(map(str, islice(remaining, MAX_LISTED)))
    if more := sum(1 for _ in remaining):
        listed += f" and {more:,} more"
    return listed


def _contrast(image: Image.Image) -> int:
    """Return the largest difference between two values of one channel."""
    return int(np.ptp(np.reshape(image.getextrema(), (-1, 2)), axis=1).max())
