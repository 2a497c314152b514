"""Φ(v, y) as a distribution P(y) ∝ exp Φ(v, y) over all 2^k label sets y, by enumeration."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.fenchel_young.argmax import Argmax
from ebmlab.fenchel_young.calculus import Input, in_full_precision, tensors
from ebmlab.fenchel_young.couplings import LinearCoupling, Pairwise
from ebmlab.fenchel_young.omegas import Box
from ebmlab.fenchel_young.waiting import out_of_sight

# A loss also keeps each set's score for its gradient, in every setting of a grid.
MAX_LABELS, MAX_LABELS_IN_A_LOSS = 14, 10


@dataclass(frozen=True)
class LikelihoodLoss:
    """-log P(y), where P(y) ∝ exp Φ(v, y) over all sets of up to 10 labels. It uses no Ω."""

    kind: ClassVar[str] = "structured loss"

    @in_full_precision
    def __call__(self, argmax: Argmax, v: Input, y: Tensor) -> Tensor:
        y, problem = argmax.check(v, y), argmax.phi.unmask(v)
        if not out_of_sight(y) and ((y != 0) & (y != 1)).any():
            raise InputError("the likelihood needs labels of 0 and 1")
        scores, _ = _scored_sets(argmax, v, MAX_LABELS_IN_A_LOSS, "the likelihood")
        return problem.fill(scores.logsumexp(-1) - problem.phi(problem.v, y), y, math.inf)


@torch.no_grad()
@in_full_precision
def likeliest_labels(argmax: Argmax, v: Input) -> Tensor:
    """The y in {0, 1}^k with the largest Φ(v, y), for up to 14 labels: the best guess at an exact match."""
    scores, sets = _scored_sets(argmax, v, MAX_LABELS, "the likeliest label set")
    return sets[scores.argmax(-1)]


def _scored_sets(argmax: Argmax, v: Input, most: int, purpose: str) -> tuple[Tensor, Tensor]:
    """Each set's Φ as (..., 2^k), and the sets as (2^k, k)."""
    (phi, v, masked), labels = argmax.phi.unmask(v), argmax.phi.size(v)
    if not isinstance(argmax.omega.domain, Box):
        raise InputError(f"{purpose} needs labels on Box(), not {argmax.omega.domain}")
    if labels > most:
        raise InputError(
            f"{purpose} goes through all 2^k sets, so it takes up to {most} labels, not {labels}"
        )
    first = tensors(v)[0]
    numbers, places = (torch.arange(count, device=first.device) for count in (2**labels, labels))
    sets = (numbers[:, None] >> places & 1).to(first.dtype)
    if isinstance(phi, LinearCoupling):
        scores = phi.scores(v) @ sets.T
    elif type(phi) is Pairwise:
        scores = v[0] @ sets.T - (v[1].mT @ sets.T).square().sum(-2) / 2
    else:
        scores = torch.stack([phi(v, y.expand(*first.shape[:-1], -1)) for y in sets], -1)
    return scores if masked is None else scores.masked_fill(masked.to(sets) @ sets.T > 0, -math.inf), sets
