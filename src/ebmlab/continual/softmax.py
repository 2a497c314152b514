"""The softmax classifiers that Li et al. set beside each energy.

They are label energies too, with minus a logit as the energy, so that every method can train them.
"""

from math import prod
from typing import ClassVar

from torch import Tensor, nn

from ebmlab.continual.trunks import ImageShape, PooledTrunk, PretrainedTrunkEnergy, StridedTrunk
from ebmlab.errors import require_positive


def logit_layers(inputs: int, width: int, classes: int) -> nn.Sequential:
    require_positive(width=width)
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, classes)
    )


class ConvClassifier(nn.Module):
    """The counterpart of `GatedConvEnergy`."""

    kind: ClassVar[str] = "label energy"

    def __init__(self, image_shape: ImageShape, classes: int, channels: int = 32, width: int = 1024) -> None:
        super().__init__()
        self.trunk = PooledTrunk(image_shape, channels)
        self.logits = logit_layers(self.trunk.size, width, classes)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return -self.logits(self.trunk(x)).gather(1, labels)


class MlpClassifier(nn.Module):
    """The counterpart of `GatedMlpEnergy`."""

    kind: ClassVar[str] = "label energy"

    def __init__(self, image_shape: ImageShape, classes: int, width: int = 400) -> None:
        super().__init__()
        self.logits = logit_layers(prod(image_shape), width, classes)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return -self.logits(x.flatten(1)).gather(1, labels)


class PretrainedClassifier(PretrainedTrunkEnergy):
    """The counterpart of `MaskedEnergy`, on the same frozen trunk."""

    def __init__(self, image_shape: ImageShape, classes: int, channels: int = 16, width: int = 2000) -> None:
        trunk = StridedTrunk(image_shape, channels)
        super().__init__(trunk)
        self.logits = logit_layers(trunk.size, width, classes)

    def head(self, features: Tensor, labels: Tensor) -> Tensor:
        return -self.logits(features).gather(1, labels)
