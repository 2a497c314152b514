"""This package samples from exp(-E), keeps chains in a replay buffer, and estimates the partition function.

A sampler is called as `sampler(energy, x, generator=None)`. It runs one chain from each row of `x`, and
returns the chains' final states in a new tensor of the same shape, through which no gradient flows. With
`condition=c`, which has a row for each chain, it samples E(x | c) by calling `energy(x, c)`.
"""

from ebmlab.sampling.annealed import AnnealedLangevin
from ebmlab.sampling.buffer import ReplayBuffer
from ebmlab.sampling.langevin import Langevin
from ebmlab.sampling.metropolis import Hmc, Mala, PartitionEstimate, estimate_log_partition

__all__ = [
    "AnnealedLangevin",
    "Hmc",
    "Langevin",
    "Mala",
    "PartitionEstimate",
    "ReplayBuffer",
    "estimate_log_partition",
]
