"""Read and set the environment variable that keeps ebmlab from opening any connection."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

SWITCH = "EBMLAB_OFFLINE"


def offline() -> bool:
    """Tell whether connections are forbidden."""
    return os.environ.get(SWITCH, "") not in ("", "0")


@contextmanager
def no_downloads() -> Iterator[None]:
    """Forbid connections within the block."""
    before = os.environ.get(SWITCH, "")
    os.environ[SWITCH] = "1"
    try:
        yield
    finally:
        os.environ[SWITCH] = before
