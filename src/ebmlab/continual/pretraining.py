"""Supervised pretraining of the trunk that the CIFAR-100 networks freeze."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebmlab.continual.energies import logit_layers
from ebmlab.continual.trunks import CIFAR10_MEAN, ImageShape, StridedTrunk, crop_and_flip, to_unit_range
from ebmlab.data.images import LabelledImages
from ebmlab.errors import require_positive
from ebmlab.randomness import batch_indices, seeded, stream


class TrunkClassifier(nn.Module):
    def __init__(self, image_shape: ImageShape, classes: int, seed: int, channels: int, width: int) -> None:
        super().__init__()
        with seeded(seed, "pretraining weights"):
            self.trunk = StridedTrunk(image_shape, channels, (CIFAR10_MEAN, (0.2470, 0.2435, 0.2616)))
            self.logits = logit_layers(self.trunk.size, width, classes)

    def forward(self, images: Tensor) -> Tensor:
        """The logits of uint8 images."""
        return self.logits(self.trunk(to_unit_range(images.to(next(self.parameters()).device))))

    @torch.no_grad()
    def accuracy_on(self, data: LabelledImages) -> float:
        training = self.training
        self.eval()
        predictions = torch.cat([self(images).argmax(1).cpu() for images in data.x_test.split(128)])
        self.train(training)
        return 100 * float((predictions == data.y_test).double().mean())


def pretraining_batch(
    data: LabelledImages, batch_size: int, augment: bool, seed: int, step: int
) -> tuple[Tensor, Tensor]:
    rows = batch_indices(len(data.y_train), batch_size, seed, step)
    images = data.x_train[rows]
    if augment:
        images = crop_and_flip(images, stream(seed, "augmentation", step), symmetric=True)
    return images, data.y_train[rows]


class Pretraining(TrunkClassifier):
    """A classifier of all of `data` at once. Pass its `state_dict()` to an energy's `load_trunk`.

    The defaults are van de Ven's, who trains on CIFAR-10 for 19,500 steps with Adam at 1e-4.
    """

    def __init__(
        self,
        data: LabelledImages,
        seed: int,
        channels: int = 16,
        width: int = 2000,
        batch_size: int = 256,
        augment: bool = True,
    ) -> None:
        require_positive(batch_size=batch_size)
        super().__init__(data.image_shape, data.classes, seed, channels, width)
        self.data, self.seed, self.batch_size, self.augment = data, seed, batch_size, augment

    def loss(self, step: int) -> Tensor:
        images, labels = pretraining_batch(self.data, self.batch_size, self.augment, self.seed, step)
        logits = self(images)
        return functional.cross_entropy(logits, labels.to(logits.device))

    def accuracy(self) -> float:
        """The accuracy on the test images, in %."""
        return self.accuracy_on(self.data)
