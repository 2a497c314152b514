"""Download and read MNIST, and offer scikit-learn's digits as a stand-in for it."""

import gzip
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.data.images import ImageSet, LabelledImages, LabelledImageSet
from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.download import download

MIRRORS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
)
# For each file: its array's shape, the published MD5 of its archive, and the CRC-32 of its content.
FILES = {
    "train-images-idx3-ubyte": ((60000, 28, 28), "f68b3c2dcbeaaa9fbdd348bbdeb94873", 0xE9F4D8B3),
    "train-labels-idx1-ubyte": ((60000,), "d53e105ee54ea40749a09fcbcd1e9432", 0xE0CB4AD2),
    "t10k-images-idx3-ubyte": ((10000, 28, 28), "9fb629c4189551a2d022fa330f9573f3", 0x91373BDF),
    "t10k-labels-idx1-ubyte": ((10000,), "ec29112dd5afa0611ce80d1b7f02629c", 0x4AB9EFF9),
}


def read_mnist(data_dir: Path, mirrors: Sequence[str] = MIRRORS) -> tuple[NDArray[np.uint8], ...]:
    """Return (x_train, y_train, x_test, y_test), with images shaped `(n, 28, 28)`.

    The files may be gzipped or not, in `MNIST/raw`, `MNIST` or the folder itself. Nothing is
    written unless one is missing.
    """
    data_dir = Path(data_dir)
    found = {name: _find(data_dir, name) for name in FILES}
    # The files that exist are read first, so that a corrupt file is never reported as a missing one.
    arrays = {name: _read_idx(path, name) for name, path in found.items() if path}
    missing = [name for name in FILES if name not in arrays]
    folder = data_dir / "MNIST" / "raw"
    for name in missing:
        urls = [f"{mirror.rstrip('/')}/{name}.gz" for mirror in mirrors]
        _, md5, _ = FILES[name]
        try:
            arrays[name] = _read_idx(download(folder / f"{name}.gz", urls, f"md5:{md5}"), name)
        except MissingDataError as error:
            wanted = ", ".join(f"{name}.gz" for name in missing if name not in arrays)
            raise MissingDataError(f"MNIST needs {wanted} (gzipped or not) in {folder}. {error}") from None
    return tuple(arrays[name] for name in FILES)


def _find(data_dir: Path, name: str) -> Path | None:
    # The archives store the name as ".idx3-ubyte", which some tools restore.
    spellings = (name, f"{name}.gz", name.replace("-idx", ".idx"))
    paths = (data_dir / folder / spelling for folder in ("MNIST/raw", "MNIST", "") for spelling in spellings)
    return next((path for path in paths if path.is_file()), None)


def _read_idx(path: Path, name: str) -> NDArray[np.uint8]:
    """Read one of MNIST's files, and check its size and checksum."""
    shape, _, crc = FILES[name]
    header_size = 4 + 4 * len(shape)
    size = header_size + math.prod(shape)
    remedy = "Delete it, and it will be downloaded again, or replace it."
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(size + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({error}). {remedy}") from None
    if len(content) != size or zlib.crc32(content) != crc:
        cause = "its checksum differs" if len(content) == size else f"its content is not {size} bytes long"
        raise InputError(f"{path} is corrupt, or is not MNIST's file: {cause}. {remedy}")
    return np.frombuffer(content, np.uint8, offset=header_size).reshape(shape).copy()


@dataclass(frozen=True)
class Mnist:
    """Load the MNIST digits, for generation.

    Args:
        validation: How many of the last training images to hold out for validation.
        stand_in: Whether to load `BundledDigits`, under that set's own name, if MNIST is missing and
            cannot be downloaded. Otherwise that is an error.
        mirrors: The addresses of folders that hold MNIST's gzipped files, which are tried in order.
        labels: Whether to keep each image's digit. `load` then returns a `LabelledImageSet`.

    Example:
        >>> data = Mnist().load("data")
        >>> data.train.shape, len(data.validation), len(data.test)
        (torch.Size([55000, 1, 28, 28]), 5000, 10000)
    """

    kind: ClassVar = "image data"
    provenance: ClassVar = ("mirrors", "stand_in")

    validation: int = 5000
    stand_in: bool = False
    mirrors: tuple[str, ...] = MIRRORS
    labels: bool = False

    def __post_init__(self) -> None:
        if not 2 <= self.validation <= 30000:
            raise InputError(f"validation must be from 2 to 30000 images, not {self.validation}")

    def load(self, data_dir: Path) -> ImageSet:
        """Read the images, and download them first if they are missing.

        Args:
            data_dir: The folder that holds MNIST's four idx files, in `MNIST/raw`, in `MNIST` or directly.

        Returns:
            Three splits of uint8 images, each shaped `(n, 1, 28, 28)`.

        Raises:
            MissingDataError: A file is missing and could not be downloaded, and `stand_in` is false.
            InputError: A file is damaged.
        """
        try:
            x_train, y_train, x_test, y_test = read_mnist(data_dir, self.mirrors)
        except MissingDataError:
            if not self.stand_in:
                raise
            return replace(BundledDigits(self.labels).load(data_dir), stands_in_for="MNIST")
        sizes = [len(x_train) - self.validation, self.validation]
        images = [*torch.from_numpy(x_train)[:, None].split(sizes), torch.from_numpy(x_test)[:, None]]
        labels = [*torch.from_numpy(y_train).split(sizes), torch.from_numpy(y_test)] if self.labels else None
        return _digit_set("MNIST", images, labels)


@dataclass(frozen=True)
class BundledDigits:
    """Load the 1,797 digits that come with scikit-learn (Alpaydin and Kaynak). They need no download.

    The 8 × 8 images are enlarged, smoothed and padded to MNIST's 28 × 28 pixels.

    Args:
        labels: Whether to keep each image's digit. `load` then returns a `LabelledImageSet`.

    Example:
        >>> BundledDigits().load(".").train.shape
        torch.Size([1197, 1, 28, 28])
    """

    kind: ClassVar = "image data"

    labels: bool = False

    def load(self, data_dir: Path) -> ImageSet:
        """Load and enlarge the digits.

        Args:
            data_dir: Unused, because scikit-learn has the file.

        Returns:
            1,197 training, 200 validation and 400 test images, as uint8 shaped `(n, 1, 28, 28)`.
        """
        from sklearn.datasets import load_digits  # slow to import, and seldom needed

        digits = load_digits()
        # Integer arithmetic gives every machine the same pixels, and so the same run ids.
        small = torch.from_numpy(digits.images).long()[:, None]
        blocks = small.repeat_interleave(3, -1).repeat_interleave(3, -2)
        padded = torch.nn.functional.pad(blocks, (3, 3, 3, 3))
        # Average each 3 × 3 window, and rescale from [0, 16] to [0, 255].
        sums = padded.unfold(2, 3, 1).unfold(3, 3, 1).sum((-1, -2))
        images = (sums * 255 // (9 * 16)).to(torch.uint8)
        sizes = [1197, 200, 400]
        labels = torch.from_numpy(digits.target).split(sizes) if self.labels else None
        return _digit_set("scikit-learn digits", images.split(sizes), labels)


def _digit_set(name: str, images: Sequence[Tensor], labels: Sequence[Tensor] | None) -> ImageSet:
    """Collect the training, validation and test digits, with their labels if those are given."""
    train, validation, test = images
    if labels is None:
        return ImageSet(name, train, validation, test, digits=True)
    y_train, y_validation, y_test = (split.long() for split in labels)
    return LabelledImageSet(
        name,
        train,
        validation,
        test,
        digits=True,
        y_train=y_train,
        y_validation=y_validation,
        y_test=y_test,
        class_names=tuple("0123456789"),
    )


@dataclass(frozen=True)
class LabelledMnist:
    """Load the MNIST digits (LeCun, Cortes and Burges) with their labels.

    Divided into five tasks, they are the split MNIST benchmark.

    Args:
        mirrors: The addresses of folders that hold MNIST's gzipped files, which are tried in order.

    Example:
        >>> data = LabelledMnist().load("data")
        >>> data.x_train.shape, data.classes
        (torch.Size([60000, 28, 28, 1]), 10)
    """

    kind: ClassVar[str] = "labelled images"
    provenance: ClassVar[tuple[str, ...]] = ("mirrors",)

    mirrors: tuple[str, ...] = tuple(MIRRORS)

    def load(self, data_dir: Path) -> LabelledImages:
        """Read the images and labels, and download them first if they are missing.

        Args:
            data_dir: The folder that holds MNIST's four idx files, in `MNIST/raw`, in `MNIST` or directly.

        Returns:
            60,000 training and 10,000 test images, as uint8 shaped `(n, 28, 28, 1)`, with their labels.

        Raises:
            MissingDataError: A file is missing, and could not be downloaded.
            InputError: A file is damaged.
        """
        return LabelledImages.from_arrays("MNIST", *read_mnist(data_dir, self.mirrors))
