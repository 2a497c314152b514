"""One continual-learning run by gradient descent, as "the loss of step k"."""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Literal, Self

import torch
from torch import Tensor, nn

from ebmlab.accel.prefetch import Ahead, Plan
from ebmlab.continual.inputs import AccuracyMatrix, TaskInputs, accuracy_row, crop_and_flip, draw_crops
from ebmlab.continual.methods import Batch, Method
from ebmlab.continual.tasks import BoundaryAgnostic, BoundaryAware, TaskSplit, draw_mixture
from ebmlab.continual.trunks import FrozenTrunkEnergy
from ebmlab.diversity import SpreadRegulariser, capture_features, regularise, require_bounded
from ebmlab.errors import InputError


class ContinualLearner(nn.Module):
    """Call `loss(k)` once for each k below `steps`, step an optimiser after each, then call `finish()`.

    `loss` also closes a task that has just ended, by filling its row of the accuracy matrix. The
    `state_dict()` holds that matrix, the class order and the method's memory, so it resumes a run.
    The regulariser sees the input of the submodule `feature_layer` (by default the last linear
    layer), for each example's own label. With `feature_labels="all"` it is summed over all labels that
    the method scores, and ϑ is their mean.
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
        self.energy, self.method, self.split, self.stream, self.seed = energy, method, split, stream, seed
        self.augment, self.beta, self.feature_layer = augment, beta, feature_layer
        self.regulariser, self.feature_labels = regulariser or SpreadRegulariser(), feature_labels
        if feature_labels not in ("own", "all"):
            raise InputError(f"feature_labels must be own or all, not {feature_labels!r}")
        if not self.trained_parameters():
            raise InputError(f"{type(energy).__name__} has no weights to train by gradient descent")
        if method.needs_boundaries and not stream.reveals_tasks:
            raise InputError(f"{type(method).__name__} needs task boundaries: use the boundary-aware stream")
        self.task_ends = stream.task_ends(split.tasks)
        self.steps = self.task_ends[-1]
        self.inputs = TaskInputs(split, energy, augment)
        self.inputs.check_memory(split.tasks if method.sees_all_tasks else 1 if stream.reveals_tasks else 2)
        method.allocate(self.inputs)
        self.register_buffer("class_order", torch.tensor(split.class_order))
        self.register_buffer("accuracies", torch.zeros(split.tasks, split.tasks, dtype=torch.float64))
        self.register_buffer("tasks_closed", torch.tensor(0))
        self._ahead = Ahead()
        self.register_load_state_dict_post_hook(_forget_plans)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Leave the accuracies on the CPU when the rest moves: mps has no float64."""
        accuracies = self._buffers.pop("accuracies")
        try:
            return super()._apply(fn, recurse)
        finally:
            self._buffers["accuracies"] = accuracies

    def trained_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.energy.parameters() if parameter.requires_grad]

    def draw(self, step: int) -> dict[int, Tensor]:
        """The step's images, as positions within each task."""
        sizes = [len(rows) for rows in self.split.train_rows]
        if not self.method.sees_all_tasks:
            return self.stream.draw(sizes, self.seed, step)
        weights = torch.tensor(sizes, dtype=torch.float64)
        return draw_mixture(sizes, weights, self.stream.batch_size, self.seed, step)

    def loss(self, step: int, diagnose: bool = False) -> tuple[Tensor, dict[str, float]]:
        """The loss of step `step` and, with `diagnose`, its `diversity` and `gradient_ratio`."""
        return self.loss_of(self.batch(step), diagnose)

    def batch(self, step: int) -> Batch:
        """What the step trains on. This closes a task that has ended, and updates memory and statistics."""
        if not 0 <= step < self.steps:
            raise InputError(f"this stream has steps 0 to {self.steps - 1}, not {step}")
        stop = self.task_ends[bisect_right(self.task_ends, step)]
        plan = self._ahead.take(step, stop, self.inputs.device, self._plans)
        x = torch.cat([self.inputs.train(task, plan[task]) for task in plan if isinstance(task, int)])
        batch = Batch(x, plan["labels"], plan["current"], plan["seen"], self.seed, step, plan)
        batch = self.method.extend(batch)
        x = crop_and_flip(batch.x, plan["crops"]) if self.augment else batch.x
        return replace(batch, x=self.inputs.follow(x))

    def loss_of(self, batch: Batch, diagnose: bool = False) -> tuple[Tensor, dict[str, float]]:
        """`loss` for a `batch`. It draws nothing, changes nothing, and branches on no tensor's value."""
        watching = capture_features(self.energy, self.feature_layer) if self.beta or diagnose else None
        with watching or nullcontext([]) as captured:
            loss, columns = self.method.loss(self.inputs, batch)
        if watching is None:
            return loss, {}
        features = self._features(captured, columns).to(loss.dtype)
        require_bounded(features)
        parameters = self.trained_parameters() if diagnose else None
        return regularise(loss, features, self._penalty, self.beta, parameters)

    def close_task(self, task: int) -> list[float]:
        """Close a task right after its last optimiser step, and return its row of the matrix."""
        self._close_tasks_before(task + 1)
        return self.accuracies[task, : task + 1].tolist()

    @torch.no_grad()
    def try_energy(self) -> None:
        """Score two images, so that an energy or a feature layer that does not fit is found early."""
        labels, training = self.split.classes[0, :2].repeat(2, 1), self.energy.training
        self.energy.eval()
        x = self.inputs.follow(self.inputs.encode(self.split.data.x_train[:2]))
        with capture_features(self.energy, self.feature_layer) as captured:
            energies = self.inputs.energies(x, labels)
        self.energy.train(training)
        if energies.shape != labels.shape:
            raise InputError(
                f"a label energy must give the labels' shape, (2, 2), not {tuple(energies.shape)}"
            )
        features = self._features(captured, torch.zeros(2, dtype=torch.long))
        if self.feature_labels == "all" and features.shape[:-2] != (2,):
            raise InputError("these features are the same for each label, so feature_labels would be ignored")
        self._penalty(features)

    def finish(self) -> AccuracyMatrix:
        """Close the last task, after the last optimiser step."""
        if self.tasks_closed < self.split.tasks - 1:
            raise InputError(
                f"the stream is still in task {int(self.tasks_closed) + 1} of {self.split.tasks}"
            )
        self._close_tasks_before(self.split.tasks)
        return AccuracyMatrix([row[: task + 1] for task, row in enumerate(self.accuracies.tolist())])

    def _features(self, captured: list[Tensor], columns: Tensor) -> Tensor:
        """`(B, D)`, or `(K, B, D)` for all labels. `columns` says where each example's own label is."""
        shapes = [tuple(features.shape) for features in captured]
        if len(shapes) != 1 or len(shapes[0]) not in (2, 3) or shapes[0][0] != len(columns):
            raise InputError(
                f"the feature layer must run once a step, on (B, D) or (B, K, D); it got {shapes}"
            )
        features = captured[0]
        if features.ndim == 2 or features.shape[1] == 1:
            return features.flatten(1)
        if self.feature_labels == "all":
            return features.transpose(0, 1)
        return features.take_along_dim(columns.to(features.device)[:, None, None], 1)[:, 0]

    def _penalty(self, features: Tensor) -> Tensor:
        if features.ndim == 2:
            return self.regulariser(features)
        return torch.stack([self.regulariser(of_label) for of_label in features]).sum()

    def _close_tasks_before(self, latest: int) -> None:
        if self.class_order.tolist() != self.split.class_order:
            raise InputError(f"the loaded state has another class order: {self.class_order.tolist()}")
        for task in range(int(self.tasks_closed), latest):
            row = accuracy_row(self.inputs, task)
            self.accuracies[task, : task + 1] = self.accuracies.new_tensor(row)
            if task < self.split.tasks - 1:
                self.method.end_task(self.inputs, task, self.seed)
            if not self.method.sees_all_tasks:
                # A blended stream still draws on this task while the next fades in.
                self.inputs.forget_before(task + self.stream.reveals_tasks)
            self.tasks_closed += 1

    def _plans(self, steps: range) -> list[Plan]:
        """Get ready for some steps of one task. Under a task's number, a plan has positions within it."""
        split, latest = self.split, bisect_right(self.task_ends, steps[0])
        if steps[0] == 0 and not split.learnt and isinstance(self.energy, FrozenTrunkEnergy):
            self.energy.prepare(split.data.x_train[split.train_rows[0]], self.seed)
        self._close_tasks_before(latest)
        seen = split.seen(split.tasks - 1 if self.method.sees_all_tasks else latest)
        plans: dict[int, Plan] = {}
        tasks: set[int] = set()
        for step in steps:
            drawn = self.draw(step)
            labels = split.data.y_train[torch.cat([split.train_rows[task][drawn[task]] for task in drawn])]
            current = split.classes[list(drawn)] if self.stream.reveals_tasks else labels
            plans[step] = {"labels": labels, "current": current.unique(), "seen": seen}
            plans[step].update(drawn.items())
            tasks.update(drawn)
        for task in sorted(tasks) if len(steps) > 1 else ():
            self.inputs.train(task, slice(0))  # send it now, not at the first step that draws on it
        self.method.draw(plans, self.seed)
        for step, plan in plans.items() if self.augment else ():
            plan["crops"] = draw_crops(len(plan["labels"]) + len(plan.get("replayed", ())), self.seed, step)
        return list(plans.values())


def _forget_plans(learner: ContinualLearner, _: object) -> None:
    learner._ahead.forget()  # they followed from the state that has just been replaced
