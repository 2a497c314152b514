"""Hash and store plain values, which are numbers, text, tensors, arrays, and containers of those."""

import hashlib
import io
import pickle
import sys
from collections import Counter, OrderedDict, deque
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ebmlab.training.checkpoints import safe_load
from ebmlab.training.parts import SequenceArgument

NUMBERS = (bool, int, float, np.bool_, np.number)
CONTAINERS = (list, tuple, set, deque, dict)
_NESTED_CONTAINERS = (list, tuple, set, dict, OrderedDict, Counter, SequenceArgument, torch.Size)
MAX_HASHED_ELEMENTS = 2**24  # of one array, unless the hash is to be thorough


def is_plain(value: Any, nested: bool = False) -> bool:
    """Return whether the value holds no Python object. Only at the top may a container be of any type."""
    if isinstance(value, Tensor):
        return not is_lazy(value) and value.layout == torch.strided and not value.is_meta
    if isinstance(value, np.ndarray):
        return not isinstance(value, np.memmap) and not value.dtype.hasobject
    if type(value) in _NESTED_CONTAINERS or (isinstance(value, CONTAINERS) and not nested):
        return all(is_plain(item, True) for item in (value.items() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (*NUMBERS, str, bytes))


def is_table(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def value_hash(value: object, thorough: bool = False) -> str:
    """Hash a plain value or a pandas table. Of an absolute path, only the last part counts."""
    digest = hashlib.sha256()
    _update(digest, value, thorough)
    return digest.hexdigest()[:16]


def _update(digest: Any, value: Any, thorough: bool) -> None:
    if is_table(value):
        value = np.frombuffer(value.to_csv().encode(), np.uint8)
    if isinstance(value, Tensor | np.ndarray):
        digest.update(repr(tuple(value.shape)).encode())
        flat = value.reshape(-1)
        if not thorough:
            flat = flat[:: len(flat) // MAX_HASHED_ELEMENTS + 1]
        if isinstance(flat, Tensor):
            flat = flat.detach().cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
        digest.update(np.ascontiguousarray(flat).view(np.uint8))
    elif isinstance(value, CONTAINERS):
        digest.update(f"[{len(value)}".encode())
        items = value.items() if isinstance(value, dict) else value
        for item in sorted(items, key=repr) if isinstance(value, set) else items:
            _update(digest, item, thorough)
    else:
        is_path = isinstance(value, str) and value.startswith("/")
        digest.update(ascii(PurePath(value).name if is_path else value).encode() + b",")


def packed(value: object) -> Tensor | None:
    """Serialise a value into a tensor of bytes. Return None if it could not be loaded again safely."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        safe_load(io.BytesIO(buffer.getvalue()))
    except (pickle.PickleError, AttributeError, TypeError, RuntimeError):
        return None
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def unpacked(content: Tensor, device: torch.device) -> Any:
    """Undo `packed`. What was on an accelerator goes to `device`."""

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=device)

    return safe_load(io.BytesIO(content.numpy().tobytes()), place)
