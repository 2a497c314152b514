"""Define Li et al.'s label energies, and the softmax classifiers that they compare each with.

A label energy maps images `(B, C, H, W)` in [0, 1] and K candidate labels for each, `(B, K)`, to energies
`(B, K)`. A lower energy means a likelier label. A classifier's energy is its negated logit, so every method
can train either kind of network.
"""

from math import prod
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebmlab.continual.masked_layers import masked_activations, shared_label_scores
from ebmlab.continual.trunks import (
    BatchNormMode,
    ImageShape,
    PooledTrunk,
    PretrainedTrunkEnergy,
    StridedTrunk,
)
from ebmlab.errors import InputError, require_positive

# Evaluation on an accelerator scores this many labels at a time, to bound its memory.
LABELS_AT_ONCE = 10
# On one thread, PyTorch passes a 1 × 1 convolution to oneDNN only if the batch is at least this large.
ONEDNN_BATCH = 16


class _LinearByConvolution(nn.Linear):
    """Computes a linear layer as a 1 × 1 convolution on the CPU, if the batch size allows it.

    PyTorch runs convolutions with oneDNN, which is nearly twice as fast on AMD processors as MKL, its
    library for matrix products.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.ndim != 2 or len(x) == 0 or len(x) % ONEDNN_BATCH != 0:
            return super().forward(x)
        # Each row becomes one pixel, in a batch of images that are one pixel high.
        pixels = x.unflatten(0, (ONEDNN_BATCH, 1, -1)).permute(0, 3, 1, 2)
        result = functional.conv2d(pixels, self.weight[:, :, None, None], self.bias)
        return result.permute(0, 2, 3, 1).flatten(0, 2)


class GatedHead(nn.Module):
    """Maps features `(B, inputs)` and labels `(B, K)` to energies `(B, K)`, through a layer gated by label.

    The gate is the softmax of the label's embedding, scaled to have a mean of one.
    """

    def __init__(self, inputs: int, classes: int, width: int) -> None:
        super().__init__()
        require_positive(width=width)
        self.hidden = _LinearByConvolution(inputs, width)
        self.before_gate = nn.Identity()  # This lets `feature_layer` select the ungated features.
        self.embedding = nn.Embedding(classes, width)
        self.output = nn.Linear(width, 1)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        gates = self.embedding.weight.softmax(1) * self.embedding.embedding_dim
        hidden = self.before_gate(self.hidden(features))
        return self.output(hidden[:, None] * functional.embedding(labels, gates))[..., 0]


class GatedConvEnergy(nn.Module):
    """Scores image-label pairs with Li et al.'s CIFAR-10 network, which is trained from scratch.

    Four convolutions compute features f(x). The label's embedding e_y then gates one linear layer:

        E(x, y) = v · ((W f(x) + b) ⊙ width · softmax(e_y)) + c.

    The default sizes are Li et al.'s.

    Args:
        image_shape: The shape `(C, H, W)` of an image, with one or three channels and sides of at least 10.
        classes: The number of classes in all tasks together.
        channels: The width of the first two convolutions. The other two are twice as wide.
        width: The number of gated units.

    Example:
        >>> energy = GatedConvEnergy((3, 32, 32), classes=10, channels=4, width=16)
        >>> energy(torch.rand(5, 3, 32, 32), torch.randint(10, (5, 2))).shape
        torch.Size([5, 2])
    """

    kind: ClassVar[str] = "label energy"

    def __init__(self, image_shape: ImageShape, classes: int, channels: int = 32, width: int = 1024) -> None:
        super().__init__()
        self.trunk = PooledTrunk(image_shape, channels)
        self.head = GatedHead(self.trunk.size, classes, width)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        """Compute the energy of each image with each of its candidate labels.

        Args:
            x: Images of shape `(B, C, H, W)`, in [0, 1].
            labels: K candidate labels for each image, as an int64 tensor of shape `(B, K)`.

        Returns:
            The energies, of shape `(B, K)`. A lower energy means a likelier label.
        """
        return self.head(self.trunk(x), labels)


class GatedMlpEnergy(nn.Module):
    """Scores image-label pairs with Li et al.'s MNIST network, a multilayer perceptron gated by the label.

    Starting from the flattened image, each layer computes

        h ← ReLU((W h + b) ⊙ (1 + e_y / ‖e_y‖)),

    where e_y is the label's embedding. The energy is a linear function of the last layer.

    Args:
        image_shape: The shape `(C, H, W)` of an image.
        classes: The number of classes in all tasks together.
        width: The number of units in each layer.
        depth: The number of layers. Li et al. use one in the boundary-aware setting, and two in the
            boundary-agnostic setting.

    Example:
        >>> energy = GatedMlpEnergy((1, 28, 28), classes=10)
        >>> all_labels = torch.arange(10).expand(5, -1)
        >>> predictions = energy(torch.rand(5, 1, 28, 28), all_labels).argmin(1)
        >>> predictions.shape
        torch.Size([5])
    """

    kind: ClassVar[str] = "label energy"

    def __init__(self, image_shape: ImageShape, classes: int, width: int = 400, depth: int = 1) -> None:
        super().__init__()
        require_positive(width=width, depth=depth)
        input_sizes = [prod(image_shape)] + [width] * (depth - 1)
        self.layers = nn.ModuleList(nn.Linear(size, width) for size in input_sizes)
        self.embedding = nn.Embedding(classes, width)
        self.output = nn.Linear(width, 1)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        """Compute the energy of each image with each of its candidate labels.

        Args:
            x: Images of shape `(B, C, H, W)`, in [0, 1].
            labels: K candidate labels for each image, as an int64 tensor of shape `(B, K)`.

        Returns:
            The energies, of shape `(B, K)`. A lower energy means a likelier label.
        """
        gates = functional.embedding(labels, 1 + functional.normalize(self.embedding.weight))
        hidden = x.flatten(1)[:, None]
        for layer in self.layers:
            hidden = (layer(hidden) * gates).relu()
        return self.output(hidden)[..., 0]


class MaskedEnergy(PretrainedTrunkEnergy):
    """Scores image-label pairs with Li et al.'s CIFAR-100 network, in which each label masks most units.

    A frozen, pretrained trunk computes features f(x). Each label y has two fixed, random binary masks:

        h₁ = ReLU((W₁ f(x) + b₁) ⊙ m₁(y))
        h₂ = ReLU((W₂ h₁ + b₂) ⊙ m₂(y))
        E(x, y) = -(v · h₂ + c).

    Call `load_trunk` with the weights of a `Pretraining` before training. The default sizes are Li et
    al.'s. The CPU skips the weights of masked units, and an accelerator computes dense products.

    Args:
        image_shape: The shape `(C, H, W)` of an image, with one or three channels.
        classes: The number of classes in all tasks together.
        channels: The width of the trunk's first convolution. It must equal the pretraining's.
        width: The number of units in each masked layer.
        drop: The probability that a label switches off a unit, strictly between 0 and 1.
        batch_norm: The mode of the trunk's batch norm. "evaluation" keeps the pretrained statistics, so
            features can be cached. "training" follows Li et al.'s code: training uses each batch's own
            statistics, and testing uses running statistics that keep adapting to the stream.

    Example:
        >>> energy = MaskedEnergy((3, 32, 32), classes=100, channels=2, width=64)
        >>> energy(torch.rand(5, 3, 32, 32), torch.randint(100, (5, 2))).shape
        torch.Size([5, 2])
    """

    masks: Tensor

    def __init__(
        self,
        image_shape: ImageShape,
        classes: int,
        channels: int = 16,
        width: int = 2000,
        drop: float = 0.85,
        batch_norm: BatchNormMode = "evaluation",
    ) -> None:
        trunk = StridedTrunk(image_shape, channels)
        super().__init__(trunk, batch_norm)
        require_positive(width=width)
        if not 0 < drop < 1:
            raise InputError(f"drop must lie between 0 and 1, not {drop}")
        self.first = nn.Linear(trunk.size, width)
        self.second = nn.Linear(width, width)
        self.output = nn.Linear(width, 1)
        self.register_buffer("masks", torch.rand(2, classes, width) >= drop)

    def head(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute the energies from features that the trunk has already computed.

        Args:
            features: The trunk's output, of shape `(B, D)`.
            labels: K candidate labels for each image, as an int64 tensor of shape `(B, K)`.

        Returns:
            The energies, of shape `(B, K)`.
        """
        # Evaluation scores every image with the same labels, which it passes as one expanded row.
        is_evaluation = labels.stride(0) == 0 and not torch.is_grad_enabled()
        if not features.is_cpu:
            # Listing a label's units would make the CPU wait for the accelerator.
            first_layer = self.first(features)[:, None]
            if is_evaluation:
                chunks = labels[:1].split(LABELS_AT_ONCE, 1)
                return -torch.cat([self._dense_scores(first_layer, chunk) for chunk in chunks], 1)
            return -self._dense_scores(first_layer, labels)
        if is_evaluation:
            return -shared_label_scores(features, labels[0], self.masks, self.first, self.second, self.output)
        # The output layer gets the masked units' zeros too, because the diversity regulariser counts them.
        activations = masked_activations(features, labels, self.masks, self.first, self.second)
        return -self.output(activations)[..., 0]

    def _dense_scores(self, first_layer: Tensor, labels: Tensor) -> Tensor:
        """Compute the negated energies from the first layer's `(B, 1, width)` output, before its mask."""
        hidden = (first_layer * self.masks[0, labels]).relu()
        return self.output((self.second(hidden) * self.masks[1, labels]).relu())[..., 0]


def logit_layers(inputs: int, width: int, classes: int) -> nn.Sequential:
    """Build the head that all the classifiers use: two ReLU layers, and then one logit for each class."""
    require_positive(width=width)
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, classes)
    )


class ConvClassifier(nn.Module):
    """Classifies images with the trunk of `GatedConvEnergy` and two ReLU layers, as a baseline for it.

    Its energy is E(x, y) = -logit_y(x).

    Args:
        image_shape: The shape `(C, H, W)` of an image, with one or three channels and sides of at least 10.
        classes: The number of classes in all tasks together.
        channels: The width of the first two convolutions. The other two are twice as wide.
        width: The number of units in each ReLU layer.
    """

    kind: ClassVar[str] = "label energy"

    def __init__(self, image_shape: ImageShape, classes: int, channels: int = 32, width: int = 1024) -> None:
        super().__init__()
        self.trunk = PooledTrunk(image_shape, channels)
        self.logits = logit_layers(self.trunk.size, width, classes)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        """Compute the energy of each image with each of its candidate labels.

        Args:
            x: Images of shape `(B, C, H, W)`, in [0, 1].
            labels: K candidate labels for each image, as an int64 tensor of shape `(B, K)`.

        Returns:
            The energies, of shape `(B, K)`. A lower energy means a likelier label.
        """
        return -self.logits(self.trunk(x)).gather(1, labels)


class MlpClassifier(nn.Module):
    """Classifies flattened images with two ReLU layers, as a baseline for `GatedMlpEnergy`.

    Its energy is E(x, y) = -logit_y(x).

    Args:
        image_shape: The shape `(C, H, W)` of an image.
        classes: The number of classes in all tasks together.
        width: The number of units in each layer.
    """

    kind: ClassVar[str] = "label energy"

    def __init__(self, image_shape: ImageShape, classes: int, width: int = 400) -> None:
        super().__init__()
        self.logits = logit_layers(prod(image_shape), width, classes)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        """Compute the energy of each image with each of its candidate labels.

        Args:
            x: Images of shape `(B, C, H, W)`, in [0, 1].
            labels: K candidate labels for each image, as an int64 tensor of shape `(B, K)`.

        Returns:
            The energies, of shape `(B, K)`. A lower energy means a likelier label.
        """
        return -self.logits(x.flatten(1)).gather(1, labels)


class PretrainedClassifier(PretrainedTrunkEnergy):
    """Classifies images with the frozen trunk of `MaskedEnergy` and two ReLU layers, as a baseline for it.

    Its energy is E(x, y) = -logit_y(x). Call `load_trunk` with the weights of a `Pretraining` before
    training.

    Args:
        image_shape: The shape `(C, H, W)` of an image, with one or three channels.
        classes: The number of classes in all tasks together.
        channels: The width of the trunk's first convolution. It must equal the pretraining's.
        width: The number of units in each ReLU layer.
        batch_norm: The mode of the trunk's batch norm. "evaluation" keeps the pretrained statistics, so
            features can be cached. "training" follows Li et al.'s code: training uses each batch's own
            statistics, and testing uses running statistics that keep adapting to the stream.
    """

    def __init__(
        self,
        image_shape: ImageShape,
        classes: int,
        channels: int = 16,
        width: int = 2000,
        batch_norm: BatchNormMode = "evaluation",
    ) -> None:
        trunk = StridedTrunk(image_shape, channels)
        super().__init__(trunk, batch_norm)
        self.logits = logit_layers(trunk.size, width, classes)

    def head(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute the energies from features that the trunk has already computed.

        Args:
            features: The trunk's output, of shape `(B, D)`.
            labels: K candidate labels for each image, as an int64 tensor of shape `(B, K)`.

        Returns:
            The energies, of shape `(B, K)`.
        """
        return -self.logits(features).gather(1, labels)
