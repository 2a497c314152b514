"""This package composes, checks, identifies and executes one run.

`checks.py` turns a config into a `Run`, and `execute.py` carries that out. Whatever differs between our
experiments and a user's own LightningModule is behind the `Runner` interface, in `ours/` and `user/`.
"""

from importlib import import_module


def __getattr__(name: str) -> type:
    """Import the loggers that configs name on first use, because they import torch."""
    if name not in ("CsvLogger", "WandbLogger"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("ebmlab.tracking.logger"), name)
