"""Energy-based models: a PyTorch library, and studies that test published claims."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ebmlab.inference.loading import load
    from ebmlab.reports.statistics import verdict
    from ebmlab.store.index import runs_table

__all__ = ["load", "runs_table", "verdict"]
__version__ = "0.1.0"
_HOMES = {"load": "inference.loading", "runs_table": "store.index", "verdict": "reports.statistics"}


def __getattr__(name: str) -> object:
    """These need SciPy or torch, which `ebmlab --help` should not wait for."""
    if name not in _HOMES:
        raise AttributeError(f"module 'ebmlab' has no attribute {name!r}")
    return getattr(import_module(f"ebmlab.{_HOMES[name]}"), name)
