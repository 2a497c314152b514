"""Record the data files that a user's code opens during a run, including in DataLoader workers."""

import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ebmlab.files.watching import watching_files
from ebmlab.store.data_files import Stamp, add_data_files, stamp_of
from ebmlab.store.records import RunFolder

_CODE_SUFFIXES = (".py", ".pyc", ".so")
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", sys.prefix + "/lib")
# Installed packages, and the places where tools keep their own settings.
_NOT_DATA = {
    "site-packages",
    "dist-packages",
    "__pycache__",
    ".git",
    ".config",
    ".netrc",
    "matplotlib",
    "wandb",
}


@contextmanager
def recording_data_files(folder: RunFolder) -> Iterator[Callable[[], None]]:
    """Add the files that are only read to the run's list. Yield a function that brings it up to date."""
    ignored = [folder.path.parent, *map(Path, _SYSTEM_FOLDERS)]
    seen: set[tuple[Path, bool]] = set()
    is_updating = threading.Event()

    # Forked workers inherit the hook and this file, so they report through it as the main process does.
    with tempfile.TemporaryFile("a+b", buffering=0) as journal:

        def note(path: Path, writes: bool) -> None:
            if (path, writes) in seen or is_updating.is_set():
                return
            seen.add((path, writes))
            is_code = path.suffix in _CODE_SUFFIXES or _NOT_DATA.intersection(path.parts)
            if not is_code and not any(path.is_relative_to(place) for place in ignored):
                with suppress(OSError, ValueError):  # It does not exist, or a worker has outlived the run.
                    entry = [str(path), None if writes else stamp_of(path)]
                    journal.write(json.dumps(entry).encode() + b"\n")

        def update() -> None:
            is_updating.set()
            try:
                size = os.fstat(journal.fileno()).st_size
                add_data_files(folder, _only_read(os.pread(journal.fileno(), size, 0)))
            finally:
                is_updating.clear()

        try:
            with watching_files(note):
                yield update
        finally:
            with suppress(OSError):  # A full disk must not hide the error that ended the run.
                update()


def _only_read(journal: bytes) -> dict[Path, Stamp]:
    """Return each file's first stamp, without the files that the run writes, such as its logs and caches."""
    entries = [json.loads(line) for line in journal.split(b"\n")[:-1]]
    written = {name for name, stamp in entries if stamp is None}
    return {Path(name): tuple(stamp) for name, stamp in reversed(entries) if name not in written}
