"""The switch that keeps ebmlab from opening any connection."""

import os
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock


def offline() -> bool:
    return os.environ.get("EBMLAB_OFFLINE", "") not in ("", "0")


def no_downloads() -> AbstractContextManager[Any]:
    return mock.patch.dict(os.environ, EBMLAB_OFFLINE="1")
