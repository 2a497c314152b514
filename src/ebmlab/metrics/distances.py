"""Comparing two sets of features: the Fréchet and kernel distances, and precision and recall."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ebmlab.errors import InputError, require_positive

BLOCK = 1024  # rows a side, so that memory does not grow with the number of pairs


def feature_sets(a: ArrayLike | Tensor, b: ArrayLike | Tensor, least: int) -> tuple[Tensor, Tensor]:
    """Both as float64 `(n, d)` tensors on the CPU, each with at least `least` rows."""
    first, second = (as_float64(features) for features in (a, b))
    for rows in (first, second):
        if rows.ndim != 2 or len(rows) < least or not rows.numel():
            raise InputError(f"features must have shape (n, d) with n >= {least}, not {tuple(rows.shape)}")
        if not rows.isfinite().all():
            raise InputError("features must be finite")
    if first.shape[1] != second.shape[1]:
        raise InputError(f"the feature sizes differ: {first.shape[1]} and {second.shape[1]}")
    return first, second


def as_float64(values: ArrayLike | Tensor) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().double()
    return torch.from_numpy(np.array(values, np.float64))


@dataclass(frozen=True)
class Moments:
    """The mean and the unbiased covariance of a set of features, in float64."""

    mean: NDArray[np.float64]
    covariance: NDArray[np.float64]

    @classmethod
    def of(cls, features: ArrayLike | Tensor) -> "Moments":
        if isinstance(features, Tensor):
            features = features.detach().cpu().to(torch.float64).numpy()
        rows = np.asarray(features, dtype=np.float64)
        if rows.ndim != 2 or len(rows) < 2:
            raise InputError(f"features must have shape (n, d) with n >= 2, not {rows.shape}")
        if not np.isfinite(rows).all():
            raise InputError("features must be finite")
        return cls(rows.mean(0), np.atleast_2d(np.cov(rows, rowvar=False)))

    def distance(self, other: "Moments") -> float:
        if self.mean.shape != other.mean.shape:
            raise InputError(f"the feature sizes differ: {len(self.mean)} and {len(other.mean)}")
        # R'BR, with A = RR', is symmetric and has the eigenvalues of AB, so nothing turns complex.
        values, vectors = np.linalg.eigh(self.covariance)
        root = vectors * _square_roots(values)
        overlap = _square_roots(np.linalg.eigvalsh(root.T @ other.covariance @ root)).sum()
        spread = np.trace(self.covariance) + np.trace(other.covariance) - 2 * overlap
        return max(float(np.square(self.mean - other.mean).sum() + spread), 0.0)


def frechet_distance(a: ArrayLike | Tensor, b: ArrayLike | Tensor) -> float:
    """|μa - μb|² + tr(Σa + Σb - 2 (Σa Σb)^½) for two `(n, d)` feature sets: the squared form, as in FID."""
    first, second = Moments.of(a), Moments.of(b)
    warn_if_few(min(np.shape(a)[0], np.shape(b)[0]), len(first.mean))
    return first.distance(second)


def warn_if_few(samples: int, dimensions: int) -> None:
    if samples <= dimensions:
        message = f"{samples} samples cannot fill {dimensions} feature dimensions: the distance is biased up"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _square_roots(eigenvalues: NDArray[np.float64]) -> NDArray[np.float64]:
    # A zero eigenvalue comes out as ±1e-16 of the largest, and the root would magnify that to 1e-8.
    return np.sqrt(np.where(eigenvalues > np.finfo(float).eps * eigenvalues.max(), eigenvalues, 0.0))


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


# Distances come from products, which round: this much of the squared norms counts as a tie.
ROUNDING = 1e-12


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
