"""Find the splits, classes and image files in a folder."""

import re
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from functools import cache
from itertools import chain
from os.path import normpath
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple, Self

from PIL import Image

from ebmlab.data.pixels import warn_about
from ebmlab.errors import InputError

# What the folder or the arrays of each split may be called, in upper or lower case.
SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val"),
    "test": ("test", "testing"),
}
# These and text files are skipped without a warning.
SYSTEM_FILES = re.compile(
    r"\._.*|\.DS_Store|\.git.*|\.ipynb_checkpoints|__MACOSX|@eaDir|Thumbs\.db|desktop\.ini"
)
TEXT_SUFFIXES = (".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml")
# These formats are recognised by their first bytes, whatever the file is called.
FORMATS_WITH_SIGNATURE = ("PNG", "JPEG", "GIF", "TIFF", "WEBP")
IN_NO_SPLIT = "because they belong to no split that is used"


class _Entries(NamedTuple):
    images: list[Path]
    folders: list[Path]


class ImageSearch:
    """Find the image files under `path`. Use it in a `with` block, whose end warns of all that it skipped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._skipped: dict[str, list[Path]] = defaultdict(list)  # by reason

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for reason, entries in self._skipped.items():
            names = dict.fromkeys(entry.relative_to(self.path) for entry in entries)
            warn_about(self.path, f"these are not read, {reason}", names)

    def splits(self, labelled: bool) -> dict[str, list[Path]]:
        """Return the folders of each split. If there are none, `path` itself is the training split."""
        loose_images, children = self._entries(self.path)
        found = {}
        for split, names in SPLITS.items():
            if folders := [child for child in children if child.name.lower() in names]:
                found[split] = folders
        if "train" not in found or len(found) == 1:
            if labelled:
                self._refuse_incomplete_splits(found, children)
            return {"train": [self.path]}
        if labelled:
            found = {split: found[split] for split in train_and_test(self.path, found)}
        used = list(chain.from_iterable(found.values()))
        self._skipped[IN_NO_SPLIT] += [child for child in children if child not in used] + loose_images
        return found

    def classes(self, folders: Sequence[Path]) -> dict[Path, str]:
        """Map each image file in the folders of one split to the name of its class's folder."""
        labels: dict[Path, str] = {}
        for folder in folders:
            loose_images, classes = self._entries(folder)
            if not classes:
                raise InputError(f"{folder} has no class folders. Put each class's images in its own folder.")
            self._skipped["because they are in no class's folder"] += loose_images
            labels |= {file: child.name for child in classes for file in self.images(child)}
        return labels

    def images(self, root: Path) -> list[Path]:
        """Return the image files at any depth, sorted. Links are followed, and no folder is read twice."""
        files = []
        seen = set()
        queue = deque([root])
        while queue:
            folder = queue.popleft()
            if folder.resolve() in seen:
                self._skipped["because they lead to a folder that is already read"].append(folder)
                continue
            seen.add(folder.resolve())
            images, children = self._entries(folder)
            files += images
            for child in children:
                # Links come last, so that a folder is read under its own name.
                if child.is_symlink():
                    queue.append(child)
                else:
                    queue.appendleft(child)
        if not files:
            raise InputError(f"{root} holds no images")
        return sorted(files)

    def _refuse_incomplete_splits(self, found: dict[str, list[Path]], children: list[Path]) -> None:
        """Refuse a lone split. A folder called train/ may be a class, but not if it has classes itself."""
        nested = [folder for folder in chain.from_iterable(found.values()) if self._entries(folder).folders]
        if nested and ("train" in found or len(nested) == len(children)):
            raise InputError(f"{self.path} lacks train/ or test/. Add it, or give {nested[0]} as the path.")

    def _entries(self, folder: Path) -> _Entries:
        """List the images and the subfolders that lie directly in a folder."""
        found = _Entries(images=[], folders=[])
        try:
            for entry in sorted(folder.iterdir()):
                if SYSTEM_FILES.fullmatch(entry.name):
                    continue
                if entry.name.startswith("."):
                    self._skipped["because they are hidden"].append(entry)
                elif entry.is_dir() and _links_upwards(entry):
                    self._skipped["because they link to a folder above"].append(entry)
                elif entry.is_dir():
                    found.folders.append(entry)
                elif entry.suffix.lower() in TEXT_SUFFIXES:
                    continue
                elif _is_image(entry):
                    found.images.append(entry)
                else:
                    self._skipped["because they are in no format that Pillow reads"].append(entry)
        except OSError as error:
            raise InputError(f"{folder} cannot be read: {error}") from None
        return found


def train_and_test(path: Path, found: Collection[str]) -> list[str]:
    """Choose the splits of labelled data to use. It needs only two, as tuning holds out training images."""
    if "test" in found:
        return ["train", "test"]
    if "validation" in found:
        warn_about(path, "there are no test images, so this split is used for testing", ["validation"])
        return ["train", "validation"]
    return ["train"]


def _links_upwards(folder: Path) -> bool:
    """Tell whether a folder is a link to one that holds it, which would make a loop."""
    above = Path(normpath(folder.absolute())).parents
    return folder.is_symlink() and any(parent.resolve().is_relative_to(folder.resolve()) for parent in above)


def _is_image(file: Path) -> bool:
    # Unlike `is_file`, `stat` raises for a broken link, which may stand for many missing images.
    if not S_ISREG(file.stat().st_mode):
        return False
    if file.suffix.lower() in _image_suffixes():
        return True
    try:
        with Image.open(file, formats=FORMATS_WITH_SIGNATURE):
            return True
    except Image.UnidentifiedImageError:
        return False


@cache
def _image_suffixes() -> set[str]:
    formats = Image.registered_extensions()
    decodable = Image.OPEN.keys() - {"BUFR", "GRIB", "HDF5", "MPEG"}  # Pillow only recognises these four
    return {suffix for suffix, name in formats.items() if name in decodable}
