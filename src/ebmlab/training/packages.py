"""Work with both `pytorch_lightning` and `lightning.pytorch`, which are the same code under two names.

A Trainer accepts only the classes of its own package. It therefore comes from the module's package, and
callbacks, plugins and DataModules from the other package are given a second base class.
"""

import inspect
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from types import ModuleType
from typing import Any, TypeVar

from ebmlab.training.parts import Node, is_subclass

NAMES = ("pytorch_lightning", "lightning.pytorch")
_LOGGERS = (*NAMES, "lightning_fabric", "lightning.fabric")

Instance = TypeVar("Instance")


def imported() -> list[ModuleType]:
    """Return the packages that are in use. We never import `lightning` ourselves."""
    return [sys.modules[name] for name in NAMES if name in sys.modules]


def package_of(kind: object, base: str) -> ModuleType | None:
    """Return the package from whose class `base`, such as "LightningModule", the class `kind` inherits."""
    return next((package for package in imported() if is_subclass(kind, attrgetter(base)(package))), None)


def is_instance(value: object, base: str) -> bool:
    """Return whether `value` is an instance of either package's class `base`."""
    return package_of(type(value), base) is not None


def retargeted(node: Node, package: ModuleType) -> Node:
    """Return the node with one of Lightning's own classes taken from `package`."""
    for name in NAMES:
        if node["_target_"].startswith(f"{name}."):
            return node | {"_target_": package.__name__ + node["_target_"].removeprefix(name)}
    return node


def adapted(value: Instance, base: type) -> Instance:
    """Make `value` an instance of `base` too, and return it."""
    if not isinstance(value, base):
        value.__class__ = _with_base(type(value), base)  # type: ignore[arg-type]
    return value


def adapted_callback(callback: Instance, package: ModuleType) -> Instance:
    # The Trainer runs checkpointing callbacks last, and must recognise them for that.
    saves = is_instance(callback, "callbacks.Checkpoint")
    return adapted(callback, package.callbacks.Checkpoint if saves else package.Callback)


@cache
def _with_base(kind: type, base: type) -> Any:
    # A callback's state is stored under its qualified name, which must not change.
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    # Lightning takes a hook for overridden unless it is its own package's, so the defaults are swapped.
    defaults = {
        name: hook
        for name, hook in inspect.getmembers(base, inspect.isfunction)
        if getattr(getattr(kind, name, None), "__qualname__", None) == hook.__qualname__
        if not name.startswith("_") and not isinstance(inspect.getattr_static(base, name), staticmethod)
    }
    return type(kind.__name__, (kind, base), names | defaults)


def hide_banners() -> None:
    """Hide the lines about devices and tips that each Trainer logs."""
    for name in _LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's banners and all its warnings, which for our experiments are about our own code."""
    hide_banners()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        yield
