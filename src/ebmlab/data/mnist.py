"""MNIST, from its idx files, and scikit-learn's digits as its stand-in."""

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

from ebmlab.data.images import ImageSet, LabelledImages
from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.download import download

MIRRORS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
)
# Each file's shape, the published MD5 of its archive, and the CRC-32 of its content.
FILES = {
    "train-images-idx3-ubyte": ((60000, 28, 28), "f68b3c2dcbeaaa9fbdd348bbdeb94873", 0xE9F4D8B3),
    "train-labels-idx1-ubyte": ((60000,), "d53e105ee54ea40749a09fcbcd1e9432", 0xE0CB4AD2),
    "t10k-images-idx3-ubyte": ((10000, 28, 28), "9fb629c4189551a2d022fa330f9573f3", 0x91373BDF),
    "t10k-labels-idx1-ubyte": ((10000,), "ec29112dd5afa0611ce80d1b7f02629c", 0x4AB9EFF9),
}


def read_mnist(data_dir: Path, mirrors: Sequence[str] = MIRRORS) -> tuple[NDArray[np.uint8], ...]:
    """Return (x_train, y_train, x_test, y_test), with images as `(n, 28, 28)`.

    The files may be gzipped or not, in `MNIST/raw`, `MNIST` or the folder itself. Nothing is
    written unless one is missing.
    """
    data_dir = Path(data_dir)
    found = {name: _find(data_dir, name) for name in FILES}
    # What is there is read first, so that a corrupt file is never reported as a missing one.
    arrays = {name: _read_idx(path, name) for name, path in found.items() if path}
    missing = [name for name in FILES if name not in arrays]
    folder = data_dir / "MNIST" / "raw"
    for name in missing:
        urls = [f"{mirror.rstrip('/')}/{name}.gz" for mirror in mirrors]
        try:
            arrays[name] = _read_idx(download(folder / f"{name}.gz", urls, f"md5:{FILES[name][1]}"), name)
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


@dataclass(frozen=True)
class LabelledMnist:
    """The digits of LeCun, Cortes and Burges. In five tasks they are split MNIST."""

    kind: ClassVar[str] = "labelled images"
    provenance: ClassVar[tuple[str, ...]] = ("mirrors",)

    mirrors: tuple[str, ...] = tuple(MIRRORS)

    def load(self, data_dir: Path) -> LabelledImages:
        return LabelledImages.from_arrays("MNIST", *read_mnist(data_dir, self.mirrors))
