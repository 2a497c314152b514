"""Dividing classes, and their images, into a sequence of tasks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ebmlab.data.labelled import LabelledImages
from ebmlab.errors import InputError
from ebmlab.randomness import stream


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

    def seen(self, task: int) -> Tensor:
        """The classes of all tasks up to and including `task`, sorted."""
        return self.classes[: task + 1].flatten().sort().values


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
