"""Random streams that are functions of (seed, purpose, step).

No generator carries state from one step to the next, so runs that differ only in β share their
noise, and a resumed run needs no saved generator.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor


def stream_seed(seed: int, purpose: str, step: int = 0) -> int:
    """A 63-bit seed that is unrelated to that of any other (seed, purpose, step)."""
    digest = hashlib.sha256(f"{seed}/{purpose}/{step}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def stream(seed: int, purpose: str, step: int = 0, device: torch.device | str = "cpu") -> torch.Generator:
    """A generator that draws on `device`. Each kind of device gives its own numbers."""
    return torch.Generator(device).manual_seed(stream_seed(seed, purpose, step))


def draw_seed(generator: torch.Generator | None) -> int:
    device = generator.device if generator else "cpu"
    return int(torch.randint(2**63 - 1, (), generator=generator, device=device))


def on_device(generator: torch.Generator | None, device: torch.device) -> torch.Generator | None:
    """`generator` if it can draw on `device`, or else one that can, seeded from it."""
    if generator is None or generator.device.type == device.type:
        return generator
    return torch.Generator(device).manual_seed(draw_seed(generator))


@contextmanager
def seeded(seed: int, purpose: str, step: int = 0) -> Iterator[None]:
    """Seed torch's global CPU generator for code that takes none, such as a layer's constructor."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(stream_seed(seed, purpose, step))
        yield


def seed_globals(seed: int, purpose: str, step: int = 0) -> None:
    """Seed the global generators of torch, NumPy and Python, for code that is not ours."""
    number = stream_seed(seed, purpose, step)
    torch.manual_seed(number)
    np.random.seed(number % 2**32)
    random.seed(number)


def batch_indices(
    size: int,
    batch_size: int,
    seed: int,
    step: int,
    purpose: str = "batches",
    device: torch.device | str = "cpu",
) -> Tensor:
    """The rows of batch `step`: each epoch is shuffled afresh and drops its last partial batch."""
    epoch, position = divmod(step, max(size // batch_size, 1))
    return _epoch_order(size, seed, purpose, epoch, device)[
        position * batch_size : (position + 1) * batch_size
    ]


@lru_cache(maxsize=8)
def _epoch_order(size: int, seed: int, purpose: str, epoch: int, device: torch.device | str) -> Tensor:
    return torch.randperm(size, generator=stream(seed, purpose, epoch, device), device=device)
