"""Seeing which files Python opens, so that no reader, ours or a user's, has to list its own."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

Listener = Callable[[Path, bool], None]  # It gets the absolute path, and whether the file may be written.

_listeners: list[Listener] = []


@contextmanager
def watching_files(listener: Listener) -> Iterator[None]:
    """Call `listener` before each file is opened. Readers that are written in C are not seen."""
    _install_hook()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@cache
def _install_hook() -> None:
    """Install the audit hook once, because Python cannot remove one."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _listeners or isinstance(arguments[0], int):
        return
    name, _, flags = arguments
    path = Path(os.path.abspath(os.fsdecode(name)))  # noqa: PTH100  It also resolves "..".
    for listener in _listeners:
        listener(path, bool(flags & (os.O_WRONLY | os.O_RDWR)))
