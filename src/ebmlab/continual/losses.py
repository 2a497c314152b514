"""Li et al.'s contrastive loss with one negative label."""

import torch
from torch import Tensor
from torch.nn import functional


def draw_negatives(labels: Tensor, pool: Tensor, generator: torch.Generator) -> Tensor:
    """For each label, a uniform draw from the entries of `pool` that differ from it.

    Where none differs the label itself comes back, and `one_negative_loss` leaves that example out.
    """
    allowed = labels[:, None] != pool
    keys = torch.rand(allowed.shape, generator=generator).masked_fill_(~allowed, -1)
    return pool[keys.argmax(1)]


def one_negative_loss(energies: Tensor, pairs: Tensor) -> Tensor:
    """The batch mean of softplus(E(x, y) - E(x, y⁻)), where `pairs` is `(B, 2)`: y, then y⁻."""
    contrasted = (pairs[:, 0] != pairs[:, 1]).to(energies.device)
    return (functional.softplus(energies[:, 0] - energies[:, 1]) * contrasted).mean()


def softmax_loss(energies: Tensor, columns: Tensor) -> Tensor:
    """Cross-entropy with minus the energies as logits; `columns` says where each true label is."""
    return functional.cross_entropy(-energies, columns.to(energies.device))
