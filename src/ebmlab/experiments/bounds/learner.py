"""Projected Adam on a joint energy, with the diversity regulariser."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ebmlab.bounds import JointEnergy
from ebmlab.diversity import capture_features, regularise
from ebmlab.errors import DivergenceError, InputError
from ebmlab.experiments.contract import Setup
from ebmlab.experiments.learner import Learner
from ebmlab.randomness import batch_indices, seeded

if TYPE_CHECKING:
    from ebmlab.experiments.bounds.experiment import Bounds


def build_energy(setup: Setup) -> JointEnergy:
    with seeded(setup.seed, "initialisation"):
        energy = setup.build("energy", inputs=setup.data.train[0].shape[1])
    if not isinstance(energy, JointEnergy):
        raise InputError(f"the energy must be an ebmlab.bounds.JointEnergy, not {type(energy).__name__}")
    return energy


class JointLearner(Learner):
    def __init__(self, settings: "Bounds", setup: Setup) -> None:
        super().__init__(settings.steps, settings.log_every)
        self.settings, self.pairs, self.seed, self.beta = settings, setup.data.train, setup.seed, setup.beta
        self.energy = build_energy(setup)
        self.regulariser = setup.build("regulariser", dataset_size=len(self.pairs[0]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.energy.parameters(), fused=True)

    def training_step(self, step: int) -> Tensor:
        self.set_learning_rate(self.settings.learning_rate * (1 - step / self.total_steps))
        loss, features = self.loss_and_features(step)
        diagnosed = self.energy.parameters() if self.logs_at(step) else None
        # The inner models are a leading axis, so the term is the mean over them.
        total, diagnosis = regularise(
            loss.expand(len(features)), features, self.regulariser, self.beta, diagnosed
        )
        if diagnosis:
            self.report(step, loss=loss.item(), **diagnosis)
        return total.mean()

    def after_step(self, step: int) -> None:
        if not self.weights_are_finite():
            raise DivergenceError("the weights are not finite")
        for model in self.energy.inner:
            model.project()

    def loss_and_features(self, step: int) -> tuple[Tensor, Tensor]:
        rows = batch_indices(len(self.pairs[0]), self.settings.batch_size, self.seed, step)
        with ExitStack() as stack:
            captured = [stack.enter_context(capture_features(model)) for model in self.energy.inner]
            loss = self.energy.loss(*(values[rows].to(self.device) for values in self.pairs))
        return loss, torch.stack([calls[0] for calls in captured])
