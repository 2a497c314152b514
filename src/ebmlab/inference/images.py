"""A trained image energy, which scores, samples, denoises and inpaints images."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.data.images import to_pixels
from ebmlab.data.pixels import Range
from ebmlab.energies import energy_values
from ebmlab.errors import InputError, require_positive
from ebmlab.inference.image_inputs import ImageInputModel
from ebmlab.inference.models import Columns
from ebmlab.runs import stored
from ebmlab.runs.ours.score import make_scoring
from ebmlab.scoring.chains import Chains


class ImageModel(ImageInputModel):
    decodes_drafts: ClassVar = True

    def sample(self, count: int = 64, **settings: float) -> NDArray[np.uint8]:
        """`(count, height, width, channels)`. Settings such as `steps` and `seed` are `evaluation.*`."""
        require_positive(count=count)
        with self.computing():
            return _channels_last(self._chains(settings).draw(self.module.energy, count))

    def denoise(self, images: Any, pixel_range: Range | None = None, **settings: float) -> NDArray[np.uint8]:
        """`(n, height, width, channels)`, at the model's size."""
        chains, (_, noisy) = self._chains(settings), self._read(images, pixel_range)
        with self.computing():
            return _channels_last(chains.denoise(self.module.energy, noisy))

    def inpaint(
        self, image: Any, mask: Any, count: int = 64, pixel_range: Range | None = None, **settings: float
    ) -> NDArray[np.uint8]:
        """That many ways to fill the part of one image that is light in the image `mask`."""
        require_positive(count=count)
        chains, (_, known), (_, masks) = (
            self._chains(settings),
            self._read(image, pixel_range),
            self._read(mask),
        )
        if len(known) != 1 or len(masks) != 1:
            raise InputError(f"inpainting takes one image and one mask, not {len(known)} and {len(masks)}")
        if (missing := masks[0].amax(0) > 127).all() or not missing.any():
            raise InputError("the mask must be white where the image is missing, and black elsewhere")
        with self.computing():
            return _channels_last(chains.inpaint(self.module.energy, known[0], missing, count))

    def _chains(self, settings: dict[str, float]) -> Chains:
        usable = [name for name in make_scoring(self.config).sample_settings if name != "samples"]  # type: ignore[attr-defined]
        if unknown := settings.keys() - {*usable}:
            raise InputError(f"{min(unknown)} has no effect on samples. These have: {', '.join(usable)}")
        chosen = stored.chosen_length(self.config, self.record)
        return make_scoring(stored.with_changes(self.config, chosen | settings, {})).chains(self.module)  # type: ignore[attr-defined]

    def table(self, source: Path, scores: bool, **reading: Any) -> Columns:
        names, images = self._read(source, **reading)
        return [("image", names), ("energy", [*self._energies(images)])]

    def _of_batch(self, images: Tensor) -> Tensor:
        return energy_values(self.module.energy, to_pixels(images))


def _channels_last(images: Tensor) -> NDArray[np.uint8]:
    return images.permute(0, 2, 3, 1).numpy()
