"""This experiment learns E(x | c) on labelled images, and a classifier that shares its network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from ebmlab.data.images import LabelledImages, LabelledImageSet, to_pixels
from ebmlab.errors import InputError, require_non_negative, require_positive
from ebmlab.experiments.density import VALIDATION_BATCH, Rows
from ebmlab.experiments.images import Generation, Images
from ebmlab.randomness import on_device
from ebmlab.training.checkpoints import State
from ebmlab.training.steps import Data


@dataclass(eq=False, repr=False, kw_only=True)
class ClassGeneration(Generation):
    """Trains a class-conditional energy on images, together with a classifier.

    The energy's constructor takes `classes`. `energy(x, labels)` is then E(x | c), `energy.logits(x)`
    classifies, and `energy(x)` is the energy under the predicted class. Sampling also passes `guidance`, as
    `UNetEnergy` describes. The classifier needs a loss of its own, because the other losses leave each
    class's energies free to shift by a constant.

    configs/module/classes.yaml explains each setting.
    """

    scoring: ClassVar = "ebmlab.scoring.classes.ClassScoring"

    classifier_weight: float = 0.3
    classifier_shift: int = 1
    classifier_noise: float = 2.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(classifier_weight=self.classifier_weight)
        require_non_negative(classifier_shift=self.classifier_shift, classifier_noise=self.classifier_noise)
        side = max(self.sizes["input_shape"][1:])
        if self.classifier_shift > side:
            raise InputError(
                f"classifier_shift is {self.classifier_shift}, but the images have {side} pixels a side"
            )

    @classmethod
    def sizes_of(cls, dataset: Images) -> dict[str, Any]:
        images = with_labels(dataset)
        classes = len(images.class_names)
        return super().sizes_of(images) | {
            "classes": classes,
            "class_names": list(images.class_names),
            "class_counts": images.y_train.bincount(minlength=classes).tolist(),
        }

    @property
    def class_names(self) -> list[str]:
        """Return the name of each class, in the order of the labels."""
        return self.sizes["class_names"]

    def initialise(self, energy: Any) -> nn.Module:
        if not hasattr(energy, "logits"):
            raise InputError(
                f"{type(energy).__name__} takes no labels. Use energy=unet, or an energy of your own that "
                "has `classes` and `logits`, as docs/classes.md describes."
            )
        return super().initialise(energy)

    def start_from(self, model: State) -> None:
        earlier = model.get("hyper_parameters", {}).get("sizes", {}).get("class_names")
        if earlier != self.class_names:
            raise InputError(f"it was trained {'on other classes' if earlier else 'without classes'}")
        super().start_from(model)

    def splits(self, dataset: Images) -> LabelledImageSet:
        return with_labels(dataset)

    def datamodule(self, dataset: Images, needed: Mapping[str, State]) -> Data:
        images = with_labels(dataset)
        pixels = super().datamodule(images, needed).batch
        labels = self.rows_of(images.y_train)
        validation = zip(
            images.validation.split(VALIDATION_BATCH),
            images.y_validation.split(VALIDATION_BATCH),
            strict=True,
        )
        return Data(self.steps, lambda step: (pixels(step), labels(step)), list(validation))

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        self._correct: list[Tensor] = []

    def validation_step(self, batch: Sequence[Tensor]) -> None:  # type: ignore[override]
        images, labels = batch
        super().validation_step(images)
        self._correct.append(self.averaged.logits(to_pixels(images)).argmax(1) == labels)  # type: ignore[operator]

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        self.log("validation_accuracy", 100 * torch.cat(self._correct).float().mean())

    def _loss(
        self, real: Rows, sampled: Rows | None, generator: torch.Generator
    ) -> tuple[Tensor, Tensor | None]:
        """Add the classifier's cross-entropy to the energy's loss."""
        assert real.labels is not None
        # The classifier goes first, because the regulariser takes its features from the energy's last call.
        logits = self.energy.logits(self._augmented(real.x, generator))  # type: ignore[operator]
        loss, energies = super()._loss(real, sampled, generator)
        return loss + self.classifier_weight * cross_entropy(logits, real.labels), energies

    def _augmented(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Shift the classifier's images, and add noise to half of them so that it can guide noisy chains."""
        images = shifted(images, self.classifier_shift, generator)
        most = self.classifier_noise * getattr(self.loss, "blur", 0.0)
        levels = torch.linspace(-most, most, len(images), device=images.device).clamp(min=0)
        noise = torch.randn(images.shape, generator=on_device(generator, images.device), device=images.device)
        return images + levels.view(-1, 1, 1, 1) * noise


def with_labels(dataset: Images) -> LabelledImageSet:
    """Return labelled images as the three splits that this experiment uses, and refuse unlabelled ones."""
    if isinstance(dataset, LabelledImages):
        return LabelledImageSet.of(dataset)
    if not isinstance(dataset, LabelledImageSet):
        raise InputError(
            f"{dataset.name} was loaded without labels, which this experiment needs. Use experiment=mnist "
            "for unlabelled images, or give data=file a folder for each class."
        )
    return dataset


def shifted(images: Tensor, most: int, generator: torch.Generator) -> Tensor:
    """Move each `(channels, height, width)` image by up to `most` pixels each way, repeating its border."""
    count, _, height, width = images.shape
    device = images.device
    # This is a view of every possible crop, indexed as [image, channel, top, left, row, column].
    crops = pad(images, (most,) * 4, mode="replicate").unfold(2, height, 1).unfold(3, width, 1)
    tops, lefts = torch.randint(
        2 * most + 1, (2, count), generator=on_device(generator, device), device=device
    )
    return crops[torch.arange(count, device=device), :, tops, lefts]
