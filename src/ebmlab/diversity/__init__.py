"""Feature diversity (Laakom et al.): its measure, its regulariser, and how it joins any loss."""

from ebmlab.diversity.features import capture_features
from ebmlab.diversity.objective import regularise
from ebmlab.diversity.spread import SpreadRegulariser, pairwise_spread, theta

__all__ = ["SpreadRegulariser", "capture_features", "pairwise_spread", "regularise", "theta"]
