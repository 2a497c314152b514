"""`ebmlab clean` lists the runs with their size and their use, and deletes those that may go if told to."""

import os
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout
from rich.filesize import decimal

from ebmlab.errors import InputError
from ebmlab.reports.console import make_console
from ebmlab.store.index import IndexedRun, entries, folder_and_filters
from ebmlab.store.listing import aligned, printable
from ebmlab.store.records import RunFolder
from ebmlab.store.reservations import remove_stale_reservations, reserved_folders
from ebmlab.store.retention import DELETING, Decision, Selection, decide

_SIZE_WIDTH = 9
_HOW_TO_SELECT = "To delete more, select it: with a filter such as status=failed, or with --replaced."


def clean(words: Sequence[str], delete: bool, replaced: bool = False, in_studies: bool = False) -> int:
    """Print what stays and what may go, delete the latter if `delete` is true, and return the exit code."""
    runs_dir, filters = folder_and_filters(words)
    if not runs_dir.is_dir():
        raise InputError(f"{runs_dir} is not a folder")
    if in_studies and not filters:
        raise InputError("--in-studies needs a filter that selects the runs, such as study=NAME")
    everything = [run for run in entries(runs_dir) if not run.folder.name.startswith(DELETING)]
    decisions = decide(everything, runs_dir, Selection(filters, replaced, in_studies))
    runs = [run for run in everything if run.folder in decisions]
    sizes = {run.folder: _size(run.folder) for run in runs}
    kept = [run.folder for run in runs if not decisions[run.folder].may_go]
    leaving = [run.folder for run in runs if decisions[run.folder].may_go]

    def total(folders: Sequence[Path]) -> str:
        count = "1 run" if len(folders) == 1 else f"{len(folders)} runs"
        return f"{count}, {decimal(sum(sizes[folder] for folder in folders))}"

    console = make_console()
    for line in _table(runs, decisions, sizes):
        console.out(printable(line))
    if kept:
        console.out(f"Kept: {total(kept)}.")
    if len(runs) < len(everything):
        console.out(f"Outside your filter, and kept too: {len(everything) - len(runs)}.")
    if delete:
        deleted = _delete(runs_dir, leaving)
        console.out(f"Deleted {total(deleted)}.")
        if len(deleted) < len(leaving):
            console.out(f"Kept, as a command has just begun to use them: {len(leaving) - len(deleted)}.")
    elif leaving:
        flags = [flag for flag, given in (("--replaced", replaced), ("--in-studies", in_studies)) if given]
        command = shlex.join(["ebmlab", "clean", *words, *flags, "--delete"])
        console.out(f"May go: {total(leaving)}. Nothing was deleted. To delete these for good: {command}")
    else:
        console.out("Nothing to clean.")
    if kept and not (filters or replaced):
        console.out(_HOW_TO_SELECT)
    return 0


def _table(runs: list[IndexedRun], decisions: dict[Path, Decision], sizes: dict[Path, int]) -> list[str]:
    """Return a line for each run. Those that may go come last, where a long listing still shows them."""
    if not runs:
        return []
    rows = [["size".rjust(_SIZE_WIDTH), "status", "folder", "decision"]]
    for run in sorted(runs, key=lambda run: decisions[run.folder].may_go):
        decision = decisions[run.folder]
        verdict = "may go" if decision.may_go else "keep"
        size = decimal(sizes[run.folder]).rjust(_SIZE_WIDTH)
        rows.append([size, run.status, run.folder.name, f"{verdict}: {decision.reason}"])
    return [*aligned(rows), ""]


def _size(folder: Path) -> int:
    """Add up the sizes of a folder's files. A running run may remove one of them meanwhile."""
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                size += Path(parent, name).lstat().st_size
    return size


def _delete(runs_dir: Path, folders: Sequence[Path]) -> list[Path]:
    """Delete the folders that no command has taken up since the decision, and return those."""
    for remains in runs_dir.glob(f"{DELETING}*"):  # A command that was killed has left these.
        shutil.rmtree(remains, ignore_errors=True)
    remove_stale_reservations(runs_dir)
    reserved = reserved_folders(runs_dir)
    deleted = [folder for folder in folders if folder.name not in reserved and _delete_run(folder)]
    _remove_wandb_links(runs_dir, deleted)
    return deleted


def _delete_run(folder: Path) -> bool:
    """Delete a run unless it is locked. It is renamed first, so that nobody resumes half of it."""
    renamed = folder.with_name(DELETING + folder.name)
    try:
        with FileLock(RunFolder(folder).lock, blocking=False):
            folder.rename(renamed)
    except Timeout:
        return False
    shutil.rmtree(renamed)
    return True


def _remove_wandb_links(runs_dir: Path, deleted: Sequence[Path]) -> None:
    """Remove the links in `runs_dir/wandb` that led into the deleted runs."""
    gone = {folder.resolve() for folder in deleted}
    # One link may lead through another, so all are followed before any is removed.
    targets = {link: Path(os.path.realpath(link)) for link in runs_dir.glob("wandb/*") if link.is_symlink()}
    for link, target in targets.items():
        if not gone.isdisjoint([target, *target.parents]):
            link.unlink(missing_ok=True)
