"""ebmlab is a PyTorch library of energy-based models, with studies that test published claims."""

import sys
import time
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ebmlab.inference.loading import load
    from ebmlab.reports.statistics import verdict
    from ebmlab.store.index import runs_table

__all__ = ["load", "runs_table", "verdict"]
__version__ = "0.1.0"
_IMPORTED_AT = time.time()  # A file that has changed since may differ from what this process runs.
_MODULE_OF = {"load": "inference.loading", "runs_table": "store.index", "verdict": "reports.statistics"}


def __getattr__(name: str) -> object:
    """Import a public function on first use, so that `ebmlab --help` does not wait for SciPy or torch."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'ebmlab' has no attribute {name!r}")
    if name == "runs_table" and sys.platform == "win32":  # It reads POSIX locks.
        raise ImportError("ebmlab.runs_table needs Linux or macOS. On Windows, use it inside WSL.")
    return getattr(import_module(f"ebmlab.{_MODULE_OF[name]}"), name)
