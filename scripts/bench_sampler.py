"""Time our Langevin sampler against other implementations, on 128 chains × 60 steps of the MNIST energy."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch
from rich.table import Table
from torch import Tensor, nn

from ebmlab.energies import MnistEnergy
from ebmlab.reports.console import make_console
from ebmlab.runs.devices import computing
from ebmlab.runs.provenance import hardware
from ebmlab.sampling import Langevin

CHAINS = 128
STEPS = 60
STEP_SIZE = 10.0
NOISE = 0.005
CLIP = 0.03
THREADS = 2
ROUNDS = 7
WARM_UP_ROUNDS = 2  # Our sampler records its CUDA graph at the second call.

# Such a function takes the chains' starting points, and returns where they end.
Sample = Callable[[Tensor], Tensor]


class Swish(nn.Module):
    """Computes SiLU as two separate operations, as hand-written energies often do."""

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(x)


def with_swish(energy: MnistEnergy) -> nn.Module:
    """Return the same network with `Swish` in place of PyTorch's SiLU."""
    trunk = (Swish() if isinstance(layer, nn.SiLU) else layer for layer in energy.trunk)
    return nn.Sequential(*trunk, energy.head, nn.Flatten(0))


def textbook_sampler(energy: nn.Module, steps: int = STEPS) -> Sample:
    """Sample with an ordinary autograd loop, with frozen weights and the default memory layout."""
    energy = copy.deepcopy(energy).requires_grad_(False)

    def sample(x: Tensor) -> Tensor:
        for _ in range(steps):
            x = (x + NOISE * torch.randn_like(x)).clamp(-1, 1).requires_grad_()
            (gradient,) = torch.autograd.grad(energy(x).sum(), x)
            x = (x.detach() - STEP_SIZE * gradient.clamp(-CLIP, CLIP)).clamp(-1, 1)
        return x

    return sample


def fastest_copy(energy: MnistEnergy) -> MnistEnergy:
    """Copy the energy in PyTorch's fastest form, with frozen weights and the channels-last layout."""
    return copy.deepcopy(energy).requires_grad_(False).to(memory_format=torch.channels_last)


def torchebm_sampler(energy: MnistEnergy, steps: int, device: torch.device) -> Sample:
    """Sample with the torchebm library."""
    from torchebm.core import BaseModel
    from torchebm.samplers import LangevinDynamics

    class Model(BaseModel):
        def __init__(self) -> None:
            super().__init__()
            self.energy = fastest_copy(energy)

        def forward(self, x: Tensor) -> Tensor:
            return self.energy(x)

    # torchebm multiplies its noise by sqrt(2 × step size), and does not clip gradients.
    noise = NOISE / (2 * STEP_SIZE) ** 0.5
    sampler = LangevinDynamics(Model().to(device), STEP_SIZE, noise, clamp=(-1, 1), device=device)
    return lambda x: sampler.sample(x, n_steps=steps)


def compiled_sampler(energy: MnistEnergy) -> Sample:
    """Sample with a loop whose whole step, including the gradient, goes through `torch.compile`."""
    network = fastest_copy(energy)

    @torch.compile(fullgraph=True)
    def step(x: Tensor, noise: Tensor) -> Tensor:
        x = (x + NOISE * noise).clamp(-1, 1)
        gradient = torch.func.grad(lambda x: network(x).sum())(x)
        return (x - STEP_SIZE * gradient.clamp(-CLIP, CLIP)).clamp(-1, 1)

    def sample(x: Tensor) -> Tensor:
        for _ in range(STEPS):
            x = step(x, torch.randn_like(x))
        return x

    return sample


def compare(samplers: dict[str, Sample], x: Tensor, steps: int, rounds: int) -> None:
    """Print how many times faster the last sampler is than each of the others."""
    # The samplers take turns, so that a busy machine slows them all alike.
    seconds: dict[str, list[float]] = {name: [] for name in samplers}
    for _ in range(WARM_UP_ROUNDS + rounds):
        for name, sample in samplers.items():
            started = time.perf_counter()
            sample(x).cpu()  # The copy waits for a GPU to finish.
            seconds[name].append(time.perf_counter() - started)

    timed = {name: times[WARM_UP_ROUNDS:] for name, times in seconds.items()}
    last_median = statistics.median(list(timed.values())[-1])
    table = Table("Sampler", "Median, ms", "Range, ms", "Time relative to the last")
    for name, times in timed.items():
        median = statistics.median(times)
        time_range = f"{1e3 * min(times):.1f} to {1e3 * max(times):.1f}"
        table.add_row(name, f"{1e3 * median:.1f}", time_range, f"{median / last_median:.2f}×")
    console = make_console()
    console.print(f"Langevin sampling, {len(x)} chains × {steps} steps, {THREADS} threads, {rounds} rounds")
    console.print(table)
    console.print(f"{hardware(x.device)}, torch {torch.__version__}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--brief", action="store_true", help="do a dry run, too short to measure anything")
    options = parser.parse_args()
    device = options.device
    chains = 8 if options.brief else CHAINS
    steps = 3 if options.brief else STEPS
    rounds = 1 if options.brief else ROUNDS
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    energy = MnistEnergy().to(device)
    x = torch.rand(chains, 1, 28, 28, device=device) * 2 - 1

    samplers = {"textbook autograd loop": textbook_sampler(with_swish(energy), steps)}
    if find_spec("torchebm"):
        samplers["torchebm"] = torchebm_sampler(energy, steps, device)
    else:
        print("torchebm is not installed, so it is left out. It comes with the `bench` extra.")
    if device.type == "cpu" and not options.brief:
        samplers["torch.compile"] = compiled_sampler(energy)
    ours = Langevin(steps, STEP_SIZE, NOISE, CLIP, bounds=(-1, 1), backend="auto")
    samplers["ebmlab, backend=torch"] = partial(replace(ours, backend="torch"), energy)
    samplers["ebmlab, backend=auto"] = partial(ours, energy)
    # Every sampler gets the numerical settings of a real run.
    with computing({"device": str(device), "trainer": {}}):
        compare(samplers, x, steps, rounds)
    print(f"backend=auto ran as: {ours.backend_for(energy, x)}")


if __name__ == "__main__":
    main()
