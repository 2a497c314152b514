"""Compare two sets of features by the Fréchet and kernel distances, and by precision and recall."""

import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ebmlab.errors import InputError, require_positive

# Pairs are visited in blocks of this many rows a side, so that memory does not grow with their number.
BLOCK_ROWS = 1024
# Squared distances come from dot products, which round. Within this share of the squared norms, two are tied.
TIE_TOLERANCE = 1e-12
EPSILON = float(np.finfo(float).eps)
# The fast Fréchet formula is used only if rounding can account for at most this share of its result.
FRECHET_TOLERANCE = 1e-4


def as_float64(values: ArrayLike | Tensor) -> Tensor:
    """Convert a tensor, an array or nested lists to a float64 tensor on the CPU, without gradients."""
    if isinstance(values, Tensor):
        return values.detach().cpu().double()
    return torch.from_numpy(np.array(values, np.float64))


def _checked_features(features: ArrayLike | Tensor, min_rows: int) -> Tensor:
    """Convert one set of features to a finite float64 `(n, d)` tensor, or raise `InputError`."""
    rows = as_float64(features)
    if rows.ndim != 2 or len(rows) < min_rows or rows.numel() == 0:
        raise InputError(f"features must have shape (n, d) with n >= {min_rows}, not {tuple(rows.shape)}")
    if not rows.isfinite().all():
        raise InputError("features must be finite, but these contain NaN or infinity")
    return rows


def _checked_pair(a: ArrayLike | Tensor, b: ArrayLike | Tensor, min_rows: int) -> tuple[Tensor, Tensor]:
    """Check two sets as `_checked_features` does, and require that they have the same dimension."""
    first = _checked_features(a, min_rows)
    second = _checked_features(b, min_rows)
    _require_same_dimension(first.shape[1], second.shape[1])
    return first, second


def _require_same_dimension(first: int, second: int) -> None:
    if first != second:
        raise InputError(f"the two sets have different numbers of features: {first} and {second}")


def _shared_rows(a: Tensor, b: Tensor) -> Tensor:
    """Return the rows that occur in both sets. A repeated row appears as often as it does in both."""
    counts_a = Counter(row.tobytes() for row in a.numpy())
    counts_b = Counter(row.tobytes() for row in b.numpy())
    shared_bytes = b"".join((counts_a & counts_b).elements())
    return as_float64(np.frombuffer(shared_bytes)).view(-1, a.shape[1])


# The Fréchet distance.


def frechet_distance(a: ArrayLike | Tensor, b: ArrayLike | Tensor) -> float:
    """Compute the squared Fréchet distance between Gaussians fitted to two sets of features, as FID does.

    With means μ and unbiased covariances Σ, it is

        ‖μa - μb‖² + tr(Σa + Σb - 2 (Σa Σb)^½).

    The estimate is biased upwards for small sets, so compare distances only at equal sample sizes. It
    warns if a set has no more rows than features.

    Args:
        a: Features of shape `(n, d)`, with n >= 2.
        b: Features of shape `(m, d)`, with m >= 2.

    Returns:
        The squared distance. It is exactly 0 if the sets have the same rows, in any order.

    Example:
        >>> round(frechet_distance([[-1.0], [1.0]], [[1.0], [5.0]]), 6)
        11.0
    """
    a, b = _checked_pair(a, b, min_rows=2)
    warn_if_few(min(len(a), len(b)), a.shape[1])
    if len(a) == len(b) == len(_shared_rows(a, b)):
        return 0.0  # Summing the same rows in another order would leave a rounding error.
    return Moments.of(a).distance(Moments.of(b))


def warn_if_few(samples: int, dimensions: int) -> None:
    """Warn if there are too few samples to estimate a covariance of full rank."""
    if samples <= dimensions:
        warnings.warn(
            f"{samples} samples cannot fill {dimensions} feature dimensions, so the Fréchet distance is "
            "biased upwards. Use more samples than features.",
            RuntimeWarning,
            stacklevel=3,
        )


@dataclass(frozen=True)
class Moments:
    """Holds the `(d,)` mean and the unbiased `(d, d)` covariance of a set of features, in float64."""

    mean: NDArray[np.float64]
    covariance: NDArray[np.float64]

    @classmethod
    def of(cls, features: ArrayLike | Tensor) -> "Moments":
        """Compute the moments of `(n, d)` features."""
        rows = _checked_features(features, min_rows=2).numpy()
        return cls(rows.mean(0), np.atleast_2d(np.cov(rows, rowvar=False)))

    def distance(self, other: "Moments") -> float:
        """Compute the squared Fréchet distance to other moments.

        A fast formula is tried first. It subtracts nearly equal numbers if the covariances are close or
        badly scaled, and a slower, more accurate formula then replaces it.
        """
        _require_same_dimension(len(self.mean), len(other.mean))
        mean_term = np.square(self.mean - other.mean).sum()

        # Call the covariances A and B. With A = RRᵀ, the matrix RᵀBR has the eigenvalues of AB. Unlike AB
        # it is symmetric, so its computed eigenvalues are never complex.
        eigenvalues, eigenvectors = np.linalg.eigh(self.covariance)
        root = eigenvectors * _eigenvalue_roots(eigenvalues)
        cross_roots = _eigenvalue_roots(np.linalg.eigvalsh(root.T @ other.covariance @ root))
        traces = np.trace(self.covariance) + np.trace(other.covariance)
        fast_result = float(mean_term + (traces - 2 * cross_roots.sum()))

        # Each eigenvalue of RᵀBR may be off by resolution². That moves its root by about resolution² / root,
        # and never by more than resolution.
        resolution = EPSILON**0.5 * eigenvalues.max() ** 0.5 * np.trace(other.covariance) ** 0.5
        worst_error = 0.0
        if resolution != 0:
            worst_error = resolution * (resolution / np.maximum(cross_roots, resolution)).sum()
        if worst_error <= FRECHET_TOLERANCE * fast_result:
            return fast_result
        return float(mean_term) + _accurate_covariance_term(self.covariance, other.covariance)


def _accurate_covariance_term(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    """Compute tr(A + B - 2 (AB)^½) as a sum of squares, which avoids cancellation.

    With A = RRᵀ and B = SSᵀ, the trace equals the minimum of ‖R - SU‖² over orthogonal matrices U. That
    is the orthogonal Procrustes problem, which one singular value decomposition solves.
    """
    # The factorisations resolve the small variances only if the large ones come first.
    order = np.argsort(-np.diag(a + b))
    root_a = _triangular_root(a[np.ix_(order, order)])
    root_b = _triangular_root(b[np.ix_(order, order)])
    left, _, right = np.linalg.svd(root_b.T @ root_a)
    rotated = np.square(root_a - root_b @ (left @ right)).sum()
    # The computed rotation is inexact, so the identity can do better. For equal covariances it gives 0.
    unrotated = np.square(root_a - root_b).sum()
    return float(min(rotated, unrotated))


def _triangular_root(covariance: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return a lower triangular R with RRᵀ = covariance, even if the covariance is singular.

    It factorises the correlation matrix, so that each row is accurate relative to its own feature's scale.
    """
    deviations = np.sqrt(np.diag(covariance))[:, None]
    divisors = np.where(deviations > 0, deviations, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / divisors / divisors.T)
    correlation_root = eigenvectors * _eigenvalue_roots(eigenvalues, margin=len(eigenvalues))
    return deviations * np.linalg.qr(correlation_root.T).R.T


def _eigenvalue_roots(eigenvalues: NDArray[np.float64], margin: int = 1) -> NDArray[np.float64]:
    """Take square roots, treating eigenvalues within `margin` rounding errors of zero as zero."""
    # A zero eigenvalue comes out as ±1e-16 of the largest, and the root would magnify that to 1e-8.
    threshold = margin * EPSILON * eigenvalues.max()
    return np.sqrt(np.where(eigenvalues > threshold, eigenvalues, 0.0))


# The kernel distance.


def kernel_distance(a: ArrayLike | Tensor, b: ArrayLike | Tensor) -> float:
    """Compute the squared maximum mean discrepancy between two sets of features, as KID does.

    With the kernel k(x, y) = (x·y / d + 1)³, it is

        mean k(a, a') + mean k(b, b') - 2 mean k(a, b).

    Each mean is over all pairs of different rows, with no subsampling. A row that occurs in both sets is
    not paired with itself either. For sets that share no rows, the estimate is unbiased at any sample size.

    Args:
        a: Features of shape `(n, d)`, with n >= 2.
        b: Features of shape `(m, d)`, with m >= 2.

    Returns:
        The estimate, which can be negative. It is exactly 0 if the sets have the same rows, in any order.

    Example:
        >>> kernel_distance([[0.0], [0.0]], [[1.0], [1.0]])  # 1 + 8 - 2 × 1
        7.0
    """
    a, b = _checked_pair(a, b, min_rows=2)
    shared = _shared_rows(a, b)
    if len(a) == len(b) == len(shared):
        return 0.0  # The three means are equal, apart from rounding.
    return _mean_kernel(a, a, shared=a) + _mean_kernel(b, b, shared=b) - 2 * _mean_kernel(a, b, shared)


def _mean_kernel(a: Tensor, b: Tensor, shared: Tensor) -> float:
    """Average the kernel over all pairs from `a` and `b`, except each `shared` row's pair with itself."""
    dimensions = a.shape[1]
    total = sum(_kernel_sum(x @ y.T, dimensions) for x in a.split(BLOCK_ROWS) for y in b.split(BLOCK_ROWS))
    self_pairs = _kernel_sum(shared.square().sum(1), dimensions)
    return (total - self_pairs) / (len(a) * len(b) - len(shared))


def _kernel_sum(dot_products: Tensor, dimensions: int) -> float:
    """Sum the kernel over some pairs. This overwrites their `dot_products`."""
    return float(dot_products.div_(dimensions).add_(1).pow_(3).sum())


# Nearest neighbours, and precision and recall.


def precision_recall(
    generated: ArrayLike | Tensor, real: ArrayLike | Tensor, neighbours: int = 3
) -> tuple[float, float]:
    """Estimate how realistic the generated samples are, and how much of the real data they cover.

    A set's manifold is estimated as a union of closed balls. There is one around each row, and it reaches
    to that row's `neighbours`-th nearest neighbour in the set. Both results depend on the sizes of the
    sets, so compare them only at equal sample sizes.

    Args:
        generated: The features of generated samples, of shape `(n, d)`, with n > `neighbours`.
        real: The features of real examples, of shape `(m, d)`, with m > `neighbours`.
        neighbours: Which neighbour sets each ball's radius.

    Returns:
        The precision and the recall, both from 0 to 1. Precision is the share of generated rows that lie
        on the real manifold. Recall is the share of real rows that lie on the generated manifold.

    Example:
        >>> two_modes = [[0.0], [1.0], [10.0], [11.0]]
        >>> precision_recall([[0.0], [1.0]], two_modes, neighbours=1)
        (1.0, 0.5)
    """
    require_positive(neighbours=neighbours)
    generated, real = _checked_pair(generated, real, min_rows=neighbours + 1)
    # Distances come from dot products, in which a common offset would swamp the differences.
    centre = real.mean(0)
    generated = generated - centre
    real = real - centre
    return _share_on_manifold(generated, real, neighbours), _share_on_manifold(real, generated, neighbours)


def _share_on_manifold(points: Tensor, centres: Tensor, neighbours: int) -> float:
    """Return the share of `points` that lie in at least one of the balls around `centres`."""
    # Each centre is its own nearest neighbour, so one more is needed.
    distances, _ = nearest_neighbours(centres, centres, neighbours + 1)
    squared_radii = distances[:, -1].square()
    limits = squared_radii + TIE_TOLERANCE * (squared_radii + centres.square().sum(1))
    inside = 0
    for block in points.split(BLOCK_ROWS):
        # A point's margin is at most zero if one of a block of balls contains it.
        margins = [
            _squared_distances(block, ball_centres).sub_(ball_limits).amin(1)
            for ball_centres, ball_limits in zip(
                centres.split(BLOCK_ROWS), limits.split(BLOCK_ROWS), strict=True
            )
        ]
        inside += int((torch.stack(margins).amin(0) <= 0).sum())
    return inside / len(points)


def nearest_neighbours(queries: Tensor, references: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Find each query's nearest references by Euclidean distance.

    Args:
        queries: A floating-point tensor of shape `(n, ...)`. The search runs in its precision.
        references: A tensor of shape `(m, ...)`. It is converted one block at a time, so it can be uint8.
        count: The number of neighbours to find. If there are fewer references, all are returned.

    Returns:
        The distances and the indices into `references`, each of shape `(n, count)`, nearest first.
    """
    all_distances, all_indices = [], []
    for block in queries.flatten(1).split(BLOCK_ROWS):
        indices = _nearest_indices(block, references, count)
        # The search's dot products lose the smallest distances, so these are measured again directly.
        exact = [(block - references[column].flatten(1)).norm(dim=1) for column in indices.T]
        distances, order = torch.stack(exact, 1).sort(stable=True)
        all_distances.append(distances)
        all_indices.append(indices.gather(1, order))
    return torch.cat(all_distances), torch.cat(all_indices)


def _nearest_indices(queries: Tensor, references: Tensor, count: int) -> Tensor:
    """Scan the references block by block, and keep the indices of each query's `count` nearest so far."""
    best_distances = queries.new_empty(len(queries), 0)
    best_indices = torch.empty(len(queries), 0, dtype=torch.long)
    for start in range(0, len(references), BLOCK_ROWS):
        block = references[start : start + BLOCK_ROWS].flatten(1).to(queries.dtype)
        found = _squared_distances(queries, block).topk(min(count, len(block)), largest=False)
        distances = torch.cat([best_distances, found.values], 1)
        indices = torch.cat([best_indices, found.indices + start], 1)
        best_distances, kept = distances.topk(min(count, distances.shape[1]), largest=False)
        best_indices = indices.gather(1, kept)
    return best_indices


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """Compute ‖x‖² + ‖y‖² - 2 x·y for every row x of `a` and y of `b`."""
    return torch.addmm(b.square().sum(1), a, b.T, alpha=-2).add_(a.square().sum(1, keepdim=True))
