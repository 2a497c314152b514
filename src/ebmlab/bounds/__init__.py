"""Compute the generalisation bounds of Laakom et al., and measure the models that they apply to.

The theorems are about an inner model G(x) = Σᵢ wᵢ φᵢ(x), which is a linear head on D features. They bound
the generalisation gap: the expected energy of a pair (x, y), minus its mean on the training set.

    D       the number of features (`width`)
    ‖w‖∞    the largest absolute weight of the head (`weight_bound`)
    A       the largest norm of the features φ(x) (`feature_norm`)
    ϑ, τ    the diversity that a share τ of the examples reach (`theta`, `tau`)
    S       the largest |G(x)| that these allow (`output_bound`)
    R_m(F)  the Rademacher complexity of the class F that each feature comes from (`rademacher`)
    m       the number of training examples (`samples`)
    B       the largest |y| (`target_bound`)
    δ       the probability that the training set is one on which the bound fails (`delta`)

Start with `diversity_report`, which measures these on any model. docs/bounds.md has the theorems.
"""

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
