"""Measure the native sampler against the processor's peak, at larger sizes, and where `auto` picks it."""

import ctypes
import math
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from rich.table import Table
from torch import Tensor

from ebmlab.energies import MlpEnergy, MnistEnergy
from ebmlab.reports.console import make_console
from ebmlab.runs.execute import hardware
from ebmlab.sampling import Langevin
from ebmlab.sampling.native import library
from ebmlab.sampling.native.kernel import run_chains
from ebmlab.sampling.native.tracing import Network, trace

CHAINS, SAMPLER = 128, Langevin(60, 10.0, 0.005, 0.03, (-1, 1), "native")
THREADS, ROUNDS = 2, 7
DIGIT, COLOUR, POINT = (1, 28, 28), (3, 32, 32), (2,)
SHAPES = (  # a name, the energy, its input, and each (chains, steps) to try
    ("MNIST", MnistEnergy, DIGIT, [(1, 20), (8, 20), (32, 20), (64, 20), (128, 1)]),
    ("3×32×32", partial(MnistEnergy, 32, COLOUR), COLOUR, [(2, 20), (64, 20)]),
    ("3×32×32, 4 times as wide", partial(MnistEnergy, 128, COLOUR), COLOUR, [(2, 10), (16, 10), (64, 10)]),
    ("MLP 2-128-128-1", partial(MlpEnergy, POINT, 128), POINT, [(1, 20), (128, 20), (4096, 20)]),
    ("MLP 2-1000-1000-1", partial(MlpEnergy, POINT, 1000), POINT, [(4, 10), (32, 10), (128, 1), (128, 10)]),
    ("MLP 2-3000-3000-1", partial(MlpEnergy, POINT, 3000), POINT, [(16, 5), (128, 5)]),
)


def take_turns(rounds: int, *jobs: Callable[[], object]) -> list[float]:
    """Each job's median seconds, after a first round to warm up."""
    seconds: list[list[float]] = [[] for _ in jobs]
    for _ in range(1 + rounds):
        for job, times in zip(jobs, seconds, strict=True):
            started = time.perf_counter()
            job()
            times.append(time.perf_counter() - started)
    return [statistics.median(times[1:]) for times in seconds]


def useful_flops(network: Network) -> int:
    """For one step of one chain: a multiply and an add, each way, for each tap that is not on padding."""
    products = 0
    for layer in network.layers:
        g = layer.geometry
        ones = torch.ones(1, 1, *g.input), torch.ones(1, 1, *g.kernel)
        taps = int(torch.conv2d(*ones, None, g.stride, g.padding, g.dilation).sum())
        products += taps * layer.in_channels * len(layer.weight)
    return 4 * products


def compile_peaks() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("fma_peak.c"), f"{folder}/peak.so"
        subprocess.run(
            ["cc", "-O3", "-ffp-contract=fast", "-shared", "-fPIC", source, "-o", built], check=True
        )
        return ctypes.CDLL(built)


def share_of_peak(energy: MnistEnergy, x: Tensor) -> Table:
    peaks, flops = compile_peaks(), useful_flops(trace(energy, x)) * len(x) * SAMPLER.steps
    title = f"{len(x)} chains × {SAMPLER.steps} steps on the MNIST energy: {flops / 1e9:.2f} useful GFLOP"
    columns = ("Build", "Threads", "Time, ms", "GFLOP/s", "FMA peak", "Share")
    table = Table(*columns, title=title)

    def measure(build: str, threads: int) -> None:
        torch.set_num_threads(threads)
        peak = getattr(peaks, build)
        peak.restype, peak.argtypes = ctypes.c_double, (ctypes.c_long, ctypes.c_float)
        rounds = int(flops / threads / peak(1, 0))  # as much work as the kernel's, so as exposed to noise
        with ThreadPoolExecutor(threads) as pool:
            ours, _, ideal = take_turns(
                ROUNDS,
                lambda: run_chains(trace(energy, x), SAMPLER.plan, x, 0, build),
                partial(time.sleep, 0.02),  # torch's idle threads spin at first, which would lower the peak
                lambda: list(pool.map(peak, [rounds] * threads, [1e-9] * threads)),
            )
        rates = (f"{flops / 1e9 / seconds:.0f}" for seconds in (ours, ideal))
        table.add_row(build, str(threads), f"{1e3 * ours:.0f}", *rates, f"{ideal / ours:.0%}")

    for build in reversed(library.instruction_sets()):
        for threads in (1, THREADS):
            measure(build, threads)
    return table


def growth(energy: MnistEnergy, x: Tensor) -> Table:
    """The process's peak memory never falls, so this runs before anything else, and steps before chains."""
    columns = ("Chains", "Steps", "Time, ms", "µs a chain and step", "The process's peak memory, MB")
    table = Table(*columns, title="Growth")
    for more_chains, more_steps in [(1, 1), (1, 3), (1, 10), (3, 1), (10, 1)]:
        starts, sampler = x.repeat(more_chains, 1, 1, 1), replace(SAMPLER, steps=more_steps * SAMPLER.steps)
        (seconds,) = take_turns(
            math.ceil(ROUNDS / more_chains / more_steps), partial(sampler, energy, starts)
        )
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            1e6 if sys.platform == "darwin" else 1e3
        )
        each = 1e6 * seconds / len(starts) / sampler.steps
        table.add_row(
            str(len(starts)), str(sampler.steps), f"{1e3 * seconds:.0f}", f"{each:.1f}", f"{memory:.0f}"
        )
    return table


def choices() -> Table:
    columns = ("Energy", "Chains", "Steps", "Kernel, ms", "PyTorch, ms", "auto takes", "Is that the faster?")
    table = Table(*columns, title="What auto takes")
    for name, make, shape, sizes in SHAPES:
        energy = make()
        for chains, steps in sizes:
            x = torch.rand(chains, *shape) * 2 - 1
            auto, *both = (replace(SAMPLER, steps=steps, backend=b) for b in ("auto", "native", "torch"))
            ours, plain = take_turns(3, *(partial(sampler, energy, x) for sampler in both))
            native = auto.backend_for(energy, x).startswith("native")
            verdict = "yes" if native == (ours < plain) else "no"
            times = (f"{1e3 * seconds:.1f}" for seconds in (ours, plain))
            table.add_row(name, str(chains), str(steps), *times, "kernel" if native else "PyTorch", verdict)
    return table


def main() -> None:
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    console, energy, x = make_console(), MnistEnergy(), torch.rand(CHAINS, *DIGIT) * 2 - 1
    console.print(growth(energy, x))
    console.print(share_of_peak(energy, x))
    console.print(choices())
    console.print(f"Medians, on {THREADS} threads unless stated. {hardware(torch.device('cpu'))}")


if __name__ == "__main__":
    main()
