"""Two label energies on the same frozen patch features, which are learned from the first task alone."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from ebmlab.continual.discriminant import StreamingDiscriminant
from ebmlab.continual.evaluation import AccuracyMatrix, accuracy_row
from ebmlab.continual.gated import GatedHead
from ebmlab.continual.inputs import TaskInputs
from ebmlab.continual.patches import PatchFeatures
from ebmlab.continual.pixels import to_unit_range
from ebmlab.continual.tasks import TaskSplit
from ebmlab.continual.trunks import FrozenTrunkEnergy, ImageShape
from ebmlab.errors import InputError
from ebmlab.randomness import stream

# Chosen on held-out training images of all classes of CIFAR-10 and CIFAR-100.
FILTERS, PATCH_SIZE, GRID, THRESHOLD = 448, 5, 3, 0.7
UPDATE_BATCH = 1000
SCALING_IMAGES = 500


class QuadraticEnergy(FrozenTrunkEnergy):
    """A Mahalanobis energy over patch features: linear discriminant analysis, learned in closed form.

    It stores no image and needs no pretraining. Use `learn` in place of a `ContinualLearner`.
    """

    kind: ClassVar[str] = "closed-form label energy"
    trunk: PatchFeatures

    def __init__(
        self,
        image_shape: ImageShape,
        classes: int,
        filters: int = FILTERS,
        patch_size: int = PATCH_SIZE,
        grid: int = GRID,
        threshold: float = THRESHOLD,
        ridge: float = 0.005,
    ) -> None:
        super().__init__(PatchFeatures(image_shape, filters, patch_size, grid, threshold))
        self.discriminant = StreamingDiscriminant(self.trunk.size, classes, ridge)

    def head(self, features: Tensor, labels: Tensor) -> Tensor:
        return self.discriminant(features, labels)

    def prepare(self, first_task: Tensor, seed: int) -> None:
        self.trunk.fit(first_task, seed)

    def learn(
        self, split: TaskSplit, seed: int, progress: Callable[[int], object] | None = None
    ) -> AccuracyMatrix:
        """See each training image once, task by task. `progress` gets the number of images seen so far."""
        single_pass, rows = SinglePass(self, split, seed), []
        for step in range(single_pass.steps):
            if row := single_pass.take(step):
                rows.append(row)
            if progress:
                progress(int(self.discriminant.counts.sum()))
        return AccuracyMatrix(rows)


class SinglePass:
    """`QuadraticEnergy.learn`, a batch at a time. The energy's `state_dict()` and the step resume it."""

    def __init__(self, energy: QuadraticEnergy, split: TaskSplit, seed: int) -> None:
        if energy.discriminant.counts.any():
            raise InputError("this energy has already learned from a stream; build a new one")
        self.energy, self.split, self.seed, self.inputs = energy, split, seed, TaskInputs(split, energy)
        self.inputs.check_memory(tasks_held=0)
        self.batches = [
            (task, rows) for task, own in enumerate(split.train_rows) for rows in own.split(UPDATE_BATCH)
        ]
        self.steps = len(self.batches)

    def take(self, step: int) -> list[float] | None:
        """Learn from one batch. If that ends a task, return the task's row of the accuracy matrix."""
        (task, rows), data, inputs = self.batches[step], self.split.data, self.inputs
        if step == 0:
            self.energy.prepare(data.x_train[self.split.train_rows[0]], self.seed)
        features = inputs.encode(data.x_train[rows])
        self.energy.discriminant.update(features, data.y_train[rows].to(inputs.device))
        if step + 1 < self.steps and self.batches[step + 1][0] == task:
            return None
        self.energy.discriminant.solve()
        return accuracy_row(inputs, task)


class GatedPatchEnergy(FrozenTrunkEnergy):
    """The label-gated head of `GatedConvEnergy` on the features of `QuadraticEnergy`, for gradient training.

    With equal settings and seed the features are the same. They are centred and scaled by the first task's.
    """

    trunk: PatchFeatures
    centre: Tensor
    scale: Tensor

    def __init__(
        self,
        image_shape: ImageShape,
        classes: int,
        filters: int = FILTERS,
        patch_size: int = PATCH_SIZE,
        grid: int = GRID,
        threshold: float = THRESHOLD,
        width: int = 256,
    ) -> None:
        super().__init__(PatchFeatures(image_shape, filters, patch_size, grid, threshold))
        self.gated = GatedHead(self.trunk.size, classes, width)
        self.register_buffer("centre", torch.zeros(self.trunk.size))
        self.register_buffer("scale", torch.tensor(1.0))

    def head(self, features: Tensor, labels: Tensor) -> Tensor:
        return self.gated((features - self.centre) / self.scale, labels)

    def prepare(self, first_task: Tensor, seed: int) -> None:
        self.trunk.fit(first_task, seed)
        sample = torch.randperm(len(first_task), generator=stream(seed, "feature scale"))[:SCALING_IMAGES]
        features = self.trunk(to_unit_range(first_task[sample].to(self.centre.device)))
        self.centre.copy_(features.mean(0))
        self.scale.fill_(float((features - self.centre).square().mean().sqrt()) or 1.0)
