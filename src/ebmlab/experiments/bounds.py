"""Train a joint energy, so that its generalisation gap can be compared with Laakom et al.'s bounds."""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ebmlab.accel.deferred_checks import require_finite_weights
from ebmlab.bounds.energies import JointEnergy
from ebmlab.bounds.tasks import TaskData
from ebmlab.diversity import apply_regulariser, capture_features, regularise
from ebmlab.errors import InputError, require_positive
from ebmlab.experiments.base import Experiment, logged
from ebmlab.store.records import CurveRow
from ebmlab.training.checkpoints import State
from ebmlab.training.steps import Data


@dataclass(eq=False, repr=False, kw_only=True)
class Bounds(Experiment[TaskData]):
    """Train a joint energy by projected gradient descent. configs/module/bounds.yaml has the settings."""

    kinds: ClassVar = {"data": ("joint data",), "energy": ("joint energy",), "regulariser": ("regulariser",)}
    scoring: ClassVar = "ebmlab.scoring.bounds.BoundsScoring"

    steps: int = 4000
    batch_size: int = 128
    learning_rate: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(steps=self.steps, learning_rate=self.learning_rate)
        if self.batch_size < 2:
            raise InputError(f"batch_size must be at least 2, not {self.batch_size}")
        self.energy: JointEnergy = self.build_energy(inputs=self.sizes["inputs"])
        if not isinstance(self.energy, JointEnergy):
            found = type(self.energy).__name__
            raise InputError(f"the energy must be an ebmlab.bounds.JointEnergy, not {found}")
        self.regulariser = self.build("regulariser", dataset_size=self.sizes["dataset_size"])

    @classmethod
    def sizes_of(cls, dataset: TaskData) -> dict[str, Any]:
        return {"inputs": dataset.train[0].shape[1], "dataset_size": len(dataset.train[0])}

    def datamodule(self, dataset: TaskData, needed: Mapping[str, State]) -> Data:
        x, y = dataset.train
        if self.energy.needs_labels and (y.abs() != 1).any():
            raise InputError(
                f"{type(self.energy).__name__} needs labels of -1 and 1, which the {dataset.name} lacks. "
                "Use data=synthetic_classification."
            )
        return Data(self.steps, self.batches(self.batch_size, x, y))

    def training_step(self, batch: Sequence[Tensor], step: int) -> Tensor:
        loss, features = self._loss_and_features(*batch)
        diagnosed = self.energy.parameters() if self.logs_at(step) else None
        # The inner models are a leading axis, so the regulariser is averaged over them.
        losses = loss.expand(len(features))
        total, diagnosis = regularise(losses, features, self.regulariser, self.beta, diagnosed)
        if diagnosis:
            self.log_dict({"loss": loss, **diagnosis})
        return total.mean()

    def on_train_batch_end(self, outputs: object, batch: object, step: int) -> None:
        super().on_train_batch_end(outputs, batch, step)
        require_finite_weights(self.parameters())
        for model in self.energy.inner:
            model.project()

    def rate_at(self, initial: float, step: int) -> float:
        return initial * (1 - step / self.steps)

    def refusals(self) -> dict[str, str]:
        return {"trainer.val_check_interval": "the theorems are about a model that saw only its sample"}

    def check(self, data: Data) -> str:
        x, y = data.batch(0)
        _, features = self._loss_and_features(x.to(self.device), y.to(self.device))
        apply_regulariser(self.regulariser, features)
        return "torch"

    def model(self, curves: Sequence[CurveRow]) -> State:
        ratio = statistics.median(logged(curves, "gradient_ratio"))
        return {"energy": self.energy.state_dict(), "gradient_ratio": ratio}

    def _loss_and_features(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss, and the features of the inner models, shaped `(models, B, D)`."""
        with ExitStack() as stack:
            captured = [stack.enter_context(capture_features(model)) for model in self.energy.inner]
            loss = self.energy.loss(x, y)
        return loss, torch.stack([calls[0] for calls in captured]).float()
