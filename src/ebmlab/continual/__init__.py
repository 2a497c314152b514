"""Class-incremental learning with label energies (Li et al., 2020), its baselines, and a closed form."""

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

__all__ = [
    "AccuracyMatrix",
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
