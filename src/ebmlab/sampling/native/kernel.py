"""Running a traced network's chains on the kernel, where that is faster than PyTorch.

Only shapes decide that, so a resumed run chooses alike. The costs are in microseconds, rounded from
timings on one x86 core, and lean PyTorch's way.
"""

import ctypes
import math

import torch
from torch import Tensor

from ebmlab.accel.threads import run_on_all_threads
from ebmlab.sampling.langevin_step import ChainPlan
from ebmlab.sampling.native import library
from ebmlab.sampling.native.library import BLOCK
from ebmlab.sampling.native.tracing import Network, wire


def kernel_is_faster(network: Network, chains: int, steps: int, threads: int, instruction_set: str) -> bool:
    layers = network.layers
    weights = sum(layer.weight.numel() for layer in layers)
    products = sum(layer.weight.numel() * math.prod(layer.geometry.output) for layer in layers)
    units = sum(len(layer.weight) * math.prod(layer.geometry.output) for layer in layers)
    # Narrow vectors slow both, but PyTorch may have matrix units that the portable build cannot use.
    kernel_slowness, torch_slowness = (3, 2) if instruction_set == "portable" else (1, 1)

    # The kernel pays for whole blocks, each on one thread, and packs the weights at every call.
    lanes = BLOCK * math.ceil(chains / BLOCK / threads)
    kernel_step = kernel_slowness * lanes * (5e-5 * products + 7e-4 * units)
    packing = 2e-3 * weights + 0.1 * units
    # PyTorch multiplies a little faster, but pays for each call and for each trip through memory.
    arithmetic = (4e-5 * chains * products + 2.5e-4 * weights) / threads
    traffic = 8e-3 * chains * units / math.sqrt(threads)
    torch_step = 100 * len(layers) + torch_slowness * (arithmetic + traffic)
    return packing + steps * kernel_step < steps * torch_step


def run_chains(network: Network, plan: ChainPlan, x: Tensor, seed: int, instruction_set: str) -> Tensor:
    # The structures hold bare addresses, so these lists must outlive the calls.
    weights = [layer.weight.detach().contiguous() for layer in network.layers]
    biases = [None if layer.bias is None else layer.bias.detach().contiguous() for layer in network.layers]
    wirings = [wire(layer.geometry) for layer in network.layers]
    layers = (library.Layer * len(weights))()
    for i, (layer, weight, bias) in enumerate(zip(network.layers, weights, biases, strict=True)):
        sizes = (layer.in_channels, len(weight), math.prod(layer.geometry.kernel))
        addresses = (weight.data_ptr(), None if bias is None else bias.data_ptr())
        layers[i] = library.Layer(*sizes, layer.activation, *addresses, *wirings[i])
    low, high = plan.limits.bounds or (-math.inf, math.inf)
    settings = (plan.step_size, plan.noise, plan.limits.grad_clip or math.inf, low, high)
    flags, second = (plan.limits.reflect, plan.tied), plan.share(1)
    decay = (1, second - 1) if plan.schedule == "linear" else (second, 0)
    chain = library.Chain(layers, len(layers), plan.steps, network.sign, *settings, seed, *flags, *decay)

    result = x.detach().clone(memory_format=torch.contiguous_format)
    job = library.Job(ctypes.pointer(chain), result.data_ptr(), len(x))
    run_on_all_threads(getattr(library.load(), f"ebmlab_sample_{instruction_set}"), ctypes.byref(job))
    if job.rows_done < len(x):
        raise MemoryError("the native sampler could not allocate its workspace")
    return result
