"""The spread of an example's features, and the paper's regulariser on it."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from ebmlab.errors import InputError

PAPER_BATCH_SIZE = 128


def pairwise_spread(features: Tensor) -> Tensor:
    """Sum over ordered pairs of (f_i - f_j)², in O(D): `(..., D) -> (...)`."""
    # The expanded form, 2D Σf² - 2(Σf)², cancels catastrophically when features share an offset.
    shifted = features - features[..., :1].detach()
    centred = shifted - shifted.mean(-1, keepdim=True)
    return 2 * features.shape[-1] * centred.square().sum(-1)


def theta(features: Tensor, tau: float = 0.95) -> Tensor:
    """The diversity ϑ that a share `tau` of the examples reach: `(..., B, D) -> (...)`.

    ϑ² is the (1 - tau) quantile of half the pairwise spread.
    """
    if not 0 < tau <= 1:
        raise InputError(f"tau must be in (0, 1], not {tau}")
    return torch.quantile(pairwise_spread(features) / 2, 1 - tau, dim=-1, interpolation="lower").sqrt()


@dataclass(frozen=True)
class SpreadRegulariser:
    """Minus the pairwise spread, summed over examples: `(..., B, D) -> (...)`.

    The paper sums over the training set and does not say what a minibatch does. `batch_sum` sums
    over 128 examples, as ordinary code at its batch size would; `dataset_sum` is the literal sum
    over `dataset_size` examples. Both scale the batch mean, so β means the same at any batch size.
    """

    kind: ClassVar = "regulariser"

    reading: Literal["batch_sum", "dataset_sum"] = "batch_sum"
    dataset_size: int | None = None

    def __post_init__(self) -> None:
        if self.reading not in ("batch_sum", "dataset_sum"):
            raise InputError(f"reading must be batch_sum or dataset_sum, not {self.reading!r}")
        if self.reading == "dataset_sum" and (self.dataset_size or 0) < 1:
            raise InputError("reading=dataset_sum needs a positive dataset_size")

    def __call__(self, features: Tensor) -> Tensor:
        examples = PAPER_BATCH_SIZE if self.reading == "batch_sum" else self.dataset_size
        assert examples is not None
        return -examples * pairwise_spread(features).mean(-1)
