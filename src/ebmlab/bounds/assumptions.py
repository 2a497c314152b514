"""What the theorems assume, checked on a model's features, its head and its targets."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from ebmlab.bounds.theorems import ROUNDING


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
