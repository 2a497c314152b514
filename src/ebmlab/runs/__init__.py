"""Runs: their configs and identity, and carrying them out here or on a cluster."""

from importlib import import_module


def __getattr__(name: str) -> type:
    """The loggers that configs name. They import torch, which a study's parent process does without."""
    if name not in ("CsvLogger", "WandbLogger"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("ebmlab.tracking.logger"), name)
