"""Turn an energy, a method and a stream of tasks into one loss for each step."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, Self

import torch
from torch import Tensor, nn

from ebmlab.accel.prefetch import Ahead, Plan
from ebmlab.continual.augmentation import crop_and_flip, draw_crops
from ebmlab.continual.inputs import AccuracyMatrix, TaskInputs, accuracy_row
from ebmlab.continual.methods import Batch, Method, trained_parameters
from ebmlab.continual.tasks import BoundaryAgnostic, BoundaryAware, TaskSplit, draw_mixture
from ebmlab.continual.trunks import FrozenTrunkEnergy
from ebmlab.diversity import SpreadRegulariser, capture_features, regularise, require_bounded
from ebmlab.errors import InputError


class ContinualLearner(nn.Module):
    """Provides the loss of each step of a class-incremental run, and tests the energy after each task.

    You write the training loop. Call `loss(step)` once for each step below `steps`, in order, and take an
    optimiser step after each. Then call `finish()`. The loss is

        the method's loss + beta · regulariser(features).

    The `state_dict()` holds the energy's weights, the accuracies so far, the class order and whatever the
    method remembers. Together with the optimiser's state and the step number, it resumes a run exactly.

    Args:
        energy: A label energy. It maps images `(B, C, H, W)` in [0, 1] and labels `(B, K)` to energies
            `(B, K)`.
        method: The continual-learning method, such as `OneNegative()`.
        split: The data, divided into tasks.
        stream: Chooses the images of each step, and so sets the number of steps and the batch size.
        seed: Seeds the batches, the augmentation and the method's random choices.
        augment: Whether to crop and flip the training images at random.
        beta: The weight of the regulariser.
        regulariser: Maps features `(B, D)` to a scalar to minimise. The default is `SpreadRegulariser()`.
        feature_layer: The name of the energy's submodule whose input is taken as the features. The default
            is its last linear layer.
        feature_labels: Which labels' features are regularised, if the features depend on the label. "own"
            takes each example's true label. "all" sums the regulariser over every label that the method
            scores, and averages the reported diversity over them.

    Attributes:
        steps: The number of steps in the whole run.
        task_ends: For each task, the number of steps after which the energy is tested.

    Example:
        >>> import numpy as np
        >>> from ebmlab.continual import GatedMlpEnergy, OneNegative
        >>> from ebmlab.data import LabelledImages
        >>> x, y = np.random.randint(256, size=(40, 8, 8, 3), dtype=np.uint8), np.arange(40) % 4
        >>> data = LabelledImages.from_arrays("noise", x[:32], y[:32], x[32:], y[32:])
        >>> energy = GatedMlpEnergy(data.image_shape, data.classes, width=16)
        >>> stream = BoundaryAware(steps_per_task=5, batch_size=8)
        >>> learner = ContinualLearner(energy, OneNegative(), TaskSplit(data, tasks=2), stream, seed=0)
        >>> optimiser = torch.optim.Adam(learner.trained_parameters())
        >>> for step in range(learner.steps):
        ...     loss, _ = learner.loss(step)
        ...     optimiser.zero_grad()
        ...     loss.backward()
        ...     optimiser.step()
        >>> [len(row) for row in learner.finish().rows]
        [1, 2]
    """

    class_order: Tensor
    accuracies: Tensor
    tasks_closed: Tensor

    def __init__(
        self,
        energy: nn.Module,
        method: Method,
        split: TaskSplit,
        stream: BoundaryAware | BoundaryAgnostic,
        seed: int,
        *,
        augment: bool = False,
        beta: float = 0.0,
        regulariser: Callable[[Tensor], Tensor] | None = None,
        feature_layer: str | None = None,
        feature_labels: Literal["own", "all"] = "own",
    ) -> None:
        super().__init__()
        self.energy = energy
        self.method = method
        self.split = split
        self.stream = stream
        self.seed = seed
        self.augment = augment
        self.beta = beta
        self.regulariser = regulariser or SpreadRegulariser()
        self.feature_layer = feature_layer
        self.feature_labels = feature_labels
        if feature_labels not in ("own", "all"):
            raise InputError(f"feature_labels must be own or all, not {feature_labels!r}")
        if not self.trained_parameters():
            raise InputError(f"{type(energy).__name__} has no weights to train by gradient descent")
        if method.needs_boundaries and not stream.reveals_tasks:
            raise InputError(f"{type(method).__name__} needs task boundaries: use the boundary-aware stream")

        self.task_ends = stream.task_ends(split.tasks)
        self.steps = self.task_ends[-1]
        self.inputs = TaskInputs(split, energy, augment)
        self.inputs.check_memory(self._tasks_in_memory())
        method.allocate(self.inputs)
        self.register_buffer("class_order", torch.tensor(split.class_order))
        self.register_buffer("accuracies", torch.zeros(split.tasks, split.tasks, dtype=torch.float64))
        self.register_buffer("tasks_closed", torch.tensor(0))
        self._prefetcher = Ahead()
        self.register_load_state_dict_post_hook(_discard_prefetched_plans)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the accuracies on the CPU when the module moves, because Apple's GPUs have no float64."""
        accuracies = self._buffers.pop("accuracies")
        try:
            return super()._apply(fn, recurse)
        finally:
            self._buffers["accuracies"] = accuracies

    def trained_parameters(self) -> list[nn.Parameter]:
        """List the parameters to give to the optimiser.

        Returns:
            The energy's parameters, without those that are frozen.
        """
        return trained_parameters(self.energy)

    def draw(self, step: int) -> dict[int, Tensor]:
        """Choose a step's images. The result maps each task in the batch to positions within that task."""
        sizes = [len(rows) for rows in self.split.train_rows]
        if not self.method.sees_all_tasks:
            return self.stream.draw(sizes, self.seed, step)
        weights = torch.tensor(sizes, dtype=torch.float64)
        return draw_mixture(sizes, weights, self.stream.batch_size, self.seed, step)

    def loss(self, step: int, diagnose: bool = False) -> tuple[Tensor, dict[str, float]]:
        """Draw the batch of one step, and compute its loss.

        If the previous step ended a task, this first tests the energy and fills in that task's row of the
        accuracy matrix. It also updates the method's memory, so call it only once for each step.

        Args:
            step: The step's number, from 0 to `steps - 1`.
            diagnose: Whether to measure the features' diversity and the regulariser's effect too. This
                can cost two more backward passes, but changes no gradient.

        Returns:
            The scalar loss and a dictionary, which is empty unless `diagnose` is true. It then holds
            `diversity`, the features' ϑ, and `gradient_ratio`, the norm of the regulariser term's gradient
            divided by that of the method's loss.
        """
        return self.loss_of(self.batch(step), diagnose)

    def batch(self, step: int) -> Batch:
        """Build the batch of one step. This is the half of `loss` that has side effects.

        It closes a task that has ended, and updates the method's memory and a frozen trunk's statistics.
        """
        if not 0 <= step < self.steps:
            raise InputError(f"this stream has steps 0 to {self.steps - 1}, not {step}")
        task_end = self.task_ends[self._latest_task(step)]
        plan = self._prefetcher.take(step, task_end, self.inputs.device, self._plan_steps)
        tasks = [key for key in plan if isinstance(key, int)]
        x = torch.cat([self.inputs.train(task, plan[task]) for task in tasks])
        batch = Batch(x, plan["labels"], plan["current"], plan["seen"], self.seed, step, plan)
        batch = self.method.extend(batch)
        x = crop_and_flip(batch.x, plan["crops"]) if self.augment else batch.x
        return replace(batch, x=self.inputs.adapt_trunk(x))

    def loss_of(self, batch: Batch, diagnose: bool = False) -> tuple[Tensor, dict[str, float]]:
        """Compute what `loss` returns, for a batch that is already built.

        This half has no side effects and draws no random numbers, so a CUDA graph can replay it.
        """
        if not self.beta and not diagnose:
            loss, _ = self.method.loss(self.inputs, batch)
            return loss, {}
        with capture_features(self.energy, self.feature_layer) as captured:
            loss, true_columns = self.method.loss(self.inputs, batch)
        features = self._select_features(captured, true_columns).to(loss.dtype)
        require_bounded(features)
        parameters = self.trained_parameters() if diagnose else None
        return regularise(loss, features, self._penalty, self.beta, parameters)

    def close_task(self, task: int) -> list[float]:
        """Test the energy right after a task's last optimiser step, and return the accuracies in %.

        Calling this is optional. Otherwise the next `loss` or `finish` closes the task.
        """
        self._close_tasks_before(task + 1)
        return self.accuracies[task, : task + 1].tolist()

    @torch.no_grad()
    def try_energy(self) -> None:
        """Do a dry run on two images, to find an unsuitable energy or feature layer before training."""
        labels = self.split.classes[0, :2].repeat(2, 1)
        was_training = self.energy.training
        self.energy.eval()
        x = self.inputs.adapt_trunk(self.inputs.encode(self.split.data.x_train[:2]))
        with capture_features(self.energy, self.feature_layer) as captured:
            energies = self.inputs.energies(x, labels)
        self.energy.train(was_training)
        if energies.shape != labels.shape:
            raise InputError(
                "a label energy must return one value for each label, but for labels of shape (2, 2) it "
                f"returned the shape {tuple(energies.shape)}"
            )
        features = self._select_features(captured, torch.zeros(2, dtype=torch.long))
        if self.feature_labels == "all" and features.shape[:-2] != (2,):
            raise InputError(
                "the feature layer's input does not depend on the label, so feature_labels=all would be "
                "ignored. Choose a later layer, or leave feature_labels at own."
            )
        self._penalty(features)

    def finish(self) -> AccuracyMatrix:
        """Test the energy after the last optimiser step, and collect the results of the run.

        Returns:
            The accuracy on each task after each task.

        Raises:
            InputError: Training has not reached the last task.
        """
        if self.tasks_closed < self.split.tasks - 1:
            raise InputError(
                f"the stream is still in task {int(self.tasks_closed) + 1} of {self.split.tasks}. "
                f"Call finish() after all {self.steps} steps."
            )
        self._close_tasks_before(self.split.tasks)
        return AccuracyMatrix([row[: task + 1] for task, row in enumerate(self.accuracies.tolist())])

    def _tasks_in_memory(self) -> int:
        """Count the tasks whose training inputs must be held at the same time."""
        if self.method.sees_all_tasks:
            return self.split.tasks
        return 1 if self.stream.reveals_tasks else 2

    def _latest_task(self, step: int) -> int:
        """Return the last task whose images can appear at this step."""
        return bisect_right(self.task_ends, step)

    def _select_features(self, captured: list[Tensor], true_columns: Tensor) -> Tensor:
        """Pick the features to regularise from the feature layer's inputs.

        `true_columns` gives the position of each example's true label among the K labels scored. The result
        is `(B, D)`, or `(K, B, D)` if the features of all labels are wanted.
        """
        shapes = [tuple(features.shape) for features in captured]
        if len(shapes) != 1 or len(shapes[0]) not in (2, 3) or shapes[0][0] != len(true_columns):
            raise InputError(
                "the feature layer must be called once in each step, with an input of shape (B, D) or "
                f"(B, K, D), but its inputs had the shapes {shapes}. Choose another feature_layer."
            )
        features = captured[0]
        is_same_for_all_labels = features.ndim == 2 or features.shape[1] == 1
        if is_same_for_all_labels:
            return features.flatten(1)
        if self.feature_labels == "all":
            return features.transpose(0, 1)
        return features.take_along_dim(true_columns.to(features.device)[:, None, None], 1)[:, 0]

    def _penalty(self, features: Tensor) -> Tensor:
        """Apply the regulariser to `(B, D)` features, or sum it over the labels of `(K, B, D)` features."""
        if features.ndim == 2:
            return self.regulariser(features)
        # `apply_regulariser` would batch the labels, which rounds differently and so changes seeded results.
        return torch.stack([self.regulariser(label_features) for label_features in features]).sum()

    def _close_tasks_before(self, stop: int) -> None:
        """Close each task below `stop` that is still open: test it, notify the method and free its data."""
        if self.class_order.tolist() != self.split.class_order:
            raise InputError(
                f"the loaded state was trained with another class order, {self.class_order.tolist()}. "
                "Build the TaskSplit with that order."
            )
        for task in range(int(self.tasks_closed), stop):
            row = accuracy_row(self.inputs, task)
            self.accuracies[task, : task + 1] = self.accuracies.new_tensor(row)
            if task < self.split.tasks - 1:
                self.method.end_task(self.inputs, task, self.seed)
            if not self.method.sees_all_tasks:
                # A boundary-agnostic stream still draws from this task while the next one fades in.
                first_needed = task + 1 if self.stream.reveals_tasks else task
                self.inputs.forget_before(first_needed)
            self.tasks_closed += 1

    def _plan_steps(self, steps: range) -> list[Plan]:
        """Close any finished tasks, and then make all the random choices for some steps of one task.

        A step's plan maps each task in its batch, by number, to positions within that task. It also holds
        the `labels`, `current` and `seen` of its `Batch`, any `crops`, and whatever the method adds.
        """
        split = self.split
        latest = self._latest_task(steps[0])
        if steps[0] == 0 and split.learnt == 0 and isinstance(self.energy, FrozenTrunkEnergy):
            self.energy.prepare(split.data.x_train[split.train_rows[0]], self.seed)
        self._close_tasks_before(latest)

        seen = split.seen(split.tasks - 1 if self.method.sees_all_tasks else latest)
        plans: dict[int, Plan] = {}
        tasks: set[int] = set()
        for step in steps:
            positions = self.draw(step)
            rows = torch.cat([split.train_rows[task][positions[task]] for task in positions])
            labels = split.data.y_train[rows]
            current = split.classes[list(positions)] if self.stream.reveals_tasks else labels
            plans[step] = {"labels": labels, "current": current.unique(), "seen": seen}
            plans[step].update(positions.items())
            tasks.update(positions)

        if len(steps) > 1:
            # Copy these tasks to the accelerator now, so that no later step has to wait for a transfer.
            for task in sorted(tasks):
                self.inputs.train(task, slice(0))
        self.method.draw(plans, self.seed)
        if self.augment:
            for step, plan in plans.items():
                count = len(plan["labels"]) + len(plan.get("replayed", ()))
                plan["crops"] = draw_crops(count, self.seed, step)
        return list(plans.values())


def _discard_prefetched_plans(learner: ContinualLearner, _: object) -> None:
    """Drop the plans after `load_state_dict`, because they were drawn for the state that it replaced."""
    learner._prefetcher.forget()
