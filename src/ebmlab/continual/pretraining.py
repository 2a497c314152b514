"""Supervised pretraining of the trunk that the CIFAR-100 networks freeze."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebmlab.continual.energies import logit_layers
from ebmlab.continual.trunks import CIFAR10_MEAN, StridedTrunk, crop_and_flip, to_unit_range
from ebmlab.data.images import LabelledImages
from ebmlab.errors import require_positive
from ebmlab.randomness import batch_indices, seeded, stream


class Pretraining(nn.Module):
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
        super().__init__()
        require_positive(batch_size=batch_size)
        self.data, self.seed, self.batch_size, self.augment = data, seed, batch_size, augment
        with seeded(seed, "pretraining weights"):
            self.trunk = StridedTrunk(data.image_shape, channels, (CIFAR10_MEAN, (0.2470, 0.2435, 0.2616)))
            self.logits = logit_layers(self.trunk.size, width, data.classes)

    def forward(self, images: Tensor) -> Tensor:
        """The logits of uint8 images."""
        return self.logits(self.trunk(to_unit_range(images.to(next(self.parameters()).device))))

    def loss(self, step: int) -> Tensor:
        rows = batch_indices(len(self.data.y_train), self.batch_size, self.seed, step)
        images = self.data.x_train[rows]
        if self.augment:
            images = crop_and_flip(images, stream(self.seed, "augmentation", step), symmetric=True)
        logits = self(images)
        return functional.cross_entropy(logits, self.data.y_train[rows].to(logits.device))

    @torch.no_grad()
    def accuracy(self) -> float:
        """The accuracy on the test images, in %."""
        training = self.training
        self.eval()
        predictions = torch.cat([self(images).argmax(1).cpu() for images in self.data.x_test.split(128)])
        self.train(training)
        return 100 * float((predictions == self.data.y_test).double().mean())
