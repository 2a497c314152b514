"""Running a traced network's chains on the kernel."""

import ctypes
import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ebmlab.sampling.native import library
from ebmlab.sampling.native.threads import run_on_all_threads
from ebmlab.sampling.native.tracing import Network
from ebmlab.sampling.native.wiring import wire
from ebmlab.sampling.schedule import step_share

if TYPE_CHECKING:
    from ebmlab.sampling.langevin import Langevin


def run_chains(network: Network, sampler: "Langevin", x: Tensor, seed: int, instruction_set: str) -> Tensor:
    # The structures hold bare addresses, so these lists must outlive the calls.
    weights = [layer.weight.detach().contiguous() for layer in network.layers]
    biases = [None if layer.bias is None else layer.bias.detach().contiguous() for layer in network.layers]
    wirings = [wire(layer.geometry) for layer in network.layers]
    layers = (library.Layer * len(weights))()
    for i, (layer, weight, bias) in enumerate(zip(network.layers, weights, biases, strict=True)):
        sizes = (layer.in_channels, len(weight), math.prod(layer.geometry.kernel))
        addresses = (weight.data_ptr(), None if bias is None else bias.data_ptr())
        layers[i] = library.Layer(*sizes, layer.activation, *addresses, *wirings[i])
    low, high = sampler.bounds or (-math.inf, math.inf)
    settings = (sampler.step_size, sampler.noise_scale, sampler.grad_clip or math.inf, low, high)
    flags = (sampler.walls == "reflect", sampler.noise == "tied")
    second = step_share(sampler.schedule, sampler.final_share, 1, sampler.steps)
    decay = (1, second - 1) if sampler.schedule == "linear" else (second, 0)
    chain = library.Chain(layers, len(layers), sampler.steps, network.sign, *settings, seed, *flags, *decay)

    result = x.detach().clone(memory_format=torch.contiguous_format)
    job = library.Job(ctypes.pointer(chain), result.data_ptr(), len(x))
    run_on_all_threads(getattr(library.load(), f"ebmlab_sample_{instruction_set}"), ctypes.byref(job))
    if job.rows_done < len(x):
        raise MemoryError("the native sampler could not allocate its workspace")
    return result
