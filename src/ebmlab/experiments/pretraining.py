"""Pretrain, with labels, the trunk that the continual CIFAR-100 networks freeze."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from ebmlab.continual.pretraining import PretrainingBatches, TrunkClassifier
from ebmlab.data.images import LabelledImages
from ebmlab.errors import require_positive
from ebmlab.experiments.base import Experiment
from ebmlab.randomness import seeded
from ebmlab.store.records import CurveRow
from ebmlab.training.checkpoints import State
from ebmlab.training.steps import Data


@dataclass(eq=False, repr=False, kw_only=True)
class TrunkPretraining(Experiment[LabelledImages]):
    """Trains an image classifier, whose trunk a continual run then freezes. It is that run's prerequisite."""

    kinds: ClassVar = {"data": ("labelled images",)}
    scoring: ClassVar = "ebmlab.scoring.pretraining.PretrainingScoring"
    may_stop_early: ClassVar = False

    steps: int = 39000
    batch_size: int = 128
    learning_rate: float = 1e-3
    channels: int = 16
    width: int = 2000
    augment: bool = True
    split: Literal["test", "validation"] = "test"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(steps=self.steps, batch_size=self.batch_size, learning_rate=self.learning_rate)
        classifier = TrunkClassifier(**self.sizes, seed=self.seed, channels=self.channels, width=self.width)
        with seeded(self.seed, "initialisation"):
            self.classifier: TrunkClassifier = self.initialise(classifier)

    @classmethod
    def sizes_of(cls, dataset: LabelledImages) -> dict[str, Any]:
        return {"image_shape": dataset.image_shape, "classes": dataset.classes}

    def splits(self, dataset: LabelledImages) -> LabelledImages:
        return dataset.for_validation() if self.split == "validation" else dataset

    def datamodule(self, dataset: LabelledImages, needed: Mapping[str, State]) -> Data:
        self.data_name = dataset.name
        batches = PretrainingBatches(dataset, self.batch_size, self.augment, self.seed)
        return Data(self.steps, lambda step: batches(step, self.device))

    def training_step(self, batch: Sequence[Tensor], step: int) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.classifier(images), labels)
        if self.logs_at(step):
            self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return self.optimise(self.classifier.parameters(), lr=self.learning_rate)

    def refusals(self) -> dict[str, str]:
        return {
            "beta": "pretraining has no regulariser",
            "trainer.val_check_interval": "pretraining does not validate while it trains",
        }

    def check(self, data: Data) -> str:
        images, _ = data.batch(0)
        self.classifier.eval()(images[:2])
        return "torch"

    def model(self, curves: Sequence[CurveRow]) -> State:
        recipe = f"{self.data_name} for {self.steps:,} steps of {self.batch_size} images"
        return {"classifier": self.classifier.state_dict(), "recipe": recipe}

    def load_model(self, model: State) -> Self:
        self.classifier.load_state_dict(model["classifier"])
        return self
