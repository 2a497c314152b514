"""The switch that keeps ebmlab from opening any connection."""

import os


def offline() -> bool:
    return os.environ.get("EBMLAB_OFFLINE", "") not in ("", "0")
