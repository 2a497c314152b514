"""Define the continual-learning methods, which give a batch's loss and say what is kept of earlier tasks."""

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
    """Draw a negative for each of `(B,)` labels, uniformly from the entries of `pool` that differ from it.

    If no entry differs, the label itself is returned, and `one_negative_loss` ignores that example.
    """
    allowed = labels[:, None] != pool
    # The allowed entry with the largest random key is a uniform draw.
    keys = torch.rand(allowed.shape, generator=generator).masked_fill_(~allowed, -1)
    return pool[keys.argmax(1)]


def one_negative_loss(energies: Tensor, pairs: Tensor) -> Tensor:
    """Compute the batch mean of softplus(E(x, y) - E(x, y⁻)). An example with y⁻ = y contributes zero.

    `pairs` is `(B, 2)`, with the true label y first and the negative y⁻ second. `energies` are theirs.
    """
    has_negative = pairs[:, 0] != pairs[:, 1]
    return (functional.softplus(energies[:, 0] - energies[:, 1]) * has_negative).mean()


def softmax_loss(energies: Tensor, true_columns: Tensor) -> Tensor:
    """Compute the cross-entropy of the logits -E, given `(B, K)` energies and each true label's column."""
    return functional.cross_entropy(-energies, true_columns.to(energies.device))


def trained_parameters(energy: nn.Module) -> list[nn.Parameter]:
    """List an energy's parameters, without those that are frozen."""
    return [parameter for parameter in energy.parameters() if parameter.requires_grad]


@dataclass(frozen=True)
class Batch:
    """Holds the examples of one step. Every tensor is on the energy's device.

    Attributes:
        x: The inputs: uint8 `(B, H, W, C)` images, or a frozen trunk's `(B, D)` features.
        labels: The true labels, of shape `(B,)`.
        current: The current task's classes, sorted. If the stream hides the task boundaries, these are
            the distinct labels in the batch.
        seen: All the classes seen so far, sorted.
        seed: The run's seed.
        step: The step's number.
        plan: The step's random choices, including those that the method's `draw` added.
    """

    x: Tensor
    labels: Tensor
    current: Tensor
    seen: Tensor
    seed: int
    step: int
    plan: Plan


class Method(nn.Module):
    """Defines how an energy learns from a stream of tasks. A subclass must implement `loss`.

    `ContinualLearner` calls `allocate` once, then `draw`, `extend` and `loss` for each step, and `end_task`
    between tasks. Whatever a method remembers must be in its buffers, so that checkpoints include it.

    Attributes:
        needs_boundaries: Whether the method works only with a boundary-aware stream.
        sees_all_tasks: Whether its batches come from all tasks at once, whatever the stream's order.
    """

    kind: ClassVar[str] = "continual method"
    needs_boundaries: ClassVar[bool] = False
    sees_all_tasks: ClassVar[bool] = False

    def allocate(self, inputs: TaskInputs) -> None:
        """Register any buffers whose size depends on the energy or the data."""

    def draw(self, plans: dict[int, Plan], seed: int) -> None:
        """Add the method's random choices, as int64 tensors, to the plans of the coming steps.

        `plans` maps each step to its plan, which already has the batch's `labels` and `current` on the CPU.
        """

    def extend(self, batch: Batch) -> Batch:
        """Return the batch to train on, possibly with more examples. Augmentation is applied afterwards."""
        return batch

    def loss(self, inputs: TaskInputs, batch: Batch) -> tuple[Tensor, Tensor]:
        """Compute the loss of a batch, with exactly one call of the energy.

        Args:
            inputs: Evaluates the energy, through `inputs.energies(batch.x, labels)`.
            batch: The step's B examples.

        Returns:
            The scalar loss, and the `(B,)` column of each example's true label among the labels scored.
        """
        raise NotImplementedError

    def end_task(self, inputs: TaskInputs, task: int, seed: int) -> None:
        """Take what the method needs from a finished task's data. The last task is skipped."""


class OneNegative(Method):
    """Contrasts each example's true label y with one negative label y⁻, as Li et al. do.

    The loss is the batch mean of

        softplus(E(x, y) - E(x, y⁻)).

    Negatives come from the current classes, so the energies of earlier classes are not pushed up. Nothing
    is stored or replayed. An example for which there is no other class contributes zero.

    Args:
        negatives: How y⁻ is drawn. "classes" draws it uniformly from the other current classes, as Li et
            al. do on CIFAR-10 and MNIST. "examples" takes the label of a random example of another class
            in the batch, as they do on CIFAR-100.
    """

    def __init__(self, negatives: Literal["classes", "examples"] = "classes") -> None:
        super().__init__()
        if negatives not in ("classes", "examples"):
            raise InputError(f"negatives must be classes or examples, not {negatives!r}")
        self.negatives = negatives

    def draw(self, plans: dict[int, Plan], seed: int) -> None:
        """Add `pairs` to each plan: the true and the negative label of each example, of shape `(B, 2)`."""
        for step, plan in plans.items():
            pool = plan["current"] if self.negatives == "classes" else plan["labels"]
            negatives = draw_negatives(plan["labels"], pool, stream(seed, "negatives", step))
            plan["pairs"] = torch.stack([plan["labels"], negatives], 1)

    def loss(self, inputs: TaskInputs, batch: Batch) -> tuple[Tensor, Tensor]:
        """Compute the contrastive loss of a batch. `ContinualLearner` calls this at each step.

        Args:
            inputs: Evaluates the energy, through `inputs.energies(batch.x, labels)`.
            batch: The step's B examples.

        Returns:
            The scalar loss, and the `(B,)` column of each example's true label among the labels scored.
        """
        pairs = batch.plan["pairs"]
        true_columns = torch.zeros_like(batch.labels)
        return one_negative_loss(inputs.energies(batch.x, pairs), pairs), true_columns


class FineTuning(Method):
    """Trains with cross-entropy over all the classes seen so far, and does nothing against forgetting.

    The loss is the batch mean of

        E(x, y) + log Σ exp(-E(x, k)),

    where k runs over the classes seen. It is the usual lower baseline. It takes no arguments.
    """

    def candidates(self, batch: Batch) -> Tensor:
        """Return the sorted classes over which the softmax is taken."""
        return batch.seen

    def loss(self, inputs: TaskInputs, batch: Batch) -> tuple[Tensor, Tensor]:
        """Compute the cross-entropy of a batch. `ContinualLearner` calls this at each step.

        Args:
            inputs: Evaluates the energy, through `inputs.energies(batch.x, labels)`.
            batch: The step's B examples.

        Returns:
            The scalar loss, and the `(B,)` column of each example's true label among the labels scored.
        """
        candidates = self.candidates(batch)
        true_columns = torch.searchsorted(candidates, batch.labels)
        return softmax_loss(inputs.energies(batch.x, candidates), true_columns), true_columns


class LabelsTrick(FineTuning):
    """Trains with cross-entropy over the current classes only, so earlier classes are never penalised.

    The loss is the batch mean of

        E(x, y) + log Σ exp(-E(x, k)),

    where k runs over the current task's classes or, in a boundary-agnostic stream, over the labels in the
    batch. It takes no arguments.
    """

    def candidates(self, batch: Batch) -> Tensor:
        return batch.current


class JointTraining(FineTuning):
    """Trains with cross-entropy on all tasks at once, as an upper baseline for continual learning.

    It takes as many steps as the stream has, and draws each batch from the whole training set. Only its
    final accuracy is comparable with that of other methods. It takes no arguments.
    """

    sees_all_tasks = True


class OnlineEwc(FineTuning):
    """Adds online elastic weight consolidation to fine-tuning: a penalty on moving important weights.

    With θ* the weights at the end of the previous task, the loss is

        cross-entropy + (strength / 2) Σ F_i (θ_i - θ*_i)².

    After each task, F becomes `decay` times itself plus the diagonal of that task's Fisher information.
    This is estimated with labels drawn from the model. The method needs a boundary-aware stream.

    Args:
        strength: The weight of the penalty.
        decay: The factor, from 0 to 1, by which earlier tasks' Fisher information shrinks after each task.
        samples: The number of a task's images from which its Fisher information is estimated.
    """

    needs_boundaries = True
    fisher: Tensor
    anchor: Tensor

    def __init__(self, strength: float = 100.0, decay: float = 1.0, samples: int = 200) -> None:
        super().__init__()
        require_positive(strength=strength, samples=samples)
        if not 0 <= decay <= 1:
            raise InputError(f"decay must be from 0 to 1, not {decay}")
        self.strength = strength
        self.decay = decay
        self.samples = samples

    def allocate(self, inputs: TaskInputs) -> None:
        """Register F as `fisher` and θ* as `anchor`. F starts at zero, so the first task has no penalty."""
        weights = parameters_to_vector(trained_parameters(inputs.energy))
        self.register_buffer("fisher", torch.zeros_like(weights))
        self.register_buffer("anchor", torch.zeros_like(weights))

    def loss(self, inputs: TaskInputs, batch: Batch) -> tuple[Tensor, Tensor]:
        """Compute the cross-entropy of a batch plus the penalty. `ContinualLearner` calls this at each step.

        Args:
            inputs: Evaluates the energy, through `inputs.energies(batch.x, labels)`.
            batch: The step's B examples.

        Returns:
            The scalar loss, and the `(B,)` column of each example's true label among the labels scored.
        """
        loss, true_columns = super().loss(inputs, batch)
        change = parameters_to_vector(trained_parameters(inputs.energy)) - self.anchor
        return loss + self.strength / 2 * torch.dot(self.fisher * change, change), true_columns

    def end_task(self, inputs: TaskInputs, task: int, seed: int) -> None:
        """Add the task's Fisher information to F, and make the present weights the new θ*."""
        generator = stream(seed, "fisher", task)
        seen = inputs.split.seen(task)
        positions = torch.randperm(len(inputs.split.train_rows[task]), generator=generator)[: self.samples]
        weights = trained_parameters(inputs.energy)
        was_training = inputs.energy.training
        self.fisher *= self.decay
        inputs.energy.eval()
        with torch.enable_grad():
            for x in inputs.train(task, positions).split(1):
                energies = inputs.energies(x, seen)
                probabilities = (-energies.detach()).softmax(1).cpu()
                drawn_column = torch.multinomial(probabilities, 1, generator=generator)[0]
                loss = softmax_loss(energies, drawn_column)
                gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
                gradient = torch.cat([part.flatten() for part in gradients])
                self.fisher.addcmul_(gradient, gradient, value=1 / len(positions))
        inputs.energy.train(was_training)
        self.anchor.copy_(parameters_to_vector(weights).detach())


class ExperienceReplay(FineTuning):
    """Fine-tunes on each batch together with an equal number of examples from a memory.

    The memory is filled by reservoir sampling, so it is a uniform sample of the stream so far and needs no
    task boundaries. It holds images from before augmentation, or their features if those are cached. If it
    holds less than a batch, all of it is replayed.

    Args:
        capacity: The number of examples that the memory holds.
    """

    memory: Tensor
    memory_labels: Tensor
    offered: Tensor  # The number of examples that the stream has shown so far.

    def __init__(self, capacity: int = 500) -> None:
        super().__init__()
        require_positive(capacity=capacity)
        self.capacity = capacity

    def allocate(self, inputs: TaskInputs) -> None:
        """Register an empty memory for inputs of this run's shape and type."""
        blank = inputs.blank()
        check_size(f"a replay memory of {self.capacity} examples", self.capacity * blank.nbytes)
        self.register_buffer("memory", blank.new_zeros(self.capacity, *blank.shape))
        self.register_buffer("memory_labels", blank.new_zeros(self.capacity, dtype=torch.int64))
        self.register_buffer("offered", torch.tensor(0))

    def draw(self, plans: dict[int, Plan], seed: int) -> None:
        """Add to each plan the memory slots that are `replayed`, and the examples that are then `stored`."""
        offered = int(self.offered)
        for step, plan in plans.items():
            generator = stream(seed, "replay", step)
            count = len(plan["labels"])
            plan["replayed"] = torch.randperm(min(offered, self.capacity), generator=generator)[:count]
            plan["stored"] = self._draw_slots(count, offered, generator)
            offered += count

    def extend(self, batch: Batch) -> Batch:
        """Append the replayed examples to the batch, and then store some of the batch in the memory."""
        replayed = batch.plan["replayed"]
        x = torch.cat([batch.x, self.memory[replayed]])
        labels = torch.cat([batch.labels, self.memory_labels[replayed]])

        slots, rows = batch.plan["stored"]
        # Under autocast, the features have a different type from the memory.
        self.memory[slots] = batch.x[rows].to(self.memory)
        self.memory_labels[slots] = batch.labels[rows]
        self.offered += len(batch.labels)
        return replace(batch, x=x, labels=labels)

    def _draw_slots(self, count: int, offered: int, generator: torch.Generator) -> Tensor:
        """Run reservoir sampling on a batch of `count` examples that follows `offered` earlier ones.

        The result has two rows: the slots to overwrite, and the row of the batch that goes into each.
        """
        uniforms = torch.rand(count, generator=generator, dtype=torch.float64).tolist()
        row_of_slot = {}  # If two examples draw the same slot, the later one keeps it.
        for row, uniform in enumerate(uniforms):
            position = offered + row
            slot = position if position < self.capacity else int(uniform * (position + 1))
            if slot < self.capacity:
                row_of_slot[slot] = row
        return torch.tensor([list(row_of_slot), list(row_of_slot.values())], dtype=torch.int64)
