"""What the experiments that fit a density exp(-E) share."""

from ebmlab.experiments.density.experiment import DENSITY_PARTS, DensityExperiment
from ebmlab.experiments.density.learner import DensityLearner

__all__ = ["DENSITY_PARTS", "DensityExperiment", "DensityLearner"]
