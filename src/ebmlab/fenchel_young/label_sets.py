"""Enumerate all 2^k label sets y, for exact inference under the distribution P(y) ∝ exp Φ(v, y)."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.fenchel_young.argmax import Argmax
from ebmlab.fenchel_young.calculus import Input, in_full_precision, tensors
from ebmlab.fenchel_young.couplings import LinearCoupling, Pairwise
from ebmlab.fenchel_young.domains import Box
from ebmlab.fenchel_young.waiting import can_read

MAX_LABELS = 14
# A loss takes fewer, because it keeps every set's score for the backward pass, for every model of a grid.
MAX_LABELS_IN_A_LOSS = 10


@dataclass(frozen=True)
class LikelihoodLoss:
    """Computes the exact negative log-likelihood of a label set, by enumerating all sets of up to 10 labels.

        L(v, y) = log Σ exp Φ(v, y') - Φ(v, y), where the sum is over every y' in {0, 1}^k

    It does not use Ω. With `Bilinear`, it is the logistic loss summed over the labels.
    """

    kind: ClassVar[str] = "structured loss"

    @in_full_precision
    def __call__(self, argmax: Argmax, v: Input, y: Tensor) -> Tensor:
        """Compute the loss of each row.

        Args:
            argmax: The layer that holds Φ. Its domain must be `Box()`.
            v: The input of Φ, with batch axes `(...)`.
            y: Labels of 0 and 1, of shape `(..., k)`.

        Returns:
            The losses, of shape `(...)`. A row in which a masked label is on gets +inf.
        """
        y = argmax.check(v, y)
        problem = argmax.phi.finite_problem(v)
        if can_read(y) and ((y != 0) & (y != 1)).any():
            raise InputError("the likelihood needs labels of 0 and 1, but y has other values")
        scores, _ = _score_all_sets(argmax, v, MAX_LABELS_IN_A_LOSS, "the likelihood")
        losses = scores.logsumexp(-1) - problem.phi(problem.v, y)
        return problem.fill_infeasible(losses, y, math.inf)


@torch.no_grad()
@in_full_precision
def likeliest_labels(argmax: Argmax, v: Input) -> Tensor:
    """Return the label set y in {0, 1}^k with the largest Φ(v, y), for up to 14 labels.

    It is found by enumerating all sets, and is the best guess when the whole set must be right. It can
    differ from `argmax(v) > 0.5`.

    Args:
        argmax: The layer that holds Φ. Its domain must be `Box()`.
        v: The input of Φ, with batch axes `(...)`.

    Returns:
        Labels of 0 and 1, of shape `(..., k)` and in the dtype of v. They have no gradient.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> u, factor = torch.tensor([1.0, 0.9]), torch.ones(2, 1)  # the two labels compete
        >>> fy.likeliest_labels(fy.Argmax(fy.Pairwise(), fy.Gini()), (u, factor))
        tensor([1., 0.])
    """
    scores, sets = _score_all_sets(argmax, v, MAX_LABELS, "the likeliest label set")
    return sets[scores.argmax(-1)]


def _score_all_sets(argmax: Argmax, v: Input, max_labels: int, purpose: str) -> tuple[Tensor, Tensor]:
    """Return Φ of every label set, with shape `(..., 2^k)`, and the sets, with shape `(2^k, k)`.

    Error messages name the `purpose`.
    """
    problem = argmax.phi.finite_problem(v)
    labels = argmax.phi.size(v)
    if not isinstance(argmax.omega.domain, Box):
        raise InputError(f"{purpose} needs labels on Box(), not {argmax.omega.domain}")
    if labels > max_labels:
        raise InputError(
            f"{purpose} enumerates all 2^k label sets, so it takes up to {max_labels} labels, not {labels}"
        )
    phi, v, masked = problem
    first = tensors(v)[0]
    # Set number i has label j on if bit j of i is 1.
    numbers = torch.arange(2**labels, device=first.device)
    bits = torch.arange(labels, device=first.device)
    sets = ((numbers[:, None] >> bits) & 1).to(first.dtype)

    if isinstance(phi, LinearCoupling):
        scores = phi.scores(v) @ sets.T
    elif type(phi) is Pairwise:
        u, factor = v
        scores = u @ sets.T - (factor.mT @ sets.T).square().sum(-2) / 2
    else:
        scores = torch.stack([phi(v, y.expand(*first.shape[:-1], -1)) for y in sets], -1)
    if masked is not None:
        has_masked_label = masked.to(sets) @ sets.T > 0
        scores = scores.masked_fill(has_masked_label, -math.inf)
    return scores, sets
