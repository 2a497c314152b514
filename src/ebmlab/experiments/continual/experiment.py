"""The settings of the continual experiment, and how its parts fit together."""

import statistics
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import nn

from ebmlab.continual import (
    AccuracyMatrix,
    BoundaryAgnostic,
    BoundaryAware,
    ContinualLearner,
    OneNegative,
    QuadraticEnergy,
    TaskSplit,
)
from ebmlab.continual.inputs import TaskInputs
from ebmlab.continual.trunks import PretrainedTrunkEnergy
from ebmlab.errors import InputError, require_positive
from ebmlab.experiments.continual.closed_form import ClosedFormLearner
from ebmlab.experiments.continual.learner import StreamLearner
from ebmlab.experiments.contract import Checked, Driver, Experiment, Scores, Setup, State
from ebmlab.randomness import seeded
from ebmlab.records import Metric


@dataclass(frozen=True, kw_only=True)
class Continual(Experiment):
    """The defaults are the CIFAR-10 protocol. configs/experiment/continual.yaml explains each setting."""

    revision: ClassVar = 1
    parts: ClassVar = {
        "data": ("labelled images",),
        "energy": ("label energy", "closed-form label energy"),
        "loss": ("continual method",),
        "regulariser": ("regulariser",),
    }

    tasks: int = 5
    class_order: Literal["natural", "shuffled"] | tuple[int, ...] = "natural"
    boundaries: Literal["aware", "agnostic"] = "aware"
    aware_steps: int = 2000
    agnostic_steps: int = 3900
    batch_size: int = 128
    learning_rate: float = 1e-4
    augment: bool = True
    split: Literal["test", "validation"] = "test"
    pretraining: tuple[str, ...] = ()
    feature_layer: str | None = None
    log_every: int = 50

    def __post_init__(self) -> None:
        require_positive(learning_rate=self.learning_rate, log_every=self.log_every)

    def metrics(self, setup: Setup) -> dict[str, Metric]:
        accuracy = Metric(unit="%", better="higher")
        metrics = {"accuracy": accuracy, "average_accuracy": accuracy}
        metrics["forgetting"] = Metric(unit="points", better="lower")
        if not isinstance(self._shape_of_energy(setup), QuadraticEnergy):
            metrics |= {"diversity": Metric(), "gradient_ratio": Metric()}
        return metrics

    def needs(self, setup: Setup) -> dict[str, list[str]]:
        if not isinstance(energy := self._shape_of_energy(setup), PretrainedTrunkEnergy):
            if self.pretraining:
                raise InputError(
                    "this energy has no pretrained trunk, so experiment.pretraining would be ignored"
                )
            return {}
        channels = next(layer.out_channels for layer in energy.modules() if isinstance(layer, nn.Conv2d))
        return {
            "pretraining": ["experiment=pretraining", f"experiment.channels={channels}", *self.pretraining]
        }

    def check(self, setup: Setup) -> Checked:
        split, energy = self._split(setup), self._energy(setup)
        if isinstance(energy, QuadraticEnergy):
            if setup.beta or self.boundaries != "aware" or not isinstance(setup.build("loss"), OneNegative):
                ignored = "your loss, beta or boundaries would be ignored"
                raise InputError(f"the quadratic energy sees each image once, in closed form: {ignored}")
            TaskInputs(split, energy).check_memory(tasks_held=0)
        else:
            self._learner(setup, split, energy).try_energy()
        return Checked()

    def fit(self, setup: Setup, driver: Driver) -> State:
        split, energy = self._split(setup), self._energy(setup).to(setup.device)
        model: State = {"class_order": split.class_order, "metrics": {}, "notes": []}
        if isinstance(energy, PretrainedTrunkEnergy):
            pretraining = setup.needed["pretraining"]
            energy.load_trunk(pretraining["classifier"])
            model["notes"].append(
                f"{setup.data.name}: the frozen trunk was pretrained on {pretraining['recipe']}."
            )
        if isinstance(energy, QuadraticEnergy):
            closed_form = ClosedFormLearner(energy, split, setup.seed)
            driver.train(closed_form)
            matrix = closed_form.matrix()
        else:
            learner = StreamLearner(self._learner(setup, split, energy), self.learning_rate, self.log_every)
            driver.train(learner)
            matrix = learner.continual.finish()
            model["metrics"] = {
                n: statistics.median(learner.reported(n)) for n in ("diversity", "gradient_ratio")
            }
        # The covariance is hundreds of megabytes, and predicting needs only its solution.
        weights = {
            name: value for name, value in energy.state_dict().items() if name != "discriminant.scatter"
        }
        return model | {"energy": weights, "accuracy_matrix": matrix.rows}

    def evaluate(self, setup: Setup, model: State) -> Scores:
        """The matrix was filled as the stream went by, since earlier models are not kept."""
        matrix = AccuracyMatrix(model["accuracy_matrix"])
        metrics = {
            "accuracy": matrix.final,
            "average_accuracy": matrix.average,
            "forgetting": matrix.forgetting,
        }
        return Scores(
            metrics | model["metrics"],
            notes=model["notes"],
            caveats=["validation images"] if self.split == "validation" else [],
            details={name: model[name] for name in ("class_order", "accuracy_matrix")},
        )

    def _split(self, setup: Setup) -> TaskSplit:
        data = setup.data.for_validation() if self.split == "validation" else setup.data
        return TaskSplit(data, self.tasks, self.class_order, setup.seed)

    def _energy(self, setup: Setup) -> nn.Module:
        with seeded(setup.seed, "initialisation"):
            return setup.build("energy", image_shape=setup.data.image_shape, classes=setup.data.classes)

    def _shape_of_energy(self, setup: Setup) -> nn.Module:
        """The energy with no memory behind its weights, for asking what kind it is."""
        with torch.device("meta"):
            return self._energy(setup)

    def _learner(self, setup: Setup, split: TaskSplit, energy: nn.Module) -> ContinualLearner:
        stream = (
            BoundaryAware(self.aware_steps, self.batch_size)
            if self.boundaries == "aware"
            else BoundaryAgnostic(self.agnostic_steps, self.batch_size)
        )
        return ContinualLearner(
            energy,
            setup.build("loss"),
            split,
            stream,
            setup.seed,
            augment=self.augment,
            beta=setup.beta,
            regulariser=setup.build("regulariser", dataset_size=len(split.data.y_train) // split.tasks),
            feature_layer=self.feature_layer,
        )
