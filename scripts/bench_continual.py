"""Continual learning at Li et al.'s sizes, against a plain implementation of the same mathematics.

The peer has a per-image torchvision loader, dense masks and no cache. Like ours, it runs its trunk once
an image. It is timed with PyTorch's default Adam, and again with the fused one that ours uses.
Images are random pixels of CIFAR's shape, as only time is measured.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from itertools import count

import numpy as np
import torch
from PIL import Image
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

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
from ebmlab.continual.trunks import CIFAR10_MEAN, CIFAR100_STATISTICS
from ebmlab.data.images import LabelledImages

BATCH = 128
ROUNDS = 5
PLAIN_TEST_IMAGES = 64

Work = Callable[[], object]


class PlainImages(Dataset):
    def __init__(self, images: Tensor, labels: Tensor, steps: list) -> None:
        self.images, self.labels, self.transform = images.numpy(), labels.tolist(), transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[row])), self.labels[row]


class PlainGated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in (3, 32), (32, 64):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]
            layers += [nn.Conv2d(outputs, outputs, 3), nn.ReLU(), nn.MaxPool2d(2)]
        self.trunk = nn.Sequential(*layers, nn.Flatten(), nn.Linear(2304, 1024))
        self.embedding, self.output = nn.Embedding(10, 1024), nn.Linear(1024, 1)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        return self.output(self.trunk(x)[:, None] * self.embedding(labels).softmax(-1) * 1024)[..., 0]


class PlainMasked(nn.Module):
    """Takes the weights of ours, so that their energies can be compared."""

    def __init__(self, ours: MaskedEnergy) -> None:
        super().__init__()
        self.trunk = ours.trunk.layers[1:]
        self.first, self.second, self.output = (
            nn.Linear(1024, 2000),
            nn.Linear(2000, 2000),
            nn.Linear(2000, 1),
        )
        for name in "first", "second", "output":
            getattr(self, name).load_state_dict(getattr(ours, name).state_dict())
        self.masks = ours.masks.float()

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        hidden = (self.first(self.trunk(x))[:, None] * self.masks[0, labels]).relu()
        return -self.output((self.second(hidden) * self.masks[1, labels]).relu())[..., 0]


def random_images(classes: int, train: int, test: int) -> LabelledImages:
    pixels = np.random.default_rng(0).integers(256, size=(train + test, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(train + test) % classes
    return LabelledImages.from_arrays("noise", pixels[:train], labels[:train], pixels[train:], labels[train:])


def training(parameters: list[nn.Parameter], loss: Callable[[], Tensor], fused: bool = True) -> Work:
    optimiser = torch.optim.Adam(parameters, 1e-4, fused=fused or None)

    def step() -> None:
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()

    return step


def plain_steps(model: nn.Module, split: TaskSplit, steps: list) -> list[Work]:
    rows = split.train_rows[0]
    images = PlainImages(split.data.x_train[rows], split.data.y_train[rows], steps)

    def losses() -> Iterator[Tensor]:
        while True:
            for x, y in DataLoader(images, BATCH, shuffle=True, drop_last=True):
                negatives = y[torch.multinomial((y[:, None] != y).float(), 1)[:, 0]]
                energies = model(x, torch.stack([y, negatives], 1))
                yield functional.softplus(energies[:, 0] - energies[:, 1]).mean()

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return [training(weights, losses().__next__, fused) for fused in (False, True)]


def our_step(energy: nn.Module, method: OneNegative, split: TaskSplit, augment: bool) -> Work:
    learner = ContinualLearner(energy, method, split, BoundaryAware(5000, BATCH), seed=0, augment=augment)
    steps = count()
    return training(learner.trained_parameters(), lambda: learner.loss(next(steps))[0])


def race(*rivals: Work, repeats: int) -> list[float]:
    """Median milliseconds a call. The rivals take turns, so that a busy spell slows them all."""
    times: list[list[float]] = [[] for _ in rivals]
    for _ in range(ROUNDS + 1):
        for work, own in zip(rivals, times, strict=True):
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            own.append(1000 * (time.perf_counter() - start) / repeats)
    return [statistics.median(own[1:]) for own in times]


def cifar10_step() -> list[float]:
    split = TaskSplit(random_images(10, 12_800, 10), 5)
    steps = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    steps.append(transforms.Normalize(CIFAR10_MEAN, (0.2023, 0.1994, 0.2010)))
    ours = our_step(GatedConvEnergy((3, 32, 32), 10), OneNegative(), split, augment=True)
    return race(*plain_steps(PlainGated(), split, steps), ours, repeats=4)


def cifar100() -> tuple[list[float], list[float]]:
    data = random_images(100, 12_800, 10_000)
    split, energy = TaskSplit(data, 10), MaskedEnergy((3, 32, 32), 100)
    energy.load_trunk(Pretraining(data, seed=0).state_dict())
    plain = PlainMasked(energy)
    steps = [transforms.ToTensor(), transforms.Normalize(*CIFAR100_STATISTICS)]
    test = PlainImages(data.x_test[:PLAIN_TEST_IMAGES], data.y_test[:PLAIN_TEST_IMAGES], steps)

    @torch.no_grad()
    def plain_energies() -> Tensor:
        return torch.cat([plain(x, torch.arange(100).expand(len(x), -1)) for x, _ in DataLoader(test, 16)])

    inputs = TaskInputs(split, energy)
    with torch.no_grad():
        ours = inputs.energies(inputs.encode(data.x_test[:PLAIN_TEST_IMAGES]), torch.arange(100))
    torch.testing.assert_close(ours, plain_energies())
    plain_time, our_time = race(plain_energies, lambda: accuracy_row(inputs, 9), repeats=1)
    evaluation = [1000 * plain_time / PLAIN_TEST_IMAGES, 1000 * our_time / len(data.y_test)]
    learning = our_step(energy, OneNegative("examples"), split, augment=False)
    return race(*plain_steps(plain, split, steps), learning, repeats=8), evaluation


def main() -> None:
    torch.set_num_threads(2)
    torch.manual_seed(0)
    first = cifar10_step()
    step, evaluation = cifar100()
    table = Table(
        "Work",
        "Plain, ms",
        "Ours, ms",
        "Speed-up",
        title=f"Continual learning: batch {BATCH}, 2 threads, median of {ROUNDS} rounds",
        caption="Ours caches frozen features, at one trunk pass an image for a whole run.",
    )
    for name, (plain, ours) in (
        ("CIFAR-10 training step", first[::2]),
        ("  peer with fused Adam", first[1:]),
        ("CIFAR-100 training step", step[::2]),
        ("  peer with fused Adam", step[1:]),
        ("CIFAR-100 evaluation, 1,000 images", evaluation),
    ):
        table.add_row(name, f"{plain:.1f}", f"{ours:.1f}", f"{plain / ours:.2f}×")
    Console().print(table)


if __name__ == "__main__":
    main()
