"""Save and restore what a user's objects keep in ordinary attributes, which no checkpoint holds.

Examples are a replay buffer in a list, a best score so far, and the generator that a loader shuffles with.
A snapshot has the values that training changed, and hashes by which a restore is checked.
"""

import enum
import io
import random
import sys
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningDataModule, LightningModule
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.utils.data import DataLoader, Dataset, Sampler

from ebmlab.runs.user.values import CONTAINERS, NUMBERS, is_plain, is_table, packed, unpacked, value_hash
from ebmlab.training.checkpoints import State
from ebmlab.training.tracebacks import is_users_file

MAX_OBJECTS = 1000  # A longer list of Python objects is known only by its length.
# The objects whose state is behind methods, each with a function that gets it and one that sets it.
_ACCESSORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
}
_STATE_DICT = (lambda one: one.state_dict(), lambda one, state: one.load_state_dict(state))
_TRANSPARENT = (nn.Module, Dataset, Sampler, DataLoader, Distribution, SimpleNamespace)


@dataclass(frozen=True)
class Slot:
    """A slot is an attribute of an object, or an item of a container."""

    owner: str  # the path of that object
    key: str | int
    value: Any
    plain: bool
    in_dataset: bool

    def hash(self, thorough: bool = False) -> str:
        if self.plain or is_table(self.value):
            return value_hash(self.value, thorough)
        if accessors := _accessors_of(self.value):
            state = accessors[0](self.value)
            return value_hash(state) if is_plain(state) else "state"
        if isinstance(self.value, Iterator) and not isinstance(self.value, io.IOBase):
            return uuid.uuid4().hex  # Its position cannot be read, so it equals nothing.
        if isinstance(self.value, CONTAINERS):
            return f"{len(self.value)} objects"
        if isinstance(self.value, nn.Module):
            return "layer"  # A lazy layer changes its class when it is first called.
        return _opaque_hash(self.value)

    @property
    def holds_data(self) -> bool:
        """Return whether it is an array, a table or a plain container, and not a single setting."""
        is_array = isinstance(self.value, (Tensor, np.ndarray, *CONTAINERS))
        return (self.plain and is_array) or is_table(self.value)


class Attributes:
    """Find every slot that the `roots` lead to, under its path, such as `module.sampler.examples`.

    It looks into the user's own classes, layers, data sets and scikit-learn estimators. What is `managed`
    is left out, because Lightning's checkpoint has it.
    """

    def __init__(self, roots: Mapping[str, object], managed: Collection[object] = ()) -> None:
        self.slots: dict[str, Slot] = {}
        self._objects: dict[str, Any] = {}
        self._managed = {id(one) for one in managed}
        self._visited: set[int] = set()
        self._packages = {type(root).__module__.partition(".")[0] for root in roots.values()}
        self._packages -= {"builtins", "torch", "pytorch_lightning", "lightning", "ebmlab"}
        for path, root in roots.items():
            self._visit(path, root, in_dataset=False)

    def hashes(self) -> dict[str, str]:
        return {path: slot.hash() for path, slot in self.slots.items()}

    def snapshot(self, initial: Mapping[str, str], with_datasets: bool) -> State:
        """Save what differs from the `initial` hashes, along with all single numbers and generators."""
        hashes, values = {}, []
        for path, slot in self.slots.items():
            digest, accessors = slot.hash(), _accessors_of(slot.value)
            is_wanted = digest != initial.get(path) or accessors or isinstance(slot.value, NUMBERS)
            if is_wanted or slot.holds_data:
                hashes[path] = digest
            if is_wanted and (slot.plain or accessors) and (with_datasets or not slot.in_dataset):
                value = accessors[0](slot.value) if accessors else _as_builtin(slot.value)
                values.append((slot.owner, slot.key, value))
        content = packed(values)
        if content is None:  # Leave out whatever cannot be stored. Its hash will then not match.
            content = packed([entry for entry in values if packed(entry) is not None])
        return {"hashes": hashes, "values": content}

    def restore(self, snapshot: State, device: torch.device) -> None:
        """Set the snapshot's values, wherever their owner exists."""
        for owner_path, key, value in unpacked(snapshot["values"], device):
            owner = self._objects.get(owner_path)
            if owner is None:
                continue
            slot = self.slots.get(_path(owner_path, owner, key))
            if slot is None or not _overwrite(slot.value, value):
                _assign(owner, key, value)

    def differences(self, snapshot: State) -> list[str]:
        """Return the paths whose values are not those that the snapshot saw."""
        return [
            path
            for path, digest in snapshot["hashes"].items()
            if path not in self.slots or self.slots[path].hash() != digest
        ]

    def _visit(self, path: str, owner: Any, in_dataset: bool) -> None:
        if id(owner) in self._visited or id(owner) in self._managed:
            return
        self._visited.add(id(owner))
        self._objects[path] = owner
        in_dataset = in_dataset or isinstance(owner, Dataset)
        for key, value in _members(owner):
            child = _path(path, owner, key)
            if id(value) in self._managed:
                if isinstance(value, nn.Parameter):  # Training may freeze or unfreeze it.
                    self._objects[child] = value
                    flag = Slot(child, "requires_grad", value.requires_grad, True, in_dataset)
                    self.slots[f"{child}.requires_grad"] = flag
                continue
            self.slots[child] = slot = Slot(path, key, value, is_plain(value), in_dataset)
            if not slot.plain and self._looks_into(value):
                self._visit(child, value, in_dataset)

    def _looks_into(self, value: object) -> bool:
        if isinstance(value, CONTAINERS):
            return len(value) <= MAX_OBJECTS
        if _accessors_of(value) or isinstance(value, torch.jit.ScriptModule | enum.Enum):
            return False
        package = type(value).__module__.partition(".")[0]
        return (
            _is_users(type(value))
            or isinstance(value, _TRANSPARENT)
            or package in {"sklearn", *self._packages}
        )


def _members(owner: Any) -> list[tuple[Any, Any]]:
    if isinstance(owner, dict):
        return [(key, value) for key, value in owner.items() if isinstance(key, str | int)]
    if isinstance(owner, CONTAINERS):
        return [] if isinstance(owner, set) else list(enumerate(owner))
    members = {
        name: value for name, value in getattr(owner, "__dict__", {}).items() if name not in _internals()
    }
    if isinstance(owner, nn.Module):
        members |= owner._parameters | owner._buffers | owner._modules
    return list(members.items())


@cache
def _internals() -> frozenset[str]:
    """Return the attributes that torch and Lightning keep for themselves."""
    names = {*vars(LightningModule()), *vars(LightningDataModule())} - {"training"}
    return frozenset({*names, "_hparams_initial", "_iterator", "log", "log_dict"})


def _path(owner_path: str, owner: object, key: str | int) -> str:
    return f"{owner_path}[{key!r}]" if isinstance(owner, CONTAINERS) else f"{owner_path}.{key}"


def _accessors_of(value: object) -> Any:
    for kind, accessors in _ACCESSORS.items():
        if isinstance(value, kind):
            return accessors
    # Another library's object, such as an optimiser or an average of weights, says itself what its state is.
    has_state = all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict"))
    is_ours_to_walk = isinstance(value, (*_TRANSPARENT, LightningDataModule)) or _is_users(type(value))
    return _STATE_DICT if has_state and not is_ours_to_walk else None


def _is_users(kind: type) -> bool:
    return _is_users_module_file(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


_is_users_module_file = cache(is_users_file)


def _opaque_hash(value: Any) -> str:
    """Hash what can be seen of an object that cannot be restored, so that a change is at least noticed."""
    if isinstance(value, enum.Enum):
        return str(value)
    if isinstance(value, FunctionType):
        held = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                held.append(cell.cell_contents)
        return value_hash([value.__qualname__, *filter(is_plain, held)])
    if _is_users(type(value)) or isinstance(value, _TRANSPARENT):  # Its attributes have slots of their own.
        return type(value).__name__
    arrays = [
        item for item in getattr(value, "__dict__", {}).values() if isinstance(item, Tensor | np.ndarray)
    ]
    return value_hash([type(value).__name__, *filter(is_plain, arrays)])


def _as_builtin(value: Any) -> Any:
    """Turn a container such as a deque into one that can be stored. `_overwrite` puts its items back."""
    if isinstance(value, dict):
        return dict(value)
    return list(value) if isinstance(value, list | deque) else value


def _overwrite(current: Any, value: Any) -> bool:
    """Change an object in place if that is possible, because others may refer to it."""
    if accessors := _accessors_of(current):
        accessors[1](current, value)
    elif isinstance(current, dict) and isinstance(value, dict):
        current.clear()
        current.update(value)
    elif isinstance(current, list | deque) and isinstance(value, list):
        current.clear()
        current.extend(value)
    elif isinstance(current, nn.Parameter) and isinstance(value, Tensor):
        current.data = value.detach().to(current.device)
    else:
        return False
    return True


def _assign(owner: Any, key: Any, value: Any) -> None:
    if isinstance(owner, dict) or (isinstance(owner, list | deque) and key < len(owner)):
        owner[key] = value
    elif isinstance(owner, nn.Parameter):
        owner.requires_grad = value
    elif isinstance(owner, nn.Module) and key in owner._buffers:
        owner._buffers[key] = value
    elif hasattr(owner, "__dict__") and not isinstance(owner, CONTAINERS):
        vars(owner)[key] = value  # `setattr` would be refused by a DataLoader or a frozen dataclass.
