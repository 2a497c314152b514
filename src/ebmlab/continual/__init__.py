"""Class-incremental learning with label energies (Li et al., 2020), its baselines, and a closed form."""

from ebmlab.continual.backbones import Backbone
from ebmlab.continual.energies import (
    ConvClassifier,
    GatedConvEnergy,
    GatedMlpEnergy,
    MaskedEnergy,
    MlpClassifier,
    PretrainedClassifier,
)
from ebmlab.continual.inputs import AccuracyMatrix
from ebmlab.continual.learner import ContinualLearner
from ebmlab.continual.methods import (
    ExperienceReplay,
    FineTuning,
    JointTraining,
    LabelsTrick,
    OneNegative,
    OnlineEwc,
)
from ebmlab.continual.patches import GatedPatchEnergy, QuadraticEnergy
from ebmlab.continual.pretraining import Pretraining
from ebmlab.continual.tasks import BoundaryAgnostic, BoundaryAware, TaskSplit
from ebmlab.continual.trunks import BackboneEnergy

__all__ = [
    "AccuracyMatrix",
    "Backbone",
    "BackboneEnergy",
    "BoundaryAgnostic",
    "BoundaryAware",
    "ContinualLearner",
    "ConvClassifier",
    "ExperienceReplay",
    "FineTuning",
    "GatedConvEnergy",
    "GatedMlpEnergy",
    "GatedPatchEnergy",
    "JointTraining",
    "LabelsTrick",
    "MaskedEnergy",
    "MlpClassifier",
    "OneNegative",
    "OnlineEwc",
    "PretrainedClassifier",
    "Pretraining",
    "QuadraticEnergy",
    "TaskSplit",
]
