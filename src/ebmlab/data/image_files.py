"""Read a user's images from a folder or an npz file, and split them."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ebmlab.data.image_archives import read_archive
from ebmlab.data.image_folders import SPLITS, ImageSearch
from ebmlab.data.image_stacks import Frames, Range, Stack
from ebmlab.data.images import MIN_IMAGES, ImageSet, LabelledImages, check_size, held_out_rows
from ebmlab.data.pixels import Background, PixelReader, Source, joined
from ebmlab.data.splits import Hashes, SplitBy, check_split_by, shuffled_order, split_by_content
from ebmlab.errors import InputError, MissingDataError

MAX_SIDE = 128
MAX_KEPT_SIDE = 64  # images that share a size up to this are not resized by default
DEFAULT_SIDE = 32


class _Part(NamedTuple):
    """Hold the images of one split, with the hash of each, and the index of the file that it came from."""

    images: NDArray[np.uint8]
    hashes: Hashes
    sources: NDArray[np.intp]

    def select(self, rows: NDArray | slice) -> "_Part":
        return _Part(self.images[rows], self.hashes[rows], self.sources[rows])


@dataclass(frozen=True)
class ImageFile:
    """Load your own unlabelled images, for generation. They may take up to 1 GiB as pixels.

    If every image is grey, they get one channel, and otherwise three. A split that the data lacks is held
    out of the training images. Neither the images' names, their order nor a run's seed affects it.

    Args:
        path: A folder with images at any depth, or with `train/` beside `test/` or `val/`. Or an npz file
            with one array, with `images`, or with `x_train` and optionally `x_val` and `x_test`.
        size: The side, up to 128 pixels, to scale and centre-crop to. By default, images that share a
            size of up to 64 pixels a side keep it, and others get 32.
        background: "white", "black" or "grey": the colour to put behind transparent pixels.
        validation_share: The share to hold out if the data has no validation split.
        test_share: The share to hold out if the data has no test split.
        pixel_range: The values of black and white, such as `(0, 4095)`. By default, they are inferred.
        frames: Whether to read the "first" or "all" frames of a file that has several.
        split_by: With "content", a hash of each image's pixels decides whether it is held out, so it stays
            on its side as the data changes, and the shares are approximate. With "position", the shares are
            exact, but any change to the data can move any image.

    Example:
        >>> np.savez("faces.npz", images=np.random.default_rng(0).random((50, 24, 24, 3)))
        >>> data = ImageFile("faces.npz", size=16).load(".")
        >>> data.train.shape[1:], data.train.dtype
        (torch.Size([3, 16, 16]), torch.uint8)
    """

    kind: ClassVar = "image data"
    provenance: ClassVar = ("path", "pixel_range", "frames")  # the data's digest shows their effect

    path: str
    size: int | None = None
    background: Background = "white"
    validation_share: float = 0.1
    test_share: float = 0.1
    pixel_range: Range | None = None
    frames: Frames = None
    split_by: SplitBy = "content"

    def __post_init__(self) -> None:
        check_split_by(self.split_by)
        if self.size is not None and not 1 <= self.size <= MAX_SIDE:
            raise InputError(f"size must be from 1 to {MAX_SIDE} pixels, not {self.size}")
        if min(self.validation_share, self.test_share) <= 0 or self.validation_share + self.test_share >= 1:
            raise InputError("validation_share and test_share must be positive, and add up to less than 1")

    def load(self, data_dir: Path) -> ImageSet:
        """Read, resize and split the images.

        Args:
            data_dir: Unused, because `path` says where the images are.

        Returns:
            Three splits of uint8 images, each shaped `(n, channels, height, width)`.

        Raises:
            InputError: The images are missing, damaged, too few or too many, or their range is unclear.
        """
        path, name = _locate(self.path)
        sources = self._sources(path)
        reader = self._reader(path, list(chain.from_iterable(sources.values())))
        parts = _read_parts(reader, list(sources.values()))
        is_grey = all((part.images == part.images[..., :1]).all() for part in parts)
        splits = {
            split: self._shuffled(_channels_first(part, 1 if is_grey else 3))
            for split, part in zip(sources, parts, strict=True)
        }
        if shares := self._shares_to_hold_out(sources):
            splits |= self._hold_out(path, splits["train"], shares)
        for split, part in splits.items():
            if len(part.images) < MIN_IMAGES:
                raise InputError(
                    f"{path} has too few images: {len(part.images)} for {split}, which needs {MIN_IMAGES}"
                )
            _require_variety(path, split, part.images)
        train, validation, test = (
            torch.from_numpy(np.ascontiguousarray(splits[split].images)) for split in SPLITS
        )
        return ImageSet(
            name,
            train,
            validation,
            test,
            pixel_ranges=reader.ranges,
            background=self.background,
            row_hashes={split: part.hashes for split, part in splits.items()},
        )

    def _shuffled(self, part: _Part) -> _Part:
        """Order the images by a hash, which mixes any classes whatever the files are called."""
        if self.split_by == "content":
            return part.select(shuffled_order(part.hashes, "image order"))
        return part.select(np.argsort([hashlib.sha256(image.tobytes()).hexdigest() for image in part.images]))

    def _hold_out(self, path: Path, train: _Part, shares: dict[str, float]) -> dict[str, _Part]:
        """Divide the shuffled training images into those that remain, and a split for each of `shares`."""
        if self.split_by == "content":
            _require_variety(path, "train", train.images)
            rows = split_by_content(
                str(path), train.hashes, shares, "images", minimum=MIN_IMAGES, unit="images"
            )
            return {split: train.select(own) for split, own in rows.items()}
        total = len(train.images)
        held_out = {}
        for split, share in shares.items():
            count = max(MIN_IMAGES, round(share * total))
            held_out[split] = train.select(slice(-count, None))
            train = train.select(slice(None, -count))
        return {"train": train, **held_out}

    def _sources(self, path: Path) -> dict[str, list[Source]]:
        """Find the files or the array of each split that the data has."""
        if not path.is_dir():
            stacks, _ = _read_npz(self, path, labelled=False)
            return {split: [stack] for split, stack in stacks.items()}
        with ImageSearch(path) as search:
            return {
                split: [file for folder in folders for file in search.images(folder)]
                for split, folders in search.splits(labelled=False).items()
            }

    def _reader(self, path: Path, sources: Sequence[Source]) -> PixelReader:
        """Make a reader for `size`, or else for the small size that the images share, or the default."""
        side = self.size or DEFAULT_SIDE
        reader = PixelReader(path, self.background, self.pixel_range, self.frames, (side, side), draft=True)
        if self.size:
            return reader
        sizes = set()
        for _, stack in reader.stacks(sources):
            _, height, width, _ = stack.colours.shape
            sizes.add((width, height))
            if len(sizes) > 1 or max(width, height) > MAX_KEPT_SIDE:
                return reader
        return replace(reader, size=sizes.pop())

    def _shares_to_hold_out(self, present: Collection[str]) -> dict[str, float]:
        """Return the share of each split that the data lacks."""
        shares = {}
        for split, share in (("test", self.test_share), ("validation", self.validation_share)):
            if split in present:
                _refuse_unused(self, f"{split}_share", reason=f"has its own {split} images")
            else:
                shares[split] = share
        return shares


@dataclass(frozen=True)
class LabelledImageFile:
    """Load your own labelled images. They may take up to 1 GiB as pixels, and have up to 1,000 classes.

    Args:
        path: A folder with `<class>/`, or with `train/<class>/` beside `test/<class>/`. Or an npz file with
            `x_train` and `y_train`, and optionally `x_test` and `y_test`.
        size: The side to scale and centre-crop a folder's images to. They become RGB. The images of an npz
            file keep their size and channels.
        test_share: The share of each class to hold out if the data has no test split. The same images are
            held out for every seed.
        background: "white", "black" or "grey": the colour to put behind transparent pixels.
        pixel_range: The values of black and white, such as `(0, 4095)`. By default, they are inferred.
        frames: Whether to read the "first" or "all" frames of a file that has several.
        split_by: With "content", a hash of each image's pixels decides whether it is held out, so it stays
            on its side as the data changes, and the shares are approximate. With "position", the shares are
            exact, but any change to the data can move any image.

    Example:
        >>> x = np.random.default_rng(0).random((40, 8, 8))
        >>> np.savez("pets.npz", x_train=x, y_train=["cat", "dog"] * 20)
        >>> data = LabelledImageFile("pets.npz").load(".")
        >>> data.class_names, data.image_shape
        (('cat', 'dog'), (1, 8, 8))
    """

    kind: ClassVar = "labelled images"
    provenance: ClassVar = ("path", "background", "pixel_range", "frames")

    path: str
    size: int = 32
    test_share: float = 0.2
    background: Background = "white"
    pixel_range: Range | None = None
    frames: Frames = None
    split_by: SplitBy = "content"

    def __post_init__(self) -> None:
        check_split_by(self.split_by)
        if self.size < 1:
            raise InputError(f"size must be positive, not {self.size}")

    def load(self, data_dir: Path) -> LabelledImages:
        """Read, resize and split the images.

        Args:
            data_dir: Unused, because `path` says where the images are.

        Returns:
            Training and test images, as uint8 shaped `(n, height, width, channels)`, and their labels,
            as int64 shaped `(n,)`.

        Raises:
            InputError: The images are missing, damaged, too few or too many, or their range is unclear.
        """
        path, name = _locate(self.path)
        reader = PixelReader(path, self.background, self.pixel_range, self.frames)
        # These hold the training split, and then the test split if the data has one.
        if path.is_dir():
            parts, y = self._read_classes(replace(reader, size=(self.size, self.size)))
        else:
            _refuse_unused(self, "size", reason="is an npz file")
            stacks, y = _read_npz(self, path, labelled=True)
            parts = _read_parts(reader, [[stack] for stack in stacks.values()])
        if len(parts) == 2:
            _refuse_unused(self, "test_share", reason="has its own test images")
            train, test = parts
        else:
            held = self._held_out(name, parts[0], y[0])
            train, test = parts[0].select(~held), parts[0].select(held)
            y = [y[0][~held], y[0][held]]
        if path.is_dir() and all(label.isdecimal() and label == str(int(label)) for label in {*y[0], *y[1]}):
            y = [labels.astype(np.int64) for labels in y]  # so that class 10 follows 9, as in an npz file
        _require_variety(path, "train", train.images)
        return replace(
            LabelledImages.from_arrays(name, train.images, y[0], test.images, y[1]),
            pixel_ranges=reader.ranges,
            background=self.background,
            row_hashes={"train": train.hashes, "test": test.hashes},
            split_by=self.split_by,
        )

    def _held_out(self, name: str, part: _Part, y: NDArray) -> NDArray[np.bool_]:
        """Mark the images that become the test split."""
        classes, labels = np.unique(y, return_inverse=True)
        hashes = part.hashes if self.split_by == "content" else None
        return held_out_rows(
            name, torch.tensor(labels), classes.tolist(), self.test_share, "test", hashes
        ).numpy()

    def _read_classes(self, reader: PixelReader) -> tuple[list[_Part], list[NDArray]]:
        """Read a folder's images as RGB, with their class names, for each of its one or two splits."""
        with ImageSearch(reader.path) as search:
            splits = [search.classes(folders) for folders in search.splits(labelled=True).values()]
        check_size(str(reader.path), sum(map(len, splits)) * self.size**2 * 3)
        parts = []
        y = []
        for class_of_file, part in zip(
            splits, _read_parts(reader, [list(files) for files in splits]), strict=True
        ):
            parts.append(part._replace(images=np.broadcast_to(part.images, (*part.images.shape[:3], 3))))
            y.append(np.array(list(class_of_file.values()))[part.sources])
        return parts, y


def _read_parts(reader: PixelReader, splits: Sequence[Sequence[Source]]) -> list[_Part]:
    """Read the sources of all splits together, since they share their pixel ranges."""
    images, hashes = reader.read_with_hashes(list(chain.from_iterable(splits)))
    parts = []
    start = 0
    for sources in splits:
        own = slice(start, start + len(sources))
        source_of_image = np.repeat(np.arange(len(sources)), [len(frames) for frames in images[own]])
        parts.append(_Part(joined(images[own]), np.concatenate(hashes[own]), source_of_image))
        start = own.stop
    return parts


def _locate(given: str) -> tuple[Path, str]:
    """Return the data's path, and the name that records show for it."""
    path = Path(given).expanduser()
    if not path.exists():
        raise MissingDataError(f"{path} does not exist. Give an npz file or a folder as data.path.")
    return path, path.resolve().name if path.is_dir() else path.stem


def _read_npz(
    data: ImageFile | LabelledImageFile, path: Path, labelled: bool
) -> tuple[dict[str, Stack], list[NDArray]]:
    """Read an npz file, and refuse the settings that would have no effect on it."""
    _refuse_unused(data, "frames", reason="is an npz file")
    stacks, labels = read_archive(path, labelled)
    if all(stack.alpha is None for stack in stacks.values()):
        _refuse_unused(data, "background", reason="has no transparent pixels")
    return stacks, labels


def _refuse_unused(data: ImageFile | LabelledImageFile, setting: str, reason: str) -> None:
    """Raise an error if a setting that cannot have an effect differs from its default."""
    if getattr(data, setting) != getattr(type(data), setting):
        raise InputError(f"{setting} has no effect on {data.path}, which {reason}")


def _require_variety(path: Path, split: str, images: NDArray) -> None:
    if all((image == images[0]).all() for image in images):
        raise InputError(f"the {split} images of {path} are all the same. Check background and pixel_range.")


def _channels_first(part: _Part, channels: int) -> _Part:
    """Reshape the images to `(n, channels, height, width)`, dropping or repeating the channels of grey."""
    images = np.broadcast_to(part.images[..., :channels], (*part.images.shape[:3], channels))
    return part._replace(images=images.transpose(0, 3, 1, 2))
