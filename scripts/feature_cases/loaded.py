"""Set each model that `ebmlab.load` returns beside its bare network, on inputs that are ready for it.

The runs train for only a few steps, because the time of a prediction hardly depends on the weights.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

import ebmlab
from ebmlab.data.images import to_pixels
from ebmlab.runs.checks import Checker
from ebmlab.runs.config import compose, plain, search_path
from ebmlab.runs.execute import execute
from feature_cases import Case

ROWS = (10, 20_000)
IMAGES = (4, 1024)
FLOOR_BATCH = 1024
FIXED_COST = "Checking and converting the input costs a fixed time, which is more than a few rows take."


def cases() -> Iterator[Case]:
    """Train a brief run of each experiment in a temporary folder, and time its model."""
    with TemporaryDirectory() as folder, chdir(folder):
        _write_files()
        yield from _table_cases()
        yield from _image_cases()
        yield from _class_cases()


def _write_files() -> None:
    random = np.random.default_rng(1)
    x = random.normal(size=(400, 40))
    np.savez("labels.npz", X=x, Y=(x[:, :10] > 0).astype(int))
    np.savez("targets.npz", X=x, y=x[:, 0] + random.normal(size=len(x)))
    np.savez("rows.npz", X=x[:, :12])
    ends = np.arange(20, len(x) + 1, 20)
    np.savez("episodes.npz", observations=x, actions=np.tanh(x[:, :6]), episode_ends=ends)
    images = random.integers(256, size=(200, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(len(images)) % 10
    np.savez(
        "images.npz", x_train=images[:160], y_train=labels[:160], x_test=images[160:], y_test=labels[160:]
    )


def _train(overrides: str) -> Path:
    """Train a smoke run without printing anything, and return its folder."""
    with search_path(None), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        run = Checker().check(plain(compose(f"budget=smoke logger=csv device=cpu {overrides}".split())))
        execute(run)
    return run.folder.path


@torch.no_grad()
def _forward(network: Callable[[Tensor], Any], x: Tensor, batch_size: int = FLOOR_BATCH) -> list[Any]:
    return [network(batch) for batch in x.split(batch_size)]


def _row_cases(
    work: str, method: Callable[[Any], Any], network: Callable[[Tensor], Any], columns: int, reason: str
) -> Iterator[Case]:
    for rows in ROWS:
        x = np.random.default_rng(2).uniform(-1, 1, (rows, columns))
        floor = partial(_forward, network, torch.from_numpy(x).float())
        yield Case(work, f"{rows:,} × {columns}", partial(method, x), "its network", floor, reason=reason)


def _table_cases() -> Iterator[Case]:
    solves = "It checks and scales the input, and solves for each row's argmax in batches of 256."
    run = _train("experiment=multilabel data=file data.path=labels.npz experiment.hidden=128")
    yield Case(
        "ebmlab.load",
        "a multilabel run",
        partial(ebmlab.load, run),
        "torch.load",
        partial(torch.load, run / "model.pt"),
        reason="It also checks the config, hashes the source files and builds the module.",
    )
    model = ebmlab.load(run)
    yield from _row_cases("Multilabel: predict_proba", model.predict_proba, model.module.energy, 40, solves)

    model = ebmlab.load(_train("experiment=imitation data=file data.path=episodes.npz"))
    yield from _row_cases("Imitation: predict", model.predict, model.module.energy, 40, solves)

    model = ebmlab.load(_train("experiment=regression data=file data.path=targets.npz"))
    integrates = "It computes in float64, and the mean is an integral of the density."
    yield from _row_cases(
        "Regression: predict", model.predict, model.module.energy.predictive, 40, integrates
    )

    model = ebmlab.load(_train("experiment=tabular data=file data.path=rows.npz"))
    encodes = "It encodes each column, and computes in float64."
    yield from _row_cases("Tabular: score_samples", model.score_samples, model.module.energy, 12, encodes)

    model = ebmlab.load(_train("experiment=swiss_roll energy.width=256 evaluation.grid=128"))
    normalises = "Each call normalises the density again, on a grid of points."
    yield from _row_cases("Plane: energy", model.energy, model.module.energy, 2, normalises)

    model = ebmlab.load(_train("experiment=bounds"))

    def joint_energy(x: Tensor) -> Tensor:
        return model.module.energy(x, x[:, 0])

    searches = "It searches for the target of least energy, which takes many passes."
    yield from _row_cases("Bounds: predict", model.predict, joint_energy, len(model.feature_names), searches)


def _image_cases() -> Iterator[Case]:
    random = np.random.default_rng(2)
    model = ebmlab.load(_train("experiment=mnist data=digits energy.width=32"))
    energy = model.module.energy
    for count in IMAGES:
        images = random.integers(256, size=(count, 1, 28, 28), dtype=np.uint8)
        floor = partial(_forward, energy, to_pixels(torch.from_numpy(images)), 256)
        size = f"{count:,} × 28 × 28"
        yield Case(
            "Images: energy", size, partial(model.energy, images), "its network", floor, None, FIXED_COST
        )

    def gradients(count: int, steps: int) -> None:
        x = torch.zeros(count, 1, 28, 28, requires_grad=True)
        for _ in range(steps):
            torch.autograd.grad(energy(x).sum(), x)

    for count in (4, 128):
        yield Case(
            "Images: sample",
            f"{count} chains × 20 steps",
            partial(model.sample, count, steps=20),
            "its gradients, by autograd",
            partial(gradients, count, 20),
            reason="Each call checks the settings of its chains.",
        )

    run = _train("experiment=continual data=file data.path=images.npz energy.channels=32 energy.width=1024")
    model = ebmlab.load(run)

    def label_energies(x: Tensor) -> Tensor:
        return model.module.energy(x, torch.arange(10).expand(len(x), -1))

    for count in IMAGES:
        images = random.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
        floor = partial(_forward, label_energies, torch.from_numpy(images).permute(0, 3, 1, 2) / 255, 256)
        size = f"{count:,} × 32 × 32 × 3"
        ours = partial(model.predict, images)
        yield Case("Continual: predict", size, ours, "its network", floor, None, FIXED_COST)


def _class_cases() -> Iterator[Case]:
    model = ebmlab.load(_train("experiment=classes data=file data.path=images.npz energy.width=16"))
    for count in IMAGES:
        images = np.random.default_rng(2).integers(256, size=(count, *model.image_shape), dtype=np.uint8)
        floor = partial(_forward, model.module.energy.logits, to_pixels(torch.from_numpy(images)), 256)
        size = " × ".join(f"{side:,}" for side in images.shape)
        yield Case(
            "Classes: predict", size, partial(model.predict, images), "its network", floor, None, FIXED_COST
        )
