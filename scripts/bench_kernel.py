"""Measure the Langevin sampler's C kernel.

It prints three tables: how time and memory grow with chains and steps, how close the kernel comes to the
processor's peak arithmetic rate, and whether `backend="auto"` picks the faster of the kernel and PyTorch.
"""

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
from ebmlab.runs.provenance import hardware
from ebmlab.sampling import Langevin
from ebmlab.sampling.native import library
from ebmlab.sampling.native.kernel import run_chains
from ebmlab.sampling.native.tracing import Network, trace

CHAINS = 128
SAMPLER = Langevin(steps=60, step_size=10.0, noise=0.005, grad_clip=0.03, bounds=(-1, 1), backend="native")
THREADS = 2
ROUNDS = 7
DIGIT = (1, 28, 28)
COLOUR = (3, 32, 32)
POINT = (2,)
# Each case has a name, a function that builds the energy, its input's shape, and the (chains, steps) to try.
AUTO_CASES = (
    ("MNIST", MnistEnergy, DIGIT, [(1, 20), (8, 20), (32, 20), (64, 20), (128, 1)]),
    ("3×32×32", partial(MnistEnergy, 32, COLOUR), COLOUR, [(2, 20), (64, 20)]),
    ("3×32×32, 4 times as wide", partial(MnistEnergy, 128, COLOUR), COLOUR, [(2, 10), (16, 10), (64, 10)]),
    ("MLP 2-128-128-1", partial(MlpEnergy, POINT, 128), POINT, [(1, 20), (128, 20), (4096, 20)]),
    ("MLP 2-1000-1000-1", partial(MlpEnergy, POINT, 1000), POINT, [(4, 10), (32, 10), (128, 1), (128, 10)]),
    ("MLP 2-3000-3000-1", partial(MlpEnergy, POINT, 3000), POINT, [(16, 5), (128, 5)]),
)


def median_seconds(rounds: int, *jobs: Callable[[], object]) -> list[float]:
    """Time each job. They take turns, so that a busy machine slows them all alike."""
    seconds: list[list[float]] = [[] for _ in jobs]
    for _ in range(1 + rounds):
        for job, times in zip(jobs, seconds, strict=True):
            started = time.perf_counter()
            job()
            times.append(time.perf_counter() - started)
    # The first round only warms up.
    return [statistics.median(times[1:]) for times in seconds]


def useful_flops(network: Network) -> int:
    """Count the floating-point operations of one step of one chain, without any on a convolution's padding.

    Each product costs a multiplication and an addition, in the forward pass and again in the backward pass.
    """
    products = 0
    for layer in network.layers:
        geometry = layer.geometry
        # Convolving ones with ones counts the kernel entries that fall inside the input.
        image = torch.ones(1, 1, *geometry.input)
        kernel = torch.ones(1, 1, *geometry.kernel)
        counts = torch.conv2d(image, kernel, None, geometry.stride, geometry.padding, geometry.dilation)
        products += int(counts.sum()) * layer.in_channels * len(layer.weight)
    return 4 * products


def compile_peak_loops() -> ctypes.CDLL:
    """Compile and load fma_peak.c, whose loops do arithmetic as fast as the processor can."""
    source = Path(__file__).with_name("fma_peak.c")
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/peak.so"
        command = ["cc", "-O3", "-ffp-contract=fast", "-shared", "-fPIC", source, "-o", built]
        subprocess.run(command, check=True)
        return ctypes.CDLL(built)


def share_of_peak_table(energy: MnistEnergy, x: Tensor) -> Table:
    """Compare each build of the kernel with the peak rate of the same instruction set."""
    peak_loops = compile_peak_loops()
    flops = useful_flops(trace(energy, x)) * len(x) * SAMPLER.steps
    title = f"{len(x)} chains × {SAMPLER.steps} steps on the MNIST energy: {flops / 1e9:.2f} useful GFLOP"
    table = Table("Build", "Threads", "Time, ms", "GFLOP/s", "FMA peak", "Share", title=title)

    def add_row(build: str, threads: int) -> None:
        torch.set_num_threads(threads)
        peak_loop = getattr(peak_loops, build)
        peak_loop.restype = ctypes.c_double
        peak_loop.argtypes = (ctypes.c_long, ctypes.c_float)
        # The loop does as much arithmetic as the kernel, so that both are equally exposed to timing noise.
        flops_per_iteration = peak_loop(1, 0)
        iterations = int(flops / threads / flops_per_iteration)
        with ThreadPoolExecutor(threads) as pool:
            kernel_seconds, _, peak_seconds = median_seconds(
                ROUNDS,
                lambda: run_chains(trace(energy, x), SAMPLER.plan, x, 0, build),
                # torch's threads spin briefly after their work, which would lower the measured peak.
                partial(time.sleep, 0.02),
                lambda: list(pool.map(peak_loop, [iterations] * threads, [1e-9] * threads)),
            )
        table.add_row(
            build,
            str(threads),
            f"{1e3 * kernel_seconds:.0f}",
            f"{flops / 1e9 / kernel_seconds:.0f}",
            f"{flops / 1e9 / peak_seconds:.0f}",
            f"{peak_seconds / kernel_seconds:.0%}",
        )

    for build in reversed(library.instruction_sets()):
        for threads in (1, THREADS):
            add_row(build, threads)
    return table


def peak_memory_mb() -> float:
    """Return the most memory that this process has used so far."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # macOS reports it in bytes, and Linux in kilobytes.
    return peak / 1e6 if sys.platform == "darwin" else peak / 1e3


def growth_table(energy: MnistEnergy, x: Tensor) -> Table:
    """Measure time and memory with more steps, and then with more chains.

    A process's peak memory never falls, so this must run before the other measurements.
    """
    columns = ("Chains", "Steps", "Time, ms", "µs per chain and step", "Peak memory of the process, MB")
    table = Table(*columns, title="Growth")
    for chain_factor, step_factor in [(1, 1), (1, 3), (1, 10), (3, 1), (10, 1)]:
        starts = x.repeat(chain_factor, 1, 1, 1)
        sampler = replace(SAMPLER, steps=step_factor * SAMPLER.steps)
        rounds = math.ceil(ROUNDS / chain_factor / step_factor)
        (seconds,) = median_seconds(rounds, partial(sampler, energy, starts))
        table.add_row(
            str(len(starts)),
            str(sampler.steps),
            f"{1e3 * seconds:.0f}",
            f"{1e6 * seconds / len(starts) / sampler.steps:.1f}",
            f"{peak_memory_mb():.0f}",
        )
    return table


def auto_backend_table() -> Table:
    """Time both backends on each case, and report whether `backend="auto"` picks the faster."""
    columns = ("Energy", "Chains", "Steps", "Kernel, ms", "PyTorch, ms", "auto picks", "Is that the faster?")
    table = Table(*columns, title="The backend that auto picks")
    for name, build_energy, shape, sizes in AUTO_CASES:
        energy = build_energy()
        for chains, steps in sizes:
            x = torch.rand(chains, *shape) * 2 - 1
            sampler = replace(SAMPLER, steps=steps)
            kernel_seconds, torch_seconds = median_seconds(
                3,
                partial(replace(sampler, backend="native"), energy, x),
                partial(replace(sampler, backend="torch"), energy, x),
            )
            picks_kernel = replace(sampler, backend="auto").backend_for(energy, x).startswith("native")
            kernel_is_faster = kernel_seconds < torch_seconds
            table.add_row(
                name,
                str(chains),
                str(steps),
                f"{1e3 * kernel_seconds:.1f}",
                f"{1e3 * torch_seconds:.1f}",
                "kernel" if picks_kernel else "PyTorch",
                "yes" if picks_kernel == kernel_is_faster else "no",
            )
    return table


def main() -> None:
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    energy = MnistEnergy()
    x = torch.rand(CHAINS, *DIGIT) * 2 - 1
    console = make_console()
    console.print(growth_table(energy, x))
    console.print(share_of_peak_table(energy, x))
    console.print(auto_backend_table())
    console.print(f"Times are medians, on {THREADS} threads unless stated. {hardware(torch.device('cpu'))}")


if __name__ == "__main__":
    main()
