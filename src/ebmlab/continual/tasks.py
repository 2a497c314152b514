"""Dividing classes into a sequence of tasks, and which of their images a step trains on.

A stream is a pure function of (seed, step). Its `draw` maps each task in the batch to positions among
that task's training images.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from ebmlab.data.images import MAX_CLASSES, LabelledImages
from ebmlab.errors import InputError, require_positive
from ebmlab.randomness import batch_indices, stream


class TaskSplit:
    """`tasks` tasks with equally many classes. Labels keep the numbers that the data gives them.

    `class_order` is "natural" (Li et al.'s, for every seed), "shuffled" (by `seed`), or a list of all
    the classes. The attribute `class_order` is the resulting list, for the record.
    """

    def __init__(
        self, data: LabelledImages, tasks: int, class_order: str | Sequence[int] = "natural", seed: int = 0
    ) -> None:
        if tasks < 1 or data.classes % tasks or data.classes // tasks < 2:
            choices = [count for count in range(1, data.classes // 2 + 1) if data.classes % count == 0]
            raise InputError(
                f"the {data.classes} classes of {data.name} do not divide into {tasks} equal tasks of two "
                f"or more classes. Choose one of: {', '.join(map(str, choices))}"
            )
        self.data, self.tasks = data, tasks
        self.class_order = _order(class_order, data.classes, seed)
        self.classes = torch.tensor(self.class_order).view(tasks, -1)
        self.train_rows = [torch.isin(data.y_train, own).nonzero()[:, 0] for own in self.classes]
        self.test_rows = [torch.isin(data.y_test, own).nonzero()[:, 0] for own in self.classes]
        self.learnt = 0  # the classes below this number are known before the first task

    def after(self, learnt: Sequence[str]) -> Self:
        """The same tasks, for an energy that knows these classes. They keep their numbers; others follow."""
        data, split = self.data, copy.copy(self)
        names = tuple(dict.fromkeys([*learnt, *data.class_names]))
        if len(names) > MAX_CLASSES:
            raise InputError(
                f"with {data.name}, there would be {len(names)} classes; the limit is {MAX_CLASSES}"
            )
        numbers = torch.tensor([names.index(name) for name in data.class_names])
        split.data = replace(
            data, y_train=numbers[data.y_train], y_test=numbers[data.y_test], class_names=names
        )
        split.classes, split.learnt = numbers[self.classes], len(learnt)
        return split

    def seen(self, task: int) -> Tensor:
        """The classes of all tasks up to and including `task`, and those learnt before, sorted."""
        return torch.cat([torch.arange(self.learnt), self.classes[: task + 1].flatten()]).unique()


def _order(setting: str | Sequence[int], classes: int, seed: int) -> list[int]:
    if setting == "natural":
        return list(range(classes))
    if setting == "shuffled":
        return torch.randperm(classes, generator=stream(seed, "class order")).tolist()
    if isinstance(setting, str) or sorted(setting) != list(range(classes)):
        raise InputError(
            f"class_order must be natural, shuffled, or a list of each of 0 to {classes - 1} once, "
            f"not {setting!r}"
        )
    return [int(label) for label in setting]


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
