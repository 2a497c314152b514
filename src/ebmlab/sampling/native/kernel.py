"""Run a traced network's chains on the C kernel, and decide when that is faster than PyTorch."""

import ctypes
import math

import torch
from torch import Tensor

from ebmlab.accel.threads import run_on_all_threads
from ebmlab.sampling.langevin_step import ChainPlan
from ebmlab.sampling.native import library
from ebmlab.sampling.native.library import BLOCK
from ebmlab.sampling.native.tracing import Network, TracedLayer
from ebmlab.sampling.native.wiring import wire


def kernel_is_faster(network: Network, chains: int, steps: int, threads: int, instruction_set: str) -> bool:
    """Predict from a cost model whether the kernel would run these chains faster than PyTorch.

    Nothing is timed, so a resumed run makes the same choice. The costs are in microseconds. They are rounded
    from timings on one x86 core, in PyTorch's favour.
    """
    layers = network.layers
    weights = sum(layer.weight.numel() for layer in layers)
    multiplications = sum(layer.weight.numel() * math.prod(layer.geometry.output) for layer in layers)
    activations = sum(len(layer.weight) * math.prod(layer.geometry.output) for layer in layers)
    # Narrow vectors slow both down, but PyTorch may have matrix units that the portable build cannot use.
    portable = instruction_set == "portable"
    kernel_slowdown = 3 if portable else 1
    torch_slowdown = 2 if portable else 1

    # The kernel pays for whole blocks of chains, each on one thread, and packs the weights at every call.
    chains_per_thread = BLOCK * math.ceil(chains / BLOCK / threads)
    kernel_step = kernel_slowdown * chains_per_thread * (5e-5 * multiplications + 7e-4 * activations)
    packing = 2e-3 * weights + 0.1 * activations

    # PyTorch multiplies a little faster, but pays for each operation's call and for each trip through memory.
    arithmetic = (4e-5 * chains * multiplications + 2.5e-4 * weights) / threads
    memory_traffic = 8e-3 * chains * activations / math.sqrt(threads)
    torch_step = 100 * len(layers) + torch_slowdown * (arithmetic + memory_traffic)
    return packing + steps * kernel_step < steps * torch_step


def run_chains(network: Network, plan: ChainPlan, x: Tensor, seed: int, instruction_set: str) -> Tensor:
    """Run one chain from each row of `x` on the kernel, and return the final states in a new tensor."""
    # The C structures hold bare addresses, so this list must keep their owners alive until the call ends.
    kept_alive: list[object] = []
    layers = (library.Layer * len(network.layers))()
    for index, layer in enumerate(network.layers):
        layers[index] = _layer_structure(layer, kept_alive)
    low, high = plan.limits.bounds or (-math.inf, math.inf)
    ratio, increment = _schedule_recurrence(plan)
    chain = library.Chain(
        layers=layers,
        depth=len(layers),
        steps=plan.steps,
        sign=network.sign,
        step_size=plan.step_size,
        noise=plan.noise,
        grad_clip=plan.limits.grad_clip or math.inf,
        low=low,
        high=high,
        seed=seed,
        reflect=plan.limits.reflect,
        tied=plan.tied,
        ratio=ratio,
        increment=increment,
    )

    result = x.detach().clone(memory_format=torch.contiguous_format)
    job = library.Job(chain=ctypes.pointer(chain), x=result.data_ptr(), rows=len(x))
    sample = getattr(library.load(), f"ebmlab_sample_{instruction_set}")
    run_on_all_threads(sample, ctypes.byref(job))
    if job.rows_done < len(x):
        raise MemoryError("the native sampler could not allocate its workspace")
    return result


def _layer_structure(layer: TracedLayer, kept_alive: list[object]) -> library.Layer:
    """Describe a layer to the kernel, and add everything that the description points at to `kept_alive`."""
    weight = layer.weight.detach().contiguous()
    bias = None if layer.bias is None else layer.bias.detach().contiguous()
    forward, backward = wire(layer.geometry)
    kept_alive.extend([weight, bias, forward, backward])
    return library.Layer(
        in_channels=layer.in_channels,
        out_channels=len(weight),
        taps=math.prod(layer.geometry.kernel),
        activation=layer.activation,
        weight=weight.data_ptr(),
        bias=None if bias is None else bias.data_ptr(),
        forward=forward,
        backward=backward,
    )


def _schedule_recurrence(plan: ChainPlan) -> tuple[float, float]:
    """Return the ratio and the increment for which each step's share is share × ratio + increment."""
    second_share = plan.share(1)  # the first is always 1
    if plan.schedule == "linear":
        return 1, second_share - 1
    return second_share, 0
