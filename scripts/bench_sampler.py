"""Time the Langevin sampler beside its peers: 128 chains × 60 steps on the MNIST energy."""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from rich.table import Table
from torch import Tensor, nn
from torchebm.core import BaseModel
from torchebm.samplers import LangevinDynamics

from ebmlab.console import make_console
from ebmlab.energies import MnistEnergy
from ebmlab.runs.execute import hardware
from ebmlab.sampling import Langevin

CHAINS, STEPS, STEP_SIZE, NOISE, CLIP = 128, 60, 10.0, 0.005, 0.03
THREADS, ROUNDS = 2, 7
Sample = Callable[[Tensor], Tensor]


class Swish(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(x)


def with_swish(energy: MnistEnergy) -> nn.Module:
    trunk = (Swish() if isinstance(layer, nn.SiLU) else layer for layer in energy.trunk)
    return nn.Sequential(*trunk, energy.head, nn.Flatten(0))


def textbook(energy: nn.Module) -> Sample:
    """Eager autograd with frozen weights and the default layout."""
    energy = copy.deepcopy(energy).requires_grad_(False)

    def sample(x: Tensor) -> Tensor:
        for _ in range(STEPS):
            x = (x + NOISE * torch.randn_like(x)).clamp(-1, 1).requires_grad_()
            (gradient,) = torch.autograd.grad(energy(x).sum(), x)
            x = (x.detach() - STEP_SIZE * gradient.clamp(-CLIP, CLIP)).clamp(-1, 1)
        return x

    return sample


def tuned(energy: MnistEnergy) -> MnistEnergy:
    """The peers get PyTorch at its best: frozen weights, its own SiLU and the channels-last layout."""
    return copy.deepcopy(energy).requires_grad_(False).to(memory_format=torch.channels_last)


def with_torchebm(energy: MnistEnergy) -> Sample:
    class Model(BaseModel):
        def __init__(self) -> None:
            super().__init__()
            self.energy = tuned(energy)

        def forward(self, x: Tensor) -> Tensor:
            return self.energy(x)

    # It scales its noise by sqrt(2 * step), and does not clip gradients.
    sampler = LangevinDynamics(Model(), STEP_SIZE, NOISE / (2 * STEP_SIZE) ** 0.5, clamp=(-1, 1))
    return lambda x: sampler.sample(x, n_steps=STEPS)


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


def ebmlab(energy: MnistEnergy, backend: str) -> dict[str, Sample]:
    sampler = Langevin(STEPS, STEP_SIZE, NOISE, CLIP, (-1, 1), backend)
    return {f"ebmlab, backend={backend}": partial(sampler, energy)}


def compare(samplers: dict[str, Sample], device: torch.device) -> None:
    """Print how many times faster the last sampler is than each of the others."""
    x = torch.rand(CHAINS, 1, 28, 28, device=device) * 2 - 1
    # The samplers take turns, so that a drift in the machine's speed falls on all alike.
    seconds: dict[str, list[float]] = {name: [] for name in samplers}
    for _ in range(1 + ROUNDS):
        for name, sample in samplers.items():
            started = time.perf_counter()
            sample(x).cpu()  # the copy waits for a GPU to finish
            seconds[name].append(time.perf_counter() - started)

    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    *_, ours = medians.values()
    table = Table("Sampler", "Median, ms", "Range, ms", "Against the last")
    for name, (_, *times) in seconds.items():
        spread, ratio = f"{1e3 * min(times):.0f} to {1e3 * max(times):.0f}", medians[name] / ours
        table.add_row(name, f"{1e3 * medians[name]:.0f}", spread, f"{ratio:.2f}×")
    console = make_console()
    console.print(f"Langevin sampling, {CHAINS} chains × {STEPS} steps, {THREADS} threads, {ROUNDS} rounds")
    console.print(table)
    console.print(f"{hardware(device)}, torch {torch.__version__}")


def main() -> None:
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    energy = MnistEnergy()
    peers = {
        "textbook autograd loop": textbook(with_swish(energy)),
        "torchebm": with_torchebm(energy),
        "torch.compile": with_torch_compile(energy),
    }
    compare(peers | ebmlab(energy, "torch") | ebmlab(energy, "native"), torch.device("cpu"))
    if torch.cuda.is_available():
        energy.cuda()
        compare(ebmlab(energy, "torch") | ebmlab(energy, "compiled"), torch.device("cuda"))
    else:
        print("No CUDA GPU, so backend=compiled is not measured.")


if __name__ == "__main__":
    main()
