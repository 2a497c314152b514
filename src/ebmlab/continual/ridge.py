"""Choose the ridge of linear discriminant analysis from its statistics, without any stored examples."""

import torch
from torch import Tensor

# These multiples of the mean variance fall from 100 to 1e-4, so a tie goes to the larger ridge.
CANDIDATES = torch.logspace(2, -4, 25, dtype=torch.float64)
# Generalised cross-validation has false minima where a fit nearly interpolates its examples. A fit is
# therefore considered only if it has at most this many degrees of freedom for each example.
MAX_FREEDOM_PER_EXAMPLE = 0.5


def choose_ridge(covariance: Tensor, means: Tensor, counts: Tensor) -> float:
    """Return the candidate whose estimated error is least, or the largest if none has an estimate.

    The arguments are those of `cross_validation_errors`.
    """
    return float(CANDIDATES[cross_validation_errors(covariance, means, counts).argmin()])


def cross_validation_errors(covariance: Tensor, means: Tensor, counts: Tensor) -> Tensor:
    """Estimate the error on new examples for each of the `CANDIDATES`, by generalised cross-validation.

    Linear discriminant analysis with a ridge finds the same directions as ridge regression on one-hot
    labels, each divided by the square root of its class's share. For n examples, the estimate is that
    regression's mean squared error on them, divided by (1 - degrees of freedom / n)².

    Args:
        covariance: The within-class covariance, of shape `(D, D)`. Only its lower triangle is read, and
            its diagonal must not be all zero.
        means: The means of the classes that have examples, of shape `(C, D)`.
        counts: The number of examples of each of those classes, of shape `(C,)`.

    Returns:
        The estimates, on the CPU. A ridge gets infinity if it would be lost in rounding, or if it leaves
        too many degrees of freedom.
    """
    # Apple's GPUs have no eigendecomposition.
    variances, axes = torch.linalg.eigh(covariance.cpu() if covariance.is_mps else covariance)
    examples, classes = int(counts.sum()), len(counts)
    variances = variances.cpu().double().clamp_(min=0)
    # The rank is at most n - C. Any further variances are rounding errors, and would add degrees of freedom.
    variances[: max(len(variances) - (examples - classes), 0)] = 0
    resolution = torch.finfo(covariance.dtype).eps * variances.max()

    shares = counts.cpu().double() / examples
    projected = ((means - means.mean(0)).to(axes.device) @ axes).cpu().double()
    # The outer products of these rows add up to the between-class covariance.
    between = (projected - shares @ projected) * shares.sqrt()[:, None]

    errors = torch.full_like(CANDIDATES, torch.inf)
    for index, ridge in enumerate(CANDIDATES * float(covariance.diagonal().mean())):
        squared_error, degrees_of_freedom = _ridge_regression(variances, between, ridge)
        if ridge < resolution or degrees_of_freedom > MAX_FREEDOM_PER_EXAMPLE * examples:
            break
        errors[index] = squared_error / (1 - degrees_of_freedom / examples) ** 2
    return errors


def _ridge_regression(variances: Tensor, between: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor]:
    """Return the regression's mean squared error on its training examples, and its degrees of freedom.

    The regression inverts the total covariance, which is diag(variances) + betweenᵀ between, plus the
    ridge. The Woodbury identity reduces that to inverting a matrix with one row for each class.
    """
    solved = between / (variances + ridge)
    inverse = torch.linalg.inv(torch.eye(len(between), dtype=between.dtype) + solved @ between.T)
    weights = inverse @ solved
    # The intercept lowers the squared error by 1, and takes one degree of freedom.
    squared_error = inverse.trace() - ridge * weights.square().sum() - 1
    degrees_of_freedom = (variances / (variances + ridge)).sum() + ridge * (weights * solved).sum() + 1
    return squared_error, degrees_of_freedom
