"""A user's own images, in a folder or an npz file."""

import hashlib
import mimetypes
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from ebmlab.data.images import ImageSet, LabelledImages, check_size, held_out_rows, read_npz
from ebmlab.errors import InputError, MissingDataError

# For each split, the names that its array may have, in any case.
NAMES = {
    "train": ("x_train", "train_images", "train", "images", "x", "arr_0"),
    "validation": ("x_validation", "x_valid", "x_val", "val_images", "validation"),
    "test": ("x_test", "test_images", "test"),
}
CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
RANGES = ((0, 1), (-1, 1), (0, 255))


def read_image_arrays(path: Path) -> dict[str, NDArray[np.uint8]]:
    """Each split that the file has, as `(n, height, width, channels)`. Other arrays are not read."""
    try:
        with zipfile.ZipFile(path) as archive, np.load(path) as file:
            keys = _keys(path, file.files)
            check_size(str(path), sum(archive.getinfo(f"{key}.npy").file_size for key in keys.values()))
            arrays = {split: file[key] for split, key in keys.items()}
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is neither a folder nor an npz file of plain arrays: {error}") from error
    names = {split: f"{path}: {key}" for split, key in keys.items()}
    return {split: _as_bytes(names[split], _channels_last(names[split], x)) for split, x in arrays.items()}


def _keys(path: Path, held: list[str]) -> dict[str, str]:
    found = {split: [key for key in held if key.lower() in names] for split, names in NAMES.items()}
    if len(held) == 1:
        return {"train": held[0]}
    if not found["train"] or any(len(keys) > 1 for keys in found.values()):
        raise InputError(
            f"{path} must hold one array called images, or x_train with an optional x_validation and "
            f"x_test, but holds {', '.join(held[:12]) or 'nothing'}"
        )
    return {split: keys[0] for split, keys in found.items() if keys}


def _channels_last(name: str, array: NDArray) -> NDArray:
    if array.ndim == 3:
        return array[..., None]
    for axis in (3, 1):
        if array.ndim == 4 and array.shape[axis] in CHANNELS:
            return np.moveaxis(array, axis, 3)
    raise InputError(
        f"{name} has shape {array.shape}; it needs (n, height, width), with 1, 3 or 4 channels first or last"
    )


def _as_bytes(name: str, array: NDArray) -> NDArray[np.uint8]:
    if array.dtype.kind not in "biuf" or not array.size:
        raise InputError(f"{name} must hold numbers, but has shape {array.shape} and type {array.dtype}")
    if array.dtype == np.uint8:
        return array
    least, most = float(array.min()), float(array.max())
    if array.dtype.name == "uint16" and most > 255:
        return (array >> 8).astype(np.uint8)
    for low, high in RANGES:
        if low <= least and most <= high:
            values = array.astype(np.float32)
            values -= low
            values *= 255 / (high - low)
            return values.round(out=values).astype(np.uint8)
    raise InputError(f"{name} runs from {least:g} to {most:g}: save pixels in [0, 255], [0, 1] or [-1, 1]")


_NOT_PICTURES = {"BUFR", "GRIB", "HDF5", "MPEG"}  # Pillow recognises these, but cannot decode them


def subfolders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.is_dir() and not _hidden(Path(entry.name)))


def list_images(folder: Path) -> list[Path]:
    """The image files at any depth, in order. Hidden files, and those with other suffixes, are skipped."""
    formats = Image.registered_extensions()
    suffixes = {suffix for suffix, form in formats.items() if form in Image.OPEN.keys() - _NOT_PICTURES}
    # rglob follows no links, but a folder's own subfolders are often just that.
    entries = [*folder.iterdir(), *(entry for child in subfolders(folder) for entry in child.rglob("*"))]
    files = sorted(file for file in entries if not (_hidden(file.relative_to(folder)) or file.is_dir()))
    others = (file for file in files if file.suffix.lower() not in suffixes)
    if lost := [file for file in others if (mimetypes.guess_type(file.name)[0] or "").startswith("image/")]:
        message = f"{len(lost)} images, such as {lost[0]}, are skipped: convert them to PNG or JPEG"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return [file for file in files if file.suffix.lower() in suffixes]


@contextmanager
def opened(file: Path) -> Iterator[Image.Image]:
    """Pillow decodes late, so a failure anywhere in the block is put down to the file."""
    try:
        with Image.open(file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{file} cannot be read as an image: {error}") from error


def upright(image: Image.Image) -> Image.Image:
    """Turned as its EXIF tag says, with 8 bits a channel."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip these to white
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no fixed range; save it with 8 or 16 bits")
    return image


def _hidden(path: Path) -> bool:
    return any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in path.parts)


SPLITS = ("train", "validation", "test")
FOLDERS = {"training": "train", "val": "validation", "valid": "validation", "testing": "test"}
LARGEST_SIDE, LARGEST_KEPT_SIDE, USUAL_SIDE = 128, 64, 32
Size = tuple[int, int]  # (width, height), as Pillow has it


@dataclass(frozen=True)
class ImageFile:
    """A user's images, of at most 1 GiB of pixels: an npz file, or a folder with images at any depth.

    Images are scaled and centre-cropped to `size` pixels a side. With no `size`, they keep theirs if
    they share one of at most 64 pixels a side, and otherwise get 32. If all are grey, they get one channel.

    A split that the file or the folder lacks is held out of the training images. It is chosen by the
    images' content, so neither their names, their order nor a run's seed matters.
    """

    kind: ClassVar = "image data"
    provenance: ClassVar = ("path",)

    path: str
    size: int | None = None
    background: Literal["white", "black", "grey"] = "white"
    validation_share: float = 0.1
    test_share: float = 0.1
    pixel_range: tuple[float, float] | None = None
    frames: Literal["first", "all"] | None = None

    def __post_init__(self) -> None:
        if self.size is not None and not 1 <= self.size <= LARGEST_SIDE:
            raise InputError(f"size must be from 1 to {LARGEST_SIDE} pixels, not {self.size}")
        if min(self.validation_share, self.test_share) <= 0 or self.validation_share + self.test_share >= 1:
            raise InputError("validation_share and test_share must be positive, and add up to less than 1")

    def load(self, data_dir: Path) -> ImageSet:
        path = Path(self.path).expanduser()
        if not path.exists():
            raise MissingDataError(f"{path} does not exist. Give an npz file or a folder as data.path.")
        try:
            splits = self._read_folder(path) if path.is_dir() else self._read_npz(path)
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error}") from None
        if all((images == images[..., :1]).all() for images in splits.values()):
            splits = {split: images[..., :1] for split, images in splits.items()}
        channels = max(images.shape[3] for images in splits.values())
        splits = self._hold_out(path, {split: _shuffled(x, channels) for split, x in splits.items()})
        for split, images in splits.items():
            if len(images) < 2:
                raise InputError(f"{path} has too few images: {len(images)} for {split}, which needs 2")
            if (images == images[0]).all():
                hint = "If they have transparent parts, try another data.background."
                raise InputError(f"the {split} images of {path} are all the same. {hint}")
        train, validation, test = (torch.from_numpy(splits[split]) for split in SPLITS)
        return ImageSet(path.resolve().name if path.is_dir() else path.stem, train, validation, test)

    def _read_npz(self, path: Path) -> dict[str, NDArray]:
        splits = read_image_arrays(path)
        opaque = all(images.shape[3] < 4 for images in splits.values())
        if opaque and self.background not in (None, "white"):
            raise InputError(f"background has no effect on {path}, which has no alpha channel")
        sizes = {(images.shape[2], images.shape[1]) for images in splits.values()}
        if sizes == {size := self._size(sizes)} and opaque:
            return splits
        check_size(str(path), sum(map(len, splits.values())) * size[0] * size[1] * 3)
        pictures = {s: map(Image.fromarray, x[..., 0] if x.shape[3] == 1 else x) for s, x in splits.items()}
        return {split: np.stack([self._fit(image, size) for image in pictures[split]]) for split in splits}

    def _read_folder(self, path: Path) -> dict[str, NDArray]:
        files = _split_files(path)
        everything, sizes = [file for found in files.values() for file in found], set()
        for file in everything:
            sizes.add(_upright_size(file))
            # No later file can change a size that is not the first image's own.
            if {self._size(sizes)} != sizes or self.size:
                break
        width, height = size = self._size(sizes)
        check_size(str(path), len(everything) * width * height * 3)
        splits = {split: np.empty((len(found), height, width, 3), np.uint8) for split, found in files.items()}
        for split, found in files.items():
            for row, file in enumerate(found):
                with opened(file) as image:
                    image.draft(None, (4 * max(size),) * 2)  # a large JPEG decodes much faster when small
                    splits[split][row] = self._fit(upright(image), size)
        return splits

    def _size(self, sizes: set[Size]) -> Size:
        if self.size is None and len(sizes) == 1 and max(map(max, sizes)) <= LARGEST_KEPT_SIDE:
            return next(iter(sizes))
        return (self.size or USUAL_SIDE,) * 2

    def _fit(self, image: Image.Image, size: Size) -> NDArray:
        image = Image.alpha_composite(Image.new("RGBA", image.size, self.background), image.convert("RGBA"))
        return np.asarray(ImageOps.fit(image.convert("RGB"), size))

    def _hold_out(self, path: Path, splits: dict[str, NDArray]) -> dict[str, NDArray]:
        total = len(splits["train"])
        for split in ("test", "validation"):
            share = getattr(self, setting := f"{split}_share")
            if split not in splits:
                count = max(2, round(share * total))
                splits["train"], splits[split] = splits["train"][:-count], splits["train"][-count:]
            elif share != getattr(ImageFile, setting):
                raise InputError(f"{setting} has no effect on {path}, which has its own {split} images")
        return splits


def _split_files(path: Path) -> dict[str, list[Path]]:
    """The files of train/, validation/ and test/, or else every image as a training image."""
    named = {child: FOLDERS.get(child.name.lower(), child.name.lower()) for child in subfolders(path)}
    folders = {child: split for child, split in named.items() if split in SPLITS}
    if not {"train"} < set(folders.values()):  # on its own, train/ may be one class among others
        folders = {path: "train"}
    elif others := [child for child in named if child not in folders and list_images(child)]:
        warnings.warn(f"{others[0]} is skipped, as it is no split's folder", RuntimeWarning, stacklevel=2)
    files: dict[str, list[Path]] = {}
    for folder, split in folders.items():
        if not (found := list_images(folder)):
            raise InputError(f"{folder} holds no images")
        files.setdefault(split, []).extend(found)
    return files


def _upright_size(file: Path) -> Size:
    with opened(file) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if turned else image.size


def _shuffled(images: NDArray, channels: int) -> NDArray:
    """Channels first, in the order of the images' hashes: that mixes classes, but keeps twins together."""
    images = np.broadcast_to(images, (*images.shape[:3], channels)).transpose(0, 3, 1, 2)
    order = np.argsort([hashlib.sha256(image.tobytes()).hexdigest() for image in images])
    return np.ascontiguousarray(images[order])


@dataclass(frozen=True)
class LabelledImageFile:
    """A user's labelled images: at most 1 GiB of pixels, in at most 1,000 classes.

    `path` is one of:

    - an npz file with `x_train`, `y_train`, `x_test` and `y_test`, whose uint8 images are used as they are;
    - a folder with `train/<class>/` and `test/<class>/`;
    - a folder with `<class>/`, of which `test_share` is held out, the same for every seed.

    Images in folders become RGB, and are scaled and centre-cropped to `size` pixels a side.
    Hidden files, and files whose suffix is not an image format's, are skipped.
    """

    kind: ClassVar[str] = "labelled images"
    provenance: ClassVar[tuple[str, ...]] = ("path",)

    path: str
    size: int = 32
    test_share: float = 0.2
    background: Literal["white", "black", "grey"] = "white"
    pixel_range: tuple[float, float] | None = None
    frames: Literal["first", "all"] | None = None

    def __post_init__(self) -> None:
        if self.size < 1:
            raise InputError(f"size must be positive, not {self.size}")

    def load(self, data_dir: Path) -> LabelledImages:
        path = Path(self.path).expanduser()
        if not path.exists():
            raise MissingDataError(
                f"{path} does not exist. Give an npz file, or a folder with one per class."
            )
        if not path.is_dir():
            self._refuse_unused("an npz file", "size", "test_share")
            return read_npz(path, path.stem)
        name = path.resolve().name
        parts = {folder.name.lower(): folder for folder in subfolders(path)}
        if "train" in parts:
            if "test" not in parts:
                raise InputError(f"{path} has no test folder. Add one, or give {parts['train']} as the path.")
            self._refuse_unused("a folder with train and test", "test_share")
            files, labels = _list_classes(parts["train"])
            test_files, test_labels = _list_classes(parts["test"])
            held = np.arange(len(files) + len(test_files)) >= len(files)
            files, labels = files + test_files, np.concatenate([labels, test_labels])
        else:
            files, labels = _list_classes(path)
            names, indices = np.unique(labels, return_inverse=True)
            held = held_out_rows(name, torch.tensor(indices), names.tolist(), self.test_share, "test").numpy()
        if all(label.isdecimal() and label == str(int(label)) for label in np.unique(labels)):
            labels = labels.astype(np.int64)  # so that class 10 follows class 9, as in an npz file
        check_size(str(path), len(files) * self.size**2 * 3)
        x_train, x_test = (self._read([files[row] for row in np.flatnonzero(part)]) for part in (~held, held))
        return LabelledImages.from_arrays(name, x_train, labels[~held], x_test, labels[held])

    def _refuse_unused(self, form: str, *settings: str) -> None:
        for setting in settings:
            if getattr(self, setting) != getattr(LabelledImageFile, setting):
                raise InputError(f"{setting} has no effect on {self.path}, which is {form}")

    def _read(self, files: list[Path]) -> NDArray:
        images = np.empty((len(files), self.size, self.size, 3), np.uint8)
        for row, file in enumerate(files):
            with opened(file) as image:
                images[row] = np.asarray(ImageOps.fit(upright(image).convert("RGB"), (self.size, self.size)))
        return images


def _list_classes(path: Path) -> tuple[list[Path], NDArray]:
    files, labels = [], []
    for folder in subfolders(path):
        if not (found := list_images(folder)):
            raise InputError(f"the class folder {folder} holds no images")
        files += found
        labels += [folder.name] * len(found)
    if not files:
        raise InputError(f"{path} has no class folders. Put each class's images in a folder of its own.")
    return files, np.array(labels)
