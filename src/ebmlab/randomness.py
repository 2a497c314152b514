"""Create random generators whose output depends only on (seed, purpose, step).

The purpose is a short string, such as "batches", that keeps different uses of one seed independent.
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
    """Hash (seed, purpose, step) into a 63-bit seed that is unrelated to that of any other triple."""
    digest = hashlib.sha256(f"{seed}/{purpose}/{step}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def stream(seed: int, purpose: str, step: int = 0, device: torch.device | str = "cpu") -> torch.Generator:
    """Return the generator of (seed, purpose, step) on `device`.

    Each kind of device draws different numbers from the same seed.
    """
    return torch.Generator(device).manual_seed(stream_seed(seed, purpose, step))


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw a 63-bit seed from `generator`, or from PyTorch's global CPU generator if it is None."""
    device = generator.device if generator else "cpu"
    return int(torch.randint(2**63 - 1, (), generator=generator, device=device))


def on_device(generator: torch.Generator | None, device: torch.device) -> torch.Generator | None:
    """Return `generator` if it can draw on `device`, and otherwise a new one there that is seeded from it."""
    if generator is None or generator.device.type == device.type:
        return generator
    return torch.Generator(device).manual_seed(draw_seed(generator))


@contextmanager
def seeded(seed: int, purpose: str, step: int = 0) -> Iterator[None]:
    """Seed PyTorch's global CPU generator inside the block, and restore its state afterwards.

    This is for code that accepts no generator, such as a layer's constructor.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(stream_seed(seed, purpose, step))
        yield


def seed_globals(seed: int, purpose: str, step: int = 0) -> None:
    """Seed the global generators of PyTorch, NumPy and Python, which a user's code may draw from."""
    derived_seed = stream_seed(seed, purpose, step)
    torch.manual_seed(derived_seed)
    np.random.seed(derived_seed % 2**32)
    random.seed(derived_seed)


def batch_indices(
    size: int,
    batch_size: int,
    seed: int,
    step: int,
    purpose: str = "batches",
    device: torch.device | str = "cpu",
) -> Tensor:
    """Return the indices of the batch at `step`, in a data set of `size` rows.

    Each epoch is shuffled afresh and drops its last partial batch. A data set that is smaller than
    `batch_size` gives all of its rows at every step.
    """
    batches_per_epoch = max(size // batch_size, 1)
    epoch, position = divmod(step, batches_per_epoch)
    start = position * batch_size
    return _epoch_order(size, seed, purpose, epoch, device)[start : start + batch_size]


@lru_cache(maxsize=8)
def _epoch_order(size: int, seed: int, purpose: str, epoch: int, device: torch.device | str) -> Tensor:
    return torch.randperm(size, generator=stream(seed, purpose, epoch, device), device=device)
