"""Pretrain, with labels, the trunk that the CIFAR-100 networks then freeze."""

import sys

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebmlab.accel.prefetch import Ahead, Plan
from ebmlab.continual.augmentation import crop_and_flip, draw_crops
from ebmlab.continual.energies import logit_layers
from ebmlab.continual.trunks import CIFAR10_MEAN, ImageShape, StridedTrunk, to_unit_range
from ebmlab.data.images import LabelledImages
from ebmlab.errors import require_positive
from ebmlab.randomness import batch_indices, seeded

# These are van de Ven's means and deviations. Li et al.'s CIFAR-10 network uses different deviations.
PRETRAINING_STATISTICS = (CIFAR10_MEAN, (0.2470, 0.2435, 0.2616))
TEST_BATCH = 128


class TrunkClassifier(nn.Module):
    """Classifies images with a `StridedTrunk` and two ReLU layers. `seed` sets its initial weights."""

    def __init__(self, image_shape: ImageShape, classes: int, seed: int, channels: int, width: int) -> None:
        super().__init__()
        with seeded(seed, "pretraining weights"):
            self.trunk = StridedTrunk(image_shape, channels, PRETRAINING_STATISTICS)
            self.logits = logit_layers(self.trunk.size, width, classes)

    def forward(self, images: Tensor) -> Tensor:
        """Compute the logits of a batch of images.

        Args:
            images: A uint8 tensor of shape `(B, H, W, C)`, on any device.

        Returns:
            The logits, of shape `(B, classes)`, on the network's device.
        """
        device = next(self.parameters()).device
        return self.logits(self.trunk(to_unit_range(images.to(device))))

    @torch.no_grad()
    def accuracy_on(self, data: LabelledImages) -> float:
        """Measure the accuracy, in %, on the test images of `data`."""
        was_training = self.training
        self.eval()
        predictions = torch.cat([self(images).argmax(1).cpu() for images in data.x_test.split(TEST_BATCH)])
        self.train(was_training)
        return 100 * float((predictions == data.y_test).double().mean())


class PretrainingBatches:
    """Provides the batch of each pretraining step. The training images are copied to the device once."""

    def __init__(self, data: LabelledImages, batch_size: int, augment: bool, seed: int) -> None:
        self.data = data
        self.batch_size = batch_size
        self.augment = augment
        self.seed = seed
        self._images = data.x_train
        self._prefetcher = Ahead()

    def __call__(self, step: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return a step's uint8 `(B, H, W, C)` images and its `(B,)` labels, on `device`."""
        plan = self._prefetcher.take(step, sys.maxsize, device, self._plan_steps)
        self._images = self._images.to(device)
        images = self._images[plan["rows"]]
        if self.augment:
            images = crop_and_flip(images, plan["crops"], symmetric=True)
        return images, plan["labels"]

    def _plan_steps(self, steps: range) -> list[Plan]:
        """Draw each step's rows and crops, on the CPU."""
        plans = []
        for step in steps:
            rows = batch_indices(len(self.data.y_train), self.batch_size, self.seed, step)
            plan: Plan = {"rows": rows, "labels": self.data.y_train[rows]}
            if self.augment:
                plan["crops"] = draw_crops(len(rows), self.seed, step)
            plans.append(plan)
        return plans


class Pretraining(TrunkClassifier):
    """Pretrains the trunk of `MaskedEnergy` and `PretrainedClassifier`, as an ordinary image classifier.

    Minimise `loss(step)` in your own training loop, and then pass the `state_dict()` to the energy's
    `load_trunk`. For a trunk like the one that Li et al. load, train on CIFAR-10 for 39,000 steps with
    `batch_size=128`, and with Adam at a learning rate of 1e-3.

    Args:
        data: The images to pretrain on. All their classes are learned together.
        seed: Seeds the initial weights, the batches and the augmentation.
        channels: The width of the trunk's first convolution. The energy must use the same value.
        width: The number of units in each of the two ReLU layers after the trunk.
        batch_size: The number of images in each step.
        augment: Whether to crop and flip the images at random.

    Example:
        >>> import numpy as np
        >>> from ebmlab.continual import MaskedEnergy
        >>> x, y = np.random.randint(256, size=(40, 16, 16, 3), dtype=np.uint8), np.arange(40) % 4
        >>> data = LabelledImages.from_arrays("noise", x[:32], y[:32], x[32:], y[32:])
        >>> pretraining = Pretraining(data, seed=0, channels=2, width=16, batch_size=8)
        >>> optimiser = torch.optim.Adam(pretraining.parameters(), lr=1e-3)
        >>> for step in range(3):
        ...     optimiser.zero_grad()
        ...     pretraining.loss(step).backward()
        ...     optimiser.step()
        >>> energy = MaskedEnergy((3, 16, 16), classes=10, channels=2, width=32)
        >>> energy.load_trunk(pretraining.state_dict())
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
        self.data = data
        self.batches = PretrainingBatches(data, batch_size, augment, seed)

    def loss(self, step: int) -> Tensor:
        """Compute the loss of one training step.

        Args:
            step: The step's number, from 0. Together with the seed, it determines the batch.

        Returns:
            The batch's mean cross-entropy, as a scalar.
        """
        images, labels = self.batches(step, next(self.parameters()).device)
        return functional.cross_entropy(self(images), labels)

    def accuracy(self) -> float:
        """Test the classifier, in evaluation mode.

        Returns:
            The accuracy on the test images of `data`, in %.
        """
        return self.accuracy_on(self.data)
