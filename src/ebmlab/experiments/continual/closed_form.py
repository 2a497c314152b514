"""A closed-form energy under the training driver, which gives it checkpoints."""

from ebmlab.continual import AccuracyMatrix, QuadraticEnergy, TaskSplit
from ebmlab.continual.patches import SinglePass
from ebmlab.experiments.continual.learner import task_row
from ebmlab.experiments.learner import Learner


class ClosedFormLearner(Learner):
    """A step is one batch of the stream. The curves have a row for each task."""

    def __init__(self, energy: QuadraticEnergy, split: TaskSplit, seed: int) -> None:
        single_pass = SinglePass(energy, split, seed)
        super().__init__(single_pass.steps, log_every=1)
        self.energy, self.single_pass = energy, single_pass
        self.automatic_optimization = False

    def configure_optimizers(self) -> None:
        return None

    def training_step(self, step: int) -> None:
        if row := self.single_pass.take(step):
            self.report(len(row) - 1, **task_row(row))

    def matrix(self) -> AccuracyMatrix:
        return AccuracyMatrix(
            [[row[f"accuracy_task_{task + 1}"] for task in range(row["step"] + 1)] for row in self.rows]
        )
