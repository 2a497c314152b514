"""Check that a record's commit is one that a reader of this repository can check out."""

import subprocess
from contextlib import suppress
from pathlib import Path

from ebmlab.errors import InputError
from ebmlab.store.records import Record


class History:
    """A history holds the commits that lead to a checkout's HEAD. If some may be missing, `gap` says why."""

    def __init__(self, root: Path) -> None:
        self.commits: set[str] = set()
        self.gap = "this folder is not a git checkout. Publish from a full clone."
        # An unpacked archive may lie inside some other repository.
        top = _git(root, "rev-parse", "--show-toplevel")
        if top and root.samefile(top):
            self.commits = set(_git(root, "rev-list", "HEAD", "--").split())
            shallow = _git(root, "rev-parse", "--is-shallow-repository") == "true"
            self.gap = "this clone is shallow. Run `git fetch --unshallow`." if shallow else ""

    def require(self, name: str, record: Record) -> None:
        """Raise an `InputError` unless the run `name` came from a clean commit of this history."""
        commit = record.provenance.commit
        if not commit:
            raise InputError(f"{name} names no commit, so nobody could repeat it. Run it in a git checkout.")
        if record.provenance.dirty is not False:
            raise InputError(
                f"{name} was not run from a clean commit, so nobody could repeat it. "
                "Commit your changes, and repeat the run."
            )
        if commit in self.commits:
            return
        subject = f"{name} names the commit {commit[:10]}"
        if self.gap:
            raise InputError(f"{subject}, which cannot be traced, because {self.gap}")
        raise InputError(f"{subject}, which is not in the history of HEAD. Merge it, or repeat the run.")


def _git(root: Path, *words: str) -> str:
    """Return what a git command prints, or "" if it fails or git is not installed."""
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(
            ["git", *words], cwd=root, text=True, stderr=subprocess.DEVNULL
        ).strip()
    return ""
