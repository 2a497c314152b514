"""Hash the examples in a user's loaders, whatever their batch size and order."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch.utils.data import (
    BatchSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from ebmlab.runs.user.seeding import seed_data

SAMPLED_EXAMPLES = 256
STREAMED_EXAMPLES = 32  # the sample of a loader that can only be iterated


def flattened(loaders: Any) -> list[Any]:
    """Return the single loaders in what a hook such as `test_dataloader` returned."""
    if loaders is None:
        return []
    if hasattr(loaders, "flattened"):  # Lightning's CombinedLoader
        return list(loaders.flattened)
    if isinstance(loaders, Mapping | list | tuple):
        members = loaders.values() if isinstance(loaders, Mapping) else loaders
        return [loader for member in members for loader in flattened(member)]
    return [loaders]


def sample_digest(loaders: object) -> str:
    """Hash the length of each loader's data and a sample of its examples."""
    digest = hashlib.sha256()
    for loader in flattened(loaders):
        rows = _rows_of(loader)
        if rows is not None:
            digest.update(example_bytes(len(rows)))
        for example in _sample(loader):
            digest.update(example_bytes(example))
    return digest.hexdigest()[:16]


def sampled_hashes(loaders: object) -> list[int]:
    """Hash a sample of each loader's examples, one by one."""
    return [example_hash(example) for loader in flattened(loaders) for example in _sample(loader)]


def all_hashes(loader: Any) -> list[int] | None:
    """Hash every example of a loader, or return None if it has no indexable data set."""
    rows = _rows_of(loader)
    if rows is None:
        return None
    seed_data()
    return [example_hash(loader.dataset[row]) for row in rows]


def example_hash(example: object) -> int:
    return int.from_bytes(hashlib.sha256(example_bytes(example)).digest()[:8], "little", signed=True)


def example_bytes(example: object) -> bytes:
    """Join the bytes of the tensors, arrays, numbers and text in an example."""
    parts = []

    def add(value: Any) -> None:
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu().to_dense()
            value = value.cdouble() if value.is_complex() else value.double()
        array = np.asarray(value)
        parts.append(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())

    def add_object(value: Any) -> None:
        if hasattr(value, "__array_interface__"):  # an image
            add(value)
        elif hasattr(value, "to_dict"):  # a graph, or a row of a table
            parts.append(example_bytes(value.to_dict()))

    kinds = (torch.Tensor, np.ndarray, np.generic, int, float, str)
    if isinstance(example, (*kinds, Mapping)) or hasattr(example, "__dataclass_fields__"):
        apply_to_collection(example, kinds, add, allow_frozen=True)
    elif isinstance(example, Sequence):
        parts += map(example_bytes, example)
    else:
        add_object(example)
    return b"".join(parts)


def is_indexable(loader: object) -> bool:
    return _rows_of(loader) is not None


def unbatched(batch: object) -> list[object]:
    """Split a batch into its examples, or leave it whole if its tensors differ in length."""
    tensors: list[torch.Tensor] = []
    apply_to_collection(batch, torch.Tensor, tensors.append, allow_frozen=True)
    lengths = {len(tensor) if tensor.ndim else 0 for tensor in tensors}
    if len(lengths) != 1 or 0 in lengths:
        return [batch]
    return list(zip(*(tensor.cpu() for tensor in tensors), strict=True))


def _sample(loader: Any) -> Iterator[object]:
    seed_data()  # A random augmentation is then the same each time.
    rows = _rows_of(loader)
    if rows is not None:
        stride = max(1, math.ceil(len(rows) / SAMPLED_EXAMPLES))
        yield from (loader.dataset[row] for row in rows[::stride])
    elif hasattr(loader, "__iter__"):
        yield from islice((example for batch in loader for example in unbatched(batch)), STREAMED_EXAMPLES)


def _rows_of(loader: object) -> Sequence[int] | None:
    """Return the rows of its data set that the loader serves, or None if only iterating would show them."""
    dataset = getattr(loader, "dataset", None)
    if not isinstance(dataset, Sized) or isinstance(dataset, IterableDataset):
        return None
    sampler = getattr(loader, "batch_sampler", None)
    if sampler is None:
        sampler = getattr(loader, "sampler", None)
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
    if isinstance(sampler, SequentialSampler | RandomSampler | WeightedRandomSampler):
        return range(len(dataset))
    rows = getattr(sampler, "indices", sampler)
    if isinstance(rows, np.ndarray | torch.Tensor):
        rows = rows.tolist()
    if isinstance(rows, Sequence) and all(isinstance(row, int | np.integer) for row in rows):
        return sorted(rows)
    return None
