"""Decide which runs `ebmlab clean` keeps, and why.

Unless the user selects runs, one may go only if no study, report or command can still use it. That is rare:
`ebmlab report` shows every result, and the same command resumes every checkpoint.
"""

import os
import shlex
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ebmlab.errors import InputError
from ebmlab.store.archive import Archive, joined_manifests, result_settings
from ebmlab.store.index import Filter, IndexedRun, id_in, matching
from ebmlab.store.locks import is_locked
from ebmlab.store.manifests import Manifest
from ebmlab.store.records import Record, RunFolder
from ebmlab.store.reservations import reserved_folders

QUIET_SECONDS = 600  # A lock may not show on another machine, but a live run writes every few seconds.
DELETING = ".deleting-"  # A folder's name gets this prefix while it is being deleted.
_ANY_PILOT = "/pilots"  # This stands for every pilot among the names that a run needs. No folder has it.


@dataclass(frozen=True)
class Selection:
    """Hold what the user has explicitly asked to delete."""

    filters: Sequence[Filter] = ()
    replaced: bool = False  # only the runs that a study has replaced
    in_studies: bool = False  # whether the filters reach the runs of studies


@dataclass(frozen=True)
class Decision:
    """Say whether a run may be deleted, and why."""

    may_go: bool
    reason: str


def _keep(reason: str) -> Decision:
    return Decision(may_go=False, reason=reason)


def _let_go(reason: str) -> Decision:
    return Decision(may_go=True, reason=reason)


def decide(runs: list[IndexedRun], runs_dir: Path, selection: Selection) -> dict[Path, Decision]:
    """Return a decision for the folder of each run that matches the filters. All other runs stay."""
    archive = _read_completely(runs_dir)
    studies = _Studies(archive)
    results = _Results(runs)
    reserved = reserved_folders(runs_dir)
    decisions = {}
    for run in matching(runs, selection.filters):
        decisions[run.folder] = (
            _decide_if_unsafe(run, reserved)
            or studies.decide(run, selection)
            or _decide_outside_studies(run, selection, results)
        )
    leaving = [run for run in runs if run.folder in decisions and decisions[run.folder].may_go]
    return decisions | _still_needed(leaving, archive, studies.current)


def _read_completely(runs_dir: Path) -> Archive:
    archive = Archive(runs_dir)
    if archive.problems:
        raise InputError(
            f"{archive.problems[0]}. Nothing is deleted, as it may use any run: repair or remove it first."
        )
    if os.path.lexists(runs_dir / "studies"):
        list((runs_dir / "studies").iterdir())  # This raises an error where a search would find no study.
    return archive


def _decide_if_unsafe(run: IndexedRun, reserved: set[str]) -> Decision | None:
    """Keep a run that no selection may delete."""
    folder = RunFolder(run.folder)
    if run.folder.is_symlink():
        return _keep("it is a link to another place")
    if run.status == "running" or is_locked(folder.lock):
        return _keep("it is running")
    if run.folder.name in reserved:
        return _keep("a running command uses it")
    if run.status == "interrupted" or folder.progress.exists():
        written = max(path.lstat().st_mtime for path in (run.folder, *run.folder.iterdir()))
        if time.time() - written < QUIET_SECONDS:
            return _keep(f"it may be running elsewhere (written in the last {QUIET_SECONDS // 60} minutes)")
    if not run.record:
        return _keep("it has no record")
    if any(path != folder.record for path in run.folder.rglob(folder.record.name)):
        return _keep("it holds other runs")
    return None


class _Studies:
    """Index the runs that the stored versions of all studies list.

    A version is current until the same command stores another. A trial with an override is a different
    command, so it does not replace what the plain command would find again.
    """

    def __init__(self, archive: Archive) -> None:
        newest: dict[tuple[str, str, str], str] = defaultdict(str)
        for manifest in archive.manifests:
            key = (manifest.name, manifest.budget, manifest.command)
            newest[key] = max(newest[key], manifest.created)
        self.current = [
            *(one for one in archive.manifests if one.created == newest[one.name, one.budget, one.command]),
            *map(Manifest.read, archive.runs_dir.glob("studies/[!.]*.json")),
            *joined_manifests(archive),  # Reports also count the seeds of older versions that agree.
        ]
        self._current_study_of = _study_names_by_run(self.current)
        self._any_study_of = _study_names_by_run(archive.manifests)

    def decide(self, run: IndexedRun, selection: Selection) -> Decision | None:
        """Decide on a run that some version of a study lists."""
        assert run.record
        ids = (id_in(run.folder.name), run.record.id)
        for run_id in ids:
            if run_id in self._current_study_of:
                reason = f"it is in the study {self._current_study_of[run_id]}"
                return _let_go(f"selected, though {reason}") if selection.in_studies else _keep(reason)
        for run_id in ids:
            if run_id in self._any_study_of:
                reason = f"it is in a replaced version of the study {self._any_study_of[run_id]}"
                return Decision(may_go=selection.replaced or selection.in_studies, reason=reason)
        return None


def _study_names_by_run(manifests: Iterable[Manifest]) -> dict[str, str]:
    return {id_in(run.folder): manifest.name for manifest in manifests for run in manifest.runs()}


class _Results:
    """Index the runs that have a result, by their settings apart from the seed."""

    def __init__(self, runs: Iterable[IndexedRun]) -> None:
        self._by_settings: dict[str, list[Record]] = defaultdict(list)
        for run in runs:
            if run.record and run.record.ended:
                self._by_settings[self._settings(run.record)].append(run.record)

    def has_later_attempt(self, record: Record) -> bool:
        """Return whether the same settings and seed have since given a result, as after a bug was fixed."""
        return any(
            other.config.get("seed") == record.config.get("seed")
            and other.provenance.started > record.provenance.started
            for other in self._by_settings[self._settings(record)]
        )

    def share_a_row_with(self, record: Record) -> bool:
        """Return whether the same settings and code gave a result, which a report shows beside this run."""
        return any(other.code == record.code for other in self._by_settings[self._settings(record)])

    @staticmethod
    def _settings(record: Record) -> str:
        settings = result_settings(record.config, record.provenance_keys)
        return repr([record.config.get("budget"), sorted(settings.items())])


def _decide_outside_studies(run: IndexedRun, selection: Selection, results: _Results) -> Decision:
    """Decide on a single run, a run of a plain sweep or a pilot."""
    record = run.record
    assert record
    if selection.replaced:
        return _keep("it is in no study")
    if selection.filters:
        return _let_go("selected")
    if run.is_pilot and record.ended:
        return _let_go("it is a pilot, and nothing that stays has a gradient_ratio")
    if record.ended or record.evaluations:
        return _keep("ebmlab report shows its result")
    if any(path.suffix in (".pt", ".ckpt") for path in run.folder.rglob("*")):
        return _keep("the same command would resume it")
    if results.has_later_attempt(record) and not results.share_a_row_with(record):
        return _let_go("it saved nothing, and a later run with its settings has a result")
    return _keep("ebmlab report shows that it has no result")


def _still_needed(
    leaving: list[IndexedRun], archive: Archive, studies: list[Manifest]
) -> dict[Path, Decision]:
    """Keep those of the `leaving` runs that a study, a link or a staying run needs, directly or not."""
    by_name: dict[str, list[IndexedRun]] = defaultdict(list)
    for run in leaving:
        assert run.record
        for name in {run.folder.name, run.record.id}:
            by_name[name].append(run)
        if run.is_pilot:
            by_name[_ANY_PILOT].append(run)

    wanted: list[tuple[str, str]] = []  # each name that may be a run's, with what needs it
    leaving_folders = {run.folder for run in leaving}
    for copies in archive.by_id.values():  # These include the runs of nested runs folders.
        for copy in copies:
            folder = copy.folder.path
            if copy.record and folder not in leaving_folders and not folder.name.startswith(DELETING):
                wanted += [(name, folder.name) for name in _needs_of_run(copy.record)]
    for link in filter(Path.is_symlink, archive.runs_dir.iterdir()):
        wanted += [(name, f"the link {link.name}") for name in _names_in(os.path.realpath(link))]
    for study in studies:
        wanted += [(name, f"the study {study.name}") for name in _needs_of_study(study)]

    kept = {}
    while wanted:
        name, user = wanted.pop()
        for run in by_name.pop(name, ()):
            assert run.record
            kept[run.folder] = _keep(f"{user} may need it" if name == _ANY_PILOT else f"{user} needs it")
            wanted += [(name, run.folder.name) for name in _needs_of_run(run.record)]
    return kept


def _needs_of_run(record: Record) -> Iterator[str]:
    """Yield the runs that it builds on, started from, took its β from, or names a file in."""
    settings = {key: value for key, value in record.config.items() if key not in ("runs_dir", "data_dir")}
    scorings = [evaluation.settings for evaluation in record.evaluations.values()]
    yield from _names_in([record.needs, settings, scorings])
    if record.config.get("init_from"):
        yield from _names_in(os.path.realpath(record.config["init_from"]))  # It may be a link.
    if record.config.get("gradient_ratio"):
        yield _ANY_PILOT


def _needs_of_study(manifest: Manifest) -> Iterator[str]:
    """Yield the runs that a study's overrides name, as its own runs may have yet to start from them."""
    study = manifest.study
    overrides = [*study.base, *shlex.split(manifest.command)]
    overrides += [override for part in (*study.rows, *study.columns) for override in part.overrides]
    overrides += [override for row in study.rows for cell in row.by_column.values() for override in cell]
    for override in overrides:
        key, _, value = override.partition("=")
        yield from _names_in(value.strip("'\""))
        if key.lstrip("+") == "gradient_ratio":
            yield _ANY_PILOT
    if any(column.gradient_ratio for column in study.columns):
        yield _ANY_PILOT


def _names_in(value: object) -> Iterator[str]:
    """Yield whatever could be a run's folder or id. A whole path would not do, as the runs may have moved."""
    if isinstance(value, str):
        for part in value.split("/"):
            yield part
            yield id_in(part)
    elif isinstance(value, dict):
        yield from _names_in(value.values())
    elif isinstance(value, Iterable):
        for item in value:
            yield from _names_in(item)
