"""The lemma and Theorems 1 to 4 of Laakom et al., as they state them. docs/bounds.md lists their faults."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr
from torch import Tensor, nn

from ebmlab.diversity import pairwise_spread
from ebmlab.errors import InputError, require_positive

ROUNDING = 1 + 1e-5  # a float32 model that sits on a limit may pass it by this factor


def output_bound(width: int, weight_bound: float, feature_norm: float, theta: float) -> float:
    """The lemma's S = ‖w‖∞ √(D A² - ϑ²).

    |G(x)| ≤ S wherever the features are non-negative, their norm is at most A, and half their
    pairwise spread is at least ϑ².
    """
    require_positive(width=width)
    _require_non_negative(weight_bound=weight_bound, feature_norm=feature_norm, theta=theta)
    if theta > ROUNDING * math.sqrt(width) * feature_norm:
        raise InputError(f"no {width} features of norm at most {feature_norm:.4g} reach theta={theta:.4g}")
    return weight_bound * math.sqrt(max(width * feature_norm**2 - theta**2, 0))


@dataclass(frozen=True, kw_only=True)
class Constants:
    """What the theorems need to know of an inner model G(x) = Σ w_i φ_i(x)."""

    width: int  # D
    weight_bound: float  # ‖w‖∞
    feature_norm: float  # A
    theta: float
    tau: float
    rademacher: float  # R_m(F), of the class that each feature comes from

    def __post_init__(self) -> None:
        require_levels(tau=self.tau)
        _require_non_negative(rademacher=self.rademacher, output_bound=self.output_bound)

    @property
    def output_bound(self) -> float:
        return output_bound(self.width, self.weight_bound, self.feature_norm, self.theta)

    @property
    def capacity(self) -> float:
        """D ‖w‖∞ R_m(F)."""
        return self.width * self.weight_bound * self.rademacher


@dataclass(frozen=True)
class Bound:
    """The expected energy exceeds the training mean by at most `value`, with the stated `probability`."""

    complexity: float  # the term in R_m(F)
    concentration: float  # the term in δ
    probability: float

    @property
    def value(self) -> float:
        return self.complexity + self.concentration

    def is_vacuous(self, train_energy: float, chance_energy: float) -> bool:
        """Whether it fails to show that true pairs have less energy than an x with an unrelated y."""
        return train_energy + self.value >= chance_energy


def squared_regression_bound(
    inner: Constants, samples: int, target_bound: float, delta: float = 0.05
) -> Bound:
    """Theorem 1, for the energy ½ (G(x) - y)² with |y| ≤ `target_bound`."""
    residual, c = _largest_residual(inner, target_bound), _deviation(samples, delta)
    return Bound(4 * inner.capacity * residual, residual**2 / 2 * c, (1 - delta) * inner.tau)


def absolute_regression_bound(
    inner: Constants, samples: int, target_bound: float, delta: float = 0.05
) -> Bound:
    """Theorem 2, for the energy |G(x) - y| with |y| ≤ `target_bound`."""
    residual, c = _largest_residual(inner, target_bound), _deviation(samples, delta)
    return Bound(4 * inner.capacity, residual * c, (1 - delta) * inner.tau)


def classification_bound(inner: Constants, samples: int, delta: float = 0.05) -> Bound:
    """Theorem 3, for the energy -y G(x) with y = ±1."""
    return Bound(4 * inner.capacity, inner.output_bound * _deviation(samples, delta), (1 - delta) * inner.tau)


def implicit_regression_bound(
    first: Constants, second: Constants, samples: int, delta: float = 0.05
) -> Bound:
    """Theorem 4, for the energy ½ (G1(x) - G2(y))²."""
    s1, s2 = first.output_bound, second.output_bound
    return Bound(
        8 * (s1 + s2) * (first.capacity + second.capacity),
        (s1**2 + s2**2) * _deviation(samples, delta),
        (1 - delta) * first.tau * second.tau,
    )


def _largest_residual(inner: Constants, target_bound: float) -> float:
    _require_non_negative(target_bound=target_bound)
    return inner.output_bound + target_bound


def _deviation(samples: int, delta: float) -> float:
    require_positive(samples=samples)
    require_levels(delta=delta)
    return math.sqrt(math.log(2 / delta) / (2 * samples))


def _require_non_negative(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < math.inf:
            raise InputError(f"{name} must be finite and not negative, but is {value}")


def require_levels(tau: float = 1.0, delta: float = 0.5) -> None:
    if not 0 < tau <= 1:
        raise InputError(f"tau must be in (0, 1], not {tau}")
    if not 0 < delta < 1:
        raise InputError(f"delta must be in (0, 1), not {delta}")


def theta_lower_bound(features: Tensor, tau: float = 0.95, delta: float = 0.05) -> Tensor:
    """A ϑ that a share `tau` of the population reaches, with confidence 1 - delta: `(..., B, D) -> (...)`.

    It holds for any distribution, if the examples are independent and were not trained on. The k-th
    smallest spread is too high only if fewer than k examples fall in the lowest 1 - tau of the
    population, which is a binomial event. With fewer than log(delta) / log(tau) examples it is 0.
    """
    require_levels(tau, delta)
    if features.ndim < 2 or not features.numel():
        raise InputError(f"features must be (examples, features) and not empty, not {tuple(features.shape)}")
    examples = features.shape[-2]
    rank = int((bdtr(np.arange(examples), examples, 1 - tau) <= delta).sum())
    if not rank:
        return features.new_zeros(features.shape[:-2])
    return (pairwise_spread(features) / 2).sort(-1).values[..., rank - 1].sqrt()


@dataclass(frozen=True)
class Violation:
    """An assumption of the theorems that a model breaks."""

    assumption: str  # the same words for every model
    evidence: str

    def __str__(self) -> str:
        return f"{self.assumption}, but {self.evidence}"


def feature_violations(features: Tensor, feature_norm: float, theta: float) -> Iterator[Violation]:
    if (negative := features < 0).any():
        evidence = f"{_share(negative)} are negative, down to {features.min():.3g}"
        yield Violation("the features are non-negative", evidence)
    norms = features.norm(dim=1)
    if (beyond := norms > ROUNDING * feature_norm).any():
        evidence = f"{_share(beyond)} examples pass A = {feature_norm:.4g}, up to {norms.max():.4g}"
        yield Violation("‖φ(x)‖ ≤ A", evidence)
    if theta > ROUNDING * (most := math.sqrt(features.shape[1]) * feature_norm):
        yield Violation("ϑ² ≤ D A²", f"ϑ is {theta:.4g} and √D A is {most:.4g}, so S is not a real number")


def head_violations(head: nn.Module, is_output: bool) -> Iterator[Violation]:
    linear = "the output is a linear function of the features"
    if not isinstance(head, nn.Linear):
        yield Violation(linear, f"they go into a {type(head).__name__}")
        return
    if not is_output:
        yield Violation(linear, "the model does more than apply this layer to one row of features")
    if head.bias is not None and head.bias.any():
        yield Violation("the head has no bias", f"it has one of size {head.bias.detach().abs().max():.3g}")


def target_violations(targets: Tensor, target_bound: float, labels: bool) -> Iterator[Violation]:
    sizes = targets.abs()
    if labels and (other := sizes != 1).any():
        yield Violation("the labels are -1 and 1", f"{_share(other)} are not")
    if (beyond := sizes > ROUNDING * target_bound).any():
        evidence = f"{_share(beyond)} targets pass B = {target_bound:.4g}, up to {sizes.max():.4g}"
        yield Violation("|y| ≤ B", evidence)


def _share(marked: Tensor) -> str:
    return f"{int(marked.sum()):,} of {marked.numel():,}"
