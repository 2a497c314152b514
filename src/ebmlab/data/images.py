"""Images held in memory, with labels or without, whatever file they came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.files.arrays import digest
from ebmlab.files.preprocessing import Preprocessing
from ebmlab.randomness import stream

PIXEL_RANGE = (-1.0, 1.0)
MAX_BYTES = 2**30
MAX_CLASSES = 1000
ARRAYS = ("x_train", "y_train", "x_test", "y_test")


@dataclass(frozen=True, eq=False)
class LabelledImages:
    """Images as uint8 `(n, height, width, channels)`; labels as int64 indices into `class_names`."""

    name: str
    x_train: Tensor
    y_train: Tensor
    x_test: Tensor
    y_test: Tensor
    class_names: tuple[str, ...]
    pixel_ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)  # in which they were read
    background: str = "white"  # and what showed through transparent pixels

    @classmethod
    def from_arrays(
        cls, name: str, x_train: NDArray, y_train: NDArray, x_test: NDArray, y_test: NDArray
    ) -> "LabelledImages":
        """Check and convert arrays. Labels are whole numbers or text, and are renumbered in sorted order."""
        check_size(name, x_train.size + x_test.size)
        if not x_train.dtype == x_test.dtype == np.uint8:
            raise InputError(
                f"{name} must be uint8 pixels from 0 to 255, not {x_train.dtype} and {x_test.dtype}"
            )
        x_train, x_test = channels_last(f"{name}: x_train", x_train), channels_last(f"{name}: x_test", x_test)
        if x_train.shape[1:] != x_test.shape[1:]:
            shapes = f"{x_train.shape[1:]} but test images are {x_test.shape[1:]}"
            raise InputError(f"{name}: training images are {shapes}")
        y_train = checked_labels(name, "y_train", y_train, len(x_train))
        y_test = checked_labels(name, "y_test", y_test, len(x_test))
        classes = np.unique(y_train)
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise InputError(f"{name} has {len(classes)} classes; it needs from 2 to {MAX_CLASSES}")
        unshared = set(classes.tolist()) ^ set(np.unique(y_test).tolist())
        if unshared:
            listed = ", ".join(sorted(map(repr, unshared))[:10])
            raise InputError(f"{name}: every class needs training and test images; these lack one: {listed}")
        arrays = (x_train, classes.searchsorted(y_train), x_test, classes.searchsorted(y_test))
        tensors = [torch.from_numpy(np.require(array, requirements=("C", "W"))) for array in arrays]
        return cls(name, tensors[0], tensors[1], tensors[2], tensors[3], tuple(map(str, classes)))

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """(channels, height, width), as an energy receives an image."""
        height, width, channels = self.x_train.shape[1:]
        return channels, height, width

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(classes=list(self.class_names), pixel_ranges=_unusual(self.pixel_ranges))

    @cached_property
    def digest(self) -> str:
        return digest(*(getattr(self, key).numpy() for key in ARRAYS))

    def for_validation(self, share: float = 0.1) -> "LabelledImages":
        """The set for tuning: a fixed share of each class's training images replaces the test images."""
        held = held_out_rows(self.name, self.y_train, self.class_names, share, "validation")
        x, y = self.x_train, self.y_train
        name = f"{self.name} (validation)"
        return LabelledImages(name, x[~held], y[~held], x[held], y[held], self.class_names)


def held_out_rows(
    name: str, labels: Tensor, class_names: Sequence[str], share: float, purpose: str
) -> Tensor:
    """A mask of `share` of each class, and at least one image. It does not depend on a run's seed."""
    if not 0 < share < 1:
        raise InputError(f"the {purpose} share must lie between 0 and 1, not {share}")
    held = torch.zeros(len(labels), dtype=torch.bool)
    for label, class_name in enumerate(class_names):
        rows = (labels == label).nonzero()[:, 0]
        if len(rows) < 2:
            raise InputError(f"{name}: class {class_name!r} needs two images to hold one out for {purpose}")
        count = min(max(round(share * len(rows)), 1), len(rows) - 1)
        held[rows[torch.randperm(len(rows), generator=stream(0, purpose, label))[:count]]] = True
    return held


def check_size(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{name} needs {size / 2**30:.2f} GiB in memory; the limit is {MAX_BYTES / 2**30:g} GiB. "
            "Use fewer or smaller images."
        )


def channels_last(name: str, images: NDArray, alpha: bool = False) -> NDArray:
    """`(n, height, width, channels)`, from grey, RGB or, with `alpha`, RGBA images in either order."""
    shaped = images[..., None] if images.ndim == 3 else images
    if shaped.ndim == 4 and shaped.size:
        for channels in ((1, 3), (4,))[: 1 + alpha]:
            for axis in (3, 1):
                if shaped.shape[axis] in channels:
                    return np.moveaxis(shaped, axis, 3)
    raise InputError(
        f"{name} has shape {images.shape}; it needs (n, height, width) with at least one image, "
        f"and {'1, 3 or 4' if alpha else '1 or 3'} channels first or last if it has any"
    )


def checked_labels(name: str, key: str, labels: NDArray, count: int) -> NDArray:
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


@dataclass(frozen=True)
class ImageSet:
    """Three splits of `(n, channels, height, width)` uint8 images."""

    name: str
    train: Tensor
    validation: Tensor
    test: Tensor
    stands_in_for: str | None = None
    digits: bool = False  # whether they are digits in MNIST's frame, which the shipped classifier can read
    pixel_ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)  # in which they were read
    background: str = "white"  # and what showed through transparent pixels

    @classmethod
    def without_labels(cls, data: LabelledImages) -> "ImageSet":
        """Views of the same images, with the last tenth of the training images held out for validation."""
        train, test = (images.permute(0, 3, 1, 2) for images in (data.x_train, data.x_test))
        held = max(2, len(train) // 10)
        return cls(data.name, train[:-held], train[-held:], test)

    @cached_property
    def digest(self) -> str:
        return digest(self.train, self.validation, self.test)

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(pixel_ranges=_unusual(self.pixel_ranges))


def _unusual(ranges: Mapping[str, Sequence[float]]) -> dict[str, list[float]]:
    return {kind: [*map(float, ends)] for kind, ends in ranges.items() if (kind, *ends) != ("uint8", 0, 255)}


def to_pixels(images: Tensor) -> Tensor:
    """uint8 to floats in [-1, 1]: the one conversion for training and for scoring."""
    return images.float() / 127.5 - 1


def to_bytes(pixels: Tensor) -> Tensor:
    """The inverse of `to_pixels`, so that generated images are scored exactly as real ones are."""
    if not (pixels.abs() <= 1).all():
        raise InputError(f"pixels must lie in [-1, 1], but reach {float(pixels.abs().max()):g}")
    return ((pixels + 1) * 127.5).round().to(torch.uint8).cpu()
