"""Experiments assemble library parts. They hold no mathematics, write no records and know no wandb."""

from ebmlab.experiments.bounds import Bounds
from ebmlab.experiments.continual import Continual, TrunkPretraining
from ebmlab.experiments.generation import Generation
from ebmlab.experiments.plane import PlaneDensity
from ebmlab.experiments.structured import Imitation, Multilabel

__all__ = ["Bounds", "Continual", "Generation", "Imitation", "Multilabel", "PlaneDensity", "TrunkPretraining"]
