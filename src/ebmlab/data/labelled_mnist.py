"""MNIST as labelled images."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ebmlab.data.labelled import LabelledImages
from ebmlab.data.mnist import MIRRORS, read_mnist


@dataclass(frozen=True)
class LabelledMnist:
    """The digits of LeCun, Cortes and Burges. In five tasks they are split MNIST."""

    kind: ClassVar[str] = "labelled images"
    provenance: ClassVar[tuple[str, ...]] = ("mirrors",)

    mirrors: tuple[str, ...] = tuple(MIRRORS)

    def load(self, data_dir: Path) -> LabelledImages:
        return LabelledImages.from_arrays("MNIST", *read_mnist(data_dir, self.mirrors))
