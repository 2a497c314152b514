"""Comparing two sets of features: the Fréchet and kernel distances, and precision and recall."""

import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ebmlab.errors import InputError, require_positive

BLOCK = 1024  # rows a side, so that memory does not grow with the number of pairs
# Distances come from products, which round: this much of the squared norms counts as a tie.
ROUNDING = 1e-12
EPSILON = float(np.finfo(float).eps)
FRECHET_DOUBT = 1e-4  # the largest share of the quick formula's result that may be rounding, at worst


def feature_sets(a: ArrayLike | Tensor, b: ArrayLike | Tensor, least: int) -> tuple[Tensor, Tensor]:
    """Both as float64 `(n, d)` tensors on the CPU, each with at least `least` rows."""
    first, second = _feature_set(a, least), _feature_set(b, least)
    if first.shape[1] != second.shape[1]:
        raise InputError(f"the feature sizes differ: {first.shape[1]} and {second.shape[1]}")
    return first, second


def _feature_set(features: ArrayLike | Tensor, least: int) -> Tensor:
    rows = as_float64(features)
    if rows.ndim != 2 or len(rows) < least or not rows.numel():
        raise InputError(f"features must have shape (n, d) with n >= {least}, not {tuple(rows.shape)}")
    if not rows.isfinite().all():
        raise InputError("features must be finite")
    return rows


def as_float64(values: ArrayLike | Tensor) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().double()
    return torch.from_numpy(np.array(values, np.float64))


def _shared_rows(a: Tensor, b: Tensor) -> Tensor:
    """The rows that both sets hold, each as often as the set with fewer has it."""
    first, second = (Counter(row.tobytes() for row in rows.numpy()) for rows in (a, b))
    return as_float64(np.frombuffer(b"".join((first & second).elements()))).view(-1, a.shape[1])


@dataclass(frozen=True)
class Moments:
    """The mean and the unbiased covariance of a set of features, in float64."""

    mean: NDArray[np.float64]
    covariance: NDArray[np.float64]

    @classmethod
    def of(cls, features: ArrayLike | Tensor) -> "Moments":
        rows = _feature_set(features, least=2).numpy()
        return cls(rows.mean(0), np.atleast_2d(np.cov(rows, rowvar=False)))

    def distance(self, other: "Moments") -> float:
        if self.mean.shape != other.mean.shape:
            raise InputError(f"the feature sizes differ: {len(self.mean)} and {len(other.mean)}")
        # R'BR, with A = RR', is symmetric and has the eigenvalues of AB, so nothing turns complex.
        values, vectors = np.linalg.eigh(self.covariance)
        root = vectors * _square_roots(values)
        overlaps = _square_roots(np.linalg.eigvalsh(root.T @ other.covariance @ root))
        shift, traces = (
            np.square(self.mean - other.mean).sum(),
            np.trace(self.covariance) + np.trace(other.covariance),
        )
        quick = float(shift + (traces - 2 * overlaps.sum()))
        # Their squares are known to EPSILON of the largest, so a small overlap keeps only half its digits.
        floor = EPSILON**0.5 * values.max() ** 0.5 * np.trace(other.covariance) ** 0.5
        doubt = floor * (floor / np.maximum(overlaps, floor)).sum() if floor else 0.0
        if doubt <= FRECHET_DOUBT * quick:
            return quick
        return float(shift) + _aligned_distance(self.covariance, other.covariance)


def _aligned_distance(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    """tr(A + B - 2 (AB)^½) as a sum of squares, in which nothing cancels.

    It is the least |R - SU|² over rotations U, where A = RR' and B = SS'.
    """
    order = np.argsort(-np.diag(a + b))  # factorisations keep the small scales if the large come first
    first, second = (_graded_root(covariance[np.ix_(order, order)]) for covariance in (a, b))
    left, _, right = np.linalg.svd(second.T @ first)
    return float(min(np.square(first - turned).sum() for turned in (second @ (left @ right), second)))


def _graded_root(covariance: NDArray[np.float64]) -> NDArray[np.float64]:
    """A lower triangular root, from the correlations, so that each row is accurate at its own scale."""
    scales = np.sqrt(np.diag(covariance))[:, None]
    divisors = np.where(scales > 0, scales, 1)
    values, vectors = np.linalg.eigh(covariance / divisors / divisors.T)
    return scales * np.linalg.qr((vectors * _square_roots(values, len(values))).T).R.T


def frechet_distance(a: ArrayLike | Tensor, b: ArrayLike | Tensor) -> float:
    """|μa - μb|² + tr(Σa + Σb - 2 (Σa Σb)^½) for two `(n, d)` feature sets: the squared form, as in FID."""
    a, b = feature_sets(a, b, least=2)
    warn_if_few(min(len(a), len(b)), a.shape[1])
    if len(a) == len(b) == len(_shared_rows(a, b)):
        return 0.0  # whatever the order of the rows does to their sums
    return Moments.of(a).distance(Moments.of(b))


def warn_if_few(samples: int, dimensions: int) -> None:
    if samples <= dimensions:
        message = f"{samples} samples cannot fill {dimensions} feature dimensions: the distance is biased up"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _square_roots(eigenvalues: NDArray[np.float64], margin: int = 1) -> NDArray[np.float64]:
    # A zero eigenvalue comes out as ±1e-16 of the largest, and the root would magnify that to 1e-8.
    return np.sqrt(np.where(eigenvalues > margin * EPSILON * eigenvalues.max(), eigenvalues, 0.0))


def kernel_distance(a: ArrayLike | Tensor, b: ArrayLike | Tensor) -> float:
    """The squared maximum mean discrepancy of two `(n, d)` feature sets, with the kernel (x·y / d + 1)³.

    It is taken over all pairs of different rows, and a row that both sets hold counts as one row. So it is
    zero for a set against itself, unbiased at any n for sets that share no rows, and can be below zero.
    """
    a, b = feature_sets(a, b, least=2)
    shared = _shared_rows(a, b)
    if len(a) == len(b) == len(shared):
        return 0.0  # the three means are one, but for the order of their sums
    return _mean_kernel(a, a, a) + _mean_kernel(b, b, b) - 2 * _mean_kernel(a, b, shared)


def _mean_kernel(a: Tensor, b: Tensor, shared: Tensor) -> float:
    total = sum(_kernel(x @ y.T, a.shape[1]) for x in a.split(BLOCK) for y in b.split(BLOCK))
    return (total - _kernel(shared.square().sum(1), a.shape[1])) / (len(a) * len(b) - len(shared))


def _kernel(products: Tensor, dimensions: int) -> float:
    return float(products.div_(dimensions).add_(1).pow_(3).sum())


def nearest(queries: Tensor, references: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each query, the Euclidean distances and the rows of its `count` nearest references, in order.

    The search is in the queries' floating-point type, to which one block of references is cast at a time.
    """
    distances, rows = [], []
    for block in queries.flatten(1).split(BLOCK):
        best, where = block.new_empty(len(block), 0), torch.empty(len(block), 0, dtype=torch.long)
        for first in range(0, len(references), BLOCK):
            others = references[first : first + BLOCK].flatten(1).to(block.dtype)
            found = _squared_distances(block, others).topk(min(count, len(others)), largest=False)
            best, where = torch.cat([best, found.values], 1), torch.cat([where, found.indices + first], 1)
            best, kept = best.topk(min(count, best.shape[1]), largest=False)
            where = where.gather(1, kept)
        # Measured again directly, as the products lose the small distances that matter most.
        exact = [(block - references[column].flatten(1)).norm(dim=1) for column in where.T]
        best, order = torch.stack(exact, 1).sort(stable=True)
        distances.append(best)
        rows.append(where.gather(1, order))
    return torch.cat(distances), torch.cat(rows)


def precision_recall(
    generated: ArrayLike | Tensor, real: ArrayLike | Tensor, neighbours: int = 3
) -> tuple[float, float]:
    """The share of `generated` rows on the real manifold, and of `real` rows on the generated one.

    A set's manifold is the union of closed balls, each from a row to its `neighbours`-th nearest other
    row. Both shares depend on the sizes of the sets, so compare only at equal sizes.
    """
    require_positive(neighbours=neighbours)
    generated, real = feature_sets(generated, real, least=neighbours + 1)
    centre = real.mean(0)
    generated, real = generated - centre, real - centre
    return _share_inside(generated, real, neighbours), _share_inside(real, generated, neighbours)


def _share_inside(points: Tensor, centres: Tensor, neighbours: int) -> float:
    radii = nearest(centres, centres, neighbours + 1)[0][:, -1]  # the nearest is the row itself
    reach = radii.square() + ROUNDING * (radii.square() + centres.square().sum(1))
    inside = 0
    for block in points.split(BLOCK):
        balls = zip(centres.split(BLOCK), reach.split(BLOCK), strict=True)
        margins = [_squared_distances(block, rows).sub_(limit).amin(1) for rows, limit in balls]
        inside += int((torch.stack(margins).amin(0) <= 0).sum())
    return inside / len(points)


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return torch.addmm(b.square().sum(1), a, b.T, alpha=-2).add_(a.square().sum(1, keepdim=True))
