"""Continual-learning methods: the loss of a batch, and what each keeps from earlier tasks."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

from ebmlab.accel.prefetch import Plan
from ebmlab.continual.inputs import TaskInputs
from ebmlab.data.images import check_size
from ebmlab.errors import InputError, require_positive
from ebmlab.randomness import stream


def draw_negatives(labels: Tensor, pool: Tensor, generator: torch.Generator) -> Tensor:
    """For each label, a uniform draw from the entries of `pool` that differ from it.

    Where none differs the label itself comes back, and `one_negative_loss` leaves that example out.
    """
    allowed = labels[:, None] != pool
    keys = torch.rand(allowed.shape, generator=generator).masked_fill_(~allowed, -1)
    return pool[keys.argmax(1)]


def one_negative_loss(energies: Tensor, pairs: Tensor) -> Tensor:
    """The batch mean of softplus(E(x, y) - E(x, y⁻)), where `pairs` is `(B, 2)`: y, then y⁻."""
    contrasted = pairs[:, 0] != pairs[:, 1]
    return (functional.softplus(energies[:, 0] - energies[:, 1]) * contrasted).mean()


def softmax_loss(energies: Tensor, columns: Tensor) -> Tensor:
    """Cross-entropy with minus the energies as logits; `columns` says where each true label is."""
    return functional.cross_entropy(-energies, columns.to(energies.device))


@dataclass(frozen=True)
class Batch:
    """One step's examples. Every tensor is on the energy's device, and the classes are sorted.

    `current` is the task's classes if the stream reveals tasks, else the distinct labels in the batch.
    `plan` has what the method's `draw` added.
    """

    x: Tensor
    labels: Tensor
    current: Tensor
    seen: Tensor
    seed: int
    step: int
    plan: Plan


class Method(nn.Module):
    """How an energy learns from a stream. Whatever a method remembers lives in its buffers."""

    kind: ClassVar[str] = "continual method"
    needs_boundaries: ClassVar[bool] = False
    sees_all_tasks: ClassVar[bool] = False

    def allocate(self, inputs: TaskInputs) -> None:
        """Register buffers whose size depends on the energy or the data."""

    def draw(self, plans: dict[int, Plan], seed: int) -> None:
        """Add its noise to the plans of the coming steps, which have `labels` and `current` on the CPU."""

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

    def draw(self, plans: dict[int, Plan], seed: int) -> None:
        for step, plan in plans.items():
            pool = plan["current" if self.negatives == "classes" else "labels"]
            negatives = draw_negatives(plan["labels"], pool, stream(seed, "negatives", step))
            plan["pairs"] = torch.stack([plan["labels"], negatives], 1)

    def loss(self, inputs: TaskInputs, batch: Batch) -> tuple[Tensor, Tensor]:
        pairs = batch.plan["pairs"]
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


class OnlineEwc(FineTuning):
    """Fine-tuning plus (strength / 2) Σ F (θ - θ*)², with θ* the weights at the last task's end.

    After each task F becomes `decay` times itself plus the diagonal Fisher information, estimated
    from `samples` of the task's images with labels drawn from the model.
    """

    needs_boundaries = True
    fisher: Tensor
    anchor: Tensor

    def __init__(self, strength: float = 100.0, decay: float = 1.0, samples: int = 200) -> None:
        super().__init__()
        require_positive(strength=strength, samples=samples)
        if not 0 <= decay <= 1:
            raise InputError(f"decay must be from 0 to 1, not {decay}")
        self.strength, self.decay, self.samples = strength, decay, samples

    def allocate(self, inputs: TaskInputs) -> None:
        weights = parameters_to_vector(_trained(inputs))
        self.register_buffer("fisher", torch.zeros_like(weights))
        self.register_buffer("anchor", torch.zeros_like(weights))

    def loss(self, inputs: TaskInputs, batch: Batch) -> tuple[Tensor, Tensor]:
        loss, columns = super().loss(inputs, batch)
        change = parameters_to_vector(_trained(inputs)) - self.anchor
        return loss + self.strength / 2 * torch.dot(self.fisher * change, change), columns

    def end_task(self, inputs: TaskInputs, task: int, seed: int) -> None:
        generator, seen = stream(seed, "fisher", task), inputs.split.seen(task)
        positions = torch.randperm(len(inputs.split.train_rows[task]), generator=generator)[: self.samples]
        weights, training = _trained(inputs), inputs.energy.training
        self.fisher *= self.decay
        inputs.energy.eval()
        with torch.enable_grad():
            for x in inputs.train(task, positions).split(1):
                energies = inputs.energies(x, seen)
                drawn = torch.multinomial((-energies.detach()).softmax(1).cpu(), 1, generator=generator)[0]
                gradients = torch.autograd.grad(
                    softmax_loss(energies, drawn), weights, materialize_grads=True
                )
                gradient = torch.cat([part.flatten() for part in gradients])
                self.fisher.addcmul_(gradient, gradient, value=1 / len(positions))
        inputs.energy.train(training)
        self.anchor.copy_(parameters_to_vector(weights).detach())


def _trained(inputs: TaskInputs) -> list[Tensor]:
    return [parameter for parameter in inputs.energy.parameters() if parameter.requires_grad]


class ExperienceReplay(FineTuning):
    """Fine-tuning on each batch together with as many examples from a memory of `capacity`.

    The memory is a uniform sample of the stream so far, so it needs no task boundaries. It holds
    images as they were before augmentation, or their features when those are cached.
    """

    memory: Tensor
    memory_labels: Tensor
    offered: Tensor

    def __init__(self, capacity: int = 500) -> None:
        super().__init__()
        require_positive(capacity=capacity)
        self.capacity = capacity

    def allocate(self, inputs: TaskInputs) -> None:
        blank = inputs.blank()
        check_size(f"a replay memory of {self.capacity} examples", self.capacity * blank.nbytes)
        self.register_buffer("memory", blank.new_zeros(self.capacity, *blank.shape))
        self.register_buffer("memory_labels", blank.new_zeros(self.capacity, dtype=torch.int64))
        self.register_buffer("offered", torch.tensor(0))

    def draw(self, plans: dict[int, Plan], seed: int) -> None:
        offered = int(self.offered)
        for step, plan in plans.items():
            generator, count = stream(seed, "replay", step), len(plan["labels"])
            plan["replayed"] = torch.randperm(min(offered, self.capacity), generator=generator)[:count]
            stored = {}  # of two examples that draw one slot, the later keeps it
            for row, draw in enumerate(torch.rand(count, generator=generator, dtype=torch.float64).tolist()):
                earlier = offered + row
                if (
                    slot := earlier if earlier < self.capacity else int(draw * (earlier + 1))
                ) < self.capacity:
                    stored[slot] = row
            plan["stored"] = torch.tensor([list(stored), list(stored.values())], dtype=torch.int64)
            offered += count

    def extend(self, batch: Batch) -> Batch:
        replayed, (slots, rows) = batch.plan["replayed"], batch.plan["stored"]
        x = torch.cat([batch.x, self.memory[replayed]])
        labels = torch.cat([batch.labels, self.memory_labels[replayed]])
        # Under autocast, features have another type than the memory.
        self.memory[slots], self.memory_labels[slots] = batch.x[rows].to(self.memory), batch.labels[rows]
        self.offered += len(batch.labels)
        return replace(batch, x=x, labels=labels)
