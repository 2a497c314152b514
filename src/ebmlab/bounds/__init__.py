"""The generalisation bounds of Laakom et al., what they need measured, and models that they apply to."""

from ebmlab.bounds.assessment import Assessment, DiversityReport, assess, diversity_report
from ebmlab.bounds.complexity import Estimate, FunctionClass, Units, finite_rademacher, rademacher
from ebmlab.bounds.energies import (
    AbsoluteEnergy,
    ClassificationEnergy,
    ImplicitEnergy,
    JointEnergy,
    SquaredEnergy,
    minimise_among,
    minimise_between,
)
from ebmlab.bounds.tasks import SyntheticTask
from ebmlab.bounds.theorems import (
    Bound,
    Constants,
    Violation,
    absolute_regression_bound,
    classification_bound,
    implicit_regression_bound,
    output_bound,
    squared_regression_bound,
    theta_lower_bound,
)

__all__ = [
    "AbsoluteEnergy",
    "Assessment",
    "Bound",
    "ClassificationEnergy",
    "Constants",
    "DiversityReport",
    "Estimate",
    "FunctionClass",
    "ImplicitEnergy",
    "JointEnergy",
    "SquaredEnergy",
    "SyntheticTask",
    "Units",
    "Violation",
    "absolute_regression_bound",
    "assess",
    "classification_bound",
    "diversity_report",
    "finite_rademacher",
    "implicit_regression_bound",
    "minimise_among",
    "minimise_between",
    "output_bound",
    "rademacher",
    "squared_regression_bound",
    "theta_lower_bound",
]
