"""The base class of models that take images."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.data.new_images import read_new_images
from ebmlab.data.pixels import PixelReader, Range
from ebmlab.inference.models import Model

BATCH_SIZE = 256


class ImageInputModel(Model):
    """Images are files, a folder, or an array with its channels first or last."""

    predict_options: ClassVar[tuple[str, ...]] = ("pixel_range", "frames")
    decodes_drafts: ClassVar[bool] = False  # whether training decoded large JPEG files at a reduced size

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """(channels, height, width), to which other images are scaled and cropped."""
        sizes = self.module.sizes
        return tuple(sizes.get("input_shape") or sizes["image_shape"])

    def energy(self, images: Any, pixel_range: Range | None = None) -> NDArray[np.float32]:
        return self._energies(self._read(images, pixel_range)[1])

    def _read(
        self, images: Any, pixel_range: Range | None = None, frames: Any = None
    ) -> tuple[list[str], Tensor]:
        data, (channels, height, width) = self.config["data"], self.image_shape
        known = {
            kind: (low, high) for kind, (low, high) in self.preprocessing.get("pixel_ranges", {}).items()
        }
        reader = PixelReader(
            Path("images"),
            data.get("background", "white"),
            pixel_range,
            frames or data.get("frames"),
            (width, height),
            draft=self.decodes_drafts,
            ranges=known,
            for_trained_model=True,
        )
        return read_new_images(images, reader, channels)

    def _energies(self, images: Tensor) -> NDArray[np.float32]:
        with self.computing():
            batches = (batch.to(self.module.device) for batch in images.split(BATCH_SIZE))
            return torch.cat([self._of_batch(batch).float().cpu() for batch in batches]).numpy()

    def _of_batch(self, images: Tensor) -> Tensor:
        raise NotImplementedError
