"""Trained image classifiers, from continual learning or from pretraining."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ebmlab.data.pixels import Range
from ebmlab.inference.image_inputs import ImageInputModel
from ebmlab.inference.models import Columns


class ImageClassifier(ImageInputModel):
    """Its `energy` has a column for each of `class_names`."""

    predict_options: ClassVar = ("pixel_range", "frames", "scores")

    @property
    def class_names(self) -> list[str]:
        return self.preprocessing["classes"]

    def predict(self, images: Any, pixel_range: Range | None = None) -> NDArray[np.str_]:
        return np.array(self.class_names)[self.energy(images, pixel_range).argmin(1)]

    def table(self, source: Path, scores: bool, **reading: Any) -> Columns:
        names, images = self._read(source, **reading)
        energies = self._energies(images)
        columns: Columns = [("image", names), ("class", [self.class_names[k] for k in energies.argmin(1)])]
        return columns + [*zip(self.class_names, energies.T, strict=True)] * scores


class ContinualClassifier(ImageClassifier):
    def _of_batch(self, images: Tensor) -> Tensor:
        return self.module.label_energies(images)


class PretrainedClassifier(ImageClassifier):
    def _of_batch(self, images: Tensor) -> Tensor:
        return -self.module.classifier(images.permute(0, 2, 3, 1))
