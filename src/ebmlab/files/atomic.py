"""Write a file so that a crash leaves either the old content or the new."""

import glob
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ebmlab.errors import InputError

ABANDONED_SECONDS = 3600


def require_writable(folder: Path, setting: str) -> None:
    """Refuse a folder that cannot be written or created. The message starts with `setting`, as in `-o `."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"{setting}{folder} cannot be written: {existing} is not a writable folder")


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # Remove the drafts of killed writers. A recent draft may belong to a writer that is still running.
    for old in target.parent.glob(f".{glob.escape(target.name)}.*.part"):
        with suppress(OSError):
            if time.time() - old.stat().st_mtime > ABANDONED_SECONDS:
                old.unlink()
    # The draft lies beside the target, because a rename is atomic only within one file system.
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Delete the drafts that killed writers left. The caller must be the folder's only writer."""
    for draft in folder.rglob(".*.part"):
        draft.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    """Write UTF-8 text atomically, with its line ends as they are."""
    with replacing(target) as draft:
        draft.write_text(text, encoding="utf-8", newline="")
