"""A trained joint energy's measured gap, beside its theorem's bound."""

from dataclasses import dataclass, replace

import torch

from ebmlab.bounds.assumptions import Violation, target_violations
from ebmlab.bounds.complexity import Estimate, rademacher
from ebmlab.bounds.energies import JointEnergy
from ebmlab.bounds.report import DiversityReport, diversity_report
from ebmlab.bounds.tasks import Pairs
from ebmlab.bounds.theorems import Bound, Constants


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
    violations += target_violations(torch.cat([train[1], test[1]]), target_bound, energy.needs_labels)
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
