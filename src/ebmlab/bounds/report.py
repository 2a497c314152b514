"""The diversity report for a layer of any model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor, nn

from ebmlab.bounds.assumptions import Violation, feature_violations, head_violations, target_violations
from ebmlab.bounds.complexity import finite_rademacher
from ebmlab.bounds.confidence import require_levels, theta_lower_bound
from ebmlab.bounds.energies import AbsoluteEnergy, ClassificationEnergy, JointEnergy, SquaredEnergy
from ebmlab.bounds.observation import observe
from ebmlab.bounds.theorems import ROUNDING, Bound, Constants
from ebmlab.diversity import theta
from ebmlab.errors import InputError, require_positive
from ebmlab.randomness import stream

_TASKS: dict[str, type[JointEnergy]] = {
    "squared": SquaredEnergy,
    "absolute": AbsoluteEnergy,
    "classification": ClassificationEnergy,
}


@dataclass(frozen=True, kw_only=True)
class DiversityReport:
    """What `diversity_report` found: `print` it. What does not apply to the model at hand is None."""

    layer: str
    examples: int
    width: int
    tau: float
    delta: float
    theta: float
    theta_lower: float
    feature_norm: float
    rademacher: float  # of the layer's own features, so a lower estimate for their class
    violations: list[Violation]
    constants: Constants | None = None  # with ϑ at its lower confidence bound
    lemma_share: float | None = None  # of the examples, with |G(x)| ≤ S
    bound: Bound | None = None
    vacuous: bool | None = None

    def __str__(self) -> str:
        lines = [
            f"The {self.width} features that enter {self.layer!r}, on {self.examples:,} examples",
            f"  ϑ = {self.theta:.4g} at τ = {self.tau:g}, "
            f"and at least {self.theta_lower:.4g} with {100 * (1 - self.delta):g}% confidence",
            f"  A = {self.feature_norm:.4g}, so ϑ can be at most "
            f"√D A = {math.sqrt(self.width) * self.feature_norm:.4g}",
            f"  R_m(F) ≥ {self.rademacher:.3g}: a lower estimate, from these features alone",
        ]
        if inner := self.constants:
            lines.append(
                f"  Lemma: ‖w‖∞ = {inner.weight_bound:.4g} gives S = {inner.output_bound:.4g} "
                f"({replace(inner, theta=0).output_bound:.4g} at ϑ = 0); "
                f"|G| ≤ S on {self.lemma_share:.1%} of the examples"
            )
        if bound := self.bound:
            verdict = "vacuous" if self.vacuous else "not vacuous at this estimate"
            lines.append(
                f"  Bound on the gap at m = {self.examples:,}: {bound.value:.4g} or more, "
                f"with stated probability {bound.probability:.4g}; {verdict}"
            )
        if not self.violations:
            return "\n".join([*lines, "No assumption is violated on these examples."])
        heading = "The theorems do not apply. They assume that"
        return "\n".join([*lines, heading, *(f"  {violation}" for violation in self.violations)])


def diversity_report(
    model: nn.Module,
    inputs: Tensor | Sequence[Tensor],
    layer: str | None = None,
    *,
    tau: float = 0.95,
    delta: float = 0.05,
    feature_norm: float | None = None,
    task: Literal["squared", "absolute", "classification"] | None = None,
    targets: Tensor | None = None,
    target_bound: float | None = None,
    batch_size: int = 1024,
) -> DiversityReport:
    """Measure the input of `layer`, by default the last linear one, on held-out `inputs`.

    A and B are the largest values seen, unless `feature_norm` and `target_bound` state them, and then
    they are checked. A `task` with its `targets` adds that task's bound, with the model as G.
    """
    require_levels(tau, delta)
    if task not in (None, *_TASKS):
        raise InputError(f"task must be one of {', '.join(_TASKS)}, not {task!r}")
    if (task is None) != (targets is None) or (task is None and target_bound is not None):
        raise InputError("give task and targets together, and target_bound only with them")
    stated = {"feature_norm": feature_norm, "target_bound": target_bound}
    require_positive(**{name: value for name, value in stated.items() if value is not None})

    seen = observe(model, inputs, layer, batch_size)
    features, outputs = seen.features, seen.outputs
    norm, lower = feature_norm or float(features.norm(dim=1).max()), theta_lower_bound(features, tau, delta)
    report = DiversityReport(
        layer=seen.layer,
        examples=len(features),
        width=features.shape[1],
        tau=tau,
        delta=delta,
        theta=(estimate := float(theta(features, tau))),
        theta_lower=float(lower),
        feature_norm=norm,
        rademacher=finite_rademacher(features, generator=stream(0, "signs")).value,
        violations=[
            *feature_violations(features, norm, max(estimate, float(lower))),
            *head_violations(seen.head, outputs is not None),
        ],
    )
    if outputs is not None and lower <= ROUNDING * math.sqrt(report.width) * norm:
        inner = Constants(
            width=report.width,
            weight_bound=float(seen.head.weight.detach().abs().max()),  # type: ignore[operator]
            feature_norm=norm,
            theta=report.theta_lower,
            tau=tau,
            rademacher=report.rademacher,
        )
        within = outputs.abs().amax(1) <= ROUNDING * inner.output_bound
        report = replace(report, constants=inner, lemma_share=float(within.double().mean()))
    if task is None or targets is None:
        return report
    return _with_bound(report, _TASKS[task], outputs, targets, target_bound)


def _with_bound(
    report: DiversityReport,
    energy: type[JointEnergy],
    outputs: Tensor | None,
    targets: Tensor,
    target_bound: float | None,
) -> DiversityReport:
    if not isinstance(targets, Tensor) or targets.numel() != report.examples or not targets.isfinite().all():
        raise InputError(
            f"targets must be a tensor of {report.examples} finite numbers, one for each example"
        )
    if outputs is not None and outputs.shape[1] != 1:
        raise InputError(f"a task needs a model with one output, not {outputs.shape[1]}")
    y = targets.detach().flatten().cpu().double()
    target_bound = target_bound or float(y.abs().max())
    violations = [*report.violations, *target_violations(y, target_bound, energy.needs_labels)]
    if outputs is None or report.constants is None:
        return replace(report, violations=violations)
    bound, g = energy.bound([report.constants], report.examples, target_bound, report.delta), outputs[:, 0]
    vacuous = bound.is_vacuous(float(energy.compare(g, y).mean()), energy.chance(g, y))
    return replace(report, violations=violations, bound=bound, vacuous=vacuous)
