"""The kernel distance (KID) of Bińkowski et al., 2018."""

from numpy.typing import ArrayLike
from torch import Tensor

from ebmlab.metrics.features import BLOCK, feature_sets


def kernel_distance(a: ArrayLike | Tensor, b: ArrayLike | Tensor) -> float:
    """The squared maximum mean discrepancy of two `(n, d)` feature sets, with the kernel (x·y / d + 1)³.

    It is taken over all pairs of different rows. So it is unbiased at any n, and can be below zero.
    """
    a, b = feature_sets(a, b, least=2)
    return _mean_within(a) + _mean_within(b) - 2 * _total(a, b) / (len(a) * len(b))


def _mean_within(rows: Tensor) -> float:
    with_itself = _kernel(rows.square().sum(1), rows.shape[1])
    return (_total(rows, rows) - with_itself) / (len(rows) * (len(rows) - 1))


def _total(a: Tensor, b: Tensor) -> float:
    return sum(_kernel(x @ y.T, a.shape[1]) for x in a.split(BLOCK) for y in b.split(BLOCK))


def _kernel(products: Tensor, dimensions: int) -> float:
    return float(products.div_(dimensions).add_(1).pow_(3).sum())
