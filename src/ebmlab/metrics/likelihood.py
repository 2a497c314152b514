"""From an energy on the cube [-1, 1]^d to the code length of 8-bit images."""

import math

import torch
from torch import Tensor

LEVELS = 256


def dequantise(images: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """uint8 images as points of the cube: each pixel uniform in its own 256th of [-1, 1]."""
    return (images + torch.rand(images.shape, generator=generator)) * (2 / LEVELS) - 1


def bits_per_dimension(energies: Tensor, log_partition: float, dimensions: int) -> float:
    """The mean code length, from dequantised images' energies and log ∫ exp(-E) over the cube.

    The uniform density gives 8.
    """
    nats = float(energies.double().mean()) + log_partition
    return nats / (dimensions * math.log(2)) + math.log2(LEVELS / 2)
