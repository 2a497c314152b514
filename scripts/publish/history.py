"""Whether a record's commit is one that a reader of this repository can check out."""

import subprocess
from contextlib import suppress
from pathlib import Path

from ebmlab.errors import InputError
from ebmlab.store.records import Record


class History:
    """The commits that lead to a checkout's HEAD. `gap` says why some may be missing, if so."""

    def __init__(self, root: Path) -> None:
        self.commits: set[str] = set()
        self.gap = "this folder is not a git checkout"
        # An unpacked archive may lie inside some other repository.
        if (top := _git(root, "rev-parse", "--show-toplevel")) and root.samefile(top):
            self.commits = set(_git(root, "rev-list", "HEAD", "--").split())
            shallow = _git(root, "rev-parse", "--is-shallow-repository") == "true"
            self.gap = "this clone is shallow, which `git fetch --unshallow` mends" * shallow

    def require(self, name: str, record: Record) -> None:
        commit, dirty = record.provenance.commit, record.provenance.dirty
        if not commit:
            raise InputError(f"{name} names no commit, so nobody could repeat it. Run it in a git checkout.")
        if dirty is not False:
            raise InputError(f"{name} was not run from a clean commit, so nobody could repeat it")
        if commit not in self.commits:
            cause = (
                f"cannot be traced, as {self.gap}"
                if self.gap
                else "is not in the history of HEAD. Merge that commit, or repeat the run."
            )
            raise InputError(f"{name} names the commit {commit[:10]}, which {cause}")


def _git(root: Path, *words: str) -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(
            ["git", *words], cwd=root, text=True, stderr=subprocess.DEVNULL
        ).strip()
    return ""
