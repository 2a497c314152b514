"""CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton)."""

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


@dataclass(frozen=True)
class _Cifar:
    kind: ClassVar[str] = "labelled images"
    provenance: ClassVar[tuple[str, ...]] = ("urls",)
    classes: ClassVar[int]
    names: ClassVar[str]  # of the classes, in order: a model that goes on to other data matches them by name
    sizes: ClassVar[tuple[int, int]] = (50_000, 10_000)

    urls: tuple[str, ...]

    def load(self, data_dir: Path) -> LabelledImages:
        """Read `cifar<classes>.npz`, else torchvision's folder, else the archive, downloaded if need be."""
        return replace(self._read(Path(data_dir)), class_names=tuple(self.names.split()))

    def _read(self, data_dir: Path) -> LabelledImages:
        name, npz = f"CIFAR-{self.classes}", data_dir / f"cifar{self.classes}.npz"
        if not npz.exists():
            return self._from_publisher(data_dir, name, npz)
        headers = npz_headers(npz)
        if missing := [key for key in ARRAYS if key not in headers]:
            raise InputError(f"{npz} is not {name}: it lacks {', '.join(missing)}.")
        check_size(str(npz), sum(headers[key].size * headers[key].dtype.itemsize for key in ARRAYS))
        data = LabelledImages.from_arrays(name, *npz_arrays(npz, ARRAYS))
        found = (len(data.x_train), len(data.x_test)), data.classes, data.image_shape
        if found != (self.sizes, self.classes, (3, 32, 32)):
            raise InputError(
                f"{npz} is not {name}: it has {found[0][0]} training and {found[0][1]} test images of shape "
                f"{data.image_shape} in {data.classes} classes. Give other data as data=file data.path=..."
            )
        return data

    def _from_publisher(self, data_dir: Path, name: str, npz: Path) -> LabelledImages:
        from torchvision import datasets  # slow to import

        reader = getattr(datasets, f"CIFAR{self.classes}")
        folder, checksum = data_dir / reader.base_folder, f"md5:{reader.tgz_md5}"
        if folder.exists():
            return _read_folder(reader, folder, name)
        try:
            archive = download(data_dir / reader.filename, self.urls, checksum)
        except MissingDataError as error:
            raise MissingDataError(f"{error} Or provide {folder} or {npz}.") from error
        if not matches(archive, checksum):
            raise InputError(f"{archive} is damaged: its checksum is wrong. Delete it to download it again.")
        # Unpacked elsewhere, as the data folder may be read-only or shared by parallel runs.
        with tempfile.TemporaryDirectory() as scratch, tarfile.open(archive) as packed:
            # Not extractall, whose safe filter Python 3.11.2 lacks: no path or link comes from the archive.
            (unpacked := Path(scratch, reader.base_folder)).mkdir()
            for member in packed:
                if member.isfile() and (content := packed.extractfile(member)):
                    (unpacked / Path(member.name).name).write_bytes(content.read())
            return _read_folder(reader, unpacked, name)


def _read_folder(reader: type, folder: Path, name: str) -> LabelledImages:
    try:
        # torchvision checks each file's MD5 before it unpickles it.
        train, test = reader(folder.parent, train=True), reader(folder.parent, train=False)
    except RuntimeError as error:
        raise InputError(f"{folder} is incomplete or damaged. Delete it to download it again.") from error
    return LabelledImages.from_arrays(
        name, train.data, np.array(train.targets), test.data, np.array(test.targets)
    )


@dataclass(frozen=True)
class Cifar10(_Cifar):
    """60,000 colour images of 32 × 32 pixels in 10 classes."""

    classes: ClassVar[int] = 10
    names: ClassVar[str] = "airplane automobile bird cat deer dog frog horse ship truck"
    urls: tuple[str, ...] = ("https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",)


@dataclass(frozen=True)
class Cifar100(_Cifar):
    """60,000 colour images of 32 × 32 pixels in 100 classes."""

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
