"""Score a joint energy by its error, and by its generalisation gap beside the bound of its theorem."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import ClassVar, Literal

from ebmlab.bounds import Assessment, assess
from ebmlab.bounds.tasks import TaskData
from ebmlab.bounds.theorems import require_levels
from ebmlab.errors import InputError, require_positive
from ebmlab.experiments.bounds import Bounds
from ebmlab.randomness import stream
from ebmlab.scoring import PREDICTOR_ARGUMENTS, Examples, Scores, Scoring
from ebmlab.store.records import Metric

MAX_DRAWS = 10_000
_DIAGNOSTICS = (
    "trivial_error",
    "train_energy",
    "test_energy",
    "chance_energy",
    "gap",
    "gap_standard_error",
    "bound",
    "bound_upper",
    "bound_without_diversity",
    "probability",
    "vacuous",
    "violations",
    "diversity",
    "diversity_lower",
    "rademacher",
    "rademacher_upper",
    "gradient_ratio",
)
METRICS = {"error": Metric(better="lower")} | dict.fromkeys(_DIAGNOSTICS, Metric())


@dataclass(frozen=True)
class BoundsScoring(Scoring[Bounds, TaskData]):
    """Measure the gap and compute its bound. configs/module/bounds.yaml explains each setting."""

    model_class: ClassVar = "ebmlab.inference.joint.JointModel"
    metric_arguments: ClassVar = PREDICTOR_ARGUMENTS

    tau: float = 0.95
    delta: float = 0.05
    draws: int = 256
    predictions: int = 20_000
    split: Literal["test", "validation"] = "test"

    def __post_init__(self) -> None:
        require_levels(self.tau, self.delta)
        require_positive(predictions=self.predictions)
        if not 2 <= self.draws <= MAX_DRAWS:
            raise InputError(f"draws must be from 2 to {MAX_DRAWS:,}, not {self.draws}")

    def metrics(self, module: Bounds, data: TaskData) -> dict[str, Metric]:
        return dict(METRICS)

    def check(self, module: Bounds, data: TaskData) -> str:
        if getattr(data, self.split, None) is None:
            raise InputError(f"the {data.name} has no {self.split} examples")
        return ""

    def examples(self, module: Bounds, data: TaskData, split: str) -> Examples:
        x, y = (values[: self.predictions] for values in getattr(data, split))
        return Examples(data.train[0], x, y)

    def score(self, module: Bounds, data: TaskData, cache_dir: Path) -> Scores:
        energy = module.energy
        held_out = getattr(data, self.split)
        train, test = ((x.to(module.device), y.to(module.device)) for x, y in (data.train, held_out))
        signs = stream(module.seed, "signs")
        assessment = assess(
            energy,
            train,
            test,
            data.target_bound,
            tau=self.tau,
            delta=self.delta,
            draws=self.draws,
            generator=signs,
        )
        x, y = (values[: self.predictions] for values in test)
        metrics = {
            "error": data.error(data.predict(energy, x), y),
            "trivial_error": data.error(data.best_constant(), y),
            "train_energy": assessment.train_energy,
            "test_energy": assessment.test_energy,
            "chance_energy": assessment.chance_energy,
            "gap": assessment.gap,
            "gap_standard_error": assessment.test_standard_error,
            "bound": assessment.bound.value,
            "bound_upper": assessment.bound_upper.value,
            "bound_without_diversity": assessment.bound_without_diversity.value,
            "probability": assessment.bound.probability,
            "vacuous": float(assessment.vacuous),
            "violations": len(assessment.violations),
            "diversity": fmean(report.theta for report in assessment.reports),
            "diversity_lower": fmean(report.theta_lower for report in assessment.reports),
            "rademacher": fmean(estimate.value for estimate in assessment.rademacher),
            "rademacher_upper": fmean(assessment.rademacher_upper),
            "gradient_ratio": module.trained["gradient_ratio"],
        }
        details = {
            "violations": [str(violation) for violation in assessment.violations],
            "diversity": [report.theta for report in assessment.reports],
            "rademacher": [[estimate.value, estimate.standard_error] for estimate in assessment.rademacher],
        }
        notes = _notes(assessment, energy.theorem)
        if metrics["error"] >= metrics["trivial_error"]:
            notes.append(f"In at least one run on the {data.name}, the model is no better than a constant.")
        caveats = ["validation examples"] if self.split == "validation" else []
        return Scores(metrics, notes, caveats, details=details)


def _notes(assessment: Assessment, theorem: int) -> list[str]:
    """Write the notes without any run's own figures, so that a study shows each of them only once."""
    notes = ["The Rademacher complexity is found by optimisation, so it and the bound are lower estimates."]
    if assessment.vacuous:
        notes.append(
            "The bound is vacuous in at least one run: the training energy plus the bound is no less "
            "than the energy of an x with an unrelated y."
        )
    if assessment.gap > assessment.bound.value:
        notes.append(f"In at least one run the measured gap exceeds the bound of Theorem {theorem}.")
    violated = dict.fromkeys(violation.assumption for violation in assessment.violations)
    return notes + [f"Violated in at least one run, whose bound does not apply: {text}." for text in violated]
