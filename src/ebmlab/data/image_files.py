"""Read a user's images from a folder or an npz file, and split them."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from ebmlab.data.image_archives import read_archive
from ebmlab.data.image_folders import SPLITS, ImageSearch
from ebmlab.data.image_stacks import Frames, Range, Stack
from ebmlab.data.images import ImageSet, LabelledImages, check_size, held_out_rows
from ebmlab.data.pixels import Background, PixelReader, Source, joined
from ebmlab.errors import InputError, MissingDataError

MAX_SIDE = 128
MAX_KEPT_SIDE = 64  # images that share a size up to this are not resized by default
DEFAULT_SIDE = 32
MIN_IMAGES = 2  # in each split


@dataclass(frozen=True)
class ImageFile:
    """Load your own unlabelled images, for generation. They may take up to 1 GiB as pixels.

    If every image is grey, they get one channel, and otherwise three. A split that the data lacks is held
    out of the training images. It is chosen by the images' content, so neither their names, their order
    nor a run's seed matters.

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

    def __post_init__(self) -> None:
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
        all_sources = list(chain.from_iterable(sources.values()))
        reader = self._reader(path, all_sources)
        parts = iter(reader.read(all_sources))
        splits = {split: joined(list(islice(parts, len(own)))) for split, own in sources.items()}
        is_grey = all((images == images[..., :1]).all() for images in splits.values())
        splits = {split: _shuffled(images, 1 if is_grey else 3) for split, images in splits.items()}
        total = len(splits["train"])
        for split, share in self._shares_to_hold_out(sources).items():
            count = max(MIN_IMAGES, round(share * total))
            splits[split] = splits["train"][-count:]
            splits["train"] = splits["train"][:-count]
        for split, images in splits.items():
            if len(images) < MIN_IMAGES:
                raise InputError(
                    f"{path} has too few images: {len(images)} for {split}, which needs {MIN_IMAGES}"
                )
            _require_variety(path, split, images)
        train, validation, test = (torch.from_numpy(splits[split]) for split in SPLITS)
        return ImageSet(name, train, validation, test, pixel_ranges=reader.ranges, background=self.background)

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

    def __post_init__(self) -> None:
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
        # `x` and `y` hold the training split, and then the test split if the data has one.
        if path.is_dir():
            x, y = self._read_classes(replace(reader, size=(self.size, self.size)))
        else:
            _refuse_unused(self, "size", reason="is an npz file")
            stacks, y = _read_npz(self, path, labelled=True)
            x = reader.read(list(stacks.values()))
        if len(x) == 2:
            _refuse_unused(self, "test_share", reason="has its own test images")
        else:
            classes, labels = np.unique(y[0], return_inverse=True)
            held = held_out_rows(
                name, torch.tensor(labels), classes.tolist(), self.test_share, "test"
            ).numpy()
            x = [x[0][~held], x[0][held]]
            y = [y[0][~held], y[0][held]]
        if path.is_dir() and all(label.isdecimal() and label == str(int(label)) for label in {*y[0], *y[1]}):
            y = [labels.astype(np.int64) for labels in y]  # so that class 10 follows 9, as in an npz file
        _require_variety(path, "train", x[0])
        images = LabelledImages.from_arrays(name, x[0], y[0], x[1], y[1])
        return replace(images, pixel_ranges=reader.ranges, background=self.background)

    def _read_classes(self, reader: PixelReader) -> tuple[list[NDArray], list[NDArray]]:
        """Read a folder's images as RGB, with their class names, for each of its one or two splits."""
        with ImageSearch(reader.path) as search:
            splits = [search.classes(folders) for folders in search.splits(labelled=True).values()]
        files = list(chain.from_iterable(splits))
        check_size(str(reader.path), len(files) * self.size**2 * 3)
        parts = iter(reader.read(files))
        x, y = [], []
        for class_of_file in splits:
            own = [np.broadcast_to(part, (*part.shape[:3], 3)) for part in islice(parts, len(class_of_file))]
            x.append(joined(own))
            y.append(np.repeat(list(class_of_file.values()), [len(part) for part in own]))
        return x, y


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


def _shuffled(images: NDArray, channels: int) -> NDArray:
    """Put the channels first, and sort by hash, which mixes any classes and keeps duplicates together."""
    images = np.broadcast_to(images[..., :channels], (*images.shape[:3], channels)).transpose(0, 3, 1, 2)
    order = np.argsort([hashlib.sha256(image.tobytes()).hexdigest() for image in images])
    return np.ascontiguousarray(images[order])
