"""Li et al.'s label energies in which a learned embedding of the label gates a hidden layer.

Each maps images `(B, C, H, W)` in [0, 1] and labels `(B, K)` to energies `(B, K)`; lower is likelier.
"""

from math import prod
from typing import ClassVar

from torch import Tensor, nn
from torch.nn import functional

from ebmlab.continual.trunks import ImageShape, PooledTrunk
from ebmlab.errors import require_positive


class GatedHead(nn.Module):
    """A linear layer, times a softmax of the label's embedding with mean one, then a linear energy."""

    def __init__(self, inputs: int, classes: int, width: int) -> None:
        super().__init__()
        require_positive(width=width)
        self.hidden = nn.Linear(inputs, width)
        self.embedding = nn.Embedding(classes, width)
        self.output = nn.Linear(width, 1)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        gates = self.embedding.weight.softmax(1) * self.embedding.embedding_dim
        return self.output(self.hidden(features)[:, None] * functional.embedding(labels, gates))[..., 0]


class GatedConvEnergy(nn.Module):
    """The CIFAR-10 energy, trained from scratch. The defaults are Li et al.'s sizes."""

    kind: ClassVar[str] = "label energy"

    def __init__(self, image_shape: ImageShape, classes: int, channels: int = 32, width: int = 1024) -> None:
        super().__init__()
        self.trunk = PooledTrunk(image_shape, channels)
        self.head = GatedHead(self.trunk.size, classes, width)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return self.head(self.trunk(x), labels)


class GatedMlpEnergy(nn.Module):
    """The MNIST energy: `depth` layers of ReLU((Wh + b)(1 + g)), with g a unit-length label embedding.

    Li et al. use one layer in the boundary-aware setting and two in the boundary-agnostic one.
    """

    kind: ClassVar[str] = "label energy"

    def __init__(self, image_shape: ImageShape, classes: int, width: int = 400, depth: int = 1) -> None:
        super().__init__()
        require_positive(width=width, depth=depth)
        sizes = [prod(image_shape)] + [width] * (depth - 1)
        self.layers = nn.ModuleList(nn.Linear(size, width) for size in sizes)
        self.embedding = nn.Embedding(classes, width)
        self.output = nn.Linear(width, 1)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        gates = functional.embedding(labels, 1 + functional.normalize(self.embedding.weight))
        hidden = x.flatten(1)[:, None]
        for layer in self.layers:
            hidden = (layer(hidden) * gates).relu()
        return self.output(hidden)[..., 0]
