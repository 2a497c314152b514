"""Class-incremental learning on Li et al.'s protocol (Laakom et al.'s Table 2), and its pretraining."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from ebmlab.continual.inputs import AccuracyMatrix
from ebmlab.continual.learner import ContinualLearner
from ebmlab.continual.methods import OneNegative
from ebmlab.continual.patches import QuadraticEnergy, SinglePass
from ebmlab.continual.pretraining import PretrainingBatches, TrunkClassifier
from ebmlab.continual.replayed import ReplayedLoss
from ebmlab.continual.tasks import BoundaryAgnostic, BoundaryAware, TaskSplit
from ebmlab.continual.trunks import PretrainedTrunkEnergy
from ebmlab.data.images import LabelledImages
from ebmlab.errors import InputError, require_positive
from ebmlab.experiments.base import Experiment, logged
from ebmlab.randomness import seeded
from ebmlab.records import Row
from ebmlab.training.checkpoints import State
from ebmlab.training.steps import Data

# Hundreds of megabytes, and predicting needs only its solution.
NOT_KEPT = "discriminant.scatter"


@dataclass(eq=False, repr=False, kw_only=True)
class Continual(Experiment[LabelledImages]):
    """The defaults are the CIFAR-10 protocol. configs/module/continual.yaml explains each setting.

    A closed-form energy has no optimiser: each of its steps takes in one batch of the stream.
    """

    kinds: ClassVar = {
        "data": ("labelled images",),
        "energy": ("label energy", "closed-form label energy"),
        "loss": ("continual method",),
        "regulariser": ("regulariser",),
    }
    scoring: ClassVar = "ebmlab.scoring.continual.ContinualScoring"
    may_stop_early: ClassVar = False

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

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(learning_rate=self.learning_rate)
        self.energy: nn.Module = self.build_energy(**self.sizes)
        self.closed_form = isinstance(self.energy, QuadraticEnergy)
        self.automatic_optimization = not self.closed_form
        self.notes: list[str] = []
        if self.pretraining and not self.needs():
            raise InputError(
                "this energy has no pretrained trunk, so experiment.pretraining would be ignored"
            )

    @classmethod
    def sizes_of(cls, dataset: LabelledImages) -> dict[str, Any]:
        return {"image_shape": dataset.image_shape, "classes": dataset.classes}

    def datamodule(self, dataset: LabelledImages, needed: Mapping[str, State]) -> Data:
        """A batch is only its number: making it changes the learner, which must follow any checkpoint."""
        if (trunk := needed.get("pretraining")) and isinstance(self.energy, PretrainedTrunkEnergy):
            self.energy.load_trunk(trunk["classifier"])
            self.notes = [f"{dataset.name}: the frozen trunk was pretrained on {trunk['recipe']}."]
        images = dataset.for_validation() if self.split == "validation" else dataset
        self.task_split = split = TaskSplit(images, self.tasks, self.class_order, self.seed)
        method = self.build("loss")
        if isinstance(self.energy, QuadraticEnergy):
            if self.beta or self.boundaries != "aware" or not isinstance(method, OneNegative):
                ignored = "your loss, beta or boundaries would be ignored"
                raise InputError(f"the quadratic energy sees each image once, in closed form: {ignored}")
            self.single_pass = SinglePass(self.energy, split, self.seed)
            self.steps, self.task_ends = self.single_pass.steps, []
            return Data(self.steps, lambda step: step)
        stream = (
            BoundaryAware(self.aware_steps, self.batch_size)
            if self.boundaries == "aware"
            else BoundaryAgnostic(self.agnostic_steps, self.batch_size)
        )
        self.continual = ContinualLearner(
            self.energy,
            method,
            split,
            stream,
            self.seed,
            augment=self.augment,
            beta=self.beta,  # it returns loss + β * regulariser(features)
            regulariser=self.build("regulariser", dataset_size=len(images.y_train) // split.tasks),
            feature_layer=self.feature_layer,
        )
        self.loss = ReplayedLoss(self.continual)  # its `loss`, as a CUDA graph where it can be
        self.steps, self.task_ends = self.continual.steps, self.continual.task_ends
        return Data(self.steps, lambda step: step, ["the tasks seen so far"])

    def training_step(self, _: int, step: int) -> Tensor | None:
        if self.closed_form:
            if accuracies := self.single_pass.take(step):
                self.log_dict({"step": float(len(accuracies) - 1), **_task_row(accuracies)})
            return None
        loss, diagnosis = self.loss(step, self.logs_at(step))
        if diagnosis:
            self.log_dict({"loss": loss, **diagnosis})
        return loss

    def validation_steps(self) -> list[int]:
        return self.task_ends

    def validation_step(self, _: object) -> None:
        """Close the task that has just ended, with the accuracy on every task so far."""
        if (done := self.trainer.fit_loop.batch_idx + 1) in self.task_ends:
            self.log_dict(_task_row(self.continual.close_task(self.task_ends.index(done))), batch_size=1)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        if self.closed_form:
            return None
        return self.optimise(self.continual.trained_parameters(), lr=self.learning_rate)

    def needs(self) -> dict[str, list[str]]:
        if not isinstance(self.energy, PretrainedTrunkEnergy):
            return {}
        channels = next(layer.out_channels for layer in self.energy.modules() if isinstance(layer, nn.Conv2d))
        trunk = ["experiment=pretraining", f"experiment.channels={channels}"]
        return {"pretraining": [*trunk, *self.pretraining]}

    def refusals(self) -> dict[str, str]:
        keys = ("optimizer", "scheduler", "trainer.precision", "trainer.gradient_clip_val")
        return (
            dict.fromkeys(keys, "the quadratic energy is solved in closed form") if self.closed_form else {}
        )

    def check(self, data: Data) -> str:
        if not self.closed_form:
            self.to(self.device).continual.try_energy()
        return "torch"

    def model(self, curves: Sequence[Row]) -> State:
        if self.closed_form:
            ends = (row for row in curves if "tasks_seen" in row)
            matrix = [[row[f"accuracy_task_{k + 1}"] for k in range(int(row["tasks_seen"]))] for row in ends]
            metrics = {}
        else:
            matrix = self.continual.finish().rows
            metrics = {
                name: statistics.median(logged(curves, name)) for name in ("diversity", "gradient_ratio")
            }
        return {
            "class_order": self.task_split.class_order,
            "metrics": metrics,
            "notes": self.notes,
            "energy": {name: value for name, value in self.energy.state_dict().items() if name != NOT_KEPT},
            "accuracy_matrix": matrix,
        }

    def load_model(self, model: State) -> Self:
        unkept = {name: value for name, value in self.energy.state_dict().items() if name == NOT_KEPT}
        return super().load_model(model | {"energy": model["energy"] | unkept})


def _task_row(accuracies: list[float]) -> dict[str, float]:
    """A row of the accuracy matrix, as values for the curves."""
    by_task = {f"accuracy_task_{task}": value for task, value in enumerate(accuracies, 1)}
    return {"tasks_seen": float(len(accuracies)), "accuracy": AccuracyMatrix([accuracies]).final, **by_task}


@dataclass(eq=False, repr=False, kw_only=True)
class TrunkPretraining(Experiment[LabelledImages]):
    """Supervised training of the trunk that the CIFAR-100 networks freeze: a run that others need."""

    kinds: ClassVar = {"data": ("labelled images",)}
    scoring: ClassVar = "ebmlab.scoring.continual.PretrainingScoring"
    may_stop_early: ClassVar = False

    steps: int = 19500
    batch_size: int = 256
    learning_rate: float = 1e-4
    channels: int = 16
    width: int = 2000
    augment: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(steps=self.steps, batch_size=self.batch_size, learning_rate=self.learning_rate)
        classifier = TrunkClassifier(**self.sizes, seed=self.seed, channels=self.channels, width=self.width)
        with seeded(self.seed, "initialisation"):
            self.classifier: TrunkClassifier = self.initialise(classifier)

    sizes_of = Continual.sizes_of

    def datamodule(self, dataset: LabelledImages, needed: Mapping[str, State]) -> Data:
        self.data_name = dataset.name
        batches = PretrainingBatches(dataset, self.batch_size, self.augment, self.seed)
        return Data(self.steps, lambda step: batches(step, self.device))

    def training_step(self, batch: Sequence[Tensor], step: int) -> Tensor:
        loss = nn.functional.cross_entropy(self.classifier(batch[0]), batch[1])
        if self.logs_at(step):
            self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return self.optimise(self.classifier.parameters(), lr=self.learning_rate)

    def refusals(self) -> dict[str, str]:
        return {
            "beta": "pretraining has no regulariser",
            "trainer.val_check_interval": "it holds out no images",
        }

    def check(self, data: Data) -> str:
        self.classifier.eval()(data.batch(0)[0][:2])
        return "torch"

    def model(self, curves: Sequence[Row]) -> State:
        recipe = f"{self.data_name} for {self.steps:,} steps of {self.batch_size} images"
        return {"classifier": self.classifier.state_dict(), "recipe": recipe}

    def load_model(self, model: State) -> Self:
        self.classifier.load_state_dict(model["classifier"])
        return self
