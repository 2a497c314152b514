"""Hold images in memory, with or without labels, whatever their source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.data.splits import Hashes, SplitBy, held_out_by_content, split_by_content
from ebmlab.errors import InputError
from ebmlab.files.arrays import digest
from ebmlab.files.preprocessing import Preprocessing
from ebmlab.randomness import stream

PIXEL_RANGE = (-1.0, 1.0)
MAX_BYTES = 2**30
MAX_CLASSES = 1000
MIN_IMAGES = 2  # in each split of an `ImageSet`
ARRAYS = ("x_train", "y_train", "x_test", "y_test")


@dataclass(frozen=True, eq=False)
class LabelledImages:
    """Hold the training and test images of a classification task.

    Build one with `from_arrays`, which checks and converts your arrays.

    Args:
        name: The name that records and reports show.
        x_train: Training images, as uint8 shaped `(n, height, width, channels)`.
        y_train: Their labels, as int64 indices into `class_names`, shaped `(n,)`.
        x_test: Test images, like `x_train`.
        y_test: Their labels, like `y_train`.
        class_names: The name of each class.
        pixel_ranges: For each dtype that the source had, the values that were read as black and white.
        background: The colour that was put behind transparent pixels.
        row_hashes: For images from a user's files, a uint64 hash of each, under "train" and "test".
        split_by: How further splits are drawn: by each image's "content", which needs `row_hashes`, or by
            its "position".

    Example:
        >>> x, y = np.zeros((4, 8, 8), np.uint8), np.array(["cat", "dog", "cat", "dog"])
        >>> data = LabelledImages.from_arrays("pets", x[:2], y[:2], x[2:], y[2:])
        >>> data.image_shape, data.class_names, data.y_train
        ((1, 8, 8), ('cat', 'dog'), tensor([0, 1]))
    """

    name: str
    x_train: Tensor
    y_train: Tensor
    x_test: Tensor
    y_test: Tensor
    class_names: tuple[str, ...]
    pixel_ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    background: str = "white"
    row_hashes: Mapping[str, Hashes] = field(default_factory=dict)
    split_by: SplitBy = "position"

    @classmethod
    def from_arrays(
        cls, name: str, x_train: NDArray, y_train: NDArray, x_test: NDArray, y_test: NDArray
    ) -> "LabelledImages":
        """Check NumPy arrays of images and labels, and convert them.

        Args:
            name: The name that records and reports show.
            x_train: uint8 images, shaped `(n, height, width)`, or with 1 or 3 channels first or last.
            y_train: Whole numbers or text, shaped `(n,)` or `(n, 1)`.
            x_test: Test images of the same size.
            y_test: Their labels. Every class needs both training and test images.

        Returns:
            The images with their channels last, and the classes numbered from 0 in sorted order.
        """
        check_size(name, x_train.size + x_test.size)
        if not x_train.dtype == x_test.dtype == np.uint8:
            raise InputError(
                f"{name} must be uint8 pixels from 0 to 255, not {x_train.dtype} and {x_test.dtype}"
            )
        x_train = channels_last(f"{name}: x_train", x_train)
        x_test = channels_last(f"{name}: x_test", x_test)
        if x_train.shape[1:] != x_test.shape[1:]:
            raise InputError(
                f"{name}: training images are {x_train.shape[1:]} but test images are {x_test.shape[1:]}"
            )
        y_train = checked_labels(name, "y_train", y_train, len(x_train))
        y_test = checked_labels(name, "y_test", y_test, len(x_test))
        classes = np.unique(y_train)
        if not 2 <= len(classes) <= MAX_CLASSES:
            found = "only 1 class" if len(classes) == 1 else f"{len(classes)} classes"
            raise InputError(f"{name} has {found}; it needs from 2 to {MAX_CLASSES}")
        unshared = set(classes.tolist()) ^ set(np.unique(y_test).tolist())
        if unshared:
            listed = ", ".join(sorted(map(repr, unshared))[:10])
            raise InputError(f"{name}: every class needs training and test images; these lack one: {listed}")
        return cls(
            name,
            x_train=_as_tensor(x_train),
            y_train=_as_tensor(classes.searchsorted(y_train)),
            x_test=_as_tensor(x_test),
            y_test=_as_tensor(classes.searchsorted(y_test)),
            class_names=tuple(map(str, classes)),
        )

    @property
    def classes(self) -> int:
        """Return the number of classes."""
        return len(self.class_names)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """Return (channels, height, width), the shape in which an energy receives an image."""
        height, width, channels = self.x_train.shape[1:]
        return channels, height, width

    @property
    def preprocessing(self) -> Preprocessing:
        """Describe what a trained model must remember to read new images and name their classes."""
        return Preprocessing(classes=list(self.class_names), pixel_ranges=_ranges_to_store(self.pixel_ranges))

    @cached_property
    def digest(self) -> str:
        """Hash the images and their labels."""
        return digest(*(getattr(self, key).numpy() for key in ARRAYS))

    def for_validation(self, share: float = 0.1) -> "LabelledImages":
        """Return the data for tuning, in which some of the training images replace the test images.

        Args:
            share: The share of each class to hold out. The same images are held out for every seed.
        """
        hashes = self.row_hashes.get("train")
        by_content = hashes if self.split_by == "content" else None
        held = held_out_rows(self.name, self.y_train, self.class_names, share, "validation", by_content)
        row_hashes = {}
        if hashes is not None:
            row_hashes = {"train": hashes[~held.numpy()], "test": hashes[held.numpy()]}
        return LabelledImages(
            f"{self.name} (validation)",
            x_train=self.x_train[~held],
            y_train=self.y_train[~held],
            x_test=self.x_train[held],
            y_test=self.y_train[held],
            class_names=self.class_names,
            row_hashes=row_hashes,
            split_by=self.split_by,
        )


@dataclass(frozen=True)
class ImageSet:
    """Hold three splits of unlabelled images, for generation.

    Args:
        name: The name that records and reports show.
        train: Training images, as uint8 shaped `(n, channels, height, width)`.
        validation: Validation images, like `train`.
        test: Test images, like `train`.
        stands_in_for: The name of the missing data set that this one replaces, if any.
        digits: Whether these are digits in MNIST's format, which the shipped digit classifier can read.
        pixel_ranges: For each dtype that the source had, the values that were read as black and white.
        background: The colour that was put behind transparent pixels.
        row_hashes: For images from a user's files, a uint64 hash of each, under its split's name.

    Example:
        >>> images = torch.randint(256, (100, 3, 16, 16), dtype=torch.uint8)
        >>> data = ImageSet("noise", images[:80], images[80:90], images[90:])
        >>> data.test.shape
        torch.Size([10, 3, 16, 16])
    """

    name: str
    train: Tensor
    validation: Tensor
    test: Tensor
    stands_in_for: str | None = None
    digits: bool = False
    pixel_ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)
    background: str = "white"
    row_hashes: Mapping[str, Hashes] = field(default_factory=dict)

    @classmethod
    def without_labels(cls, data: LabelledImages) -> "ImageSet":
        """Drop the labels of `data`, and hold out a tenth of its training images for validation."""
        train = data.x_train.permute(0, 3, 1, 2)
        test = data.x_test.permute(0, 3, 1, 2)
        rows: Mapping[str, NDArray | slice]
        if data.split_by == "content":
            rows = split_by_content(
                data.name,
                data.row_hashes["train"],
                {"validation": 0.1},
                "unlabelled images",
                minimum=MIN_IMAGES,
                unit="images",
            )
        else:
            held = max(MIN_IMAGES, len(train) // 10)
            rows = {"train": slice(None, -held), "validation": slice(-held, None)}
        row_hashes = {}
        if data.row_hashes:
            row_hashes = {split: data.row_hashes["train"][own] for split, own in rows.items()}
            row_hashes["test"] = data.row_hashes["test"]
        return cls(data.name, train[rows["train"]], train[rows["validation"]], test, row_hashes=row_hashes)

    @cached_property
    def digest(self) -> str:
        """Hash the images."""
        return digest(self.train, self.validation, self.test)

    @property
    def preprocessing(self) -> Preprocessing:
        """Describe what a trained model must remember to read new images."""
        return Preprocessing(pixel_ranges=_ranges_to_store(self.pixel_ranges))


@dataclass(frozen=True, kw_only=True)
class LabelledImageSet(ImageSet):
    """Hold three splits of images with their classes, for class-conditional generation.

    It takes the arguments of `ImageSet`, and the labels and `class_names` by keyword.

    Args:
        name: The name that records and reports show.
        train: Training images, as uint8 shaped `(n, channels, height, width)`.
        validation: Validation images, like `train`.
        test: Test images, like `train`.
        stands_in_for: The name of the missing data set that this one replaces, if any.
        digits: Whether these are digits in MNIST's format.
        pixel_ranges: For each dtype that the source had, the values that were read as black and white.
        background: The colour that was put behind transparent pixels.
        row_hashes: For images from a user's files, a uint64 hash of each, under its split's name.
        y_train: The training images' labels, as int64 indices into `class_names`, shaped `(n,)`.
        y_validation: The validation images' labels, like `y_train`.
        y_test: The test images' labels, like `y_train`.
        class_names: The name of each class.

    Example:
        >>> x, y = np.zeros((40, 8, 8), np.uint8), np.array(["cat", "dog"] * 20)
        >>> data = LabelledImageSet.of(LabelledImages.from_arrays("pets", x, y, x, y))
        >>> data.train.shape, data.y_validation.bincount()
        (torch.Size([36, 1, 8, 8]), tensor([2, 2]))
    """

    y_train: Tensor
    y_validation: Tensor
    y_test: Tensor
    class_names: tuple[str, ...]

    @classmethod
    def of(cls, data: LabelledImages) -> "LabelledImageSet":
        """Hold out a tenth of each class's training images for validation, and shuffle the rest.

        If every image is grey, the result has one channel.
        """
        tuning = data.for_validation(0.1)
        # Folders are read class by class, but scoring takes the first training images as a fair sample.
        order = torch.randperm(len(tuning.y_train), generator=stream(0, "labelled images"))
        splits = [tuning.x_train[order], tuning.x_test, data.x_test]
        if all((images == images[..., :1]).all() for images in splits):
            splits = [images[..., :1] for images in splits]
        train, validation, test = (images.permute(0, 3, 1, 2).contiguous() for images in splits)
        row_hashes = {}
        if data.row_hashes:
            row_hashes = {
                "train": tuning.row_hashes["train"][order.numpy()],
                "validation": tuning.row_hashes["test"],
                "test": data.row_hashes["test"],
            }
        return cls(
            data.name,
            train,
            validation,
            test,
            pixel_ranges=data.pixel_ranges,
            background=data.background,
            row_hashes=row_hashes,
            y_train=tuning.y_train[order],
            y_validation=tuning.y_test,
            y_test=data.y_test,
            class_names=data.class_names,
        )

    @cached_property
    def digest(self) -> str:
        """Hash the images and their labels."""
        return digest(self.train, self.validation, self.test, self.y_train, self.y_validation, self.y_test)

    @property
    def preprocessing(self) -> Preprocessing:
        """Describe what a trained model must remember to read new images and name their classes."""
        return Preprocessing(classes=list(self.class_names), pixel_ranges=_ranges_to_store(self.pixel_ranges))


def held_out_rows(
    name: str, labels: Tensor, class_names: Sequence[str], share: float, purpose: str, hashes: Hashes | None
) -> Tensor:
    """Mark `share` of each class, leaving at least one image on each side. No run's seed affects this.

    The images are chosen by their `hashes` if those are given, and otherwise by their positions.
    """
    if not 0 < share < 1:
        raise InputError(f"the {purpose} share must lie between 0 and 1, not {share}")
    if hashes is not None:
        return torch.from_numpy(
            held_out_by_content(name, hashes, labels.numpy(), class_names, share, purpose)
        )
    held = torch.zeros(len(labels), dtype=torch.bool)
    for label, class_name in enumerate(class_names):
        rows = (labels == label).nonzero()[:, 0]
        if len(rows) < 2:
            raise InputError(f"{name}: class {class_name!r} needs two images to hold one out for {purpose}")
        count = min(max(round(share * len(rows)), 1), len(rows) - 1)
        order = torch.randperm(len(rows), generator=stream(0, purpose, label))
        held[rows[order[:count]]] = True
    return held


def check_size(name: str, size: int) -> None:
    """Refuse images that would take more than `MAX_BYTES` of memory. `size` is in bytes."""
    if size > MAX_BYTES:
        raise InputError(
            f"{name} needs {size / 2**30:.2f} GiB in memory; the limit is {MAX_BYTES / 2**30:g} GiB. "
            "Use fewer or smaller images."
        )


def channels_last(name: str, images: NDArray, alpha: bool = False) -> NDArray:
    """Reshape grey or RGB images to `(n, height, width, channels)`. With `alpha`, RGBA is accepted too."""
    shaped = images[..., None] if images.ndim == 3 else images
    # An axis of length 4 is taken for the channels only if neither end has length 1 or 3.
    channel_counts = [(1, 3), (4,)] if alpha else [(1, 3)]
    if shaped.ndim == 4 and shaped.size:
        for counts in channel_counts:
            for axis in (3, 1):
                if shaped.shape[axis] in counts:
                    return np.moveaxis(shaped, axis, 3)
    raise InputError(
        f"{name} has shape {images.shape}; it needs (n, height, width) with at least one image, "
        f"and {'1, 3 or 4' if alpha else '1 or 3'} channels first or last if it has any"
    )


def checked_labels(name: str, key: str, labels: NDArray, count: int) -> NDArray:
    """Return the labels of `count` images as a vector of text or int64. `key` names the array in errors."""
    if labels.shape not in ((count,), (count, 1)):
        raise InputError(
            f"{name}: {key} has shape {labels.shape}; it needs one label for each of {count} images"
        )
    labels = labels.reshape(-1)
    if labels.dtype.kind == "U":
        return labels
    if labels.dtype.kind not in "biuf" or not (np.isfinite(labels).all() and (labels % 1 == 0).all()):
        raise InputError(f"{name}: {key} must hold whole numbers or text")
    return labels.astype(np.int64)


def to_pixels(images: Tensor) -> Tensor:
    """Convert uint8 images to floats in [-1, 1]. Training and scoring share this one conversion."""
    return images.float() / 127.5 - 1


def to_bytes(pixels: Tensor) -> Tensor:
    """Invert `to_pixels`, so that generated images are scored exactly as real ones are."""
    if not (pixels.abs() <= 1).all():
        raise InputError(f"pixels must lie in [-1, 1], but reach {float(pixels.abs().max()):g}")
    return ((pixels + 1) * 127.5).round().to(torch.uint8).cpu()


def _as_tensor(array: NDArray) -> Tensor:
    """Share the array's memory, unless it must be copied to be contiguous and writable."""
    return torch.from_numpy(np.require(array, requirements=("C", "W")))


def _ranges_to_store(ranges: Mapping[str, Sequence[float]]) -> dict[str, list[float]]:
    """Return the pixel ranges as plain lists, without that of ordinary 8-bit images, which is assumed."""
    return {
        dtype: [float(black), float(white)]
        for dtype, (black, white) in ranges.items()
        if (dtype, black, white) != ("uint8", 0, 255)
    }
