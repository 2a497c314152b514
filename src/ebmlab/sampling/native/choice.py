"""Whether the kernel or PyTorch would be faster. Only shapes decide, so a resumed run chooses alike.

The costs are in microseconds, rounded from timings on one x86 core, and lean PyTorch's way.
"""

import math

from ebmlab.sampling.native.library import BLOCK
from ebmlab.sampling.native.tracing import Network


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
