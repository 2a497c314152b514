"""A user's own labelled images: an npz file, or a folder per class."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ImageOps

from ebmlab.data.image_folders import list_images, opened, subfolders, upright
from ebmlab.data.labelled import LabelledImages, check_size, held_out_rows, read_npz
from ebmlab.errors import InputError, MissingDataError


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
