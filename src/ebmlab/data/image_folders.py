"""Find the splits, classes and image files in a folder."""

import re
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from os.path import normpath
from pathlib import Path
from stat import S_ISREG
from typing import Self

from PIL import Image

from ebmlab.data.pixels import report
from ebmlab.errors import InputError

# What the folder or the arrays of each split may be called, in any case.
SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val"),
    "test": ("test", "testing"),
}
LITTER = re.compile(r"\._.*|\.DS_Store|\.git.*|\.ipynb_checkpoints|__MACOSX|@eaDir|Thumbs\.db|desktop\.ini")
TEXT_SUFFIXES = (".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml")
NO_SPLIT, NO_IMAGE = "as they are no split that is used", "as they are in no format that Pillow reads"
SIGNED_FORMATS = ("PNG", "JPEG", "GIF", "TIFF", "WEBP")  # their first bytes tell them, whatever the name


def train_and_test(path: Path, found: Collection[str]) -> list[str]:
    """Labelled data has two splits, as it is tuned on a part of the training images."""
    if "validation" in found and "test" not in found:
        report(path, "there are no test images, so another split serves as them", ["validation"])
    return ["train", *[split for split in ("test", "validation") if split in found][:1]]


class ImageSearch:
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
        found = {split: found[split] for split in (train_and_test(self.path, found) if labelled else found)}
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
