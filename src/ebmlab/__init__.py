"""Energy-based models: a PyTorch library, and studies that test published claims."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ebmlab.reports.statistics import verdict

__all__ = ["verdict"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """`verdict` needs SciPy, which `ebmlab --help` should not wait for."""
    if name != "verdict":
        raise AttributeError(f"module 'ebmlab' has no attribute {name!r}")
    from ebmlab.reports.statistics import verdict

    return verdict
