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

from ebmlab.data.image_folders import (
    NO_SPLIT,
    SPLITS,
    ImageSearch,
    train_and_test,
)
from ebmlab.data.images import ImageSet, LabelledImages, check_size, checked_labels, held_out_rows
from ebmlab.data.pixels import Background, Frames, PixelReader, Range, Source, Stack, joined, report
from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.npz import npz_arrays, npz_headers

IMAGE_KEYS = ("x_{}", "{}_x", "{}_images", "{}"), ("images", "x", "arr_0")  # of a split, and of all the data
LABEL_KEYS = ("y_{}", "{}_y", "{}_labels"), ("labels", "y", "arr_1")
LARGEST_SIDE, LARGEST_KEPT_SIDE, USUAL_SIDE = 128, 64, 32


@dataclass(frozen=True)
class ImageFile:
    """A user's images, of at most 1 GiB of pixels: an npz file, or a folder with images at any depth.

    Images are scaled and centre-cropped to `size` pixels a side. With no `size`, they keep theirs if
    they share one of at most 64 pixels a side, and otherwise get 32. If all are grey, they get one channel.

    A split that the file or the folder lacks is held out of the training images. It is chosen by the
    images' content, so neither their names, their order nor a run's seed matters.
    """

    kind: ClassVar = "image data"
    provenance: ClassVar = ("path", "pixel_range", "frames")  # the data's digest holds their effect

    path: str
    size: int | None = None
    background: Background = "white"
    validation_share: float = 0.1
    test_share: float = 0.1
    pixel_range: Range | None = None
    frames: Frames = None

    def __post_init__(self) -> None:
        if self.size is not None and not 1 <= self.size <= LARGEST_SIDE:
            raise InputError(f"size must be from 1 to {LARGEST_SIDE} pixels, not {self.size}")
        if min(self.validation_share, self.test_share) <= 0 or self.validation_share + self.test_share >= 1:
            raise InputError("validation_share and test_share must be positive, and add up to less than 1")

    def load(self, data_dir: Path) -> ImageSet:
        path, name = _locate(self.path)
        sources: dict[str, list[Source]] = {}
        if path.is_dir():
            with ImageSearch(path) as search:
                folders = search.splits(labelled=False)
                sources = {split: [*chain(*map(search.images, own))] for split, own in folders.items()}
        else:
            sources = {split: [stack] for split, stack in _read_npz(self, path, labelled=False)[0].items()}
        everything, side = [*chain(*sources.values())], self.size or USUAL_SIDE
        reader = PixelReader(path, self.background, self.pixel_range, self.frames, (side, side), draft=True)
        parts = iter((reader if self.size else _at_shared_size(reader, everything)).read(everything))
        splits = {split: joined([*islice(parts, len(own))]) for split, own in sources.items()}
        grey = all((images == images[..., :1]).all() for images in splits.values())
        splits = {split: _shuffled(images, 1 if grey else 3) for split, images in splits.items()}
        total = len(splits["train"])
        for split in ("test", "validation"):
            if split in splits:
                _refuse_unused(self, f"has its own {split} images", f"{split}_share")
            else:
                count = max(2, round(getattr(self, f"{split}_share") * total))
                splits["train"], splits[split] = splits["train"][:-count], splits["train"][-count:]
        for split, images in splits.items():
            if len(images) < 2:
                raise InputError(f"{path} has too few images: {len(images)} for {split}, which needs 2")
            _require_variety(path, split, images)
        train, validation, test = (torch.from_numpy(splits[split]) for split in SPLITS)
        return ImageSet(name, train, validation, test, pixel_ranges=reader.ranges, background=self.background)


@dataclass(frozen=True)
class LabelledImageFile:
    """A user's labelled images: at most 1 GiB of pixels, in at most 1,000 classes.

    `path` is an npz file with `x_train` and `y_train`, whose images keep their size, or a folder with
    `<class>/` or `train/<class>/`, whose images become RGB and are scaled and centre-cropped to `size`.
    Without test images of its own, `test_share` of each class is held out, the same for every seed.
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
        path, name = _locate(self.path)
        reader = PixelReader(path, self.background, self.pixel_range, self.frames)
        if path.is_dir():
            x, y = self._read_classes(replace(reader, size=(self.size, self.size)))
        else:
            _refuse_unused(self, "is an npz file", "size")
            stacks, y = _read_npz(self, path, labelled=True)
            x = reader.read([*stacks.values()])
        if len(x) == 2:
            _refuse_unused(self, "has its own test images", "test_share")
        else:
            classes, indices = np.unique(y[0], return_inverse=True)
            held = held_out_rows(name, torch.tensor(indices), classes.tolist(), self.test_share, "test")
            x, y = ([whole[~held.numpy()], whole[held.numpy()]] for whole in (x[0], y[0]))
        if path.is_dir() and all(label.isdecimal() and label == str(int(label)) for label in {*y[0], *y[1]}):
            y = [labels.astype(np.int64) for labels in y]  # so that class 10 follows 9, as in an npz file
        _require_variety(path, "train", x[0])
        images = LabelledImages.from_arrays(name, x[0], y[0], x[1], y[1])
        return replace(images, pixel_ranges=reader.ranges, background=self.background)

    def _read_classes(self, reader: PixelReader) -> tuple[list[NDArray], list[NDArray]]:
        """The images and the labels of the training split, then of any test split."""
        with ImageSearch(reader.path) as search:
            splits = [search.classes(folders) for folders in search.splits(labelled=True).values()]
        files = [*chain(*splits)]
        check_size(str(reader.path), len(files) * self.size**2 * 3)
        parts, x, y = iter(reader.read(files)), [], []
        for labels in splits:
            own = [np.broadcast_to(part, (*part.shape[:3], 3)) for part in islice(parts, len(labels))]
            x.append(joined(own))
            y.append(np.repeat([*labels.values()], [len(part) for part in own]))
        return x, y


def _locate(given: str) -> tuple[Path, str]:
    path = Path(given).expanduser()
    if not path.exists():
        raise MissingDataError(f"{path} does not exist. Give an npz file or a folder as data.path.")
    return path, path.resolve().name if path.is_dir() else path.stem


def _refuse_unused(data: ImageFile | LabelledImageFile, reason: str, setting: str) -> None:
    if getattr(data, setting) != getattr(type(data), setting):
        raise InputError(f"{setting} has no effect on {data.path}, which {reason}")


def _require_variety(path: Path, split: str, images: NDArray) -> None:
    if all((image == images[0]).all() for image in images):
        raise InputError(f"the {split} images of {path} are all the same. Check background and pixel_range.")


def _at_shared_size(reader: PixelReader, sources: Sequence[Source]) -> PixelReader:
    sizes = set()
    for _, stack in reader.stacks(sources):
        sizes.add(size := (stack.colours.shape[2], stack.colours.shape[1]))
        if len(sizes) > 1 or max(size) > LARGEST_KEPT_SIDE:
            return reader
    return replace(reader, size=sizes.pop())


def _shuffled(images: NDArray, channels: int) -> NDArray:
    """Channels first, in the order of the images' hashes: that mixes classes, but keeps twins together."""
    images = np.broadcast_to(images[..., :channels], (*images.shape[:3], channels)).transpose(0, 3, 1, 2)
    order = np.argsort([hashlib.sha256(image.tobytes()).hexdigest() for image in images])
    return np.ascontiguousarray(images[order])


def _read_npz(
    data: ImageFile | LabelledImageFile, path: Path, labelled: bool
) -> tuple[dict[str, Stack], list[NDArray]]:
    """Each split's images and, if they are wanted, its labels."""
    _refuse_unused(data, "is an npz file", "frames")
    headers = npz_headers(path)

    images = {"train": next(iter(headers))} if len(headers) == 1 else _split_keys(headers, *IMAGE_KEYS)
    labels, held = _split_keys(headers, *LABEL_KEYS), ", ".join(islice(headers, 12)) or "nothing"
    if "train" not in images:
        raise InputError(f"{path} must hold an array called images or x_train, but holds {held}")
    if labelled:
        images = {split: images[split] for split in train_and_test(path, images)}
        if missing := [f"y_{split}" for split in images if split not in labels]:
            raise InputError(f"{path} lacks {', '.join(missing)}. It holds {held}")
    wanted = [*images.values(), *(labels[split] for split in images if labelled)]
    known = [*wanted, *(key for key in labels.values() if len(headers[key].shape) < 3)]
    report(path, f"these are not read, {NO_SPLIT}", (key for key in headers if key not in known))
    check_size(str(path), sum(headers[key].size * headers[key].dtype.itemsize for key in wanted))
    arrays = dict(zip(wanted, npz_arrays(path, wanted), strict=True))
    stacks = {split: Stack.of_array(key, arrays[key]) for split, key in images.items()}
    if all(stack.alpha is None for stack in stacks.values()):
        _refuse_unused(data, "has no transparent pixels", "background")
    counts = {labels[split]: len(stack.colours) for split, stack in stacks.items() if labelled}
    return stacks, [checked_labels(str(path), key, arrays[key], count) for key, count in counts.items()]


def _split_keys(held: Collection[str], patterns: Sequence[str], whole: Sequence[str]) -> dict[str, str]:
    """For each split, the array with the first of its possible names."""
    names = [(split, form.format(word)) for form in patterns for split in SPLITS for word in SPLITS[split]]
    names += [("train", name) for name in whole]
    return {split: key for split, name in reversed(names) for key in held if key.lower() == name}
