"""The switch that keeps ebmlab from opening any connection."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

SWITCH = "EBMLAB_OFFLINE"


def offline() -> bool:
    return os.environ.get(SWITCH, "") not in ("", "0")


@contextmanager
def no_downloads() -> Iterator[None]:
    before, os.environ[SWITCH] = os.environ.get(SWITCH, ""), "1"
    try:
        yield
    finally:
        os.environ[SWITCH] = before
