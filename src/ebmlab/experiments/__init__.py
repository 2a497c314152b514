"""The experiments are LightningModules made of library parts. They write no records and never use wandb."""

from ebmlab.experiments.base import Experiment
from ebmlab.experiments.bounds import Bounds
from ebmlab.experiments.classes import ClassGeneration
from ebmlab.experiments.continual import Continual
from ebmlab.experiments.images import Generation
from ebmlab.experiments.imitation import Imitation
from ebmlab.experiments.multilabel import Multilabel
from ebmlab.experiments.plane import PlaneDensity
from ebmlab.experiments.pretraining import TrunkPretraining
from ebmlab.experiments.regression import Regression
from ebmlab.experiments.tabular import Tabular

__all__ = [
    "Bounds",
    "ClassGeneration",
    "Continual",
    "Experiment",
    "Generation",
    "Imitation",
    "Multilabel",
    "PlaneDensity",
    "Regression",
    "Tabular",
    "TrunkPretraining",
]
