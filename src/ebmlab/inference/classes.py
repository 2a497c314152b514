"""This module wraps a trained class-conditional energy, which draws a given class and classifies images."""

import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.data.image_stacks import Range
from ebmlab.data.images import to_bytes, to_pixels
from ebmlab.errors import InputError
from ebmlab.inference.images import ImageModel, Label
from ebmlab.inference.models import Columns
from ebmlab.scoring.chains import Chains

MAX_LISTED = 20  # classes that an error message names


class ClassModel(ImageModel):
    """Classifies images, as well as scoring, drawing and restoring them.

    `sample` and `inpaint` take a `label`. `energy` gives each image's energy under its predicted class,
    which serves as an outlier score.
    """

    predict_options: ClassVar = ("pixel_range", "frames", "scores")
    decodes_drafts: ClassVar = False

    @property
    def class_names(self) -> list[str]:
        """Return the classes under the names that the training data gave them."""
        return list(self.module.sizes["class_names"])

    def predict(self, images: Any, pixel_range: Range | None = None) -> NDArray[np.str_]:
        """Find the likeliest class of each image.

        Args:
            images: An image file, a folder, an npz or npy file, a list of those, or an array.
            pixel_range: The values of black and white, if they differ from those of the training images.

        Returns:
            The classes' names, shaped `(n,)`.
        """
        _, chunks = self._read(images, pixel_range)
        labels = [self._probabilities(chunk.images).argmax(1) for chunk in chunks]
        return np.array(self.class_names)[np.concatenate(labels)]

    def predict_proba(self, images: Any, pixel_range: Range | None = None) -> NDArray[np.float32]:
        """Compute the probability of each class for each image.

        Args:
            images: An image file, a folder, an npz or npy file, a list of those, or an array.
            pixel_range: The values of black and white, if they differ from those of the training images.

        Returns:
            An array shaped `(n, classes)`, with a column for each of `class_names`.
        """
        _, chunks = self._read(images, pixel_range)
        return np.concatenate([self._probabilities(chunk.images) for chunk in chunks])

    def tables(self, source: Path, scores: bool, **reading: Any) -> Iterator[Columns]:
        """Yield each image's name, class and energy, and with `scores` the probability of each class."""
        names = self.class_names
        _, chunks = self._read(source, **reading)
        for chunk in chunks:
            probabilities = self._probabilities(chunk.images)
            columns: Columns = [
                ("image", chunk.names),
                ("class", [names[label] for label in probabilities.argmax(1)]),
                ("energy", list(self.in_batches(self._batch_energies, chunk.images))),
            ]
            if scores:
                columns += zip((f"p({name})" for name in names), probabilities.T, strict=True)
            yield columns

    def class_number(self, label: Label) -> int:
        """Return the position in `class_names` of the class with this name."""
        names = self.class_names
        if str(label) in names:
            return names.index(str(label))
        # macOS may store a folder's accented letters in another form than the one that is typed.
        composed = [unicodedata.normalize("NFC", name) for name in names]
        wanted = unicodedata.normalize("NFC", str(label))
        if wanted in composed:
            return composed.index(wanted)
        listed = ", ".join(names[:MAX_LISTED])
        if len(names) > MAX_LISTED:
            listed += f" and {len(names) - MAX_LISTED} more"
        raise InputError(f"this run has no class {str(label)!r}. Its classes are: {listed}")

    def _for_hole(self, chains: Chains, image: Tensor, missing: Tensor) -> Chains:
        """Predict the class with the mean image in the hole, so that what the hole held has no effect."""
        filled = torch.where(missing, to_bytes(chains.centre), image)
        return replace(chains, labels=torch.from_numpy(self._probabilities(filled).argmax(1)))

    def _probabilities(self, images: Tensor) -> NDArray[np.float32]:
        return self.in_batches(lambda x: self.module.energy.logits(to_pixels(x)).float().softmax(1), images)
