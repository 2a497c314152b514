"""The Fréchet distance between Gaussians fitted to two sets of features."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ebmlab.errors import InputError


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
