"""Li et al.'s label energies, and the softmax classifiers that they set beside each.

Each maps images `(B, C, H, W)` in [0, 1] and labels `(B, K)` to energies `(B, K)`; lower is likelier.
A classifier's energy is minus a logit, so that every method can train it.
"""

from math import prod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebmlab.continual.trunks import (
    BatchNormMode,
    ImageShape,
    PooledTrunk,
    PretrainedTrunkEnergy,
    StridedTrunk,
)
from ebmlab.errors import InputError, require_positive

LABELS_AT_ONCE = 10  # in evaluation on an accelerator, to bound its memory
ONEDNN_BATCH = 16  # the least for which PyTorch gives it a 1 × 1 convolution on one thread


class _LinearByConvolution(nn.Linear):
    """On the CPU, a convolution goes to oneDNN, which is nearly twice as fast as MKL on AMD's processors."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.ndim != 2 or not len(x) or len(x) % ONEDNN_BATCH:
            return super().forward(x)
        pixels = x.unflatten(0, (ONEDNN_BATCH, 1, -1)).permute(0, 3, 1, 2)
        result = functional.conv2d(pixels, self.weight[:, :, None, None], self.bias)
        return result.permute(0, 2, 3, 1).flatten(0, 2)


class GatedHead(nn.Module):
    """A linear layer, times a softmax of the label's embedding with mean one, then a linear energy."""

    def __init__(self, inputs: int, classes: int, width: int) -> None:
        super().__init__()
        require_positive(width=width)
        self.hidden = _LinearByConvolution(inputs, width)
        self.before_gate = nn.Identity()  # a name for `feature_layer`
        self.embedding = nn.Embedding(classes, width)
        self.output = nn.Linear(width, 1)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        gates = self.embedding.weight.softmax(1) * self.embedding.embedding_dim
        hidden = self.before_gate(self.hidden(features))
        return self.output(hidden[:, None] * functional.embedding(labels, gates))[..., 0]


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


class MaskedEnergy(PretrainedTrunkEnergy):
    """A frozen trunk, then two ReLU layers in which a label switches off a share `drop` of the units.

    On the CPU, only the weights between a label's own units are multiplied: 2% of the second layer at
    the default sizes, which are Li et al.'s. An accelerator takes two dense products.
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
        # Evaluation asks every image about the same labels, as an expanded row.
        shared = labels.stride(0) == 0 and not torch.is_grad_enabled()
        if not features.is_cpu:  # where listing a label's units would wait for the device
            first = self.first(features)[:, None]
            if not shared:
                return -self._dense_scores(first, labels)
            parts = labels[:1].split(LABELS_AT_ONCE, 1)
            return -torch.cat([self._dense_scores(first, part) for part in parts], 1)
        if shared:
            return -self._shared_scores(features, labels[0])
        flat, groups = labels.flatten(), []
        for label in flat.unique().tolist():
            pairs = (flat == label).nonzero()[:, 0]
            groups.append(_Group(pairs, pairs // labels.shape[1], *self._units(label)))
        weights = (*self.first.parameters(), *self.second.parameters())
        # The last layer keeps its zeros, since the diversity regulariser counts them.
        last = _MaskedLayers.apply(groups, features, *weights)
        return -self.output(last.view(*labels.shape, -1))[..., 0]

    def _dense_scores(self, first: Tensor, labels: Tensor) -> Tensor:
        hidden = (first * self.masks[0, labels]).relu()
        return self.output((self.second(hidden) * self.masks[1, labels]).relu())[..., 0]

    def _units(self, label: int) -> tuple[Tensor, Tensor]:
        return self.masks[0, label].nonzero()[:, 0], self.masks[1, label].nonzero()[:, 0]

    def _shared_scores(self, features: Tensor, labels: Tensor) -> Tensor:
        # Transposed, so that a label's units are whole rows.
        hidden = torch.addmm(self.first.bias[:, None], self.first.weight, features.T).relu_()
        scores = []
        for label in labels.tolist():
            first, second = self._units(label)
            block = _Block(second, first, len(hidden)).read(self.second.weight)
            last = torch.addmm(self.second.bias[second, None], block, hidden.index_select(0, first))
            scores.append(self.output.weight[0, second] @ last.relu_())
        return torch.stack(scores, 1) + self.output.bias


class _Group(NamedTuple):
    """The (image, label) pairs that share a label, their images, and the label's units in each layer."""

    pairs: Tensor
    images: Tensor
    first: Tensor
    second: Tensor


class _Block:
    """The entries in some rows and columns of a matrix that is `width` wide."""

    def __init__(self, rows: Tensor, columns: Tensor, width: int) -> None:
        self.entries = torch.add(columns, rows[:, None], alpha=width)

    def read(self, matrix: Tensor) -> Tensor:
        # A gather over rows runs on all threads, where a flat index_select runs on one.
        return matrix.reshape(1, -1).expand(len(self.entries), -1).gather(1, self.entries)

    def add(self, matrix: Tensor, values: Tensor) -> None:
        matrix.view(-1).scatter_add_(0, self.entries.flatten(), values.flatten())


class _MaskedLayers(torch.autograd.Function):
    """Both masked layers. Autograd would build full-size weight gradients once for each label."""

    @staticmethod
    def forward(ctx: Any, groups: list[_Group], *tensors: Tensor) -> Tensor:
        features, weight1, bias1, weight2, bias2 = tensors
        width = len(weight2)
        result = features.new_zeros(sum(len(group.pairs) for group in groups), width)
        ctx.save_for_backward(*tensors)
        ctx.pieces = []
        for group in groups:
            x = features.index_select(0, group.images)
            hidden = torch.addmm(bias1[group.first], x, weight1.index_select(0, group.first).T).relu_()
            block, place = _Block(group.second, group.first, width), _Block(group.pairs, group.second, width)
            weights = block.read(weight2)
            last = torch.addmm(bias2[group.second], hidden, weights.T).relu_()
            place.add(result, last)
            ctx.pieces.append((group, block, place, x, hidden, weights, last))
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensors, gradient = ctx.saved_tensors, gradient.contiguous()
        to_features, to_weight1, to_bias1, to_weight2, to_bias2 = map(torch.zeros_like, tensors)
        for group, block, place, x, hidden, weights, last in ctx.pieces:
            to_last = place.read(gradient).mul_(last.sign())
            block.add(to_weight2, to_last.T @ hidden)
            to_bias2.index_add_(0, group.second, to_last.sum(0))
            to_hidden = (to_last @ weights).mul_(hidden.sign())
            to_weight1.index_add_(0, group.first, to_hidden.T @ x)
            to_bias1.index_add_(0, group.first, to_hidden.sum(0))
            if ctx.needs_input_grad[1]:
                to_features.index_add_(0, group.images, to_hidden @ tensors[1][group.first])
        return None, to_features, to_weight1, to_bias1, to_weight2, to_bias2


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
        return -self.logits(features).gather(1, labels)
