"""See which files Python reads, so that no reader, ours or a user's, has to list its own."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

Listener = Callable[[Path, bool], None]  # It gets the absolute path, and whether the file may be written.
InputListener = Callable[[Path], None]

_WRITING = os.O_WRONLY | os.O_RDWR
_listeners: list[Listener] = []
_input_listeners: list[InputListener] = []


@contextmanager
def watching_files(listener: Listener) -> Iterator[None]:
    """Call `listener` before each file is opened. Readers that are written in C are not seen."""
    _install_hook()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def watching_inputs(listener: InputListener) -> Iterator[None]:
    """Call `listener` before each file is read or folder is listed, and for each `note_input`."""
    _install_hook()
    _input_listeners.append(listener)
    try:
        yield
    finally:
        _input_listeners.remove(listener)


def note_input(path: Path) -> None:
    """Tell the listeners that a result depends on this path, even if Python does not open it now."""
    for listener in _input_listeners:
        listener(path.absolute())


@cache
def _install_hook() -> None:
    """Install the audit hook once, because Python cannot remove one."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (_listeners or _input_listeners) and not isinstance(arguments[0], int):
        name, writes = os.fsdecode(arguments[0]), bool(arguments[2] & _WRITING)
        for listener in _listeners:
            listener(Path(os.path.abspath(name)), writes)  # noqa: PTH100  It also resolves "..".
        if not writes:
            note_input(Path(name))
    elif event in ("os.listdir", "os.scandir") and _input_listeners and not isinstance(arguments[0], int):
        # The search for modules lists the working folder, whose other files are no input.
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if not caller.startswith("importlib"):
            note_input(Path(os.fsdecode(arguments[0] or ".")))
