"""This package gives Lightning's Trainer an experiment's parts, batches, callbacks and checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ebmlab.training.beta import Beta

__all__ = ["Beta"]


def __getattr__(name: str) -> type:
    """Import `Beta` on first use, so that reading a config or a model.pt does not wait for Lightning."""
    if name != "Beta":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("ebmlab.training.beta").Beta
