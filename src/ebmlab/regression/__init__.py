"""Energy-based regression: a network for E(x, y) that is normalised exactly over y, and a baseline."""

from ebmlab.regression.boosting import NgboostBaseline
from ebmlab.regression.distribution import TiltedMixture
from ebmlab.regression.energy import RegressionEnergy

__all__ = ["NgboostBaseline", "RegressionEnergy", "TiltedMixture"]
