"""Read `evaluation.ood`, which names our synthetic outliers, CIFAR-10, or a user's own images."""

import re
from dataclasses import dataclass
from os.path import abspath, expanduser
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ConfigDict
from torch import Tensor

from ebmlab.data.cifar import Cifar10
from ebmlab.data.images import ImageSet
from ebmlab.data.new_images import read_new_images, trained_ranges
from ebmlab.data.pixels import Background, Frames, PixelReader, Range
from ebmlab.errors import InputError, MissingDataError
from ebmlab.metrics.images import OUTLIERS

CIFAR10 = "cifar10"  # In place of a path, this names CIFAR-10's test images.


@dataclass(frozen=True)
class OwnImages:
    """Names a folder, an npz or npy file, or one image. The last three fields are as for `data=file`."""

    __pydantic_config__: ClassVar = ConfigDict(extra="forbid")

    path: str
    name: str | None = None
    pixel_range: Range | None = None
    background: Background | None = None  # The default is that of the training images.
    frames: Frames = None

    def read(self, dataset: ImageSet, data_dir: Path) -> Tensor:
        """Read the images as the training images were read, as uint8 `(n, channels, height, width)`."""
        source = Cifar10().load(data_dir).x_test if self.path == CIFAR10 else self._absolute_path()
        if isinstance(source, Path) and not source.exists():
            raise MissingDataError(
                f"evaluation.ood: {self.path} does not exist, and is none of {', '.join(OUTLIERS)}, "
                f"{CIFAR10}. Give the images' path, or null to do without."
            )
        channels, height, width = dataset.train.shape[1:]
        background: Any = self.background or dataset.background
        try:
            reader = PixelReader(
                Path(self.path),
                background,
                self.pixel_range,
                self.frames,
                (width, height),
                draft=True,
                ranges=trained_ranges(dataset.preprocessing),
                for_trained_model=True,
            )
            return read_new_images(source, reader, channels)
        except InputError as error:
            message = f"evaluation.ood: {error}"
            if re.search("[Ss]et (pixel_range|background|frames)", message):
                message += " Its settings go beside the path: evaluation.ood='{path:PATH,pixel_range:[0,1]}'"
            raise InputError(message) from None

    def metric_name(self) -> str:
        """Return a name whose characters are safe in a file's name, a key or a table."""
        path = self._absolute_path()
        name = self.name or (path.stem if path.is_file() else path.name)
        return re.sub(r"[^\w-]+", "_", name)[:48].strip("_") or "own"

    def _absolute_path(self) -> Path:
        # Unlike `resolve`, this lets a link keep its own name.
        return Path(abspath(expanduser(self.path)))  # noqa: PTH100, PTH111


Choice = str | OwnImages | list[str | OwnImages] | None


def outlier_sets(choice: Choice) -> tuple[list[str], dict[str, OwnImages]]:
    """Return the names of our outliers, and the user's by name. If it names none of ours, all are used."""
    if choice is None:
        return list(OUTLIERS), {}
    entries = choice if isinstance(choice, list) else [choice]
    own: dict[str, OwnImages] = {}
    for entry in entries:
        if isinstance(entry, str) and entry in OUTLIERS:
            continue
        images = OwnImages(entry) if isinstance(entry, str) else entry
        if not images.path:
            raise InputError("evaluation.ood has an empty path")
        name = images.metric_name()
        if name.lower() in {*OUTLIERS, *map(str.lower, own)}:
            advice = f"Give it another name: {{path:{images.path},name:NAME}}"
            raise InputError(f"evaluation.ood: auroc_{name} is taken. {advice}")
        own[name] = images
    return [name for name in OUTLIERS if name in entries] or list(OUTLIERS), own
