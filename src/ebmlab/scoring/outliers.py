"""What `evaluation.ood` names: outliers of ours, made from held-out images, CIFAR-10, or a user's own."""

import re
from dataclasses import dataclass
from os.path import abspath, expanduser
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ConfigDict
from torch import Tensor

from ebmlab.data.cifar import Cifar10
from ebmlab.data.new_images import read_new_images
from ebmlab.data.pixels import Background, Frames, PixelReader, Range
from ebmlab.errors import InputError, MissingDataError
from ebmlab.experiments.images import Images, without_labels
from ebmlab.metrics.images import OUTLIERS

CIFAR10 = "cifar10"  # in place of a path, its test images


@dataclass(frozen=True)
class OwnImages:
    """A folder, an npz or npy file, or one image. The last three fields are as for `data=file`."""

    __pydantic_config__: ClassVar = ConfigDict(extra="forbid")

    path: str
    name: str | None = None
    pixel_range: Range | None = None
    background: Background | None = None  # by default the training images'
    frames: Frames = None

    def read(self, dataset: Images, data_dir: Path) -> Tensor:
        """As the training images were: uint8 `(n, channels, height, width)`."""
        source = Cifar10().load(data_dir).x_test if self.path == CIFAR10 else self._place()
        if isinstance(source, Path) and not source.exists():
            raise MissingDataError(
                f"evaluation.ood: {self.path} does not exist, and is none of {', '.join(OUTLIERS)}, "
                f"{CIFAR10}. Give the images' path, or null to do without."
            )
        channels, height, width = without_labels(dataset).train.shape[1:]
        known = {
            kind: (low, high) for kind, (low, high) in dataset.preprocessing.get("pixel_ranges", {}).items()
        }
        background: Any = self.background or getattr(dataset, "background", "white")
        try:
            settings = background, self.pixel_range, self.frames, (width, height)
            reader = PixelReader(Path(self.path), *settings, draft=True, ranges=known, for_trained_model=True)
            return read_new_images(source, reader, channels)[1]
        except InputError as error:
            advice = " Its settings go beside the path: evaluation.ood='{path:PATH,pixel_range:[0,1]}'"
            asks = re.search("[Ss]et (pixel_range|background|frames)", str(error))
            raise InputError(f"evaluation.ood: {error}{advice if asks else ''}") from None

    def metric_name(self) -> str:
        """With only what is safe in a file's name, a key or a table."""
        name = self.name or (self._place().stem if self._place().is_file() else self._place().name)
        return re.sub(r"[^\w-]+", "_", name)[:48].strip("_") or "own"

    def _place(self) -> Path:
        return Path(abspath(expanduser(self.path)))  # noqa: PTH100, PTH111  a link keeps its own name


Choice = str | OwnImages | list[str | OwnImages] | None


def outlier_sets(choice: Choice) -> tuple[list[str], dict[str, OwnImages]]:
    """Those of ours that it names, or else all of them; and the user's, under their names."""
    entries = choice if isinstance(choice, list) else [] if choice is None else [choice]
    own: dict[str, OwnImages] = {}
    for entry in (entry for entry in entries if entry not in OUTLIERS):
        images = OwnImages(entry) if isinstance(entry, str) else entry
        if not images.path:
            raise InputError("evaluation.ood has an empty path")
        if (name := images.metric_name()).lower() in {*OUTLIERS, *map(str.lower, own)}:
            advice = f"Give it another name: {{path:{images.path},name:NAME}}"
            raise InputError(f"evaluation.ood: auroc_{name} is taken. {advice}")
        own[name] = images
    return [name for name in OUTLIERS if name in entries] or list(OUTLIERS), own
