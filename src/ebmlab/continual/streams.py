"""Which images a step trains on: pure functions of (seed, step).

A stream's `draw` maps each task in the batch to positions among that task's training images.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ebmlab.errors import require_positive
from ebmlab.randomness import batch_indices, stream


@dataclass(frozen=True)
class _Stream:
    kind: ClassVar[str] = "task stream"

    steps_per_task: int
    batch_size: int = 128

    def __post_init__(self) -> None:
        require_positive(steps_per_task=self.steps_per_task, batch_size=self.batch_size)


@dataclass(frozen=True)
class BoundaryAware(_Stream):
    """One task after another. Each pass over a task is shuffled afresh and drops its last partial batch."""

    reveals_tasks: ClassVar[bool] = True

    def task_ends(self, tasks: int) -> list[int]:
        """For each task, the number of steps before the next one can first appear."""
        return [(task + 1) * self.steps_per_task for task in range(tasks)]

    def draw(self, sizes: Sequence[int], seed: int, step: int) -> dict[int, Tensor]:
        task, position = divmod(step, self.steps_per_task)
        return {task: batch_indices(sizes[task], self.batch_size, seed, position, f"task {task}")}


@dataclass(frozen=True)
class BoundaryAgnostic(_Stream):
    """Tasks fade into each other, and the learner is not told which one it is in.

    With L steps a task, task k fades in from step (k - 1/4)L to (k + 1/4)L while task k - 1 fades
    out. Each slot of a batch draws its task independently, and no image repeats within a batch.
    """

    reveals_tasks: ClassVar[bool] = False

    def task_ends(self, tasks: int) -> list[int]:
        """For each task, the number of steps before the next one can first appear."""
        fades = [(4 * task + 3) * self.steps_per_task // 4 + 1 for task in range(tasks - 1)]
        return [*fades, tasks * self.steps_per_task]

    def weights(self, tasks: int, step: int) -> Tensor:
        """Each task's share of the batch."""
        elapsed = step / self.steps_per_task - torch.arange(tasks, dtype=torch.float64)
        rising, falling = 2 * elapsed + 0.5, 2.5 - 2 * elapsed
        rising[0] = falling[-1] = 1
        return torch.minimum(rising, falling).clamp(0, 1)

    def draw(self, sizes: Sequence[int], seed: int, step: int) -> dict[int, Tensor]:
        return draw_mixture(sizes, self.weights(len(sizes), step), self.batch_size, seed, step)


def draw_mixture(
    sizes: Sequence[int], weights: Tensor, batch_size: int, seed: int, step: int
) -> dict[int, Tensor]:
    generator = stream(seed, "task mixture", step)
    counts = torch.multinomial(weights, batch_size, replacement=True, generator=generator).bincount()
    return {
        task: torch.randperm(sizes[task], generator=generator)[:count]
        for task, count in enumerate(counts.tolist())
        if count
    }
