"""Class-incremental learning: Laakom et al.'s Table 2, on Li et al.'s protocol."""

from ebmlab.experiments.continual.experiment import Continual
from ebmlab.experiments.continual.pretraining import TrunkPretraining

__all__ = ["Continual", "TrunkPretraining"]
