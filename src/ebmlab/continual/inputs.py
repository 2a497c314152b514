"""Feed each task's images to an energy, and measure its class-incremental accuracy on them."""

from dataclasses import dataclass
from itertools import chain
from statistics import fmean

import torch
from torch import Tensor, nn

from ebmlab.continual.tasks import TaskSplit
from ebmlab.continual.trunks import FrozenTrunkEnergy, to_unit_range
from ebmlab.errors import DivergenceError, InputError

MAX_CACHE_BYTES = 2 * 2**30
# Evaluation scores batches of this many images, or of this many feature vectors if the trunk is frozen.
IMAGE_BATCH = 100
FEATURE_BATCH = 1000
# A batch is made smaller if it would have more pairs of an image and a label than this.
MAX_PAIRS = 100_000


def caches_features(energy: nn.Module, augment: bool) -> bool:
    """Return whether an image's trunk features are the same at every step, and so are computed only once."""
    return isinstance(energy, FrozenTrunkEnergy) and not augment and not energy.follows_stream


class TaskInputs:
    """Provides the inputs of each task on the energy's device, and evaluates the energy on them.

    An input is either a uint8 `(H, W, C)` image or the floating-point features that a frozen trunk
    computes from it. There are three cases:

    - If the features never change, they are cached, and all inputs are features.
    - If the trunk's batch norm adapts to the stream, training inputs are images until `adapt_trunk`
      turns a whole batch into features. Test features are computed again for each evaluation.
    - Otherwise all inputs are images.

    Features are computed for a whole task at once, in fixed batches, so a resumed run gets the same bits.

    Args:
        split: The tasks and their data.
        energy: The label energy.
        augment: Whether training images are augmented, which rules out caching their features.
    """

    def __init__(self, split: TaskSplit, energy: nn.Module, augment: bool = False) -> None:
        self.split = split
        self.energy = energy
        # In the first two cases, one of these is the energy. Otherwise both are None.
        self._cached_energy: FrozenTrunkEnergy | None = None
        self._adapting_energy: FrozenTrunkEnergy | None = None
        if isinstance(energy, FrozenTrunkEnergy):
            if caches_features(energy, augment):
                self._cached_energy = energy
            elif energy.follows_stream:
                self._adapting_energy = energy
        # Each of these maps a task's number to a tensor.
        self._images_on_device: dict[int, Tensor] = {}
        self._train_features: dict[int, Tensor] = {}
        self._test_inputs: dict[int, Tensor] = {}

    @property
    def device(self) -> torch.device:
        """Return the device that the energy is on."""
        return next(chain(self.energy.parameters(), self.energy.buffers())).device

    @property
    def evaluates_features(self) -> bool:
        """Return whether `test` gives features rather than images."""
        return self._cached_energy is not None or self._adapting_energy is not None

    def check_memory(self, tasks_held: int) -> None:
        """Raise `InputError` if the features of the test set and `tasks_held` tasks would be too large."""
        if self._cached_energy is None:
            return
        largest_tasks = sorted(map(len, self.split.train_rows), reverse=True)[:tasks_held]
        size = (sum(largest_tasks) + len(self.split.data.y_test)) * self.blank().nbytes
        if size > MAX_CACHE_BYTES:
            raise InputError(
                f"the cached features would take {size / 2**30:.1f} GiB; the limit is "
                f"{MAX_CACHE_BYTES / 2**30:g} GiB. Use fewer features or fewer images."
            )

    def blank(self) -> Tensor:
        """Return the input for one black image, which shows the shape and type of training inputs."""
        return self.encode(torch.zeros_like(self.split.data.x_train[:1]))[0]

    def images(self, task: int, positions: Tensor | slice) -> Tensor:
        """Return the uint8 training images at some positions within a task.

        On an accelerator, the whole task is copied there once and stays until `forget_before` drops it.
        """
        images, rows = self.split.data.x_train, self.split.train_rows[task]
        device = self.device
        if device.type == "cpu":
            return images[rows[positions]]
        if task not in self._images_on_device:
            self._images_on_device[task] = images[rows].to(device)
        return self._images_on_device[task].to(device)[positions]

    def train(self, task: int, positions: Tensor | slice) -> Tensor:
        """Return the training inputs at some positions within a task."""
        if self._cached_energy is None:
            return self.images(task, positions)
        if task not in self._train_features:
            self._train_features[task] = self.encode(self.split.data.x_train[self.split.train_rows[task]])
        return self._train_features[task].to(self.device)[positions]

    def test(self, task: int) -> Tensor:
        """Return all the test inputs of a task."""
        if task not in self._test_inputs:
            self._test_inputs[task] = self.encode(self.split.data.x_test[self.split.test_rows[task]])
        inputs = self._test_inputs[task].to(self.device)
        if self._adapting_energy is not None:
            return self._adapting_energy.encode(inputs)
        return inputs

    @torch.no_grad()
    def adapt_trunk(self, inputs: Tensor) -> Tensor:
        """Turn a training batch into features if the trunk's batch norm adapts, or else return it as it is.

        This updates the running statistics, so that computing the loss afterwards has no side effects.
        """
        if self._adapting_energy is None:
            return inputs
        return self._adapting_energy.trunk(to_unit_range(inputs))

    def forget_before(self, task: int) -> None:
        """Free the training images and features that are held for all earlier tasks."""
        for held in (self._images_on_device, self._train_features):
            for earlier in range(task):
                held.pop(earlier, None)

    def encode(self, images: Tensor) -> Tensor:
        """Move uint8 `(N, H, W, C)` images to the device, and turn them into features if those are cached."""
        images = images.to(self.device)
        if self._cached_energy is None:
            return images
        return self._cached_energy.encode(images)

    def energies(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Compute the `(B, K)` energies of B inputs. `labels` is `(B, K)`, or `(K,)` if all share them."""
        labels = labels.to(inputs.device).expand(len(inputs), -1)
        frozen_energy = self._cached_energy or self._adapting_energy
        if frozen_energy is not None and inputs.is_floating_point():
            return frozen_energy.head(inputs, labels)
        return self.energy(to_unit_range(inputs), labels)


@dataclass(frozen=True)
class AccuracyMatrix:
    """Holds the test accuracy on each task after each stage of training, and summarises it.

    Each test image is assigned the label of lowest energy among all the classes seen so far.

    Args:
        rows: A lower triangle of percentages. `rows[i][j]` is the accuracy on task j after training on
            tasks 0 to i, for j <= i.

    Example:
        >>> matrix = AccuracyMatrix([[90.0], [60.0, 80.0]])
        >>> matrix.curve
        [90.0, 70.0]
        >>> matrix.final, matrix.average, matrix.forgetting
        (70.0, 80.0, 30.0)
    """

    rows: list[list[float]]

    @property
    def curve(self) -> list[float]:
        """Return the mean accuracy over the tasks seen so far, after each task."""
        return [fmean(row) for row in self.rows]

    @property
    def final(self) -> float:
        """Return the mean accuracy over all tasks at the end of training."""
        return self.curve[-1]

    @property
    def average(self) -> float:
        """Return the mean of `curve`, which is also known as the average incremental accuracy."""
        return fmean(self.curve)

    @property
    def forgetting(self) -> float:
        """Return the mean fall from a task's best earlier accuracy to its final one, in percentage points.

        The last task has no earlier accuracy and is left out. With only one task, the result is 0.
        """
        *earlier, last = self.rows
        drops = [max(row[task] for row in earlier[task:]) - last[task] for task in range(len(earlier))]
        return fmean(drops) if drops else 0.0


@torch.no_grad()
def accuracy_row(inputs: TaskInputs, latest: int) -> list[float]:
    """Measure the test accuracy, in %, on each of tasks 0 to `latest`, predicting among all their classes.

    The energy runs in evaluation mode. Otherwise batch norm could infer the task from the rest of a batch.
    """
    split = inputs.split
    seen = split.seen(latest)
    batch_size = min(FEATURE_BATCH if inputs.evaluates_features else IMAGE_BATCH, MAX_PAIRS // len(seen))
    was_training = inputs.energy.training
    inputs.energy.eval()
    try:
        row = []
        for task in range(latest + 1):
            energies = torch.cat([inputs.energies(x, seen) for x in inputs.test(task).split(batch_size)])
            if not energies.isfinite().all():
                raise DivergenceError(f"the energies of test images are not finite after task {latest + 1}")
            correct = seen[energies.argmin(1).cpu()] == split.data.y_test[split.test_rows[task]]
            row.append(100 * int(correct.sum()) / len(correct))
        return row
    finally:
        inputs.energy.train(was_training)
