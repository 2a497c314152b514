"""Choose the ridge of linear discriminant analysis from its statistics, without any stored examples."""

from functools import cache
from math import inf

import torch
from torch import Tensor

from ebmlab.randomness import stream

# These multiples of the mean variance fall from 100 to 1e-4, so a tie goes to the larger ridge.
CANDIDATES: list[float] = torch.logspace(2, -4, 25, dtype=torch.float64).tolist()
# Generalised cross-validation has false minima where a fit nearly interpolates its examples. A fit is
# therefore considered only if it has at most this many degrees of freedom for each example.
MAX_FREEDOM_PER_EXAMPLE = 0.5
# Up to this many features, every candidate is tried, and its degrees of freedom are exact.
EXACT_FEATURES = 512
# With more features, the search starts from the choice for one feature in this many.
THINNING = 3


def choose_ridge(covariance: Tensor, means: Tensor, counts: Tensor) -> float:
    """Return the candidate whose estimated error is least, or the largest if none has an estimate.

    Each candidate costs a Cholesky factorisation. With many features, the search therefore only goes
    downhill from a first guess, and ends at a candidate that is better than both of its neighbours.

    The arguments are those of `CrossValidation`.
    """
    error = cache(CrossValidation(covariance, means, counts).error)
    if len(covariance) <= EXACT_FEATURES:
        return min(CANDIDATES, key=error)

    # The covariance's eigenvalues grow with the number of features, and the best ridge grows with them.
    guess = THINNING * choose_ridge(covariance[::THINNING, ::THINNING], means[:, ::THINNING], counts)
    index = min(range(len(CANDIDATES)), key=lambda index: abs(CANDIDATES[index] - guess))
    while index > 0 and error(CANDIDATES[index - 1]) <= error(CANDIDATES[index]):
        index -= 1
    while index + 1 < len(CANDIDATES) and error(CANDIDATES[index + 1]) < error(CANDIDATES[index]):
        index += 1
    return CANDIDATES[index]


class CrossValidation:
    """Estimates the error that a ridge gives on new examples, by generalised cross-validation.

    Linear discriminant analysis with a ridge finds the same directions as ridge regression on one-hot
    labels, each divided by the square root of its class's share. For n examples, the estimate is that
    regression's mean squared error on them, divided by (1 - degrees of freedom / n)².

    Args:
        covariance: The within-class covariance, of shape `(D, D)`. Only its lower triangle is read.
        means: The means of the classes that have examples, of shape `(C, D)`.
        counts: The number of examples of each of those classes, of shape `(C,)`.
    """

    def __init__(self, covariance: Tensor, means: Tensor, counts: Tensor) -> None:
        self.variances = covariance.diagonal()
        self.with_ridge = covariance.tril()
        # The norm is about as large as the largest eigenvalue, or larger.
        self.resolution = torch.finfo(covariance.dtype).eps * float(self.with_ridge.norm())
        self.examples = int(counts.sum())
        shares = counts.cpu().double() / self.examples
        class_means = means.cpu().double()
        # The outer products of these rows add up to the between-class covariance.
        self.between = (class_means - shares @ class_means) * shares.sqrt()[:, None]
        self.probes = _trace_probes(len(covariance)).to(covariance)

    def error(self, ridge: float) -> float:
        """Return the estimate for a ridge, which is a multiple of the mean variance.

        It is infinite if the ridge would be lost in rounding, or if it leaves too many degrees of freedom.
        """
        ridge *= float(self.variances.mean())
        if ridge <= self.resolution:
            return inf
        self.with_ridge.diagonal().copy_(self.variances + ridge)
        factor, failed = torch.linalg.cholesky_ex(self.with_ridge)
        if failed:
            return inf
        squared_error, degrees_of_freedom = self._regression(factor, ridge)
        if degrees_of_freedom > MAX_FREEDOM_PER_EXAMPLE * self.examples:
            return inf
        return squared_error / (1 - degrees_of_freedom / self.examples) ** 2

    def _regression(self, factor: Tensor, ridge: float) -> tuple[float, float]:
        """Return the regression's mean squared error on its training examples, and its degrees of freedom.

        The regression inverts the total covariance plus the ridge. `factor` is the Cholesky factor of its
        within-class part, and the Woodbury identity adds the rest with one row for each class.
        """
        whitened = torch.linalg.solve_triangular(factor, self.between.T.to(factor), upper=False)
        solved = torch.linalg.solve_triangular(factor.T, whitened, upper=True).T.cpu().double()
        whitened = whitened.cpu().double()
        inverse = torch.linalg.inv(torch.eye(len(solved), dtype=solved.dtype) + whitened.T @ whitened)
        weights = inverse @ solved
        probed = torch.linalg.solve_triangular(factor, self.probes, upper=False)
        within_freedom = len(factor) - ridge * probed.cpu().double().square().sum()
        # The intercept lowers the squared error by 1, and takes one degree of freedom.
        squared_error = inverse.trace() - ridge * weights.square().sum() - 1
        degrees_of_freedom = within_freedom + ridge * (weights * solved).sum() + 1
        return float(squared_error), float(degrees_of_freedom)


def _trace_probes(size: int) -> Tensor:
    """Return columns z for which the sum of zᵀ A z estimates the trace of a matrix A without bias.

    Each coordinate has a random sign in one column, so the sum is exact if no two coordinates share one.
    Otherwise, f degrees of freedom get an SD of about sqrt(2 f / `EXACT_FEATURES`) at most. The signs are
    always the same, so that the choice depends on the statistics alone.
    """
    rows = torch.arange(size)
    probes = torch.zeros(size, min(size, EXACT_FEATURES))
    probes[rows, rows % EXACT_FEATURES] = torch.randn(size, generator=stream(0, "trace probes")).sign()
    return probes
