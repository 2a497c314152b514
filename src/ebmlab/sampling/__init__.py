"""Samplers, `sampler(energy, x, generator=None) -> x`, and the replay buffer that starts their chains."""

from ebmlab.sampling.buffer import ReplayBuffer
from ebmlab.sampling.langevin import Langevin

__all__ = ["Langevin", "ReplayBuffer"]
