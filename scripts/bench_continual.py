"""Continual learning at Li et al.'s sizes, against a plain implementation of the same mathematics.

The peer has a per-image torchvision loader, dense masks and no cache. Like ours, it runs its trunk once
an image. It is timed with PyTorch's default Adam, and again with the fused one that ours uses.
Images are random pixels of CIFAR's shape, as only time is measured.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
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
from ebmlab.continual.trunks import CIFAR10_MEAN, CIFAR100_STATISTICS
from ebmlab.data.images import LabelledImages
from ebmlab.runs.devices import computing

Work = Callable[[], object]


@dataclass(frozen=True)
class Setup:
    device: torch.device
    batch: int = 128
    rounds: int = 5
    train_images: int = 12_800
    test_images: int = 10_000
    plain_test_images: int = 64
    brief: bool = False

    def repeats(self, plain: int) -> list[int]:
        """Steps a round for both peers and for ours, which on an accelerator draws for many steps at once."""
        if self.brief:
            return [1] * 3
        return [plain] * 3 if self.device.type == "cpu" else [20, 20, STEPS_AHEAD]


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


def plain_steps(model: nn.Module, split: TaskSplit, steps: list, setup: Setup) -> list[Work]:
    rows = split.train_rows[0]
    images = PlainImages(split.data.x_train[rows], split.data.y_train[rows], steps)

    def losses() -> Iterator[Tensor]:
        while True:
            for x, y in DataLoader(images, setup.batch, shuffle=True, drop_last=True):
                negatives = y[torch.multinomial((y[:, None] != y).float(), 1)[:, 0]]
                energies = model(x.to(setup.device), torch.stack([y, negatives], 1).to(setup.device))
                yield functional.softplus(energies[:, 0] - energies[:, 1]).mean()

    weights = [weight for weight in model.to(setup.device).parameters() if weight.requires_grad]
    return [training(weights, losses().__next__, fused) for fused in (False, True)]


def our_step(energy: nn.Module, method: OneNegative, split: TaskSplit, augment: bool, setup: Setup) -> Work:
    learner = ContinualLearner(
        energy, method, split, BoundaryAware(5000, setup.batch), seed=0, augment=augment
    )
    learner.to(setup.device)
    steps, loss = count(), ReplayedLoss(learner)
    return training(learner.trained_parameters(), lambda: loss(next(steps))[0])


def race(setup: Setup, *rivals: Work, repeats: list[int]) -> list[float]:
    """Median milliseconds a call. The rivals take turns, so that a busy spell slows them all."""
    times: list[list[float]] = [[] for _ in rivals]
    finish = getattr(torch, setup.device.type).synchronize
    for _ in range(setup.rounds + 1):
        for work, calls, own in zip(rivals, repeats, times, strict=True):
            finish()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            finish()
            own.append(1000 * (time.perf_counter() - start) / calls)
    return [statistics.median(own[1:]) for own in times]


def cifar10_step(setup: Setup) -> list[float]:
    split = TaskSplit(random_images(10, setup.train_images, 10), 5)
    steps = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    steps.append(transforms.Normalize(CIFAR10_MEAN, (0.2023, 0.1994, 0.2010)))
    ours = our_step(GatedConvEnergy((3, 32, 32), 10), OneNegative(), split, True, setup)
    return race(setup, *plain_steps(PlainGated(), split, steps, setup), ours, repeats=setup.repeats(4))


def cifar100(setup: Setup) -> tuple[list[float], list[float]]:
    data = random_images(100, setup.train_images, setup.test_images)
    split, energy = TaskSplit(data, 10), MaskedEnergy((3, 32, 32), 100)
    energy.load_trunk(Pretraining(data, seed=0).state_dict())
    device, few = setup.device, setup.plain_test_images
    plain = PlainMasked(energy.to(device)).to(device)
    steps = [transforms.ToTensor(), transforms.Normalize(*CIFAR100_STATISTICS)]
    test = PlainImages(data.x_test[:few], data.y_test[:few], steps)

    @torch.no_grad()
    def plain_energies() -> Tensor:
        labels = torch.arange(100, device=device)
        return torch.cat([plain(x.to(device), labels.expand(len(x), -1)) for x, _ in DataLoader(test, 16)])

    inputs = TaskInputs(split, energy)
    with torch.no_grad():
        ours = inputs.energies(inputs.encode(data.x_test[:few]), torch.arange(100))
    torch.testing.assert_close(ours, plain_energies())
    plain_time, our_time = race(setup, plain_energies, lambda: accuracy_row(inputs, 9), repeats=[1, 1])
    evaluation = [1000 * plain_time / few, 1000 * our_time / len(data.y_test)]
    learning = our_step(energy, OneNegative("examples"), split, False, setup)
    return race(
        setup, *plain_steps(plain, split, steps, setup), learning, repeats=setup.repeats(8)
    ), evaluation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--brief", action="store_true", help="a rehearsal, too short to measure anything")
    options = parser.parse_args()
    setup = Setup(options.device, 8, 1, 200, 100, 2, brief=True) if options.brief else Setup(options.device)
    if setup.device.type == "cuda":
        torch.cuda.set_device(setup.device.index or 0)  # the one that `synchronize` waits for
    torch.set_num_threads(2)
    torch.manual_seed(0)
    with computing({"device": str(setup.device), "trainer": {}}):  # as in a run, for the peer too
        first = cifar10_step(setup)
        step, evaluation = cifar100(setup)
    table = Table(
        "Work",
        "Plain, ms",
        "Ours, ms",
        "Speed-up",
        title=f"Continual learning on {setup.device}: batch {setup.batch}, 2 threads, "
        + ("a rehearsal that measures nothing" if setup.brief else f"median of {setup.rounds} rounds"),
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
