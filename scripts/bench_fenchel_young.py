"""Compare the speed and memory of the Fenchel-Young library with plain PyTorch, on synthetic inputs.

Usage: python scripts/bench_fenchel_young.py [entmax] [grid] [loss] [memory] [scaling]

Each name prints one table. Without names, it prints them all.
"""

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
MAX_GRADIENT_ERROR = 1e-5
# Each entry has a number of labels and the standard deviation of A. They are about what training gives on
# yeast, at two learning rates, and on cal500.
COUPLINGS = [(14, 0.2), (14, 1.0), (174, 0.8)]
GRID = Grid(np.logspace(-5, -1, 10), np.logspace(-4, 1, 5), steps=20, batch_size=32)

SHAPES = [(1, 10), (32, 10), (256, 100), (4096, 10), (8192, 128), (4, 1000), (512, 1000), (64, 32_000)]
# Each entry has our function, and then every equivalent in the entmax package, whose `k` selects a partial
# sort. That package says that 24 bisection steps are enough for float32.
MAPPINGS = {
    "sparsemax": (fy.sparsemax, entmax.sparsemax, partial(entmax.sparsemax, k=100)),
    "1.5": (fy.entmax, entmax.entmax15, partial(entmax.entmax15, k=100)),
    "1.25": (fy.Entmax(1.25), entmax.EntmaxBisect(1.25, n_iter=24)),
    "3": (fy.Entmax(3), entmax.EntmaxBisect(3, n_iter=24)),
    "Tsallis()": (fy.Argmax(fy.Bilinear(), fy.Tsallis()), entmax.entmax15, partial(entmax.entmax15, k=100)),
}
CRITERIA = {
    "sparsemax loss": (fy.SparsemaxLoss(), entmax.SparsemaxLoss(), entmax.SparsemaxLoss(k=100)),
    "1.5 loss": (fy.EntmaxLoss(), entmax.Entmax15Loss(k=None), entmax.Entmax15Loss(k=100)),
    "1.25 loss": (fy.EntmaxLoss(1.25), entmax.EntmaxBisectLoss(1.25, n_iter=24)),
}


def best_times(*calls: Callable[[], object], repeats: int = 7) -> list[float]:
    """Return the shortest time of each call. They take turns, so that a busy machine slows them alike."""
    times = np.empty((repeats, len(calls)))
    for repeat, index in np.ndindex(times.shape):
        start = time.perf_counter()
        calls[index]()
        times[repeat, index] = time.perf_counter() - start
    return times.min(0).tolist()


def peak_megabytes(call: Callable[[], object]) -> float:
    """Return the most tensor memory that the call holds at any moment."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        call()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    # An allocation counts as positive and a release as negative, so the running sum is the memory in use.
    return max(accumulate(event.nbytes() for event in events)) / 1e6


def train_batched(model: fy.StructuredEnergy, x: Tensor, y: Tensor) -> None:
    """Run the search stage of `GridSearch`, which trains all settings at once."""
    search = GridSearch(model, LOSS, x, y, GRID)
    optimiser = search.optimiser()
    for step in range(search.search_steps):
        search.loss(step)[0].backward()
        optimiser.step()


def train_one_by_one(initial_model: fy.StructuredEnergy, x: Tensor, y: Tensor) -> list[fy.StructuredEnergy]:
    """Train each setting in turn with PyTorch's fused Adam, on the same loss and batches as the search."""
    search = GridSearch(initial_model, LOSS, x, y, GRID)
    models = []
    for rate, l2 in GRID.settings:
        model = copy.deepcopy(initial_model)
        weights = [parameter for parameter in model.parameters() if parameter.dim() == 2]
        biases = [parameter for parameter in model.parameters() if parameter.dim() == 1]
        groups = [{"params": weights, "weight_decay": l2}, {"params": biases}]
        optimiser = torch.optim.Adam(groups, fused=True)
        for step in range(GRID.steps):
            for group in optimiser.param_groups:
                group["lr"] = rate * (1 - step / GRID.steps)
            positions = batch_indices(len(search.fit_rows), GRID.batch_size, 0, step, "search batches")
            rows = search.fit_rows[positions]
            optimiser.zero_grad()
            LOSS(model.argmax, model(x[rows]), y[rows]).mean().backward()
            optimiser.step()
        models.append(model)
    return models


def forward_and_backward(function: Callable[..., Tensor], scores: Tensor, classes: Tensor | None) -> None:
    """Run a mapping, or a loss if `classes` are given, and then its backward pass."""
    if classes is None:
        torch.autograd.grad(function(scores), scores, scores.detach())
    else:
        torch.autograd.grad(function(scores, classes), scores)


def entmax_table() -> Table:
    """Time our mappings and losses against those of the entmax package."""
    table = Table("rows x classes", "sd", *MAPPINGS, *CRITERIA)
    table.title = "Forward and backward: our time divided by that of the entmax package's fastest function"
    # With small scores, as before training, most classes have p > 0. With large scores, only a few do.
    for (rows, size), scale in product(SHAPES, (0.1, 1, 3)):
        scores = (scale * torch.randn(rows, size, generator=stream(0, "scores"))).requires_grad_()
        classes = torch.randint(size, (rows,), generator=stream(0, "classes"))
        cells = []
        repeats = min(max(500_000 // (rows * size), 3), 100)
        for name, functions in (MAPPINGS | CRITERIA).items():
            targets = classes if name in CRITERIA else None
            calls = [partial(forward_and_backward, function, scores, targets) for function in functions]
            ours, *theirs = best_times(*calls, repeats=repeats)
            cells.append(f"{ours / min(theirs):.2f}")
        table.add_row(f"{rows:,} x {size:,}", str(scale), *cells)
    return table


def grid_table() -> Table:
    """Time a batched grid search against training its settings one after another."""
    table = Table("features, labels", "one by one", "batched", "ratio")
    table.title = f"A 10 x 5 grid of pairwise models: {GRID.steps} steps at batch {GRID.batch_size}"
    for features, labels in [(72, 6), (103, 14), (294, 6), (68, 174)]:
        with seeded(0, "grid"):
            x = torch.randn(1000, features)
            model = fy.PairwiseEnergy(features, labels)
            y = (x @ torch.randn(features, labels) > features**0.5 / 2).float()
        plain, ours = best_times(
            partial(train_one_by_one, model, x, y), partial(train_batched, model, x, y), repeats=2
        )
        table.add_row(f"{features}, {labels}", f"{plain:.2f} s", f"{ours:.2f} s", f"{plain / ours:.1f}x")
    return table


def draw_problem(labels: int, scale: float, rows: int = ROWS) -> tuple[Tensor, Tensor, Tensor]:
    """Draw the scores u, the rank-one factor a and the labels y, each of shape `(rows, labels)`."""
    u, a, y = torch.randn(3, rows, labels, generator=stream(0, "problem"))
    return u.clone().requires_grad_(), (scale * a).requires_grad_(), (y > 0).float()


def envelope_gradients(u: Tensor, a: Tensor, y: Tensor, argmax: fy.Argmax = ARGMAX) -> tuple[Tensor, ...]:
    """Return the gradients of the loss in u and a, as the library finds them by the envelope theorem."""
    loss = LOSS(argmax, (u, a.unsqueeze(-1)), y)
    return torch.autograd.grad(loss.sum(), (u, a))


def projected_gradient(u: Tensor, a: Tensor, steps: int) -> Tensor:
    """Solve the argmax in plain PyTorch by projected gradient, with each row's best fixed step size."""
    size = 2 / (4 + a.detach().square().sum(-1, keepdim=True))
    drift = size * (u + 1)
    pull = size * a
    keep = 1 - 2 * size
    p = torch.full_like(u, 0.5)
    for _ in range(steps):
        p = (drift + keep * p - pull * (a * p).sum(-1, keepdim=True)).clamp(0, 1)
    return p


def coordinate_ascent(u: Tensor, a: Tensor, sweeps: int) -> Tensor:
    """Solve the argmax in plain PyTorch by coordinate ascent. A running <a, p> makes a sweep cost O(k)."""
    curvature = 2 + a.square()
    columns = list(
        zip(*(part.T.contiguous() for part in (a, (u + 1) / curvature, a / curvature)), strict=True)
    )
    terms = list((a / 2).T)  # These are the terms of <a, p>, starting from p = 1/2.
    p = list(torch.zeros_like(u).T)
    for _ in range(sweeps):
        total = torch.stack(terms).sum(0)
        for j, (factor, drift, pull) in enumerate(columns):
            others = total - terms[j]
            p[j] = (drift - pull * others).clamp(0, 1)
            terms[j] = factor * p[j]
            total = others + terms[j]
    return torch.stack(p, -1)


def unrolled_gradients(
    solver: Callable[..., Tensor], u: Tensor, a: Tensor, y: Tensor, steps: int
) -> tuple[Tensor, ...]:
    """Return the gradients of the loss in u and a, by autograd through every step of a plain solver."""

    def objective(q: Tensor) -> Tensor:
        return ((u + 1 - q) * q).sum() - (a * q).sum(-1).square().sum() / 2

    return torch.autograd.grad(objective(solver(u, a, steps)) - objective(y), (u, a))


def relative_error(gradients: tuple[Tensor, ...], exact: tuple[Tensor, ...]) -> float:
    """Return the largest relative error of any of the gradients."""
    return max(float((ours - true).norm() / true.norm()) for ours, true in zip(gradients, exact, strict=True))


def loss_table() -> Table:
    """Time the pairwise loss and its gradient against autograd through an unrolled solver."""
    table = Table("labels", "sd of A", "unrolled solver", "steps", "its time", "ours", "errors", "ratio")
    table.title = f"Pairwise loss and gradient, {ROWS} rows, both to a relative error of {MAX_GRADIENT_ERROR}"
    for (labels, scale), solver in product(COUPLINGS, (coordinate_ascent, projected_gradient)):
        if solver is coordinate_ascent and labels > 100:
            continue  # Unrolling it would outlast the rest of the benchmark.
        inputs = draw_problem(labels, scale)
        exact = envelope_gradients(*(tensor.double() for tensor in inputs))
        peer = partial(unrolled_gradients, solver, *inputs)
        # The plain solver is given about the fewest steps that are enough, which a user would have to find.
        steps = 2
        peer_error = relative_error(peer(steps), exact)
        while peer_error > MAX_GRADIENT_ERROR and steps < 1000:
            steps += 1 + steps // 6
            peer_error = relative_error(peer(steps), exact)
        ours = partial(envelope_gradients, *inputs)
        plain, fast = best_times(partial(peer, steps), ours, repeats=15)
        table.add_row(
            *map(str, (labels, scale, solver.__name__.replace("_", " "), steps)),
            *(f"{1e3 * seconds:.1f} ms" for seconds in (plain, fast)),
            f"{peer_error:.0e}, {relative_error(ours(), exact):.0e}",
            f"{plain / fast:.1f}x",
        )
    return table


def memory_table() -> Table:
    """Show how peak memory depends on the number of solver steps, with and without unrolling."""
    table = Table("solver steps", "unrolled", "ours", "growth of ours")
    table.title = f"Peak tensor memory with projected gradient, {ROWS} rows of 174 labels"
    inputs = draw_problem(174, 1.0)
    ours_at_fewest_steps = None
    for steps in (10, 100, 300):
        argmax = fy.Argmax(fy.Pairwise(), fy.Gini(), fy.ProjectedGradient(steps, tolerance=0))
        ours = peak_megabytes(partial(envelope_gradients, *inputs, argmax))
        plain = peak_megabytes(partial(unrolled_gradients, projected_gradient, *inputs, steps))
        if ours_at_fewest_steps is None:
            ours_at_fewest_steps = ours
        table.add_row(str(steps), f"{plain:.1f} MB", f"{ours:.1f} MB", f"{ours / ours_at_fewest_steps:.2f}x")
    return table


def scaling_table() -> Table:
    """Show how the time of the rank-one loss grows with the number of labels."""
    table = Table("labels", "time", "per row and label", "relative to 100 labels")
    table.title = "Rank-one loss and gradient, 64 rows"
    sizes = (100, 1_000, 10_000)
    times = best_times(*(partial(envelope_gradients, *draw_problem(labels, 1.0, 64)) for labels in sizes))
    for labels, seconds in zip(sizes, times, strict=True):
        growth = seconds / times[0]
        cells = f"{1e3 * seconds:.1f} ms", f"{1e9 * seconds / 64 / labels:.0f} ns", f"{growth:.1f}x"
        table.add_row(f"{labels:,}", *cells)
    return table


TABLES = {
    "entmax": entmax_table,
    "grid": grid_table,
    "loss": loss_table,
    "memory": memory_table,
    "scaling": scaling_table,
}


def main(names: list[str]) -> None:
    """Print the named tables, or all of them if no name is given."""
    unknown = [name for name in names if name not in TABLES]
    if unknown:
        sys.exit(f"There is no table called {unknown[0]!r}. Choose from {', '.join(TABLES)}.")
    torch.set_num_threads(2)
    os.environ["KINETO_LOG_LEVEL"] = "6"  # This silences the profiler's own messages.
    # The memory table cuts the solver short on purpose, so hide the warnings about convergence.
    logging.getLogger("ebmlab.fenchel_young").setLevel(logging.ERROR)
    for name in names or TABLES:
        Console(width=120).print(TABLES[name]())


if __name__ == "__main__":
    main(sys.argv[1:])
