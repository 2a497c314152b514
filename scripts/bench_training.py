"""Time a paper-protocol training step in a real run, with wandb offline, beside a textbook step."""

import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from bench_sampler import CHAINS, THREADS, textbook_sampler, with_swish
from rich.table import Table

from ebmlab.data.images import to_pixels
from ebmlab.energies import MnistEnergy
from ebmlab.experiments import Generation
from ebmlab.reports.console import make_console
from ebmlab.runs import WandbLogger
from ebmlab.runs.checks import Checker
from ebmlab.runs.config import compose, plain, search_path
from ebmlab.runs.fit import Attempt
from ebmlab.runs.ours.fit import fit, load_data
from ebmlab.runs.provenance import hardware
from ebmlab.sampling import Langevin

RUN = "experiment=mnist budget=paper beta=1e-12 data=digits evaluation.extractor=digits device=cpu"
WARM_UP = 5
STEPS = 250  # This is long enough to log five times, and to save a checkpoint.
PEER_EVERY = 25
PARTS = {
    "sampler": (Langevin, "__call__"),
    "buffer, forward pass and loss": (Generation, "training_step"),
    "backward pass": (Generation, "backward"),
    "gradient clipping": (Generation, "configure_gradient_clipping"),
}


class _DoneError(Exception):
    """Ends the run early, so that its settings can stay the paper's."""


def textbook_step(images: torch.Tensor) -> Callable[[], None]:
    """Return a training step in plain PyTorch, with no logging, regulariser or checkpoints."""
    energy = with_swish(MnistEnergy())
    buffer = torch.rand(8192, 1, 28, 28) * 2 - 1
    optimiser = torch.optim.Adam(energy.parameters(), 1e-4, betas=(0.0, 0.999))

    def step() -> None:
        rows = torch.randint(len(buffer), (CHAINS,))
        restart = torch.rand(CHAINS, 1, 1, 1) < 0.05
        starts = torch.where(restart, torch.rand(CHAINS, 1, 28, 28) * 2 - 1, buffer[rows])
        buffer[rows] = sampled = textbook_sampler(energy)(starts)
        real = to_pixels(images[torch.randint(len(images), (CHAINS,))])
        noisy = (real + 0.005 * torch.randn_like(real)).clamp(-1, 1)
        low, high = energy(torch.cat([noisy, sampled])).chunk(2)
        optimiser.zero_grad()
        (low.mean() - high.mean() + 0.1 * (low**2 + high**2).mean()).backward()
        torch.nn.utils.clip_grad_norm_(energy.parameters(), 0.1)
        optimiser.step()

    return step


class Stopwatch:
    """Times the run's steps as its progress callback, and times a textbook step between some of them."""

    def __init__(self, peer: Callable[[], None]) -> None:
        self.peer = peer
        self.peer_seconds: list[float] = []
        self.seconds: Counter[str] = Counter()
        self.steps = -WARM_UP
        self.resumed = time.perf_counter()

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function so that its time is added up under `name`."""

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds[name] += time.perf_counter() - started
            return result

        return call

    def __call__(self, _: float) -> None:
        paused = time.perf_counter()
        self.seconds["step"] += paused - self.resumed
        self.steps += 1
        if self.steps == 0:
            self.seconds.clear()
        if self.steps % PEER_EVERY == 0:
            self.peer()
            self.peer_seconds.append(time.perf_counter() - paused)
        if self.steps == STEPS:
            raise _DoneError
        self.resumed = time.perf_counter()


def train(folder: str) -> Stopwatch:
    """Train the first steps of a real run in `folder`, and return their timings."""
    with search_path(folder):
        run = Checker().check(plain(compose([*RUN.split(), f"runs_dir={folder}"])))
    images = load_data(run.config)
    logger = WandbLogger()
    watch = Stopwatch(textbook_step(images.train))
    run.folder.path.mkdir(parents=True)
    with ExitStack() as stack:
        for name, (owner, method) in PARTS.items():
            stack.enter_context(patch.object(owner, method, watch.timed(name, getattr(owner, method))))
        with logger.open(run.folder.path, run.group, run.config), suppress(_DoneError):
            fit(run.config, images, Attempt(run.folder, logger, run.runs_dir, {}, watch, print))
    return watch


def main() -> None:
    torch.set_num_threads(THREADS)
    with tempfile.TemporaryDirectory() as folder:
        watch = train(folder)
    parts = {name: watch.seconds[name] / STEPS for name in PARTS}
    ours = watch.seconds["step"] / STEPS
    peer = statistics.mean(watch.peer_seconds[1:])
    parts["buffer, forward pass and loss"] -= parts["sampler"]
    parts["batch, Adam, Lightning, logging and checkpoints"] = ours - sum(parts.values())

    table = Table("Work", "Mean, ms", "Share of our step")
    table.add_row("textbook step", f"{1e3 * peer:.1f}")
    table.add_row("ebmlab's step", f"{1e3 * ours:.1f}")
    for name, seconds in parts.items():
        table.add_row(f"  {name}", f"{1e3 * seconds:.1f}", f"{seconds / ours:.1%}")
    ratio = peer / ours
    rest = 1 - parts["sampler"] / ours
    console = make_console()
    console.print(f"{STEPS} steps of the paper's protocol on the bundled digits, {THREADS} threads")
    console.print(table)
    console.print(f"{ratio:.2f}× the textbook step. All but the sampler takes {rest:.1%}.")
    console.print(f"{hardware(torch.device('cpu'))}, torch {torch.__version__}")


if __name__ == "__main__":
    main()
