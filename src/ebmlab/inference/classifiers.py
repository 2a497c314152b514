"""Classify images with a model from continual learning or from pretraining."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.data.image_stacks import Range
from ebmlab.inference.image_inputs import ImageInputModel
from ebmlab.inference.models import Columns


class ImageClassifier(ImageInputModel):
    """Classify images. The result of `energy` has a column for each of `class_names`."""

    predict_options: ClassVar = ("pixel_range", "frames", "scores")

    @property
    def class_names(self) -> list[str]:
        """Return the classes under the names that the training data gave them."""
        return self.preprocessing["classes"]

    def predict(self, images: Any, pixel_range: Range | None = None) -> NDArray[np.str_]:
        """Find the class of lowest energy for each image.

        Args:
            images: An image file, a folder, an npz or npy file, a list of those, or an array.
            pixel_range: The values of black and white, if they differ from those of the training images.

        Returns:
            The classes' names, shaped `(n,)`.
        """
        labels = [energies.argmin(1) for _, energies in self._energy_chunks(images, pixel_range)]
        return np.array(self.class_names)[np.concatenate(labels)]

    def _columns(self, energies: NDArray[np.float32], scores: bool) -> Columns:
        columns: Columns = [("class", [self.class_names[label] for label in energies.argmin(1)])]
        if scores:
            columns += zip(self.class_names, energies.T, strict=True)
        return columns


class ContinualClassifier(ImageClassifier):
    """Classify with a label energy, among all the classes that it has learnt."""

    def _batch_energies(self, images: Tensor) -> Tensor:
        return self.module.label_energies(images)


class PretrainedClassifier(ImageClassifier):
    """Classify with a softmax network, whose energies are its negated logits."""

    def _batch_energies(self, images: Tensor) -> Tensor:
        return -self.module.classifier(images.permute(0, 2, 3, 1))
