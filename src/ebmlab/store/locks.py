"""Find out whether some process holds a lock, without writing anything."""

import fcntl
from pathlib import Path


def is_locked(path: Path) -> bool:
    """Return whether a process holds the lock on a file.

    This does not use filelock, which writes. A run that starts at this instant only waits a moment.
    """
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:  # It is held. Or the file system has no flock, and then the file exists only while held.
        return True
    return False
