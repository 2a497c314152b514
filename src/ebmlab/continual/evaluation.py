"""Class-incremental evaluation: no task identity, and every class seen so far is a candidate."""

from dataclasses import dataclass
from statistics import fmean

import torch

from ebmlab.continual.inputs import TaskInputs
from ebmlab.errors import DivergenceError

IMAGE_BATCH = 100
FEATURE_BATCH = 1000
MAX_PAIRS = 100_000


@dataclass(frozen=True)
class AccuracyMatrix:
    """`rows[i][j]` is the accuracy in % on task j once tasks 0 to i have been seen, for j <= i."""

    rows: list[list[float]]

    @property
    def curve(self) -> list[float]:
        """The mean over the tasks seen, after each task."""
        return [fmean(row) for row in self.rows]

    @property
    def final(self) -> float:
        return self.curve[-1]

    @property
    def average(self) -> float:
        """The mean of the curve."""
        return fmean(self.curve)

    @property
    def forgetting(self) -> float:
        """The mean, over all tasks but the last, of the best earlier accuracy minus the final one."""
        *earlier, last = self.rows
        drops = [max(row[task] for row in earlier[task:]) - last[task] for task in range(len(earlier))]
        return fmean(drops) if drops else 0.0


@torch.no_grad()
def accuracy_row(inputs: TaskInputs, latest: int) -> list[float]:
    """The accuracy on each task up to `latest`. In evaluation mode no prediction depends on its batch."""
    split, training = inputs.split, inputs.energy.training
    seen = split.seen(latest)
    batch_size = min(IMAGE_BATCH if inputs.frozen is None else FEATURE_BATCH, MAX_PAIRS // len(seen))
    inputs.energy.eval()
    try:
        row = []
        for task in range(latest + 1):
            energies = torch.cat([inputs.energies(x, seen) for x in inputs.test(task).split(batch_size)])
            if not energies.isfinite().all():
                raise DivergenceError(f"the energies of test images are not finite after task {latest + 1}")
            correct = seen[energies.argmin(1).cpu()] == split.data.y_test[split.test_rows[task]]
            row.append(100 * int(correct.sum()) / len(correct))
        return row
    finally:
        inputs.energy.train(training)
