"""A user's own images for generation: an npz file or a folder. They need no labels."""

import hashlib
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from ebmlab.data.image_arrays import read_image_arrays
from ebmlab.data.image_folders import list_images, opened, subfolders, upright
from ebmlab.data.images import ImageSet
from ebmlab.data.labelled import check_size
from ebmlab.errors import InputError, MissingDataError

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
    background: Literal["white", "black"] = "white"
    validation_share: float = 0.1
    test_share: float = 0.1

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
        if opaque and self.background != ImageFile.background:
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
