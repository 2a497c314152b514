"""`ebmlab clean`: the runs that no study uses, and deleting them when told to."""

import os
import shlex
import shutil
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout
from rich.filesize import decimal

from ebmlab.errors import InputError
from ebmlab.reports.console import make_console
from ebmlab.store.archive import Archive, joined_manifests
from ebmlab.store.index import IndexedRun, entries, is_locked, matching, place_and_filters
from ebmlab.store.listing import aligned, printable
from ebmlab.store.manifests import Manifest
from ebmlab.store.records import Record, RunFolder

QUIET_SECONDS = 600  # a lock may not show on another machine, but a live run writes every few seconds
DOOMED = ".deleting-"
IN_STUDY, NOT_CHOSEN, NEEDED = "in a study", "outside your filter", "needed by what stays"


def clean(words: Sequence[str], delete: bool) -> int:
    runs_dir, filters = place_and_filters(words)
    if not runs_dir.is_dir():
        raise InputError(f"{runs_dir} is not a folder")
    runs = [run for run in entries(runs_dir) if not run.folder.name.startswith(DOOMED)]
    chosen = {run.folder for run in matching(runs, filters)}
    archive = Archive(runs_dir)
    kept = _kept(runs, chosen, archive)
    unused = [run for run in runs if run.folder not in kept]
    sizes = {run.folder: _size(run.folder) for run in unused}
    earlier = {_id(run.folder): manifest.name for manifest in archive.manifests for run in manifest.runs()}

    def origin(run: IndexedRun) -> str:
        study = earlier.get(run.record.id) if run.record else None
        return f"an earlier version of {study}" if study else "no study"

    rows = [[decimal(sizes[run.folder]).rjust(9), run.status, origin(run), run.folder.name] for run in unused]
    lines = [*aligned([["size".rjust(9), "status", "from", "folder"], *rows]), ""] if rows else []
    if kept:
        lines.append(f"Kept: {', '.join(f'{n} {reason}' for reason, n in Counter(kept.values()).items())}.")
    console = make_console()
    for line in lines:
        console.out(printable(line))
    if delete:
        for left in runs_dir.glob(f"{DOOMED}*"):  # by a command that was killed
            shutil.rmtree(left, ignore_errors=True)
        unused = [run for run in unused if _deleted(run)]
    total = (
        f"{len(unused)} run{'s' * (len(unused) != 1)}, {decimal(sum(sizes[run.folder] for run in unused))}"
    )
    if delete:
        console.out(
            f"Deleted {total}." + f" {len(rows) - len(unused)} had just started." * (len(unused) < len(rows))
        )
    elif unused:
        command = shlex.join(["ebmlab", "clean", *words, "--delete"])
        console.out(f"Unused: {total}. Single runs and plain sweeps belong to no study.")
        console.out(f"Nothing was deleted. To delete these for good: {command}")
    else:
        console.out("Nothing to clean.")
    return 0


def _kept(runs: list[IndexedRun], chosen: set[Path], archive: Archive) -> dict[Path, str]:
    """Each run that stays, and why."""
    if archive.problems:
        raise InputError(
            f"{archive.problems[0]}. Nothing is deleted, as it may use any run: repair or remove it first."
        )
    if os.path.lexists(folder := archive.runs_dir / "studies"):
        list(folder.iterdir())  # it raises where a search would find no study
    # As reports see them: with the seeds of older versions that agree, but not the runs that were replaced.
    studies = [*joined_manifests(archive), *map(Manifest.read, folder.glob("[!.]*.json"))]
    used = {_id(run.folder) for study in studies for run in study.runs()}
    kept = {run.folder: why for run in runs if (why := _reason(run, used, run.folder in chosen))}

    doomed = {run.folder: run.record for run in runs if run.record and run.folder not in kept}
    by_word: dict[str, list[Path]] = {}
    for path, record in doomed.items():
        for word in {path.name, record.id}:
            by_word.setdefault(word, []).append(path)
    copies = (copy for copies in archive.by_id.values() for copy in copies)  # nested runs folders too
    staying = [c for c in copies if c.folder.path not in doomed and not c.folder.path.name.startswith(DOOMED)]
    wanted = [word for copy in staying if copy.record for word in _needs(copy.record)]
    wanted += _named([os.path.realpath(path) for path in archive.runs_dir.iterdir() if path.is_symlink()])
    wanted += [word for study in studies for word in _named(_overrides(study))]
    while wanted:
        for path in by_word.pop(wanted.pop(), ()):
            kept[path] = NEEDED
            wanted += _needs(doomed[path])
    return kept


def _reason(run: IndexedRun, used: set[str], chosen: bool) -> str:
    if _id(run.folder.name) in used or (run.record and run.record.id in used):
        return IN_STUDY
    if not chosen:
        return NOT_CHOSEN
    if run.folder.is_symlink():
        return "linked from elsewhere"
    if run.status == "running" or is_locked(folder := RunFolder(run.folder)):
        return "running"
    if run.status == "interrupted" or folder.progress.exists():
        written = max(path.lstat().st_mtime for path in (run.folder, *run.folder.iterdir()))
        if time.time() - written < QUIET_SECONDS:
            return f"perhaps running elsewhere (written in the last {QUIET_SECONDS // 60} minutes)"
    if not run.record:
        return "with no record"
    if any(path != folder.record for path in run.folder.rglob(folder.record.name)):
        return "holding other runs"
    return ""


def _needs(record: Record) -> Iterator[str]:
    """The runs that it builds on, that it started from, or in which a setting names a file."""
    scorings = [evaluation.settings for evaluation in record.evaluations.values()]
    settings = {key: value for key, value in record.config.items() if key not in ("runs_dir", "data_dir")}
    start = record.config.get("init_from")
    return _named([record.needs, settings, scorings, start and os.path.realpath(start)])


def _overrides(manifest: Manifest) -> list[str]:
    """They may name a run that the study's own have yet to start from."""
    study = manifest.study
    lines = [*study.base, *(line for part in (*study.rows, *study.columns) for line in part.overrides)]
    lines += [line for row in study.rows for overrides in row.by_column.values() for line in overrides]
    return [line.partition("=")[2].strip("'\"") for line in (*lines, *shlex.split(manifest.command))]


def _named(value: object) -> Iterator[str]:
    """Whatever could be a run's folder or id, in any text. The runs folder may have moved since."""
    if isinstance(value, str):
        for part in value.split("/"):
            yield from (part, _id(part))
    elif isinstance(value, Iterable):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _named(item)


def _id(folder: str) -> str:
    return folder.rpartition("_")[2]


def _size(folder: Path) -> int:
    return sum(Path(parent, name).lstat().st_size for parent, _, names in os.walk(folder) for name in names)


def _deleted(run: IndexedRun) -> bool:
    """Renamed first and under its lock, so that nobody takes up what is left of it."""
    folder = RunFolder(run.folder)
    doomed = run.folder.with_name(DOOMED + run.folder.name)
    try:
        with FileLock(folder.lock, blocking=False):
            run.folder.rename(doomed)
    except Timeout:
        return False
    shutil.rmtree(doomed)
    return True
