"""Tell whether a file or a folder has changed, without reading it."""

import os
import stat
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

Stamps = dict[str, str]  # by absolute path

# Some file systems keep times in whole seconds, so a second edit this soon could leave the same stamp.
SETTLING_SECONDS = 2
ABSENT = "absent"


def stamp(path: str | Path) -> str:
    """Return a text that is different after any change to a file, or to the entries of a folder.

    It includes the time at which the inode changed, which a program cannot set back. If that would be no
    proof, as for a pipe or a file that was written a moment ago, the text is different on every call.
    """
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return ABSENT
    if stat.S_ISCHR(status.st_mode):  # Libraries open /dev/null and /dev/urandom.
        return "device"
    is_stored = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
    if not is_stored or time.time() - status.st_ctime < SETTLING_SECONDS:
        return uuid.uuid4().hex
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def are_current(stamps: Stamps) -> bool:
    """Return whether every path still has its stamp."""
    return all(stamp(path) == earlier for path, earlier in stamps.items())


def files_below(folder: Path) -> Iterator[Path]:
    """Yield the files at any depth, except those in hidden folders and Python's compiled ones."""
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real_parent = os.path.realpath(parent)
        if real_parent in visited:  # A link leads back to here.
            folders.clear()
            continue
        visited.add(real_parent)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        yield from (Path(parent, name) for name in names if not name.startswith("."))
