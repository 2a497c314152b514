"""Time the Langevin sampler beside its peers: 128 chains × 60 steps on the MNIST energy."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from rich.table import Table
from torch import Tensor, nn

from ebmlab.energies import MnistEnergy
from ebmlab.reports.console import make_console
from ebmlab.runs.devices import computing
from ebmlab.runs.execute import hardware
from ebmlab.sampling import Langevin

CHAINS, STEPS, STEP_SIZE, NOISE, CLIP = 128, 60, 10.0, 0.005, 0.03
THREADS, ROUNDS = 2, 7
WARM_UP = 2  # a graph is recorded at the second call
Sample = Callable[[Tensor], Tensor]


class Swish(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(x)


def with_swish(energy: MnistEnergy) -> nn.Module:
    trunk = (Swish() if isinstance(layer, nn.SiLU) else layer for layer in energy.trunk)
    return nn.Sequential(*trunk, energy.head, nn.Flatten(0))


def textbook(energy: nn.Module, steps: int = STEPS) -> Sample:
    """Eager autograd with frozen weights and the default layout."""
    energy = copy.deepcopy(energy).requires_grad_(False)

    def sample(x: Tensor) -> Tensor:
        for _ in range(steps):
            x = (x + NOISE * torch.randn_like(x)).clamp(-1, 1).requires_grad_()
            (gradient,) = torch.autograd.grad(energy(x).sum(), x)
            x = (x.detach() - STEP_SIZE * gradient.clamp(-CLIP, CLIP)).clamp(-1, 1)
        return x

    return sample


def tuned(energy: MnistEnergy) -> MnistEnergy:
    """The peers get PyTorch at its best: frozen weights, its own SiLU and the channels-last layout."""
    return copy.deepcopy(energy).requires_grad_(False).to(memory_format=torch.channels_last)


def with_torchebm(energy: MnistEnergy, steps: int, device: torch.device) -> Sample:
    from torchebm.core import BaseModel
    from torchebm.samplers import LangevinDynamics

    class Model(BaseModel):
        def __init__(self) -> None:
            super().__init__()
            self.energy = tuned(energy)

        def forward(self, x: Tensor) -> Tensor:
            return self.energy(x)

    # It scales its noise by sqrt(2 * step), and does not clip gradients.
    noise = NOISE / (2 * STEP_SIZE) ** 0.5
    sampler = LangevinDynamics(Model().to(device), STEP_SIZE, noise, clamp=(-1, 1), device=device)
    return lambda x: sampler.sample(x, n_steps=steps)


def with_torch_compile(energy: MnistEnergy) -> Sample:
    network = tuned(energy)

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
    # The samplers take turns, so that a drift in the machine's speed falls on all alike.
    seconds: dict[str, list[float]] = {name: [] for name in samplers}
    for _ in range(WARM_UP + rounds):
        for name, sample in samplers.items():
            started = time.perf_counter()
            sample(x).cpu()  # the copy waits for a GPU to finish
            seconds[name].append(time.perf_counter() - started)

    medians = {name: statistics.median(times[WARM_UP:]) for name, times in seconds.items()}
    *_, ours = medians.values()
    table = Table("Sampler", "Median, ms", "Range, ms", "Against the last")
    for name, times in seconds.items():
        spread = f"{1e3 * min(times[WARM_UP:]):.1f} to {1e3 * max(times[WARM_UP:]):.1f}"
        table.add_row(name, f"{1e3 * medians[name]:.1f}", spread, f"{medians[name] / ours:.2f}×")
    console = make_console()
    console.print(f"Langevin sampling, {len(x)} chains × {steps} steps, {THREADS} threads, {rounds} rounds")
    console.print(table)
    console.print(f"{hardware(x.device)}, torch {torch.__version__}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--brief", action="store_true", help="a rehearsal, too short to measure anything")
    options = parser.parse_args()
    device = options.device
    chains, steps, rounds = (8, 3, 1) if options.brief else (CHAINS, STEPS, ROUNDS)
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    energy, x = MnistEnergy().to(device), torch.rand(chains, 1, 28, 28, device=device) * 2 - 1

    samplers = {"textbook autograd loop": textbook(with_swish(energy), steps)}
    if find_spec("torchebm"):
        samplers["torchebm"] = with_torchebm(energy, steps, device)
    else:
        print("torchebm is not installed, so it is left out. It comes with the `bench` extra.")
    if device.type == "cpu" and not options.brief:
        samplers["torch.compile"] = with_torch_compile(energy)
    for backend in ("torch", "auto"):
        ours = Langevin(steps, STEP_SIZE, NOISE, CLIP, (-1, 1), backend)
        samplers[f"ebmlab, backend={backend}"] = partial(ours, energy)
    with computing({"device": str(device), "trainer": {}}):  # as in a run, for the peers too
        compare(samplers, x, steps, rounds)
    print(f"backend=auto ran as: {ours.backend_for(energy, x)}")


if __name__ == "__main__":
    main()
