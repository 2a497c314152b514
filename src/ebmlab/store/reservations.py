"""Let a running command tell `ebmlab clean` which runs it has finished, awaits or starts from.

The command lists them in a hidden file of the runs folder, and locks that file until it ends. The operating
system releases the lock if the command is killed, so a file that is not locked means nothing.
"""

import fcntl
import json
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from ebmlab.store.locks import is_locked

_PREFIX = ".in-use-"


class Reservations:
    """Mark the runs that one command uses."""

    def __init__(self) -> None:
        self._files: dict[Path, TextIO] = {}

    def add(self, runs_dir: Path, folders: Iterable[Path]) -> None:
        """Reserve run folders until `close` is called."""
        if runs_dir not in self._files:
            runs_dir.mkdir(parents=True, exist_ok=True)
            self._files[runs_dir] = (runs_dir.absolute() / f"{_PREFIX}{uuid.uuid4().hex}").open("w")
            with suppress(OSError):  # A file system without flock: `is_locked` then goes by the file alone.
                fcntl.flock(self._files[runs_dir], fcntl.LOCK_EX)
        file = self._files[runs_dir]
        for folder in folders:
            print(json.dumps(folder.resolve().name), file=file)
        file.flush()

    def close(self) -> None:
        """Release all the runs."""
        for file in self._files.values():
            Path(file.name).unlink(missing_ok=True)
            with suppress(OSError):  # On a full disk, `add` has raised already.
                file.close()
        self._files.clear()


def reserved_folders(runs_dir: Path) -> set[str]:
    """Return the names of the run folders that running commands use."""
    names = set()
    for path in filter(is_locked, runs_dir.glob(f"{_PREFIX}*")):
        with suppress(FileNotFoundError):  # The command has just ended.
            *lines, _unfinished = path.read_text().split("\n")
            names |= set(map(json.loads, lines))
    return names


def remove_stale_reservations(runs_dir: Path) -> None:
    """Remove the files that killed commands have left. An empty one may be about to be locked."""
    for path in runs_dir.glob(f"{_PREFIX}*"):
        with suppress(FileNotFoundError):
            if path.stat().st_size and not is_locked(path):
                path.unlink()
