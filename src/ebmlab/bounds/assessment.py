"""A model's measured diversity and generalisation gap, beside the theorems' bounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from ebmlab.bounds.complexity import Estimate, finite_rademacher, rademacher
from ebmlab.bounds.energies import AbsoluteEnergy, ClassificationEnergy, JointEnergy, SquaredEnergy
from ebmlab.bounds.tasks import Pairs
from ebmlab.bounds.theorems import (
    ROUNDING,
    Bound,
    Constants,
    Violation,
    feature_violations,
    head_violations,
    require_levels,
    target_violations,
    theta_lower_bound,
)
from ebmlab.diversity import capture_features, theta
from ebmlab.errors import InputError, require_positive
from ebmlab.randomness import stream

_TASKS: dict[str, type[JointEnergy]] = {
    "squared": SquaredEnergy,
    "absolute": AbsoluteEnergy,
    "classification": ClassificationEnergy,
}


@dataclass(frozen=True)
class Observation:
    """Its tensors are float64, on the CPU."""

    layer: str
    head: nn.Module
    features: Tensor  # (examples, D)
    outputs: Tensor | None  # (examples, K), if the model gives just the linear head's output, up to sign


def observe(
    model: nn.Module, inputs: Tensor | Sequence[Tensor], layer: str | None, batch_size: int
) -> Observation:
    require_positive(batch_size=batch_size)
    arguments = list(inputs) if isinstance(inputs, Sequence) else [inputs]
    if not all(isinstance(argument, Tensor) and argument.ndim for argument in arguments):
        raise InputError("inputs must be a tensor of examples, or one such tensor for each of the arguments")
    if len(counts := {len(argument) for argument in arguments}) != 1 or 0 in counts:
        raise InputError(f"inputs must have one number of examples, at least 1, not {sorted(counts)}")
    layers = dict(model.named_modules())
    if layer is None:
        layer = next((name for name in reversed(layers) if isinstance(layers[name], nn.Linear)), None)
    device = next(model.parameters(), arguments[0]).device
    modes = {module: module.training for module in layers.values()}
    features, outputs = [], []
    try:
        model.eval()
        with torch.no_grad(), capture_features(model, layer) as captured:
            for batch in zip(*(argument.split(batch_size) for argument in arguments), strict=True):
                output = model(*(argument.to(device) for argument in batch))
                if not captured or len(captured[-1]) != len(batch[0]):
                    raise InputError(f"the model does not call {layer!r} with a row for each example")
                features.append(captured[-1].reshape(len(batch[0]), -1).cpu().double())
                outputs.append(_linear_output(layers[str(layer)], captured[-1], output))
                captured.clear()
    finally:
        model.train(modes[model])  # some layers, such as LoRA's, do work when their mode changes
        for module, mode in modes.items():
            module.training = mode
    if not all(part.isfinite().all() for part in features):
        raise InputError(f"the features that enter {layer!r} are not all finite")
    linear = [output for output in outputs if output is not None]
    joined = torch.cat(linear) if len(linear) == len(outputs) else None
    return Observation(str(layer), layers[str(layer)], torch.cat(features), joined)


def _linear_output(head: nn.Module, features: Tensor, output: object) -> Tensor | None:
    if not (isinstance(head, nn.Linear) and isinstance(output, Tensor) and features.ndim == 2):
        return None
    own, given = head(features).cpu().double(), output.cpu().double()
    if given.numel() != own.numel():
        return None
    given = given.reshape(own.shape)
    return given if torch.allclose(given, own) or torch.allclose(given, -own) else None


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


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """What `assess` measured. Each list but `violations` has an entry for each inner model."""

    train_energy: float
    test_energy: float
    test_standard_error: float
    chance_energy: float
    reports: list[DiversityReport]
    rademacher: list[Estimate]
    rademacher_upper: list[float]
    bound: Bound  # from the lower estimate of R_m(F), and ϑ's lower confidence bound
    bound_upper: Bound  # from the upper bound on R_m(F)
    bound_without_diversity: Bound  # at ϑ = 0
    violations: list[Violation]

    @property
    def gap(self) -> float:
        return self.test_energy - self.train_energy

    @property
    def vacuous(self) -> bool:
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
    """Measure a joint energy's generalisation gap, its bound and the assumptions that it breaks.

    A and ‖w‖∞ are the limits of the model's class. R_m(F) comes from `train`, and ϑ from `test`.
    """
    reports, estimates, uppers, constants = [], [], [], []
    inputs = zip(energy.inner, energy.inner_inputs(*train), energy.inner_inputs(*test), strict=True)
    for model, seen, held_out in inputs:
        reports.append(
            diversity_report(model, held_out, tau=tau, delta=delta, feature_norm=model.feature_norm)
        )
        found = rademacher(model.units, seen, draws, generator=generator)
        uppers.append(model.units.rademacher_upper_bound(seen))
        # The mean of a few draws can stray outside what is possible.
        estimates.append(replace(found, value=min(max(found.value, 0.0), uppers[-1])))
        constants.append(
            Constants(
                width=reports[-1].width,
                weight_bound=max(model.weight_bound, float(model.head.weight.abs().max())),
                feature_norm=model.feature_norm,
                theta=reports[-1].theta_lower if reports[-1].constants else 0.0,
                tau=tau,
                rademacher=estimates[-1].value,
            )
        )

    def bound(inner: list[Constants]) -> Bound:
        return energy.bound(inner, len(train[0]), target_bound, delta)

    violations = [violation for report in reports for violation in report.violations]
    violations += target_violations(
        torch.cat([train[1].flatten(), test[1].flatten()]), target_bound, energy.needs_labels
    )
    energies = energy(*test).cpu().double()
    return Assessment(
        train_energy=float(energy(*train).cpu().double().mean()),
        test_energy=float(energies.mean()),
        test_standard_error=float(energies.std()) / len(energies) ** 0.5,
        chance_energy=energy.chance(*energy.sides(*test)),
        reports=reports,
        rademacher=estimates,
        rademacher_upper=uppers,
        bound=bound(constants),
        bound_upper=bound([replace(c, rademacher=r) for c, r in zip(constants, uppers, strict=True)]),
        bound_without_diversity=bound([replace(c, theta=0.0) for c in constants]),
        violations=violations,
    )
