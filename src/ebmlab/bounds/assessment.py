"""Measure a model's diversity and generalisation gap, and compare them with the theorems' bounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from ebmlab.bounds.complexity import Estimate, finite_rademacher, rademacher
from ebmlab.bounds.energies import AbsoluteEnergy, ClassificationEnergy, JointEnergy, SquaredEnergy
from ebmlab.bounds.observation import observe
from ebmlab.bounds.tasks import Pairs
from ebmlab.bounds.theorems import (
    ROUNDING_SLACK,
    Bound,
    Constants,
    Violation,
    feature_violations,
    head_violations,
    require_levels,
    target_violations,
    theta_lower_bound,
)
from ebmlab.diversity import theta
from ebmlab.errors import InputError, require_positive
from ebmlab.randomness import stream

_ENERGY_OF_TASK: dict[str, type[JointEnergy]] = {
    "squared": SquaredEnergy,
    "absolute": AbsoluteEnergy,
    "classification": ClassificationEnergy,
}


@dataclass(frozen=True, kw_only=True)
class DiversityReport:
    """Hold what `diversity_report` measured. Print it for a readable summary.

    Args:
        layer: The name of the layer whose input was measured.
        examples: m, the number of examples.
        width: D, the number of features.
        tau: τ, the share of the examples that must reach ϑ.
        delta: δ, the probability of failure, both for `theta_lower` and for `bound`.
        theta: ϑ, as measured on these examples.
        theta_lower: A lower confidence bound on the population's ϑ.
        feature_norm: A, as it was given, or else the largest norm of the features.
        rademacher: The Rademacher complexity of these D features alone. It is a lower estimate of R_m(F),
            the complexity of the class that they come from.
        violations: The theorems' assumptions that the model or the data breaks.
        constants: The inputs to the theorems, with ϑ = `theta_lower`. This is None if the model's output is
            not a linear function of the features, or if ϑ is too large for the given A.
        lemma_share: The share of the examples on which the lemma's |G(x)| ≤ S holds. It is None if
            `constants` is.
        bound: The task's bound on the generalisation gap. It is None without a task or without `constants`.
        vacuous: Whether that bound is too loose to show that the model beats chance. It is None if
            `bound` is.
    """

    layer: str
    examples: int
    width: int
    tau: float
    delta: float
    theta: float
    theta_lower: float
    feature_norm: float
    rademacher: float
    violations: list[Violation]
    constants: Constants | None = None
    lemma_share: float | None = None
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
        if self.constants is not None:
            without_diversity = replace(self.constants, theta=0)
            lines.append(
                f"  Lemma: ‖w‖∞ = {self.constants.weight_bound:.4g} "
                f"gives S = {self.constants.output_bound:.4g} "
                f"({without_diversity.output_bound:.4g} at ϑ = 0); "
                f"|G| ≤ S on {self.lemma_share:.1%} of the examples"
            )
        if self.bound is not None:
            verdict = "vacuous" if self.vacuous else "not vacuous at this estimate"
            lines.append(
                f"  Bound on the gap at m = {self.examples:,}: {self.bound.value:.4g} or more, "
                f"with stated probability {self.bound.probability:.4g}; {verdict}"
            )
        if self.violations:
            lines.append("The theorems do not apply. They assume that")
            lines.extend(f"  {violation}" for violation in self.violations)
        else:
            lines.append("No assumption is violated on these examples.")
        return "\n".join(lines)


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
    """Measure the feature diversity of any model, and check whether the paper's theorems apply to it.

    The model runs in evaluation mode, and is left as it was. The features of all examples are held in memory.

    Args:
        model: The network, which plays the part of the inner model G.
        inputs: Held-out examples, with shape `(m, ...)`. If the model takes several arguments, pass a
            sequence with one such tensor for each.
        layer: The name of the submodule whose input is the features. By default it is the last linear layer.
        tau: τ, the share of the examples that must reach the diversity ϑ.
        delta: δ, the probability that the confidence bound on ϑ fails. The task's bound uses it too.
        feature_norm: A, a limit on the norm of the features, which the report then checks. By default it is
            the largest norm seen.
        task: The energy whose bound to add: "squared" for Theorem 1, "absolute" for Theorem 2, or
            "classification" for Theorem 3. It needs `targets`, and a model with one output.
        targets: The y of each example, with shape `(m,)` or `(m, 1)`. Labels are -1 and 1.
        target_bound: B, a limit on |y|, which the report then checks. By default it is the largest |y| seen.
        batch_size: The number of examples in each forward pass.

    Returns:
        The report, with ϑ, the lemma's limit S, the task's bound, and each assumption that is violated.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1, bias=False))
        >>> report = diversity_report(model, torch.randn(500, 4))
        >>> report.layer, report.width
        ('2', 32)
        >>> [violation.assumption for violation in report.violations]
        ['the features are non-negative']
    """
    require_levels(tau, delta)
    if task not in (None, *_ENERGY_OF_TASK):
        raise InputError(f"task must be one of {', '.join(_ENERGY_OF_TASK)}, not {task!r}")
    if (task is None) != (targets is None) or (task is None and target_bound is not None):
        raise InputError("give task and targets together, and target_bound only with them")
    if feature_norm is not None:
        require_positive(feature_norm=feature_norm)
    if target_bound is not None:
        require_positive(target_bound=target_bound)

    observation = observe(model, inputs, layer, batch_size)
    features = observation.features
    outputs = observation.outputs
    if feature_norm is None:
        feature_norm = float(features.norm(dim=1).max())
    measured_theta = float(theta(features, tau))
    theta_lower = float(theta_lower_bound(features, tau, delta))
    report = DiversityReport(
        layer=observation.layer,
        examples=len(features),
        width=features.shape[1],
        tau=tau,
        delta=delta,
        theta=measured_theta,
        theta_lower=theta_lower,
        feature_norm=feature_norm,
        rademacher=finite_rademacher(features, generator=stream(0, "signs")).value,
        violations=[
            *feature_violations(features, feature_norm, max(measured_theta, theta_lower)),
            *head_violations(observation.head, is_output=outputs is not None),
        ],
    )
    # The lemma's S = ‖w‖∞ √(D A² - ϑ²) needs a linear head, and ϑ² must not exceed D A².
    if outputs is not None and theta_lower <= ROUNDING_SLACK * math.sqrt(report.width) * feature_norm:
        report = _with_lemma(report, observation.head, outputs)
    if task is None or targets is None:
        return report
    return _with_bound(report, _ENERGY_OF_TASK[task], outputs, targets, target_bound)


def _with_lemma(report: DiversityReport, head: nn.Module, outputs: Tensor) -> DiversityReport:
    """Add the theorems' constants to the report, and the share of the outputs that obey the lemma."""
    constants = Constants(
        width=report.width,
        weight_bound=float(head.weight.detach().abs().max()),  # type: ignore[operator]
        feature_norm=report.feature_norm,
        theta=report.theta_lower,
        tau=report.tau,
        rademacher=report.rademacher,
    )
    obeys_lemma = outputs.abs().amax(1) <= ROUNDING_SLACK * constants.output_bound
    return replace(report, constants=constants, lemma_share=float(obeys_lemma.double().mean()))


def _with_bound(
    report: DiversityReport,
    energy: type[JointEnergy],
    outputs: Tensor | None,
    targets: Tensor,
    target_bound: float | None,
) -> DiversityReport:
    """Add the targets' violations to the report, and the energy's bound if the report has constants."""
    if not isinstance(targets, Tensor) or targets.numel() != report.examples or not targets.isfinite().all():
        raise InputError(
            f"targets must be a tensor of {report.examples} finite numbers, one for each example"
        )
    if outputs is not None and outputs.shape[1] != 1:
        raise InputError(f"a task needs a model with one output, not {outputs.shape[1]}")
    y = targets.detach().flatten().cpu().double()
    if target_bound is None:
        target_bound = float(y.abs().max())
    violations = [*report.violations, *target_violations(y, target_bound, energy.needs_labels)]
    if outputs is None or report.constants is None:
        return replace(report, violations=violations)
    bound = energy.bound([report.constants], report.examples, target_bound, report.delta)
    predictions = outputs[:, 0]
    mean_energy = float(energy.compare(predictions, y).mean())
    vacuous = bound.is_vacuous(mean_energy, energy.chance(predictions, y))
    return replace(report, violations=violations, bound=bound, vacuous=vacuous)


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """Hold a joint energy's measured generalisation gap and its bound, as `assess` returns them.

    Args:
        train_energy: The mean energy of the training pairs.
        test_energy: The mean energy of the test pairs.
        test_standard_error: The standard error of `test_energy`.
        chance_energy: The mean energy of test inputs that are paired with unrelated targets.
        reports: Each inner model's diversity on the test set.
        rademacher: A lower estimate of R_m(F) for each inner model.
        rademacher_upper: An upper bound on R_m(F) for each inner model.
        bound: The theorem's bound, from the lower estimate of R_m(F) and the lower confidence bound on ϑ.
        bound_upper: The same bound, but from the upper bound on R_m(F).
        bound_without_diversity: The same as `bound`, but with ϑ = 0.
        violations: The theorems' assumptions that the models or the data break.
    """

    train_energy: float
    test_energy: float
    test_standard_error: float
    chance_energy: float
    reports: list[DiversityReport]
    rademacher: list[Estimate]
    rademacher_upper: list[float]
    bound: Bound
    bound_upper: Bound
    bound_without_diversity: Bound
    violations: list[Violation]

    @property
    def gap(self) -> float:
        """Return the measured generalisation gap, which is the test energy minus the training energy."""
        return self.test_energy - self.train_energy

    @property
    def vacuous(self) -> bool:
        """Tell whether `bound` is too loose to show that the model does better than chance."""
        return self.bound.is_vacuous(self.train_energy, self.chance_energy)


@torch.no_grad()
def assess(
    energy: JointEnergy,
    train: Pairs,
    test: Pairs,
    target_bound: float,
    *,
    tau: float = 0.95,
    delta: float = 0.05,
    draws: int = 64,
    generator: torch.Generator | None = None,
) -> Assessment:
    """Measure a joint energy's generalisation gap, its theorem's bound, and the assumptions that it breaks.

    A and ‖w‖∞ are the limits with which the energy was built. R_m(F) is estimated on the training set, and
    ϑ on the test set.

    Args:
        energy: The trained energy.
        train: The training pairs: x with shape `(m, inputs)`, and y with shape `(m,)` or `(m, 1)`.
        test: Held-out pairs in the same form. There may be any number of them.
        target_bound: B, the largest |y| that the task can have.
        tau: τ, the share of the examples that must reach the diversity ϑ.
        delta: δ, the probability of failure, both for the bound and for the confidence bound on ϑ.
        draws: The number of random sign vectors in the estimate of R_m(F).
        generator: The source of randomness for that estimate. By default it is PyTorch's global generator.

    Returns:
        The measurements and the bounds.

    Example:
        >>> from ebmlab.bounds import SquaredEnergy, SyntheticTask
        >>> data = SyntheticTask("regression", samples=100, test_samples=1000).load()
        >>> result = assess(SquaredEnergy(inputs=8), data.train, data.test, target_bound=1.0, draws=8)
        >>> result.gap < result.bound.value, result.vacuous, result.violations
        (True, True, [])
    """
    reports = []
    estimates = []
    upper_bounds = []
    constants = []
    train_inputs = energy.inner_inputs(*train)
    test_inputs = energy.inner_inputs(*test)
    for model, train_input, test_input in zip(energy.inner, train_inputs, test_inputs, strict=True):
        report = diversity_report(model, test_input, tau=tau, delta=delta, feature_norm=model.feature_norm)
        estimate = rademacher(model.units, train_input, draws, generator=generator)
        upper_bound = model.units.rademacher_upper_bound(train_input)
        # The mean of a few draws can stray outside the range in which the true value must lie.
        estimate = replace(estimate, value=min(max(estimate.value, 0.0), upper_bound))
        reports.append(report)
        estimates.append(estimate)
        upper_bounds.append(upper_bound)
        constants.append(
            Constants(
                width=report.width,
                # If the model was not projected after each step, its weights may exceed the limits.
                weight_bound=max(model.weight_bound, float(model.head.weight.abs().max())),
                feature_norm=model.feature_norm,
                theta=report.theta_lower if report.constants is not None else 0.0,
                tau=tau,
                rademacher=estimate.value,
            )
        )
    with_upper_complexity = [
        replace(inner, rademacher=upper) for inner, upper in zip(constants, upper_bounds, strict=True)
    ]
    without_diversity = [replace(inner, theta=0.0) for inner in constants]

    violations = [violation for report in reports for violation in report.violations]
    all_targets = torch.cat([train[1].flatten(), test[1].flatten()])
    violations.extend(target_violations(all_targets, target_bound, energy.needs_labels))

    samples = len(train[0])
    test_energies = energy(*test).cpu().double()
    return Assessment(
        train_energy=float(energy(*train).cpu().double().mean()),
        test_energy=float(test_energies.mean()),
        test_standard_error=float(test_energies.std()) / len(test_energies) ** 0.5,
        chance_energy=energy.chance(*energy.sides(*test)),
        reports=reports,
        rademacher=estimates,
        rademacher_upper=upper_bounds,
        bound=energy.bound(constants, samples, target_bound, delta),
        bound_upper=energy.bound(with_upper_complexity, samples, target_bound, delta),
        bound_without_diversity=energy.bound(without_diversity, samples, target_bound, delta),
        violations=violations,
    )
