"""Supervised pretraining of the trunk that the CIFAR-100 networks freeze: a run that others need."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ebmlab.continual import Pretraining
from ebmlab.errors import InputError, require_positive
from ebmlab.experiments.contract import Checked, Driver, Experiment, Scores, Setup, State
from ebmlab.experiments.learner import Learner
from ebmlab.records import Metric


class _Supervised(Learner):
    def __init__(self, classifier: Pretraining, settings: "TrunkPretraining") -> None:
        super().__init__(settings.steps, settings.log_every)
        self.classifier, self.learning_rate = classifier, settings.learning_rate

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.classifier.parameters(), self.learning_rate, fused=True)

    def training_step(self, step: int) -> Tensor:
        loss = self.classifier.loss(step)
        if self.logs_at(step):
            self.report(step, loss=loss.item())
        return loss


@dataclass(frozen=True, kw_only=True)
class TrunkPretraining(Experiment):
    revision: ClassVar = 1
    parts: ClassVar = {"data": ("labelled images",)}

    steps: int = 19500
    batch_size: int = 256
    learning_rate: float = 1e-4
    channels: int = 16
    width: int = 2000
    augment: bool = True
    log_every: int = 50

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, learning_rate=self.learning_rate, log_every=self.log_every)

    def metrics(self, setup: Setup) -> dict[str, Metric]:
        return {"accuracy": Metric(unit="%", better="higher")}

    def check(self, setup: Setup) -> Checked:
        if setup.beta:
            raise InputError("pretraining has no regulariser, so beta would be ignored")
        self._classifier(setup).eval()(setup.data.x_train[:2])
        return Checked()

    def fit(self, setup: Setup, driver: Driver) -> State:
        classifier = self._classifier(setup)
        driver.train(_Supervised(classifier, self))
        recipe = f"{setup.data.name} for {self.steps:,} steps of {self.batch_size} images"
        return {"classifier": classifier.state_dict(), "recipe": recipe}

    def evaluate(self, setup: Setup, model: State) -> Scores:
        classifier = self._classifier(setup)
        classifier.load_state_dict(model["classifier"])
        return Scores({"accuracy": classifier.to(setup.device).accuracy()})

    def _classifier(self, setup: Setup) -> Pretraining:
        return Pretraining(setup.data, setup.seed, self.channels, self.width, self.batch_size, self.augment)
