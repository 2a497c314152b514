"""Speed and memory of the Fenchel-Young library beside plain PyTorch, on synthetic inputs."""

import copy
import logging
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate, product

import entmax
import numpy as np
import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor

from ebmlab import fenchel_young as fy
from ebmlab.learners import Grid, GridSearch
from ebmlab.randomness import batch_indices, seeded, stream

LOSS = fy.FenchelYoungLoss()
ARGMAX = fy.Argmax(fy.Pairwise(), fy.Gini())
ROWS = 256
ACCURACY = 1e-5
# Labels and the size of A's entries: about what training on yeast and on cal500 gives, at two rates.
COUPLINGS = [(14, 0.2), (14, 1.0), (174, 0.8)]
GRID = Grid(np.logspace(-5, -1, 10), np.logspace(-4, 1, 5), steps=20, batch_size=32)

SHAPES = [(1, 10), (32, 10), (256, 100), (4096, 10), (8192, 128), (4, 1000), (512, 1000), (64, 32_000)]
# Ours, then each way that the entmax package has to do the same. Its `k` is a partial sort.
MAPPINGS = {
    "sparsemax": (fy.sparsemax, entmax.sparsemax, partial(entmax.sparsemax, k=100)),
    "1.5": (fy.entmax, entmax.entmax15, partial(entmax.entmax15, k=100)),
    "1.25": (fy.Entmax(1.25), entmax.EntmaxBisect(1.25, n_iter=24)),  # enough for float32, it says
    "3": (fy.Entmax(3), entmax.EntmaxBisect(3, n_iter=24)),
    "Tsallis()": (fy.Argmax(fy.Bilinear(), fy.Tsallis()), entmax.entmax15, partial(entmax.entmax15, k=100)),
}
CRITERIA = {
    "sparsemax loss": (fy.SparsemaxLoss(), entmax.SparsemaxLoss(), entmax.SparsemaxLoss(k=100)),
    "1.5 loss": (fy.EntmaxLoss(), entmax.Entmax15Loss(k=None), entmax.Entmax15Loss(k=100)),
    "1.25 loss": (fy.EntmaxLoss(1.25), entmax.EntmaxBisectLoss(1.25, n_iter=24)),
}


def best_times(*calls: Callable[[], object], repeats: int = 7) -> list[float]:
    """The least time of each call. They take turns, so that a slow spell hits all of them."""
    times = np.empty((repeats, len(calls)))
    for repeat, index in np.ndindex(times.shape):
        start = time.perf_counter()
        calls[index]()
        times[repeat, index] = time.perf_counter() - start
    return times.min(0).tolist()


def peak_megabytes(call: Callable[[], object]) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        call()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))) / 1e6


def batched(search: GridSearch) -> None:
    optimiser = search.optimiser()
    for step in range(search.search_steps):
        search.loss(step)[0].backward()
        optimiser.step()


def one_by_one(search: GridSearch) -> list[fy.StructuredEnergy]:
    """The same loss and batches, on a plain module with PyTorch's fused Adam."""
    models = []
    for rate, l2 in GRID.settings:
        model = copy.deepcopy(search.model)
        weights, biases = ([w for w in model.parameters() if w.dim() == dim] for dim in (2, 1))
        groups = [{"params": weights, "weight_decay": l2}, {"params": biases}]
        optimiser = torch.optim.Adam(groups, fused=True)
        for step in range(GRID.steps):
            for group in optimiser.param_groups:
                group["lr"] = rate * (1 - step / GRID.steps)
            positions = batch_indices(len(search.fit_rows), GRID.batch_size, 0, step, "search batches")
            rows = search.fit_rows[positions]
            optimiser.zero_grad()
            LOSS(model.argmax, model(search.x[rows]), search.y[rows]).mean().backward()
            optimiser.step()
        models.append(model)
    return models


def forward_and_backward(function: Callable[..., Tensor], scores: Tensor, classes: Tensor | None) -> None:
    result = function(scores) if classes is None else function(scores, classes)
    torch.autograd.grad(result, scores, scores.detach() if classes is None else None)


def entmax_table() -> Table:
    table = Table("rows x classes", "sd", *MAPPINGS, *CRITERIA)
    table.title = "Forward and backward: our time over that of the entmax package's fastest way"
    # Small scores keep most classes, as before training, and large ones keep a few.
    for (rows, size), scale in product(SHAPES, (0.1, 1, 3)):
        scores = (scale * torch.randn(rows, size, generator=stream(0, "scores"))).requires_grad_()
        classes, cells = torch.randint(size, (rows,), generator=stream(0, "classes")), []
        for name, ways in (MAPPINGS | CRITERIA).items():
            calls = (
                partial(forward_and_backward, f, scores, classes if name in CRITERIA else None) for f in ways
            )
            ours, *theirs = best_times(*calls, repeats=min(max(500_000 // (rows * size), 3), 100))
            cells.append(f"{ours / min(theirs):.2f}")
        table.add_row(f"{rows:,} x {size:,}", str(scale), *cells)
    return table


def grid_table() -> Table:
    table = Table("features, labels", "one by one", "batched", "ratio")
    table.title = f"A 10 x 5 grid of pairwise models: {GRID.steps} steps at batch {GRID.batch_size}"
    for features, labels in [(72, 6), (103, 14), (294, 6), (68, 174)]:
        with seeded(0, "grid"):
            x, model = torch.randn(1000, features), fy.PairwiseEnergy(features, labels)
            y = (x @ torch.randn(features, labels) > features**0.5 / 2).float()
        search = partial(GridSearch, model, LOSS, x, y, GRID)
        plain, ours = best_times(lambda s=search: one_by_one(s()), lambda s=search: batched(s()), repeats=2)
        cells = f"{plain:.2f} s", f"{ours:.2f} s", f"{plain / ours:.1f}x"
        table.add_row(f"{features}, {labels}", *cells)
    return table


def problem(labels: int, scale: float, rows: int = ROWS) -> tuple[Tensor, Tensor, Tensor]:
    u, a, y = torch.randn(3, rows, labels, generator=stream(0, "problem"))
    return u.clone().requires_grad_(), (scale * a).requires_grad_(), (y > 0).float()


def envelope(u: Tensor, a: Tensor, y: Tensor, argmax: fy.Argmax = ARGMAX) -> tuple[Tensor, ...]:
    loss = LOSS(argmax, (u, a.unsqueeze(-1)), y)
    return torch.autograd.grad(loss.sum(), (u, a))


def projected_gradient(u: Tensor, a: Tensor, steps: int) -> Tensor:
    """On the factored form, with each row's optimal fixed step."""
    size = 2 / (4 + a.detach().square().sum(-1, keepdim=True))
    drift, pull, keep = size * (u + 1), size * a, 1 - 2 * size
    p = torch.full_like(u, 0.5)
    for _ in range(steps):
        p = (drift + keep * p - pull * (a * p).sum(-1, keepdim=True)).clamp(0, 1)
    return p


def coordinate_ascent(u: Tensor, a: Tensor, sweeps: int) -> Tensor:
    """With a running <a, p>, so that a sweep costs O(k)."""
    curvature = 2 + a.square()
    columns = list(
        zip(*(part.T.contiguous() for part in (a, (u + 1) / curvature, a / curvature)), strict=True)
    )
    shares, p = list((a / 2).T), list(torch.zeros_like(u).T)
    for _ in range(sweeps):
        total = torch.stack(shares).sum(0)
        for j, (factor, drift, pull) in enumerate(columns):
            others = total - shares[j]
            p[j] = (drift - pull * others).clamp(0, 1)
            shares[j] = factor * p[j]
            total = others + shares[j]
    return torch.stack(p, -1)


def unrolled(
    solver: Callable[..., Tensor], u: Tensor, a: Tensor, y: Tensor, steps: int
) -> tuple[Tensor, ...]:
    def objective(q: Tensor) -> Tensor:
        return ((u + 1 - q) * q).sum() - (a * q).sum(-1).square().sum() / 2

    return torch.autograd.grad(objective(solver(u, a, steps)) - objective(y), (u, a))


def error(gradients: tuple[Tensor, ...], exact: tuple[Tensor, ...]) -> float:
    return max(float((ours - true).norm() / true.norm()) for ours, true in zip(gradients, exact, strict=True))


def loss_table() -> Table:
    table = Table("labels", "sd of A", "unrolled solver", "steps", "its time", "ours", "errors", "ratio")
    table.title = f"Pairwise loss and gradient, {ROWS} rows, both to a relative gradient error of {ACCURACY}"
    for (labels, scale), solver in product(COUPLINGS, (coordinate_ascent, projected_gradient)):
        if solver is coordinate_ascent and labels > 100:
            continue  # Unrolling it would outlast the rest of the benchmark.
        inputs = problem(labels, scale)
        exact = envelope(*(tensor.double() for tensor in inputs))
        peer, steps = partial(unrolled, solver, *inputs), 2
        # The peer is told the fewest steps that are enough, which in use it would have to find out.
        while (theirs := error(peer(steps), exact)) > ACCURACY and steps < 1000:
            steps += 1 + steps // 6
        ours = partial(envelope, *inputs)
        plain, fast = best_times(partial(peer, steps), ours, repeats=15)
        table.add_row(
            *map(str, (labels, scale, solver.__name__.replace("_", " "), steps)),
            *(f"{1e3 * seconds:.1f} ms" for seconds in (plain, fast)),
            f"{theirs:.0e}, {error(ours(), exact):.0e}",
            f"{plain / fast:.1f}x",
        )
    return table


def memory_table() -> Table:
    table = Table("solver steps", "unrolled", "ours", "growth of ours")
    table.title = f"Peak tensor memory with projected gradient, {ROWS} rows of 174 labels"
    inputs, first = problem(174, 1.0), None
    for steps in (10, 100, 300):
        argmax = fy.Argmax(fy.Pairwise(), fy.Gini(), fy.ProjectedGradient(steps, tolerance=0))
        ours = peak_megabytes(partial(envelope, *inputs, argmax))
        plain, first = peak_megabytes(partial(unrolled, projected_gradient, *inputs, steps)), first or ours
        table.add_row(str(steps), f"{plain:.1f} MB", f"{ours:.1f} MB", f"{ours / first:.2f}x")
    return table


def scaling_table() -> Table:
    table = Table("labels", "time", "a row and label", "against 100 labels")
    table.title = "Rank-one loss and gradient, 64 rows"
    sizes = (100, 1_000, 10_000)
    times = best_times(*(partial(envelope, *problem(labels, 1.0, 64)) for labels in sizes))
    for labels, seconds in zip(sizes, times, strict=True):
        growth = seconds / times[0]
        cells = f"{1e3 * seconds:.1f} ms", f"{1e9 * seconds / 64 / labels:.0f} ns", f"{growth:.1f}x"
        table.add_row(f"{labels:,}", *cells)
    return table


if __name__ == "__main__":
    torch.set_num_threads(2)
    os.environ["KINETO_LOG_LEVEL"] = "6"  # the profiler is chatty
    # The memory table cuts the solver short on purpose.
    logging.getLogger("ebmlab.fenchel_young").setLevel(logging.ERROR)
    for name in sys.argv[1:] or ("entmax", "grid", "loss", "memory", "scaling"):
        Console(width=120).print(globals()[f"{name}_table"]())
