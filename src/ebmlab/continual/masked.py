"""Li et al.'s CIFAR-100 energy, in which each label owns a fixed random subset of the units."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ebmlab.continual.trunks import ImageShape, PretrainedTrunkEnergy, StridedTrunk
from ebmlab.errors import InputError, require_positive


class MaskedEnergy(PretrainedTrunkEnergy):
    """A frozen trunk, then two ReLU layers in which a label switches off a share `drop` of the units.

    Only the weights between a label's own units are multiplied: 2% of the second layer at the
    default sizes, which are Li et al.'s.
    """

    masks: Tensor

    def __init__(
        self, image_shape: ImageShape, classes: int, channels: int = 16, width: int = 2000, drop: float = 0.85
    ) -> None:
        trunk = StridedTrunk(image_shape, channels)
        super().__init__(trunk)
        require_positive(width=width)
        if not 0 < drop < 1:
            raise InputError(f"drop must lie between 0 and 1, not {drop}")
        self.first = nn.Linear(trunk.size, width)
        self.second = nn.Linear(width, width)
        self.output = nn.Linear(width, 1)
        self.register_buffer("masks", torch.rand(2, classes, width) >= drop)

    def head(self, features: Tensor, labels: Tensor) -> Tensor:
        # Evaluation asks every image about the same labels, as an expanded row.
        if labels.stride(0) == 0 and not torch.is_grad_enabled():
            return -self._shared_scores(features, labels[0])
        flat, groups = labels.flatten(), []
        for label in flat.unique().tolist():
            pairs = (flat == label).nonzero()[:, 0]
            groups.append(_Group(pairs, pairs // labels.shape[1], *self._units(label)))
        weights = (*self.first.parameters(), *self.second.parameters())
        # The last layer keeps its zeros, since the diversity regulariser counts them.
        last = _MaskedLayers.apply(groups, features, *weights)
        return -self.output(last.view(*labels.shape, -1))[..., 0]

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
