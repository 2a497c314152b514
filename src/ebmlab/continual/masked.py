"""Li et al.'s CIFAR-100 energy, in which each label owns a fixed random subset of the units."""

from typing import Any

import torch
from torch import Tensor, nn

from ebmlab.continual.settings import require_positive
from ebmlab.continual.trunks import ImageShape, PretrainedTrunkEnergy, StridedTrunk
from ebmlab.errors import InputError


class MaskedEnergy(PretrainedTrunkEnergy):
    """A frozen trunk, then two ReLU layers in which a label switches off a share `drop` of the units.

    A label's second layer is a small block of the weight matrix, 2% of it at the default sizes,
    and only that block is multiplied. The defaults are Li et al.'s.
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
        hidden = self.first(features).relu()
        # Evaluation asks every image about the same labels, as an expanded row.
        if labels.stride(0) == 0 and not torch.is_grad_enabled():
            return -self._shared_scores(hidden, labels[0])
        return -self.output(self._last_layer(hidden, labels))[..., 0]

    def _units(self, label: int) -> tuple[Tensor, Tensor]:
        return self.masks[0, label].nonzero()[:, 0], self.masks[1, label].nonzero()[:, 0]

    def _shared_scores(self, hidden: Tensor, labels: Tensor) -> Tensor:
        by_unit = hidden.T.contiguous()  # so that a label's units are whole rows
        scores = []
        for label in labels.tolist():
            inputs, outputs = self._units(label)
            block = _block(self.second.weight, inputs, outputs)
            last = torch.addmm(self.second.bias[outputs, None], block, by_unit.index_select(0, inputs))
            scores.append(self.output.weight[0, outputs] @ last.relu_())
        return torch.stack(scores, 1) + self.output.bias

    def _last_layer(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """The `(B, K, width)` features, zeros included, since the diversity regulariser counts them."""
        flat = labels.flatten()
        groups = []
        for label in flat.unique().tolist():
            pairs = (flat == label).nonzero()[:, 0]
            groups.append((pairs, pairs // labels.shape[1], *self._units(label)))
        last = _BlockLayer.apply(hidden, self.second.weight, self.second.bias, groups, len(flat))
        return last.view(*labels.shape, -1)


def _block(matrix: Tensor, columns: Tensor, rows: Tensor) -> Tensor:
    return matrix.index_select(0, rows).gather(1, columns.expand(len(rows), -1))


def _add_block(matrix: Tensor, columns: Tensor, rows: Tensor, block: Tensor) -> None:
    matrix.view(-1).scatter_add_(0, (rows[:, None] * matrix.shape[1] + columns).flatten(), block.flatten())


class _BlockLayer(torch.autograd.Function):
    """A masked linear layer and ReLU. Autograd would build one full-size weight gradient for each label."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, groups: list, count: int) -> Tensor:
        result = hidden.new_zeros(count, len(weight))
        ctx.groups, ctx.pieces, ctx.shapes = groups, [], (hidden.shape, weight.shape)
        for pairs, images, inputs, outputs in groups:
            x, block = _block(hidden, inputs, images), _block(weight, inputs, outputs)
            y = torch.addmm(bias[outputs], x, block.T).relu_()
            _add_block(result, outputs, pairs, y)
            ctx.pieces.append((x, block, y > 0))
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        to_hidden, to_weight = (gradient.new_zeros(shape) for shape in ctx.shapes)
        to_bias = gradient.new_zeros(len(to_weight))
        for (pairs, images, inputs, outputs), (x, block, active) in zip(ctx.groups, ctx.pieces, strict=True):
            to_y = _block(gradient, outputs, pairs) * active
            _add_block(to_hidden, inputs, images, to_y @ block)
            _add_block(to_weight, inputs, outputs, to_y.T @ x)
            to_bias.index_add_(0, outputs, to_y.sum(0))
        return to_hidden, to_weight, to_bias, None, None
