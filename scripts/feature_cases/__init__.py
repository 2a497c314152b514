"""Define the cases that scripts/bench_features.py times.

Each part is a generator. A case is timed before the next one is built, so that few inputs are in memory
at once, and so that a case can use the generator's temporary files.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Case(NamedTuple):
    """Pairs some of our work with a peer that does the same job, or with a floor.

    Attributes:
        work: The name of our feature.
        size: A description of the input.
        ours: A function that does our work.
        peer_name: The name of the peer or the floor.
        peer: A function that does its work.
        remark: A function that compares the results of `ours` and `peer`, so that speed is seen with quality.
        reason: Why ours is expected to take more than twice as long, if it is.
    """

    work: str
    size: str
    ours: Callable[[], Any]
    peer_name: str
    peer: Callable[[], Any]
    remark: Callable[[Any, Any], str] | None = None
    reason: str = ""


def scored_by(name: str, score: Callable[[Any], float], digits: int = 1) -> Callable[[Any, Any], str]:
    """Return a remark that gives the same score of both results."""
    return lambda ours, theirs: f"{name} {score(ours):.{digits}f} and {score(theirs):.{digits}f}"
