"""Class-incremental learning with label energies (Li et al., 2020), its baselines, and a closed form."""

from ebmlab.continual.evaluation import AccuracyMatrix
from ebmlab.continual.ewc import OnlineEwc
from ebmlab.continual.gated import GatedConvEnergy, GatedMlpEnergy
from ebmlab.continual.learner import ContinualLearner
from ebmlab.continual.masked import MaskedEnergy
from ebmlab.continual.methods import FineTuning, JointTraining, LabelsTrick, OneNegative
from ebmlab.continual.patch_energies import GatedPatchEnergy, QuadraticEnergy
from ebmlab.continual.pretraining import Pretraining
from ebmlab.continual.replay import ExperienceReplay
from ebmlab.continual.softmax import ConvClassifier, MlpClassifier, PretrainedClassifier
from ebmlab.continual.streams import BoundaryAgnostic, BoundaryAware
from ebmlab.continual.tasks import TaskSplit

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
