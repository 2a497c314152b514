"""Image sets for generation: their type, MNIST, and scikit-learn's digits as its stand-in."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from ebmlab.data.digest import digest
from ebmlab.data.labelled import LabelledImages
from ebmlab.data.mnist import MIRRORS, read_mnist
from ebmlab.errors import InputError, MissingDataError

PIXEL_RANGE = (-1.0, 1.0)


@dataclass(frozen=True)
class ImageSet:
    """Three splits of `(n, channels, height, width)` uint8 images."""

    name: str
    train: Tensor
    validation: Tensor
    test: Tensor
    stands_in_for: str | None = None
    digits: bool = False  # whether they are digits in MNIST's frame, which the shipped classifier can read

    @classmethod
    def without_labels(cls, data: LabelledImages) -> "ImageSet":
        """Views of the same images, with the last tenth of the training images held out for validation."""
        train, test = (images.permute(0, 3, 1, 2) for images in (data.x_train, data.x_test))
        held = max(2, len(train) // 10)
        return cls(data.name, train[:-held], train[-held:], test)

    @cached_property
    def digest(self) -> str:
        return digest(self.train, self.validation, self.test)


def to_pixels(images: Tensor) -> Tensor:
    """uint8 to floats in [-1, 1]: the one conversion for training and for scoring."""
    return images.float() / 127.5 - 1


def to_bytes(pixels: Tensor) -> Tensor:
    """The inverse of `to_pixels`, so that generated images are scored exactly as real ones are."""
    if not (pixels.abs() <= 1).all():
        raise InputError(f"pixels must lie in [-1, 1], but reach {float(pixels.abs().max()):g}")
    return ((pixels + 1) * 127.5).round().to(torch.uint8).cpu()


@dataclass(frozen=True)
class Mnist:
    """MNIST, with the last `validation` training images held out.

    With `stand_in`, missing files give scikit-learn's digits under their own name, not an error.
    """

    kind: ClassVar = "image data"
    provenance: ClassVar = ("mirrors", "stand_in")

    validation: int = 5000
    stand_in: bool = False
    mirrors: tuple[str, ...] = MIRRORS

    def __post_init__(self) -> None:
        if not 2 <= self.validation <= 30000:
            raise InputError(f"validation must be from 2 to 30000 images, not {self.validation}")

    def load(self, data_dir: Path) -> ImageSet:
        try:
            x_train, _, x_test, _ = read_mnist(data_dir, self.mirrors)
        except MissingDataError:
            if not self.stand_in:
                raise
            return replace(BundledDigits().load(data_dir), stands_in_for="MNIST")
        train, test = (torch.from_numpy(images)[:, None] for images in (x_train, x_test))
        return ImageSet("MNIST", train[: -self.validation], train[-self.validation :], test, digits=True)


@dataclass(frozen=True)
class BundledDigits:
    """The 1,797 8×8 digits that scikit-learn ships (Alpaydin and Kaynak), enlarged to MNIST's frame."""

    kind: ClassVar = "image data"

    def load(self, data_dir: Path) -> ImageSet:
        from sklearn.datasets import load_digits  # slow to import, and seldom needed

        # Whole-number arithmetic, so that every machine gets the same pixels and the same run ids.
        small = torch.from_numpy(load_digits().images).long()[:, None]
        blocks = small.repeat_interleave(3, -1).repeat_interleave(3, -2)
        sums = torch.nn.functional.pad(blocks, (3, 3, 3, 3)).unfold(2, 3, 1).unfold(3, 3, 1).sum((-1, -2))
        images = (sums * 255 // (9 * 16)).to(torch.uint8)
        train, validation, test = images.split([1197, 200, 400])
        return ImageSet("scikit-learn digits", train, validation, test, digits=True)
