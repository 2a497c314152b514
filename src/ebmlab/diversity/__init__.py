"""Feature diversity (Laakom et al.): its measure, its regularisers, and how they join any loss."""

from ebmlab.diversity.bounded import Decorrelation, RepellingTerm, ScaleFreeSpread, VarianceCovariance
from ebmlab.diversity.features import capture_features
from ebmlab.diversity.objective import regularise
from ebmlab.diversity.spread import SpreadRegulariser, pairwise_spread, theta

__all__ = [
    "Decorrelation",
    "RepellingTerm",
    "ScaleFreeSpread",
    "SpreadRegulariser",
    "VarianceCovariance",
    "capture_features",
    "pairwise_spread",
    "regularise",
    "theta",
]
