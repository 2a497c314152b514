"""This module wraps a trained image energy, which scores, samples, denoises and inpaints images."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.data.image_stacks import Range
from ebmlab.data.images import to_pixels
from ebmlab.data.new_images import image_sources
from ebmlab.energies import energy_values
from ebmlab.errors import InputError, require_positive
from ebmlab.inference.image_inputs import ImageInputModel
from ebmlab.inference.masks import read_mask
from ebmlab.runs import stored
from ebmlab.runs.ours.score import make_scoring, scoring_node
from ebmlab.scoring.chains import Chains
from ebmlab.scoring.images import ImageScoring
from ebmlab.store.records import Config
from ebmlab.training.parts import target

Label = str | int  # A class's name, which may be written as a number if it is one.


class ImageModel(ImageInputModel):
    """Scores, draws and restores images. All of its images are uint8, at the size that it was trained on."""

    decodes_drafts: ClassVar = True

    def sample(self, count: int = 64, label: Label | None = None, **settings: float) -> NDArray[np.uint8]:
        """Draw new images.

        Args:
            count: The number of images.
            label: For a run with classes, the name of the class to draw. By default, each image's class is
                drawn at random, with the frequencies of the training images.
            settings: The `evaluation.*` settings of the chains, such as `steps` and `seed`.

        Returns:
            An array shaped `(count, height, width, channels)`.
        """
        require_positive(count=count)
        with self.computing():
            return _channels_last(self._chains(settings, label).draw(self.module.energy, count))

    def denoise(self, images: Any, pixel_range: Range | None = None, **settings: float) -> NDArray[np.uint8]:
        """Remove noise from images. This needs an energy that was trained with `recipe=stable`.

        Args:
            images: An image file, a folder, an npz or npy file, a list of those, or an array.
            pixel_range: The values of black and white, if they differ from those of the training images.
            settings: The `evaluation.*` settings of the chains, such as `seed`.

        Returns:
            An array shaped `(n, height, width, channels)`.
        """
        count, chunks = self.denoise_in_chunks(images, pixel_range, **settings)
        channels, height, width = self.image_shape
        denoised = np.empty((count, height, width, channels), np.uint8)
        start = 0
        for chunk in chunks:
            denoised[start : start + len(chunk)] = chunk
            start += len(chunk)
        return denoised

    def denoise_in_chunks(
        self, images: Any, pixel_range: Range | None = None, **settings: float
    ) -> tuple[int, Iterator[NDArray[np.uint8]]]:
        """Denoise as `denoise` does, but return the number of images and an iterator over the results."""
        chains = self._chains(settings)
        count, chunks = self._read(images, pixel_range)

        def denoised(noisy: Tensor) -> NDArray[np.uint8]:
            with self.computing():
                return _channels_last(chains.denoise(self.module.energy, noisy))

        return count, (denoised(chunk.images) for chunk in chunks)

    def inpaint(
        self,
        image: Any,
        mask: Any,
        count: int = 64,
        pixel_range: Range | None = None,
        label: Label | None = None,
        **settings: float,
    ) -> NDArray[np.uint8]:
        """Fill in a part of one image. This needs an energy that was trained with `recipe=stable`.

        Args:
            image: An image file, or an array of one image.
            mask: A file or an array that marks the missing part: white on black, a stroke on a transparent
                layer, or a hole in a copy of the image. docs/stable.md lists the forms.
            count: The number of ways to fill it.
            pixel_range: The image's values of black and white, if the training images had others.
            label: For a run with classes, the name of the image's class. By default it is predicted from
                the part that is known.
            settings: The `evaluation.*` settings of the chains, such as `steps` and `seed`.

        Returns:
            An array shaped `(count, height, width, channels)`, which equals the image outside the mask.
        """
        require_positive(count=count)
        chains = self._chains(settings, label)
        images, chunks = self._read(image, pixel_range)
        if images != 1:
            raise InputError(f"inpainting takes one image, not {images}")
        known = next(chunks).images
        sources, _ = image_sources(image)
        [(_, original)] = self._reader(pixel_range).stacks(sources)
        height, width = original.colours.shape[1:3]
        missing = torch.from_numpy(read_mask(mask, _channels_last(known)[0], (width, height)))
        with self.computing():
            if label is None:
                chains = self._for_hole(chains, known, missing)
            return _channels_last(chains.inpaint(self.module.energy, known[0], missing, count))

    def class_number(self, label: Label) -> int:
        """Return the number of the class with this name. An unconditional model has none, and says so."""
        raise InputError(
            f"this run was trained without labels, so it cannot draw the class {str(label)!r}. "
            "Train one with experiment=classes."
        )

    def _for_hole(self, chains: Chains, image: Tensor, missing: Tensor) -> Chains:
        """Return the chains that fill a batch of one image, if no label was given."""
        return chains

    def _chains(self, settings: dict[str, float], label: Label | None = None) -> Chains:
        """Set up the chains that the run was scored with, changed by `settings`, and for any `label`."""
        usable = [name for name in sample_settings(self.config) if name != "samples"]
        if unknown := settings.keys() - set(usable):
            raise InputError(f"{min(unknown)} has no effect on samples. These have: {', '.join(usable)}")
        chosen = stored.chosen_length(self.config, self.record)
        scoring = make_scoring(stored.with_changes(self.config, chosen | settings, {}))
        chains = cast(ImageScoring, scoring).chains(self.module)
        return chains if label is None else replace(chains, labels=torch.tensor([self.class_number(label)]))

    def _batch_energies(self, images: Tensor) -> Tensor:
        return energy_values(self.module.energy, to_pixels(images))


def sample_settings(config: Config) -> tuple[str, ...]:
    """Return the `evaluation.*` settings that affect the samples of a run with this config."""
    return cast(type[ImageScoring], target(scoring_node(config), "evaluation")).sample_settings


def _channels_last(images: Tensor) -> NDArray[np.uint8]:
    return images.permute(0, 2, 3, 1).numpy()
