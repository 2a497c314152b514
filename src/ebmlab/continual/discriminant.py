"""Linear discriminant analysis on a stream: class means and one shared covariance."""

import torch
from torch import Tensor, nn

from ebmlab.errors import InputError, require_positive

BLOCK = 512


class StreamingDiscriminant(nn.Module):
    """The Mahalanobis energy (f - μ_y)ᵀ Σ⁻¹ (f - μ_y) / 2, less a term that all labels share.

    Σ is the within-class covariance plus `ridge` times its mean variance on the diagonal. Updates
    are exact, so up to rounding the order and the batching of the stream do not matter.
    """

    counts: Tensor
    means: Tensor
    scatter: Tensor
    centre: Tensor
    directions: Tensor
    offsets: Tensor

    def __init__(self, size: int, classes: int, ridge: float) -> None:
        super().__init__()
        require_positive(ridge=ridge)
        self.ridge = ridge
        self.register_buffer("counts", torch.zeros(classes, dtype=torch.int64))
        self.register_buffer("means", torch.zeros(classes, size))
        self.register_buffer("scatter", torch.zeros(size, size))
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("directions", torch.zeros(classes, size))
        self.register_buffer("offsets", torch.full((classes,), torch.inf))

    def update(self, features: Tensor, labels: Tensor) -> None:
        """Merge a batch into the statistics (Chan's formula, which subtracts no large sums)."""
        present, index, added = labels.unique(return_inverse=True, return_counts=True)
        means = features.new_zeros(len(present), features.shape[1]).index_add_(0, index, features)
        means /= added[:, None]
        before, shift = self.counts[present], means - self.means[present]
        share = (added.to(features.dtype) / (before + added))[:, None]
        rows = torch.cat([features - means[index], shift * (before[:, None] * share).sqrt()])
        # The scatter is symmetric, so only the blocks on and below its diagonal are kept.
        for start in range(0, rows.shape[1], BLOCK):
            stop = start + BLOCK
            self.scatter[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])
        self.means[present] += share * shift
        self.counts[present] += added

    def solve(self) -> None:
        """Bring the energy up to date with the statistics. A class with no example has infinite energy."""
        seen = self.counts > 0
        covariance = self.scatter / self.counts.sum()
        # With no variance at all, as with one image a class, this leaves the nearest mean.
        covariance.diagonal().add_(self.ridge * (float(covariance.diagonal().mean()) or 1.0))
        factor, failure = torch.linalg.cholesky_ex(covariance)  # reads the lower triangle only
        if failure:
            raise InputError(f"the covariance is singular at ridge={self.ridge}; raise it")
        self.centre.copy_(self.means[seen].mean(0))
        whitened = torch.linalg.solve_triangular(factor, (self.means[seen] - self.centre).T, upper=False)
        self.directions[seen] = torch.linalg.solve_triangular(factor.T, whitened, upper=True).T
        self.offsets[seen] = whitened.square().sum(0) / 2

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        return (self.offsets - (features - self.centre) @ self.directions.T).gather(1, labels)
