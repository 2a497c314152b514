"""This module has the base class of models that take images."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.data.image_stacks import Frames, Range
from ebmlab.data.new_images import Chunk, read_in_chunks, trained_ranges
from ebmlab.data.pixels import PixelReader
from ebmlab.inference.models import Columns, Model


class ImageInputModel(Model):
    """Takes any number of images, as files, a folder, or an array with its channels first or last."""

    predict_options: ClassVar[tuple[str, ...]] = ("pixel_range", "frames")
    decodes_drafts: ClassVar[bool] = False  # whether training decoded large JPEG files at a reduced size

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """Return the (channels, height, width) to which images are converted, scaled and cropped."""
        sizes = self.module.sizes
        return tuple(sizes.get("input_shape") or sizes["image_shape"])

    def energy(self, images: Any, pixel_range: Range | None = None) -> NDArray[np.float32]:
        """Compute the energy of each image. Lower is likelier.

        Args:
            images: An image file, a folder, an npz or npy file, a list of those, or an array.
            pixel_range: The values of black and white, if they differ from those of the training images.

        Returns:
            An array shaped `(n,)`, or `(n, classes)` for a classifier.
        """
        return np.concatenate([energies for _, energies in self._energy_chunks(images, pixel_range)])

    def tables(self, source: Path, scores: bool, **reading: Any) -> Iterator[Columns]:
        for names, energies in self._energy_chunks(source, **reading):
            yield [("image", names), *self._columns(energies, scores)]

    def _columns(self, energies: NDArray[np.float32], scores: bool) -> Columns:
        return [("energy", list(energies))]

    def _batch_energies(self, images: Tensor) -> Tensor:
        """Return the energies of uint8 `(n, channels, height, width)` images on the model's device."""
        raise NotImplementedError

    def _energy_chunks(
        self, images: Any, pixel_range: Range | None = None, frames: Frames = None
    ) -> Iterator[tuple[list[str], NDArray[np.float32]]]:
        _, chunks = self._read(images, pixel_range, frames)
        for chunk in chunks:
            yield chunk.names, self.in_batches(self._batch_energies, chunk.images)

    def _read(
        self, images: Any, pixel_range: Range | None = None, frames: Frames = None
    ) -> tuple[int, Iterator[Chunk]]:
        return read_in_chunks(images, self._reader(pixel_range, frames), channels=self.image_shape[0])

    def _reader(self, pixel_range: Range | None, frames: Frames = None) -> PixelReader:
        """Return a reader that treats images as the training images were treated."""
        data = self.config["data"]
        _, height, width = self.image_shape
        return PixelReader(
            Path("images"),
            data.get("background", "white"),
            pixel_range,
            frames or data.get("frames"),
            (width, height),
            draft=self.decodes_drafts,
            ranges=trained_ranges(self.preprocessing),
            for_trained_model=True,
        )
