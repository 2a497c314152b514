"""Divide classes into a sequence of tasks, and choose the images that each step trains on.

A stream has no state: a step's batch depends only on the seed and the step's number.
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
    """Divides the classes of a data set into a sequence of tasks of equal size.

    Labels keep the numbers that the data gives them, whatever the order of the classes.

    Args:
        data: The labelled training and test images.
        tasks: The number of tasks. It must divide the number of classes, with at least two for each task.
        class_order: The order in which classes arrive. "natural" is 0, 1, 2 and so on, which Li et al. use
            for every seed. "shuffled" is a random order. A list gives the order itself.
        seed: Seeds the shuffled order.

    Attributes:
        class_order: The order that was chosen, as a list of labels.
        classes: Each task's labels, of shape `(tasks, classes per task)`.
        train_rows: For each task, the indices of its images in `data.x_train`.
        test_rows: For each task, the indices of its images in `data.x_test`.
        learnt: The number of classes that are known before the first task. Only `after` makes it non-zero.

    Example:
        >>> import numpy as np
        >>> x, y = np.zeros((4, 8, 8, 3), dtype=np.uint8), np.arange(4)
        >>> data = LabelledImages.from_arrays("blank", x, y, x, y)
        >>> TaskSplit(data, tasks=2, class_order=[3, 0, 2, 1]).classes.tolist()
        [[3, 0], [2, 1]]
    """

    def __init__(
        self, data: LabelledImages, tasks: int, class_order: str | Sequence[int] = "natural", seed: int = 0
    ) -> None:
        choices = [count for count in range(1, data.classes // 2 + 1) if data.classes % count == 0]
        if tasks not in choices:
            raise InputError(
                f"the {data.classes} classes of {data.name} do not divide into {tasks} equal tasks of two "
                f"or more classes. Choose one of: {', '.join(map(str, choices))}"
            )
        self.data = data
        self.tasks = tasks
        self.class_order = _resolve_class_order(class_order, data.classes, seed)
        self.classes = torch.tensor(self.class_order).view(tasks, -1)
        self.train_rows = [torch.isin(data.y_train, labels).nonzero()[:, 0] for labels in self.classes]
        self.test_rows = [torch.isin(data.y_test, labels).nonzero()[:, 0] for labels in self.classes]
        self.learnt = 0

    def after(self, learnt: Sequence[str]) -> Self:
        """Return the same tasks, with labels renumbered for an energy that already knows some classes.

        `learnt` names those classes, in the order of the energy's labels. They keep their numbers, and the
        classes that are new in this data are numbered after them.
        """
        data = self.data
        names = tuple(dict.fromkeys([*learnt, *data.class_names]))
        if len(names) > MAX_CLASSES:
            raise InputError(
                f"adding the classes of {data.name} would make {len(names)}; the limit is {MAX_CLASSES}"
            )
        new_labels = torch.tensor([names.index(name) for name in data.class_names])
        split = copy.copy(self)
        split.data = replace(
            data, y_train=new_labels[data.y_train], y_test=new_labels[data.y_test], class_names=names
        )
        split.classes = new_labels[self.classes]
        split.learnt = len(learnt)
        return split

    def seen(self, task: int) -> Tensor:
        """Return the sorted labels of tasks 0 to `task`, together with those known before the first."""
        return torch.cat([torch.arange(self.learnt), self.classes[: task + 1].flatten()]).unique()


def _resolve_class_order(setting: str | Sequence[int], classes: int, seed: int) -> list[int]:
    if setting == "natural":
        return list(range(classes))
    if setting == "shuffled":
        return torch.randperm(classes, generator=stream(seed, "class order")).tolist()
    if isinstance(setting, str) or sorted(setting) != list(range(classes)):
        raise InputError(
            f"class_order must be natural, shuffled, or a list that has each of 0 to {classes - 1} once, "
            f"not {setting!r}"
        )
    return [int(label) for label in setting]


@dataclass(frozen=True)
class _Stream:
    """Holds the settings that both kinds of stream share."""

    kind: ClassVar[str] = "task stream"

    steps_per_task: int
    batch_size: int = 128

    def __post_init__(self) -> None:
        require_positive(steps_per_task=self.steps_per_task, batch_size=self.batch_size)


@dataclass(frozen=True)
class BoundaryAware(_Stream):
    """Presents one task after another, and tells the learner which task each batch belongs to.

    Each epoch over a task is shuffled anew, and drops its last partial batch.

    Args:
        steps_per_task: The number of training steps on each task.
        batch_size: The number of images in each step.

    Example:
        >>> BoundaryAware(steps_per_task=100).task_ends(tasks=3)
        [100, 200, 300]
    """

    reveals_tasks: ClassVar[bool] = True

    def task_ends(self, tasks: int) -> list[int]:
        """Return, for each of `tasks` tasks, the number of steps after which it is over."""
        return [(task + 1) * self.steps_per_task for task in range(tasks)]

    def draw(self, sizes: Sequence[int], seed: int, step: int) -> dict[int, Tensor]:
        """Choose the images of one step.

        Args:
            sizes: The number of training images in each task.
            seed: The run's seed.
            step: The step's number, counted from the start of the first task.

        Returns:
            A map from each task in the batch to positions among that task's training images.
        """
        task, step_in_task = divmod(step, self.steps_per_task)
        return {task: batch_indices(sizes[task], self.batch_size, seed, step_in_task, f"task {task}")}


@dataclass(frozen=True)
class BoundaryAgnostic(_Stream):
    """Fades each task into the next, and does not tell the learner which task it is in.

    With L steps for each task, the share of task k in a batch rises linearly from 0 at step (k - 1/4) L to
    1 at step (k + 1/4) L, while task k - 1 fades out. Each example of a batch draws its task independently,
    and no image occurs twice in a batch. A task is tested just before the next one can first appear.

    Args:
        steps_per_task: L. The whole stream has L steps for each task.
        batch_size: The number of images in each step.

    Example:
        >>> blended = BoundaryAgnostic(steps_per_task=100)
        >>> blended.weights(tasks=3, step=100).tolist()
        [0.5, 0.5, 0.0]
        >>> blended.task_ends(tasks=3)
        [76, 176, 300]
    """

    reveals_tasks: ClassVar[bool] = False

    def task_ends(self, tasks: int) -> list[int]:
        """Return, for each of `tasks` tasks, the number of steps before the next can appear, or the total."""
        # The next task's weight is zero up to and including step (task + 3/4) L.
        fade_starts = [(4 * task + 3) * self.steps_per_task // 4 + 1 for task in range(tasks - 1)]
        return [*fade_starts, tasks * self.steps_per_task]

    def weights(self, tasks: int, step: int) -> Tensor:
        """Return each task's expected share of the batch at `step`, as a `(tasks,)` tensor."""
        # This is the time since each task's nominal start, in units of L.
        elapsed = step / self.steps_per_task - torch.arange(tasks, dtype=torch.float64)
        rising = 2 * elapsed + 0.5
        falling = 2.5 - 2 * elapsed
        # The first task does not fade in, and the last does not fade out.
        rising[0] = 1
        falling[-1] = 1
        return torch.minimum(rising, falling).clamp(0, 1)

    def draw(self, sizes: Sequence[int], seed: int, step: int) -> dict[int, Tensor]:
        """Choose the images of one step.

        Args:
            sizes: The number of training images in each task.
            seed: The run's seed.
            step: The step's number, counted from the start of the first task.

        Returns:
            A map from each task in the batch to positions among that task's training images.
        """
        return draw_mixture(sizes, self.weights(len(sizes), step), self.batch_size, seed, step)


def draw_mixture(
    sizes: Sequence[int], weights: Tensor, batch_size: int, seed: int, step: int
) -> dict[int, Tensor]:
    """Draw a batch from several tasks, in proportion to their `weights`, without repeating an image.

    The other arguments and the result are as in a stream's `draw`.
    """
    generator = stream(seed, "task mixture", step)
    counts = torch.multinomial(weights, batch_size, replacement=True, generator=generator).bincount()
    return {
        task: torch.randperm(sizes[task], generator=generator)[:count]
        for task, count in enumerate(counts.tolist())
        if count > 0
    }
