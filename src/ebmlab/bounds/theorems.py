"""Compute the bounds in the lemma and Theorems 1 to 4 of Laakom et al., and check their assumptions.

The formulas are as the paper states them. docs/bounds.md lists where they fall short.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr
from torch import Tensor, nn

from ebmlab.diversity import pairwise_spread, require_tau
from ebmlab.errors import InputError, require_non_negative, require_positive

ROUNDING_SLACK = 1 + 1e-5  # a float32 model that sits exactly on a limit may exceed it by this factor


def output_bound(width: int, weight_bound: float, feature_norm: float, theta: float) -> float:
    """Compute the lemma's limit on the output of an inner model G(x) = Σᵢ wᵢ φᵢ(x).

        S = ‖w‖∞ √(D A² - ϑ²)

    |G(x)| ≤ S holds for every x whose features are non-negative, have a norm of at most A, and have
    ½ Σᵢ Σⱼ (φᵢ - φⱼ)² ≥ ϑ².

    Args:
        width: D, the number of features.
        weight_bound: ‖w‖∞, the largest absolute weight of the head.
        feature_norm: A, the largest norm of the features.
        theta: ϑ, the diversity. It cannot exceed √D A.

    Returns:
        S.

    Example:
        >>> output_bound(width=4, weight_bound=0.5, feature_norm=5, theta=6)  # 0.5 √(100 - 36)
        4.0
    """
    require_positive(width=width)
    require_non_negative(weight_bound=weight_bound, feature_norm=feature_norm, theta=theta)
    if theta > ROUNDING_SLACK * math.sqrt(width) * feature_norm:
        raise InputError(
            f"no {width} features of norm at most {feature_norm:.4g} reach theta={theta:.4g}. "
            "theta can be at most √width × feature_norm."
        )
    return weight_bound * math.sqrt(max(width * feature_norm**2 - theta**2, 0))


@dataclass(frozen=True, kw_only=True)
class Constants:
    """Hold the numbers that the theorems need to know about an inner model G(x) = Σᵢ wᵢ φᵢ(x).

    `diversity_report` measures them on a model.

    Args:
        width: D, the number of features.
        weight_bound: ‖w‖∞, the largest absolute weight of the head.
        feature_norm: A, the largest norm of the features.
        theta: ϑ, the diversity that a share `tau` of the examples reach.
        tau: τ, that share, in (0, 1].
        rademacher: R_m(F), the Rademacher complexity of the class that each feature comes from.

    Example:
        >>> inner = Constants(width=4, weight_bound=0.5, feature_norm=5, theta=6, tau=0.9, rademacher=0.1)
        >>> inner.output_bound, inner.capacity
        (4.0, 0.2)
    """

    width: int
    weight_bound: float
    feature_norm: float
    theta: float
    tau: float
    rademacher: float

    def __post_init__(self) -> None:
        require_levels(tau=self.tau)
        # Computing the output bound checks the other four fields.
        require_non_negative(rademacher=self.rademacher, output_bound=self.output_bound)

    @property
    def output_bound(self) -> float:
        """Return S = ‖w‖∞ √(D A² - ϑ²), the lemma's limit on |G(x)|."""
        return output_bound(self.width, self.weight_bound, self.feature_norm, self.theta)

    @property
    def capacity(self) -> float:
        """Return K = D ‖w‖∞ R_m(F), through which the complexity enters each theorem."""
        return self.width * self.weight_bound * self.rademacher


@dataclass(frozen=True)
class Bound:
    """State a theorem's claim that the expected energy exceeds the training mean by at most `value`.

    Args:
        complexity: The term that depends on the Rademacher complexity R_m(F).
        concentration: The term that depends on δ.
        probability: The probability with which the paper states that the bound holds.

    Example:
        >>> bound = Bound(complexity=0.25, concentration=0.5, probability=0.9)
        >>> bound.value, bound.is_vacuous(train_energy=0.1, chance_energy=0.5)
        (0.75, True)
    """

    complexity: float
    concentration: float
    probability: float

    @property
    def value(self) -> float:
        """Return the bound on the generalisation gap, which is the sum of the two terms."""
        return self.complexity + self.concentration

    def is_vacuous(self, train_energy: float, chance_energy: float) -> bool:
        """Tell whether the bound is too loose to show that the model does better than chance.

        Args:
            train_energy: The mean energy on the training set.
            chance_energy: The mean energy of an x that is paired with an unrelated y.

        Returns:
            Whether the training energy plus the bound reaches the chance energy.
        """
        return train_energy + self.value >= chance_energy


def squared_regression_bound(
    inner: Constants, samples: int, target_bound: float, delta: float = 0.05
) -> Bound:
    """Compute the bound of Theorem 1, for the energy ½ (G(x) - y)².

        gap ≤ 4 K (S + B) + ½ (S + B)² √(log(2 / δ) / 2m)

    Args:
        inner: The constants of G, which give S (`output_bound`) and K (`capacity`).
        samples: m, the number of training examples.
        target_bound: B, the largest |y|.
        delta: δ, in (0, 1).

    Returns:
        The bound, whose stated probability is (1 - δ) τ.

    Example:
        >>> inner = Constants(width=4, weight_bound=0.5, feature_norm=5, theta=6, tau=0.9, rademacher=0.1)
        >>> round(squared_regression_bound(inner, samples=1000, target_bound=1).value, 2)
        4.54
    """
    residual = _largest_residual(inner, target_bound)
    return Bound(
        complexity=4 * inner.capacity * residual,
        concentration=residual**2 / 2 * _concentration_rate(samples, delta),
        probability=(1 - delta) * inner.tau,
    )


def absolute_regression_bound(
    inner: Constants, samples: int, target_bound: float, delta: float = 0.05
) -> Bound:
    """Compute the bound of Theorem 2, for the energy |G(x) - y|.

        gap ≤ 4 K + (S + B) √(log(2 / δ) / 2m)

    Args:
        inner: The constants of G, which give S (`output_bound`) and K (`capacity`).
        samples: m, the number of training examples.
        target_bound: B, the largest |y|.
        delta: δ, in (0, 1).

    Returns:
        The bound, whose stated probability is (1 - δ) τ.
    """
    return Bound(
        complexity=4 * inner.capacity,
        concentration=_largest_residual(inner, target_bound) * _concentration_rate(samples, delta),
        probability=(1 - delta) * inner.tau,
    )


def classification_bound(inner: Constants, samples: int, delta: float = 0.05) -> Bound:
    """Compute the bound of Theorem 3, for the energy -y G(x) with labels y = ±1.

        gap ≤ 4 K + S √(log(2 / δ) / 2m)

    This is the paper's formula. The energy spans a range of 2 S, so the second term should be twice as
    large, and the bound can fail more often than it states.

    Args:
        inner: The constants of G, which give S (`output_bound`) and K (`capacity`).
        samples: m, the number of training examples.
        delta: δ, in (0, 1).

    Returns:
        The bound, whose stated probability is (1 - δ) τ.
    """
    return Bound(
        complexity=4 * inner.capacity,
        concentration=inner.output_bound * _concentration_rate(samples, delta),
        probability=(1 - delta) * inner.tau,
    )


def implicit_regression_bound(
    first: Constants, second: Constants, samples: int, delta: float = 0.05
) -> Bound:
    """Compute the bound of Theorem 4, for the energy ½ (G₁(x) - G₂(y))².

        gap ≤ 8 (S₁ + S₂) (K₁ + K₂) + (S₁² + S₂²) √(log(2 / δ) / 2m)

    Args:
        first: The constants of G₁, which give S₁ (`output_bound`) and K₁ (`capacity`).
        second: The constants of G₂, which give S₂ and K₂.
        samples: m, the number of training examples.
        delta: δ, in (0, 1).

    Returns:
        The bound, whose stated probability is (1 - δ) τ₁ τ₂.
    """
    return Bound(
        complexity=8 * (first.output_bound + second.output_bound) * (first.capacity + second.capacity),
        concentration=(first.output_bound**2 + second.output_bound**2) * _concentration_rate(samples, delta),
        probability=(1 - delta) * first.tau * second.tau,
    )


def _largest_residual(inner: Constants, target_bound: float) -> float:
    """Return S + B, the largest possible |G(x) - y|."""
    require_non_negative(target_bound=target_bound)
    return inner.output_bound + target_bound


def _concentration_rate(samples: int, delta: float) -> float:
    """Return √(log(2 / δ) / 2m), the factor that the concentration terms of all four theorems share."""
    require_positive(samples=samples)
    require_levels(delta=delta)
    return math.sqrt(math.log(2 / delta) / (2 * samples))


def require_levels(tau: float = 1.0, delta: float = 0.5) -> None:
    """Raise `InputError` unless τ and δ are valid. The defaults are valid, so either can be checked alone."""
    require_tau(tau)
    if not 0 < delta < 1:
        raise InputError(f"delta must be in (0, 1), not {delta}")


def theta_lower_bound(features: Tensor, tau: float = 0.95, delta: float = 0.05) -> Tensor:
    """Compute a lower confidence bound on the diversity ϑ of the whole population.

    `ebmlab.diversity.theta` describes only the examples that it is given. This bound holds for the
    distribution that they came from, whatever it is, provided that they are independent and were not
    trained on.

    The bound is the k-th smallest diversity of an example. That is too high only if fewer than k examples
    fall into the least diverse 1 - τ of the population, which has a binomial probability. k is the largest
    rank for which that probability is at most δ.

    Args:
        features: The features of held-out examples, with shape `(..., examples, D)`.
        tau: τ, the share of the population that must reach ϑ.
        delta: δ, the probability that the result is too high.

    Returns:
        The bound, with shape `(...)`. It is 0 if there are fewer than log(δ) / log(τ) examples.

    Example:
        >>> import torch
        >>> features = torch.tensor([[3.0, 0.0]]).repeat(59, 1)
        >>> theta_lower_bound(features), theta_lower_bound(features[:58])
        (tensor(3.), tensor(0.))
    """
    require_levels(tau, delta)
    if features.ndim < 2 or not features.numel():
        raise InputError(
            "features must be a tensor of shape (examples, features) that is not empty, "
            f"but the shape is {tuple(features.shape)}"
        )
    examples = features.shape[-2]
    # bdtr is the binomial distribution function. Entry k - 1 is the probability that rank k is too high.
    failure_probabilities = bdtr(np.arange(examples), examples, 1 - tau)
    rank = int((failure_probabilities <= delta).sum())
    if rank == 0:
        return features.new_zeros(features.shape[:-2])
    return (pairwise_spread(features) / 2).sort(-1).values[..., rank - 1].sqrt()


@dataclass(frozen=True)
class Violation:
    """Describe an assumption of the theorems that a model or its data breaks.

    Args:
        assumption: What the theorems assume. The wording is the same for every model, so it can be compared.
        evidence: What was measured instead.

    Example:
        >>> print(Violation("the head has no bias", "it has one of size 0.3"))
        the head has no bias, but it has one of size 0.3
    """

    assumption: str
    evidence: str

    def __str__(self) -> str:
        return f"{self.assumption}, but {self.evidence}"


def feature_violations(features: Tensor, feature_norm: float, theta: float) -> Iterator[Violation]:
    """Yield the assumptions that features of shape `(examples, D)` break, given A and ϑ."""
    negative = features < 0
    if negative.any():
        evidence = f"{_count_of_total(negative)} are negative, down to {features.min():.3g}"
        yield Violation("the features are non-negative", evidence)
    norms = features.norm(dim=1)
    too_long = norms > ROUNDING_SLACK * feature_norm
    if too_long.any():
        evidence = (
            f"{_count_of_total(too_long)} examples exceed A = {feature_norm:.4g}, up to {norms.max():.4g}"
        )
        yield Violation("‖φ(x)‖ ≤ A", evidence)
    largest_theta = math.sqrt(features.shape[1]) * feature_norm
    if theta > ROUNDING_SLACK * largest_theta:
        evidence = f"ϑ is {theta:.4g} and √D A is {largest_theta:.4g}, so S is not a real number"
        yield Violation("ϑ² ≤ D A²", evidence)


def head_violations(head: nn.Module, is_output: bool) -> Iterator[Violation]:
    """Yield the assumptions that the layer after the features breaks.

    `is_output` says whether the model returns just that layer's output, or its negative.
    """
    linearity = "the output is a linear function of the features"
    if not isinstance(head, nn.Linear):
        yield Violation(linearity, f"they go into a {type(head).__name__}")
        return
    if not is_output:
        yield Violation(linearity, "the model does more than apply this layer to one row of features")
    if head.bias is not None and head.bias.any():
        yield Violation("the head has no bias", f"it has one of size {head.bias.detach().abs().max():.3g}")


def target_violations(targets: Tensor, target_bound: float, needs_labels: bool) -> Iterator[Violation]:
    """Yield the assumptions that the targets break, given B and whether they must be labels of ±1."""
    sizes = targets.abs()
    not_labels = sizes != 1
    if needs_labels and not_labels.any():
        yield Violation("the labels are -1 and 1", f"{_count_of_total(not_labels)} are not")
    too_large = sizes > ROUNDING_SLACK * target_bound
    if too_large.any():
        evidence = (
            f"{_count_of_total(too_large)} targets exceed B = {target_bound:.4g}, up to {sizes.max():.4g}"
        )
        yield Violation("|y| ≤ B", evidence)


def _count_of_total(mask: Tensor) -> str:
    """Say how many entries of a mask are true, as in "3 of 1,024"."""
    return f"{int(mask.sum()):,} of {mask.numel():,}"
