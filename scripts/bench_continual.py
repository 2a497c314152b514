"""Time continual learning at Li et al.'s sizes, against a plain PyTorch version of the same networks.

The plain version loads one image at a time with torchvision, multiplies by dense masks and caches no
features. Like ours, it runs its trunk once for each image, however many labels it scores. It is timed with
PyTorch's default Adam, and again with the fused Adam that we use. Only time is measured, so the images are
random pixels in CIFAR's shape.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from ebmlab.accel.prefetch import STEPS_AHEAD
from ebmlab.continual import (
    BoundaryAware,
    ContinualLearner,
    GatedConvEnergy,
    MaskedEnergy,
    OneNegative,
    Pretraining,
    TaskSplit,
)
from ebmlab.continual.inputs import TaskInputs, accuracy_row
from ebmlab.continual.replayed import ReplayedLoss
from ebmlab.continual.trunks import CIFAR10_STATISTICS, CIFAR100_STATISTICS
from ebmlab.data.images import LabelledImages
from ebmlab.runs.devices import computing

Work = Callable[[], object]
THREADS = 2


@dataclass(frozen=True)
class Setup:
    """Holds the benchmark's sizes. With `brief`, it is a dry run that is too short to measure anything."""

    device: torch.device
    batch_size: int = 128
    rounds: int = 5
    train_images: int = 12_800
    test_images: int = 10_000
    plain_test_images: int = 64  # The plain version is too slow to test on all the images.
    brief: bool = False

    def steps_per_round(self, on_cpu: int) -> list[int]:
        """Return how many steps make one round, for each of the three versions in `StepTimes`."""
        if self.brief:
            return [1, 1, 1]
        if self.device.type == "cpu":
            return [on_cpu, on_cpu, on_cpu]
        # On an accelerator, ours prepares many steps at once, and a round must include that work.
        return [20, 20, STEPS_AHEAD]


class StepTimes(NamedTuple):
    """Holds the milliseconds that one training step takes in each version."""

    plain: float
    plain_with_fused_adam: float
    ours: float


class EvaluationTimes(NamedTuple):
    """Holds the milliseconds that testing 1,000 images takes in each version."""

    plain: float
    ours: float


class PlainImages(Dataset):
    """Passes each image through Pillow and torchvision's transforms, as torchvision's CIFAR does."""

    def __init__(self, images: Tensor, labels: Tensor, preprocessing: list[Callable]) -> None:
        self.images = images.numpy()
        self.labels = labels.tolist()
        self.transform = transforms.Compose(preprocessing)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[row])), self.labels[row]


class PlainGated(nn.Module):
    """Computes the CIFAR-10 energy, `GatedConvEnergy`, with standard layers."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in ((3, 32), (32, 64)):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]
            layers += [nn.Conv2d(outputs, outputs, 3), nn.ReLU(), nn.MaxPool2d(2)]
        self.trunk = nn.Sequential(*layers, nn.Flatten(), nn.Linear(2304, 1024))
        self.embedding = nn.Embedding(10, 1024)
        self.output = nn.Linear(1024, 1)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return self.output(self.trunk(x)[:, None] * self.embedding(labels).softmax(-1) * 1024)[..., 0]


class PlainMasked(nn.Module):
    """Computes the CIFAR-100 energy with dense masks. It copies our weights, to allow a comparison."""

    def __init__(self, ours: MaskedEnergy) -> None:
        super().__init__()
        self.trunk = ours.trunk.layers[1:]  # The data loader standardises the images instead.
        self.first = nn.Linear(1024, 2000)
        self.second = nn.Linear(2000, 2000)
        self.output = nn.Linear(2000, 1)
        for name in ("first", "second", "output"):
            getattr(self, name).load_state_dict(getattr(ours, name).state_dict())
        self.masks = ours.masks.float()

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        hidden = (self.first(self.trunk(x))[:, None] * self.masks[0, labels]).relu()
        return -self.output((self.second(hidden) * self.masks[1, labels]).relu())[..., 0]


def random_images(classes: int, train: int, test: int) -> LabelledImages:
    pixels = np.random.default_rng(0).integers(256, size=(train + test, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(train + test) % classes
    return LabelledImages.from_arrays("noise", pixels[:train], labels[:train], pixels[train:], labels[train:])


def make_step(parameters: list[nn.Parameter], next_loss: Callable[[], Tensor], fused: bool = True) -> Work:
    """Return a function that takes one step of Adam on the next loss."""
    # With None, PyTorch chooses its default implementation. False would force the slowest one.
    optimiser = torch.optim.Adam(parameters, 1e-4, fused=True if fused else None)

    def step() -> None:
        optimiser.zero_grad()
        next_loss().backward()
        optimiser.step()

    return step


def plain_steps(
    model: nn.Module, split: TaskSplit, preprocessing: list[Callable], setup: Setup
) -> list[Work]:
    """Return the plain version's training step on the first task, with the default and with fused Adam."""
    rows = split.train_rows[0]
    images = PlainImages(split.data.x_train[rows], split.data.y_train[rows], preprocessing)

    def losses() -> Iterator[Tensor]:
        while True:
            for x, y in DataLoader(images, setup.batch_size, shuffle=True, drop_last=True):
                negatives = y[torch.multinomial((y[:, None] != y).float(), 1)[:, 0]]
                energies = model(x.to(setup.device), torch.stack([y, negatives], 1).to(setup.device))
                yield functional.softplus(energies[:, 0] - energies[:, 1]).mean()

    weights = [weight for weight in model.to(setup.device).parameters() if weight.requires_grad]
    return [make_step(weights, partial(next, losses()), fused) for fused in (False, True)]


def our_step(energy: nn.Module, method: OneNegative, split: TaskSplit, augment: bool, setup: Setup) -> Work:
    """Return our training step, built as a run builds it."""
    stream = BoundaryAware(5000, setup.batch_size)
    learner = ContinualLearner(energy, method, split, stream, seed=0, augment=augment).to(setup.device)
    step_numbers = count()
    loss = ReplayedLoss(learner)
    return make_step(learner.trained_parameters(), lambda: loss(next(step_numbers))[0])


def median_milliseconds(setup: Setup, versions: list[Work], calls_per_round: list[int]) -> list[float]:
    """Time one call of each version. They take turns, so that a busy machine slows them all alike."""
    times: list[list[float]] = [[] for _ in versions]
    synchronize = getattr(torch, setup.device.type).synchronize
    for _ in range(1 + setup.rounds):
        for work, calls, version_times in zip(versions, calls_per_round, times, strict=True):
            synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            synchronize()
            version_times.append(1000 * (time.perf_counter() - start) / calls)
    # The first round only warms up.
    return [statistics.median(version_times[1:]) for version_times in times]


def time_cifar10(setup: Setup) -> StepTimes:
    split = TaskSplit(random_images(10, setup.train_images, 10), tasks=5)
    preprocessing = [
        transforms.RandomCrop(32, padding=4),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(*CIFAR10_STATISTICS),
    ]
    ours = our_step(GatedConvEnergy((3, 32, 32), 10), OneNegative(), split, augment=True, setup=setup)
    versions = [*plain_steps(PlainGated(), split, preprocessing, setup), ours]
    return StepTimes(*median_milliseconds(setup, versions, setup.steps_per_round(on_cpu=4)))


def time_cifar100(setup: Setup) -> tuple[StepTimes, EvaluationTimes]:
    data = random_images(100, setup.train_images, setup.test_images)
    split = TaskSplit(data, tasks=10)
    energy = MaskedEnergy((3, 32, 32), 100)
    energy.load_trunk(Pretraining(data, seed=0).state_dict())
    plain = PlainMasked(energy.to(setup.device)).to(setup.device)
    preprocessing = [transforms.ToTensor(), transforms.Normalize(*CIFAR100_STATISTICS)]

    # Evaluation comes first, while both versions still have the same weights.
    evaluation = time_cifar100_evaluation(energy, plain, split, preprocessing, setup)
    ours = our_step(energy, OneNegative("examples"), split, augment=False, setup=setup)
    versions = [*plain_steps(plain, split, preprocessing, setup), ours]
    return StepTimes(*median_milliseconds(setup, versions, setup.steps_per_round(on_cpu=8))), evaluation


def time_cifar100_evaluation(
    energy: MaskedEnergy, plain: PlainMasked, split: TaskSplit, preprocessing: list[Callable], setup: Setup
) -> EvaluationTimes:
    """Check that both versions give the same energies for all 100 labels, and then time them."""
    data, device = split.data, setup.device
    subset = slice(setup.plain_test_images)
    loader = DataLoader(PlainImages(data.x_test[subset], data.y_test[subset], preprocessing), batch_size=16)

    @torch.no_grad()
    def plain_energies() -> Tensor:
        labels = torch.arange(100, device=device)
        return torch.cat([plain(x.to(device), labels.expand(len(x), -1)) for x, _ in loader])

    inputs = TaskInputs(split, energy)
    with torch.no_grad():
        our_energies = inputs.energies(inputs.encode(data.x_test[subset]), torch.arange(100))
    torch.testing.assert_close(our_energies, plain_energies())

    versions = [plain_energies, partial(accuracy_row, inputs, split.tasks - 1)]
    plain_time, our_time = median_milliseconds(setup, versions, calls_per_round=[1, 1])
    return EvaluationTimes(1000 * plain_time / setup.plain_test_images, 1000 * our_time / len(data.y_test))


def results_table(
    setup: Setup, cifar10: StepTimes, cifar100: StepTimes, evaluation: EvaluationTimes
) -> Table:
    method = "a dry run that measures nothing" if setup.brief else f"median of {setup.rounds} rounds"
    table = Table(
        "Work",
        "Plain, ms",
        "Ours, ms",
        "Speed-up",
        title=f"Continual learning on {setup.device}: batch {setup.batch_size}, {THREADS} threads, {method}",
        caption="Ours caches a frozen trunk's features, so each image passes through it once in a whole run.",
    )
    rows = [
        ("CIFAR-10 training step", cifar10.plain, cifar10.ours),
        ("  plain with fused Adam", cifar10.plain_with_fused_adam, cifar10.ours),
        ("CIFAR-100 training step", cifar100.plain, cifar100.ours),
        ("  plain with fused Adam", cifar100.plain_with_fused_adam, cifar100.ours),
        ("CIFAR-100 evaluation, 1,000 images", evaluation.plain, evaluation.ours),
    ]
    for name, plain, ours in rows:
        table.add_row(name, f"{plain:.1f}", f"{ours:.1f}", f"{plain / ours:.2f}×")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--brief", action="store_true", help="do a dry run, too short to measure anything")
    options = parser.parse_args()
    setup = Setup(options.device)
    if options.brief:
        setup = replace(
            setup, batch_size=8, rounds=1, train_images=200, test_images=100, plain_test_images=2, brief=True
        )
    if setup.device.type == "cuda":
        torch.cuda.set_device(setup.device.index or 0)  # `synchronize` waits for the current device.
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    # Both versions get the numerical settings of a real run.
    with computing({"device": str(setup.device), "trainer": {}}):
        cifar10 = time_cifar10(setup)
        cifar100, evaluation = time_cifar100(setup)
    Console().print(results_table(setup, cifar10, cifar100, evaluation))


if __name__ == "__main__":
    main()
