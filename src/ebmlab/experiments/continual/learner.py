"""A stream of tasks under the training driver."""

import torch
from torch import Tensor

from ebmlab.continual import AccuracyMatrix, ContinualLearner
from ebmlab.experiments.learner import Learner


def task_row(accuracies: list[float]) -> dict[str, float]:
    """A row of the accuracy matrix, as values for the curves."""
    by_task = {f"accuracy_task_{task}": value for task, value in enumerate(accuracies, 1)}
    return {"tasks_seen": len(accuracies), "accuracy": AccuracyMatrix([accuracies]).final, **by_task}


class StreamLearner(Learner):
    def __init__(self, continual: ContinualLearner, learning_rate: float, log_every: int) -> None:
        super().__init__(continual.steps, log_every)
        self.continual, self.learning_rate = continual, learning_rate

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.continual.trained_parameters(), self.learning_rate, fused=True)

    def training_step(self, step: int) -> Tensor:
        loss, diagnosis = self.continual.loss(step, diagnose=self.logs_at(step))
        if diagnosis:
            self.report(step, loss=loss.item(), **diagnosis)
        return loss

    def after_step(self, step: int) -> None:
        # Here, and not at the next step, so that each task's row is logged at its own last step.
        if step + 1 in self.continual.task_ends:
            self.report(step, **task_row(self.continual.close_task(self.continual.task_ends.index(step + 1))))
