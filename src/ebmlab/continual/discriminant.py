"""Fit linear discriminant analysis by updating its statistics one batch at a time."""

from typing import Literal

import torch
from torch import Tensor, nn

from ebmlab.continual.ridge import choose_ridge
from ebmlab.errors import InputError, require_positive

# The scatter matrix is updated in bands of this many rows.
SCATTER_BAND = 512


class StreamingDiscriminant(nn.Module):
    """Maps features `(B, size)` and labels `(B, K)` to the Mahalanobis energy of each label, `(B, K)`.

    The energy is (f - μ_y)ᵀ Σ⁻¹ (f - μ_y) / 2, without a term that is the same for all labels. Σ is the
    within-class covariance, with `ridge` times its mean variance added to the diagonal. With
    `ridge="auto"`, each `solve` chooses the ridge by generalised cross-validation on the examples so far.

    Call `update` with each batch, and `solve` before predicting. Updates are exact, so the order and the
    batching of the examples affect only rounding.

    Attributes:
        counts: The number of examples of each class, of shape `(classes,)`.
        means: The class means μ, of shape `(classes, size)`.
        scatter: The sum of (f - μ_y)(f - μ_y)ᵀ over all examples. Only its lower triangle is valid.
        centre: The mean c of the class means. `solve` sets this and the next two.
        directions: Σ⁻¹ (μ_y - c) for each class.
        offsets: (μ_y - c)ᵀ Σ⁻¹ (μ_y - c) / 2 for each class, or infinity for a class with no examples.
        last_ridge: The ridge that the latest call of `solve` used. It is not part of `state_dict()`.
    """

    counts: Tensor
    means: Tensor
    scatter: Tensor
    centre: Tensor
    directions: Tensor
    offsets: Tensor

    def __init__(self, size: int, classes: int, ridge: float | Literal["auto"]) -> None:
        super().__init__()
        if not isinstance(ridge, str):
            require_positive(ridge=ridge)
        elif ridge != "auto":
            raise InputError(f"ridge must be auto or a positive number, not {ridge!r}")
        self.ridge = ridge
        self.last_ridge = torch.nan
        self.register_buffer("counts", torch.zeros(classes, dtype=torch.int64))
        self.register_buffer("means", torch.zeros(classes, size))
        self.register_buffer("scatter", torch.zeros(size, size))
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("directions", torch.zeros(classes, size))
        self.register_buffer("offsets", torch.full((classes,), torch.inf))

    def update(self, features: Tensor, labels: Tensor) -> None:
        """Add a batch of `(B, size)` features and their `(B,)` labels to the statistics."""
        self.update_grouped(features, *labels.unique(return_inverse=True, return_counts=True))

    def update_grouped(self, features: Tensor, classes: Tensor, class_index: Tensor, counts: Tensor) -> None:
        """Add a batch whose labels are already grouped, so that an accelerator need not wait for `unique`.

        It uses Chan's formula for merging variances, which avoids subtracting large sums.

        Args:
            features: The batch, of shape `(B, size)`.
            classes: The distinct labels in the batch.
            class_index: Each example's index into `classes`, of shape `(B,)`.
            counts: The number of examples of each of `classes`.
        """
        batch_means = features.new_zeros(len(classes), features.shape[1]).index_add_(0, class_index, features)
        batch_means /= counts[:, None]
        earlier_counts = self.counts[classes]
        mean_shifts = batch_means - self.means[classes]
        batch_shares = (counts.to(features.dtype) / (earlier_counts + counts))[:, None]

        # The scatter grows by the batch's own scatter, and by one term for each class whose mean moves.
        # Both are sums of outer products, so one matrix of rows holds them all.
        residuals = features - batch_means[class_index]
        corrections = mean_shifts * (earlier_counts[:, None] * batch_shares).sqrt()
        rows = torch.cat([residuals, corrections])
        # The scatter is symmetric, so only the blocks on and below its diagonal are updated.
        for start in range(0, rows.shape[1], SCATTER_BAND):
            stop = start + SCATTER_BAND
            self.scatter[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])
        self.means[classes] += batch_shares * mean_shifts
        self.counts[classes] += counts

    def packed_scatter(self) -> Tensor:
        """Return the scatter's lower triangle, row by row, as a vector that takes half the storage."""
        return torch.cat([row[: i + 1] for i, row in enumerate(self.scatter)])

    def solve(self) -> None:
        """Recompute the energy from the present statistics."""
        seen = self.counts > 0
        covariance = self.scatter / self.counts.sum()
        mean_variance = float(covariance.diagonal().mean())
        if self.ridge != "auto":
            ridge = self.ridge
        elif mean_variance > 0:
            ridge = choose_ridge(covariance, self.means[seen], self.counts[seen])
        else:
            ridge = 1.0
        self.last_ridge = ridge
        # With one image of each class there is no variance. Any ridge then gives the nearest-mean classifier.
        covariance.diagonal().add_(ridge * (mean_variance or 1.0))
        factor, failed = torch.linalg.cholesky_ex(covariance)  # It reads only the lower triangle.
        if failed:
            raise InputError(f"the features' covariance is singular with ridge={ridge}. Increase ridge.")
        self.centre.copy_(self.means[seen].mean(0))
        whitened = torch.linalg.solve_triangular(factor, (self.means[seen] - self.centre).T, upper=False)
        self.directions[seen] = torch.linalg.solve_triangular(factor.T, whitened, upper=True).T
        self.offsets[seen] = whitened.square().sum(0) / 2

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        return (self.offsets - (features - self.centre) @ self.directions.T).gather(1, labels)
