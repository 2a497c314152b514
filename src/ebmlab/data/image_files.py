"""A user's own images, in a folder or an npz file: finding them, and dividing them into splits."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice
from os import PathLike
from os.path import normpath
from pathlib import Path
from stat import S_ISREG
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from ebmlab.data.images import ImageSet, LabelledImages, check_size, checked_labels, held_out_rows
from ebmlab.data.pixels import Background, Frames, PixelReader, Range, Source, Stack, joined, report
from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.arrays import npy_array, npz_arrays, npz_headers

# What the folder or the arrays of each split may be called, in any case.
SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val"),
    "test": ("test", "testing"),
}
IMAGE_KEYS = ("x_{}", "{}_x", "{}_images", "{}"), ("images", "x", "arr_0")  # of a split, and of all the data
LABEL_KEYS = ("y_{}", "{}_y", "{}_labels"), ("labels", "y", "arr_1")
LARGEST_SIDE, LARGEST_KEPT_SIDE, USUAL_SIDE = 128, 64, 32
LITTER = re.compile(r"\._.*|\.DS_Store|\.git.*|\.ipynb_checkpoints|__MACOSX|@eaDir|Thumbs\.db|desktop\.ini")
TEXT_SUFFIXES = (".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml")
NO_SPLIT, NO_IMAGE = "as they are no split that is used", "as they are in no format that Pillow reads"
SIGNED_FORMATS = ("PNG", "JPEG", "GIF", "TIFF", "WEBP")  # their first bytes tell them, whatever the name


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
            with _Search(path) as search:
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
        with _Search(reader.path) as search:
            splits = [search.classes(folders) for folders in search.splits(labelled=True).values()]
        files = [*chain(*splits)]
        check_size(str(reader.path), len(files) * self.size**2 * 3)
        parts, x, y = iter(reader.read(files)), [], []
        for labels in splits:
            own = [np.broadcast_to(part, (*part.shape[:3], 3)) for part in islice(parts, len(labels))]
            x.append(joined(own))
            y.append(np.repeat([*labels.values()], [len(part) for part in own]))
        return x, y


def read_new_images(source: Any, reader: PixelReader, channels: int) -> tuple[list[str], torch.Tensor]:
    """Images for a trained model, as uint8 `(n, channels, height, width)`, and the name of each.

    `source` is an image file, a folder, an npz or npy file, a list of those, or an array.
    """
    several = isinstance(source, list | tuple) and all(isinstance(item, str | PathLike) for item in source)
    if several or isinstance(source, str | PathLike):
        paths = [Path(item).expanduser() for item in (source if several else [source])]
        if not paths:
            raise InputError("the list of images is empty")
        reader, sources = (
            replace(reader, path=paths[0]),
            [found for path in paths for found in _sources(path)],
        )
    else:
        array = source.numpy(force=True) if isinstance(source, torch.Tensor) else np.asarray(source)
        sources = [Stack.of_array("images", array)]
    names: list[str] = []
    parts = reader.read(sources)
    for item, part in zip(sources, parts, strict=True):
        name = item.name if isinstance(item, Stack) else str(item)
        names += (
            [name]
            if isinstance(item, Path) and len(part) == 1
            else [f"{name}[{i}]" for i in range(len(part))]
        )
    images = joined(parts)
    if images.shape[3] > channels:
        grey = Image.fromarray(images.reshape(-1, *images.shape[2:])).convert("L")
        images = np.asarray(grey).reshape(*images.shape[:3], 1)
    return names, torch.tensor(images).permute(0, 3, 1, 2).expand(-1, channels, -1, -1).contiguous()


def _sources(path: Path) -> Sequence[Source]:
    if not path.exists():
        raise MissingDataError(f"{path} does not exist")
    if path.is_dir():
        with _Search(path) as search:
            return search.images(path)
    if path.suffix.lower() == ".npy":
        check_size(str(path), (array := npy_array(path)).nbytes)
        return [Stack.of_array(path.name, np.array(array))]
    if path.suffix.lower() != ".npz":
        return [path]
    headers = npz_headers(path)
    if not (keys := [key for key, header in headers.items() if len(header.shape) > 2]):
        raise InputError(f"{path} holds no array of images, shaped (n, height, width) with any channels")
    check_size(str(path), sum(headers[key].size * headers[key].dtype.itemsize for key in keys))
    return list(map(Stack.of_array, keys, npz_arrays(path, keys)))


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


def _train_and_test(path: Path, found: Collection[str]) -> list[str]:
    """Labelled data has two splits, as it is tuned on a part of the training images."""
    if "validation" in found and "test" not in found:
        report(path, "there are no test images, so another split serves as them", ["validation"])
    return ["train", *[split for split in ("test", "validation") if split in found][:1]]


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
        images = {split: images[split] for split in _train_and_test(path, images)}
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


class _Search:
    """Finds the image files under `path`. On leaving, it names all that it passed over, with the reason."""

    def __init__(self, path: Path) -> None:
        self.path, self.unread = path, defaultdict[str, list[Path]](list)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for reason, entries in self.unread.items():
            names = dict.fromkeys(entry.relative_to(self.path) for entry in entries)
            report(self.path, f"these are not read, {reason}", names)

    def splits(self, labelled: bool) -> dict[str, list[Path]]:
        """The folders of each split, or else `path` as the training split."""
        files, children = self._entries(self.path)
        found = {split: [c for c in children if c.name.lower() in words] for split, words in SPLITS.items()}
        found = {split: folders for split, folders in found.items() if folders}
        if "train" not in found or len(found) == 1:
            # On its own, train/ may be one class among others, but not if it has classes itself.
            nested = labelled and [folder for folder in chain(*found.values()) if self._entries(folder)[1]]
            if nested and ("train" in found or len(nested) == len(children)):
                raise InputError(
                    f"{self.path} lacks train/ or test/. Add it, or give {nested[0]} as the path."
                )
            return {"train": [self.path]}
        found = {split: found[split] for split in (_train_and_test(self.path, found) if labelled else found)}
        self.unread[NO_SPLIT] += [child for child in children if child not in chain(*found.values())] + files
        return found

    def classes(self, folders: Sequence[Path]) -> dict[Path, str]:
        """Each image file, with the name of its class's folder."""
        labels: dict[Path, str] = {}
        for folder in folders:
            loose, classes = self._entries(folder)
            if not classes:
                raise InputError(f"{folder} has no class folders. Put each class's images in its own folder.")
            self.unread["as they are in no class's folder"] += loose
            labels |= {file: child.name for child in classes for file in self.images(child)}
        return labels

    def images(self, root: Path) -> list[Path]:
        """The images at any depth, in order. Links are followed, and no folder is read twice."""
        files, seen, queue = [], set(), deque([root])
        while queue:
            if (real := (folder := queue.popleft()).resolve()) in seen:
                self.unread["as they lead to a folder that is already read"].append(folder)
                continue
            seen.add(real)
            own, children = self._entries(folder)
            files += own
            for child in children:  # links come last, so that a folder is read under its own name
                (queue.append if child.is_symlink() else queue.appendleft)(child)
        if not files:
            raise InputError(f"{root} holds no images")
        return sorted(files)

    def _entries(self, folder: Path) -> tuple[list[Path], list[Path]]:
        """A folder's own images, and its subfolders."""
        files, children = list[Path](), list[Path]()
        try:
            for entry in sorted(entry for entry in folder.iterdir() if not LITTER.fullmatch(entry.name)):
                if entry.name.startswith("."):
                    self.unread["as they are hidden"].append(entry)
                elif entry.is_dir():
                    (self.unread["as they link to a folder above"] if _loops(entry) else children).append(
                        entry
                    )
                elif entry.suffix.lower() not in TEXT_SUFFIXES:
                    (files if _is_image(entry) else self.unread[NO_IMAGE]).append(entry)
        except OSError as error:
            raise InputError(f"{folder} cannot be read: {error}") from None
        return files, children


def _loops(folder: Path) -> bool:
    above = Path(normpath(folder.absolute())).parents
    return folder.is_symlink() and any(parent.resolve().is_relative_to(folder.resolve()) for parent in above)


def _is_image(file: Path) -> bool:
    if not S_ISREG(file.stat().st_mode):  # this raises for a broken link, which may stand for many images
        return False
    if file.suffix.lower() in _image_suffixes():
        return True
    with suppress(Image.UnidentifiedImageError), Image.open(file, formats=SIGNED_FORMATS):
        return True
    return False


@cache
def _image_suffixes() -> set[str]:
    formats = Image.registered_extensions()
    decodable = Image.OPEN.keys() - {"BUFR", "GRIB", "HDF5", "MPEG"}  # Pillow only recognises these
    return {suffix for suffix, form in formats.items() if form in decodable}
