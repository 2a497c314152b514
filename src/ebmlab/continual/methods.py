"""Continual-learning methods that keep nothing from earlier tasks, and the base of all methods."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from ebmlab.continual.inputs import TaskInputs
from ebmlab.continual.losses import draw_negatives, one_negative_loss, softmax_loss
from ebmlab.errors import InputError
from ebmlab.randomness import stream


@dataclass(frozen=True)
class Batch:
    """One step's examples. Labels and classes are on the CPU, and the classes are sorted.

    `current` is the task's classes if the stream reveals tasks, else the distinct labels in the batch.
    """

    x: Tensor
    labels: Tensor
    current: Tensor
    seen: Tensor
    seed: int
    step: int


class Method(nn.Module):
    """How an energy learns from a stream. Whatever a method remembers lives in its buffers."""

    kind: ClassVar[str] = "continual method"
    needs_boundaries: ClassVar[bool] = False
    sees_all_tasks: ClassVar[bool] = False

    def allocate(self, inputs: TaskInputs) -> None:
        """Register buffers whose size depends on the energy or the data."""

    def extend(self, batch: Batch) -> Batch:
        """The batch to train on, before augmentation."""
        return batch

    def loss(self, inputs: TaskInputs, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss, from one call of the energy, and the column of that call that holds each true label."""
        raise NotImplementedError

    def end_task(self, inputs: TaskInputs, task: int, seed: int) -> None:
        """Called after every task but the last, while its data may still be read."""


class OneNegative(Method):
    """Li et al.'s method: contrast the true label with one other, and replay nothing.

    With `negatives="classes"` (their CIFAR-10 and MNIST rule) the other is uniform over the current
    classes. With "examples" (CIFAR-100) it is the label of a random other-class example in the batch.
    """

    def __init__(self, negatives: Literal["classes", "examples"] = "classes") -> None:
        super().__init__()
        if negatives not in ("classes", "examples"):
            raise InputError(f"negatives must be classes or examples, not {negatives!r}")
        self.negatives = negatives

    def loss(self, inputs: TaskInputs, batch: Batch) -> tuple[Tensor, Tensor]:
        pool = batch.current if self.negatives == "classes" else batch.labels
        negatives = draw_negatives(batch.labels, pool, stream(batch.seed, "negatives", batch.step))
        pairs = torch.stack([batch.labels, negatives], 1)
        return one_negative_loss(inputs.energies(batch.x, pairs), pairs), torch.zeros_like(batch.labels)


class FineTuning(Method):
    """Cross-entropy over all classes seen so far: the floor."""

    def candidates(self, batch: Batch) -> Tensor:
        return batch.seen

    def loss(self, inputs: TaskInputs, batch: Batch) -> tuple[Tensor, Tensor]:
        candidates = self.candidates(batch)
        columns = torch.searchsorted(candidates, batch.labels)
        return softmax_loss(inputs.energies(batch.x, candidates), columns), columns


class LabelsTrick(FineTuning):
    """Cross-entropy over the current classes only, so that earlier ones are never pushed away."""

    def candidates(self, batch: Batch) -> Tensor:
        return batch.current


class JointTraining(FineTuning):
    """The ceiling: as many steps as the stream has, each on a batch from all tasks at once."""

    sees_all_tasks = True
