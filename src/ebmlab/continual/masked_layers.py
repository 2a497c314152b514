"""Compute the two masked layers of `MaskedEnergy` on the CPU, only for the units that a label keeps.

With the default masks a label keeps 15% of each layer's units, and so uses about 2% of the weights between
the two layers. These functions gather that submatrix and multiply by it, instead of masking a dense product.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


def masked_activations(
    features: Tensor, labels: Tensor, masks: Tensor, first: nn.Linear, second: nn.Linear
) -> Tensor:
    """Apply both masked ReLU layers to every pair of an image and one of its labels, with gradients.

    Args:
        features: The images' features, of shape `(B, D)`.
        labels: Each image's labels, of shape `(B, K)`.
        masks: A boolean tensor of shape `(2, classes, width)`, true for the units that a label keeps.
        first: The first layer.
        second: The second layer.

    Returns:
        The second layer's activations, of shape `(B, K, width)`. Masked units are zero.
    """
    flat_labels = labels.flatten()
    groups = []
    for label in flat_labels.unique().tolist():
        pairs = (flat_labels == label).nonzero()[:, 0]
        images = pairs // labels.shape[1]
        groups.append(_LabelGroup(pairs, images, *_kept_units(masks, label)))
    activations = _MaskedLayers.apply(groups, features, *first.parameters(), *second.parameters())
    return activations.view(*labels.shape, -1)


def shared_label_scores(
    features: Tensor, labels: Tensor, masks: Tensor, first: nn.Linear, second: nn.Linear, output: nn.Linear
) -> Tensor:
    """Score every image with the same `(K,)` labels, and return the output layer's `(B, K)` values.

    This is the fast path for evaluation. It computes the first layer once for all labels, and never
    builds the `(B, K, width)` activations. The other arguments are those of `masked_activations`.
    """
    # The activations are transposed to `(width, B)`, so that a label's units are contiguous rows.
    hidden = torch.addmm(first.bias[:, None], first.weight, features.T).relu_()
    scores = []
    for label in labels.tolist():
        first_units, second_units = _kept_units(masks, label)
        weight = _Submatrix(second_units, first_units, width=len(hidden)).read(second.weight)
        last = torch.addmm(second.bias[second_units, None], weight, hidden.index_select(0, first_units))
        scores.append(output.weight[0, second_units] @ last.relu_())
    return torch.stack(scores, 1) + output.bias


def _kept_units(masks: Tensor, label: int) -> tuple[Tensor, Tensor]:
    """Return the indices of the units that a label keeps in the first and in the second layer."""
    return masks[0, label].nonzero()[:, 0], masks[1, label].nonzero()[:, 0]


class _LabelGroup(NamedTuple):
    """Lists the (image, label) pairs of a batch that have one label, and so use the same units."""

    pairs: Tensor  # Indices into the flattened `(B, K)` labels.
    images: Tensor  # The image of each pair.
    first_units: Tensor
    second_units: Tensor


class _Submatrix:
    """Addresses the entries at some rows and columns of any matrix that has `width` columns."""

    def __init__(self, rows: Tensor, columns: Tensor, width: int) -> None:
        self.flat_indices = torch.add(columns, rows[:, None], alpha=width)

    def read(self, matrix: Tensor) -> Tensor:
        # A gather over rows runs on all threads, whereas a flat index_select runs on one.
        return matrix.reshape(1, -1).expand(len(self.flat_indices), -1).gather(1, self.flat_indices)

    def add(self, matrix: Tensor, values: Tensor) -> None:
        matrix.view(-1).scatter_add_(0, self.flat_indices.flatten(), values.flatten())


class _MaskedLayers(torch.autograd.Function):
    """Computes both layers for each label group in turn.

    The backward pass is written out, because autograd would allocate full-size weight gradients once for
    each label.
    """

    @staticmethod
    def forward(ctx: Any, groups: list[_LabelGroup], *tensors: Tensor) -> Tensor:
        features, weight1, bias1, weight2, bias2 = tensors
        width = len(weight2)
        result = features.new_zeros(sum(len(group.pairs) for group in groups), width)
        ctx.save_for_backward(*tensors)
        ctx.intermediates = []
        for group in groups:
            x = features.index_select(0, group.images)
            kept_weight1 = weight1.index_select(0, group.first_units)
            hidden = torch.addmm(bias1[group.first_units], x, kept_weight1.T).relu_()

            weight2_entries = _Submatrix(group.second_units, group.first_units, width)
            kept_weight2 = weight2_entries.read(weight2)
            last = torch.addmm(bias2[group.second_units], hidden, kept_weight2.T).relu_()

            result_entries = _Submatrix(group.pairs, group.second_units, width)
            result_entries.add(result, last)
            ctx.intermediates.append((group, weight2_entries, result_entries, x, hidden, kept_weight2, last))
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_result: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        weight1 = tensors[1]
        grad_features, grad_weight1, grad_bias1, grad_weight2, grad_bias2 = map(torch.zeros_like, tensors)
        grad_result = grad_result.contiguous()
        for group, weight2_entries, result_entries, x, hidden, kept_weight2, last in ctx.intermediates:
            # The sign of a ReLU's output is its derivative.
            grad_last = result_entries.read(grad_result).mul_(last.sign())
            weight2_entries.add(grad_weight2, grad_last.T @ hidden)
            grad_bias2.index_add_(0, group.second_units, grad_last.sum(0))

            grad_hidden = (grad_last @ kept_weight2).mul_(hidden.sign())
            grad_weight1.index_add_(0, group.first_units, grad_hidden.T @ x)
            grad_bias1.index_add_(0, group.first_units, grad_hidden.sum(0))
            if ctx.needs_input_grad[1]:
                grad_features.index_add_(0, group.images, grad_hidden @ weight1[group.first_units])
        return None, grad_features, grad_weight1, grad_bias1, grad_weight2, grad_bias2
