"""Download and read CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton)."""

import tarfile
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from ebmlab.data.images import ARRAYS, LabelledImages, check_size
from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.download import download, matches
from ebmlab.files.npz import npz_arrays, npz_headers

IMAGE_SHAPE = (3, 32, 32)


@dataclass(frozen=True)
class _Cifar:
    """Read either CIFAR set. A subclass gives the classes and the address."""

    kind: ClassVar[str] = "labelled images"
    provenance: ClassVar[tuple[str, ...]] = ("urls",)
    classes: ClassVar[int]
    # The class names, in label order. A model that goes on to other data matches its classes by name.
    names: ClassVar[str]
    sizes: ClassVar[tuple[int, int]] = (50_000, 10_000)

    urls: tuple[str, ...]

    def load(self, data_dir: Path) -> LabelledImages:
        """Read the data set, and download it first if it is missing.

        Args:
            data_dir: The folder to look in. The first of these is used: `cifar10.npz` (or `cifar100.npz`),
                the folder that torchvision unpacks, or the publisher's archive.

        Returns:
            The publisher's split, with images shaped `(50000, 32, 32, 3)` and `(10000, 32, 32, 3)`.

        Raises:
            MissingDataError: The data is missing, and could not be downloaded.
            InputError: A file is damaged, or holds other data.
        """
        npz = Path(data_dir) / f"cifar{self.classes}.npz"
        data = self._from_npz(npz) if npz.exists() else self._from_publisher(Path(data_dir), npz)
        return replace(data, class_names=tuple(self.names.split()))

    @property
    def _name(self) -> str:
        return f"CIFAR-{self.classes}"

    def _from_npz(self, npz: Path) -> LabelledImages:
        headers = npz_headers(npz)
        if missing := [key for key in ARRAYS if key not in headers]:
            raise InputError(f"{npz} is not {self._name}: it lacks {', '.join(missing)}.")
        check_size(str(npz), sum(headers[key].nbytes for key in ARRAYS))
        data = LabelledImages.from_arrays(self._name, *npz_arrays(npz, ARRAYS))
        sizes = (len(data.x_train), len(data.x_test))
        if sizes != self.sizes or data.classes != self.classes or data.image_shape != IMAGE_SHAPE:
            raise InputError(
                f"{npz} is not {self._name}: it has {sizes[0]} training and {sizes[1]} test images of shape "
                f"{data.image_shape} in {data.classes} classes. Give other data as data=file data.path=..."
            )
        return data

    def _from_publisher(self, data_dir: Path, npz: Path) -> LabelledImages:
        from torchvision import datasets  # slow to import

        reader = getattr(datasets, f"CIFAR{self.classes}")
        folder = data_dir / reader.base_folder
        if folder.exists():
            return _read_folder(reader, folder, self._name)
        checksum = f"md5:{reader.tgz_md5}"
        try:
            archive = download(data_dir / reader.filename, self.urls, checksum)
        except MissingDataError as error:
            raise MissingDataError(f"{error} Or provide {folder} or {npz}.") from error
        if not matches(archive, checksum):
            raise InputError(f"{archive} is damaged: its checksum is wrong. Delete it to download it again.")
        # The data folder may be read-only or shared by parallel runs, so unpack somewhere else.
        with tempfile.TemporaryDirectory() as scratch:
            unpacked = Path(scratch, reader.base_folder)
            _unpack(archive, unpacked)
            return _read_folder(reader, unpacked, self._name)


def _unpack(archive: Path, folder: Path) -> None:
    """Copy the archive's files into a new folder, ignoring the paths and links that it holds.

    `TarFile.extractall` is avoided because Python 3.11.2 lacks its safe filter.
    """
    folder.mkdir()
    with tarfile.open(archive) as packed:
        for member in packed:
            content = packed.extractfile(member) if member.isfile() else None
            if content:
                (folder / Path(member.name).name).write_bytes(content.read())


def _read_folder(reader: type, folder: Path, name: str) -> LabelledImages:
    try:
        # torchvision checks each file's MD5 before it unpickles it.
        train = reader(folder.parent, train=True)
        test = reader(folder.parent, train=False)
    except RuntimeError as error:
        raise InputError(f"{folder} is incomplete or damaged. Delete it to download it again.") from error
    return LabelledImages.from_arrays(
        name, train.data, np.array(train.targets), test.data, np.array(test.targets)
    )


@dataclass(frozen=True)
class Cifar10(_Cifar):
    """Load CIFAR-10, which has 60,000 colour images of 32 × 32 pixels in 10 classes.

    `load` returns `LabelledImages`, with 50,000 training and 10,000 test images.

    Args:
        urls: The addresses of the publisher's archive, which are tried in order.

    Example:
        >>> data = Cifar10().load("data")
        >>> data.x_train.shape, data.class_names[:2]
        (torch.Size([50000, 32, 32, 3]), ('airplane', 'automobile'))
    """

    classes: ClassVar[int] = 10
    names: ClassVar[str] = "airplane automobile bird cat deer dog frog horse ship truck"
    urls: tuple[str, ...] = ("https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",)


@dataclass(frozen=True)
class Cifar100(_Cifar):
    """Load CIFAR-100, which has 60,000 colour images of 32 × 32 pixels in 100 classes.

    `load` returns `LabelledImages`, with 50,000 training and 10,000 test images.

    Args:
        urls: The addresses of the publisher's archive, which are tried in order.

    Example:
        >>> data = Cifar100().load("data")
        >>> data.x_test.shape, data.classes
        (torch.Size([10000, 32, 32, 3]), 100)
    """

    classes: ClassVar[int] = 100
    names: ClassVar[str] = """
        apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly
        camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup
        dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower
        leopard lion lizard lobster man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid
        otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine possum rabbit raccoon ray
        road rocket rose sea seal shark shrew skunk skyscraper snail snake spider squirrel streetcar
        sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip turtle
        wardrobe whale willow_tree wolf woman worm
    """
    urls: tuple[str, ...] = ("https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",)
