"""Regularisers that are bounded below, unlike the paper's. Each maps `(..., B, D) -> (...)`."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ebmlab.diversity.spread import pairwise_spread
from ebmlab.errors import InputError, require_positive

_TINY = 1e-12


@dataclass(frozen=True)
class ScaleFreeSpread:
    """Minus the mean of the pairwise spread over 2 D ‖f‖², its largest value at that norm: in [-1, 0].

    This is ϑ² / (D A²), the share by which diversity tightens the paper's bounds. Larger features gain
    nothing from it.
    """

    kind: ClassVar = "regulariser"

    def __call__(self, features: Tensor) -> Tensor:
        largest = 2 * features.shape[-1] * features.square().sum(-1)
        return -(pairwise_spread(features) / largest.clamp_min(_TINY)).mean(-1)


@dataclass(frozen=True)
class RepellingTerm:
    """EBGAN's (Zhao et al. 2017): the mean squared cosine between different examples' features."""

    kind: ClassVar = "regulariser"

    def __call__(self, features: Tensor) -> Tensor:
        directions = features * features.square().sum(-1, keepdim=True).clamp_min(_TINY).rsqrt()
        return _cross_products(directions) / _ordered_pairs(features.shape[-2])


@dataclass(frozen=True)
class Decorrelation:
    """After Barlow Twins (Zbontar et al. 2021): the mean squared correlation between different features.

    There is one view, so the diagonal is 1 already and only the redundancy term remains.
    """

    kind: ClassVar = "regulariser"

    def __call__(self, features: Tensor) -> Tensor:
        centred = features - features.mean(-2, keepdim=True)
        # Batch norm's epsilon, as in Barlow Twins: a nearly dead feature must not get a huge gradient.
        scaled = centred * (centred.square().mean(-2, keepdim=True) + 1e-5).rsqrt()
        return _cross_products(scaled.mT) / features.shape[-2] ** 2 / _ordered_pairs(features.shape[-1])


@dataclass(frozen=True)
class VarianceCovariance:
    """VICReg's two terms (Bardes et al. 2022), by default in its proportion of 25 to 1.

    The mean shortfall of each feature's standard deviation from `target`, plus `covariance_weight` times
    the squared covariances between different features, summed and divided by D.
    """

    kind: ClassVar = "regulariser"

    target: float = 1.0
    covariance_weight: float = 0.04

    def __post_init__(self) -> None:
        require_positive(target=self.target)
        if not self.covariance_weight >= 0:
            raise InputError(f"covariance_weight must not be negative, but is {self.covariance_weight}")

    def __call__(self, features: Tensor) -> Tensor:
        examples, width = features.shape[-2:]
        centred = (features - features.mean(-2, keepdim=True)) / max(examples - 1, 1) ** 0.5
        shortfall = torch.relu(self.target - (centred.square().sum(-2) + 1e-4).sqrt()).mean(-1)
        return shortfall + self.covariance_weight * _cross_products(centred.mT) / width


def _cross_products(rows: Tensor) -> Tensor:
    """The sum of squared dot products between different rows."""
    # Both Gram matrices have the same Frobenius norm, so take the smaller.
    gram = rows @ rows.mT if rows.shape[-2] <= rows.shape[-1] else rows.mT @ rows
    return gram.square().sum((-1, -2)) - rows.square().sum(-1).square().sum(-1)


def _ordered_pairs(count: int) -> int:
    return max(count * (count - 1), 1)
