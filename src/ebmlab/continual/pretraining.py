"""Supervised pretraining of the trunk that the CIFAR-100 networks freeze."""

import sys

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebmlab.accel.prefetch import Ahead, Plan
from ebmlab.continual.energies import logit_layers
from ebmlab.continual.inputs import crop_and_flip, draw_crops
from ebmlab.continual.trunks import CIFAR10_MEAN, ImageShape, StridedTrunk, to_unit_range
from ebmlab.data.images import LabelledImages
from ebmlab.errors import require_positive
from ebmlab.randomness import batch_indices, seeded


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


class PretrainingBatches:
    """Gives a step's images and labels on a device, to which the training images move once."""

    def __init__(self, data: LabelledImages, batch_size: int, augment: bool, seed: int) -> None:
        self.data, self.batch_size, self.augment, self.seed = data, batch_size, augment, seed
        self._images, self._ahead = data.x_train, Ahead()

    def __call__(self, step: int, device: torch.device) -> tuple[Tensor, Tensor]:
        plan = self._ahead.take(step, sys.maxsize, device, lambda steps: list(map(self._plan, steps)))
        self._images = self._images.to(device)
        images = self._images[plan["rows"]]
        return crop_and_flip(images, plan["crops"], symmetric=True) if self.augment else images, plan[
            "labels"
        ]

    def _plan(self, step: int) -> Plan:
        rows = batch_indices(len(self.data.y_train), self.batch_size, self.seed, step)
        plan: Plan = {"rows": rows, "labels": self.data.y_train[rows]}
        if self.augment:
            plan["crops"] = draw_crops(len(rows), self.seed, step)
        return plan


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
        self.data, self.batches = data, PretrainingBatches(data, batch_size, augment, seed)

    def loss(self, step: int) -> Tensor:
        images, labels = self.batches(step, next(self.parameters()).device)
        return functional.cross_entropy(self(images), labels)

    def accuracy(self) -> float:
        """The accuracy on the test images, in %."""
        return self.accuracy_on(self.data)
