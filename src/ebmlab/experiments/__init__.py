"""The experiments: LightningModules that assemble library parts. They write no records and know no wandb."""

from ebmlab.experiments.base import Experiment
from ebmlab.experiments.bounds import Bounds
from ebmlab.experiments.continual import Continual, TrunkPretraining
from ebmlab.experiments.density import PlaneDensity
from ebmlab.experiments.images import Generation
from ebmlab.experiments.structured import Imitation, Multilabel

__all__ = [
    "Bounds",
    "Continual",
    "Experiment",
    "Generation",
    "Imitation",
    "Multilabel",
    "PlaneDensity",
    "TrunkPretraining",
]
