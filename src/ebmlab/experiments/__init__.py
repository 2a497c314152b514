"""Experiments assemble library parts. They hold no mathematics, write no records and know no wandb."""

from ebmlab.experiments.continual import Continual, TrunkPretraining
from ebmlab.experiments.generation import Generation
from ebmlab.experiments.structured import Imitation, Multilabel

__all__ = ["Continual", "Generation", "Imitation", "Multilabel", "TrunkPretraining"]
