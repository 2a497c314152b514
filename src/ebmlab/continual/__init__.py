"""Learn classes incrementally with the label energies of Li et al. (2020), or with a baseline method.

A run combines four things:

- A label energy, such as `GatedConvEnergy`, scores pairs of an image and a label.
- A `TaskSplit` divides the classes of a data set into a sequence of tasks.
- A stream, `BoundaryAware` or `BoundaryAgnostic`, chooses the images of each step.
- A method, such as `OneNegative`, defines the loss and what is kept from earlier tasks.

`ContinualLearner` joins them, and reports an `AccuracyMatrix`. `QuadraticEnergy` needs only the split,
because it is fitted in closed form.
"""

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
