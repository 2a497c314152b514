"""The records and manifests of one or more runs folders, and which of their runs belong together."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from ebmlab.errors import InputError
from ebmlab.manifests import Cell, Manifest, RunReference
from ebmlab.records import FORMAT, Record, RunFolder, Stored

MOST_NESTING = 2  # a machine's whole runs folder may be copied in, as in runs/laptop/runs
_NO_RUNS = ("cache", "reports", "studies", "sweeps")
_S = TypeVar("_S", bound=Stored)
APART = (
    "Another version of this study differs in settings, data or code. Where it does, its runs are not "
    "counted here: `ebmlab report` tabulates them apart."
)
EXTRACTOR_KEYS = ("extractor", "weights", "weights_url")


@dataclass(frozen=True, slots=True)
class Copy:
    """A run's folder. It has no record if that is missing or cannot be read."""

    folder: RunFolder
    record: Record | None
    unreadable: bool = False


class Archive:
    def __init__(self, *runs_dirs: Path) -> None:
        self.runs_dir = runs_dirs[0]
        self.manifests: list[Manifest] = []
        self.problems: list[str] = []  # each file that could not be read, and why
        self.by_id: dict[str, list[Copy]] = defaultdict(list)
        self._by_name: dict[str, list[Copy]] = defaultdict(list)
        self._manifest_files: set[bytes] = set()
        for runs_dir in {path.resolve(): path for path in runs_dirs}.values():
            for name, copy in self._scan(runs_dir, MOST_NESTING):
                self._by_name[name].append(copy)
                if copy.record:
                    self.by_id[copy.record.id].append(copy)

    def find(self, reference: RunReference) -> Copy:
        """The copy that got furthest. A folder's name ends in its id, which a renamed copy keeps."""
        name = reference.folder
        copies = self.by_id.get(name.rpartition("_")[2]) or self._by_name.get(name)
        if not copies:
            return Copy(RunFolder(self.runs_dir / name), None)
        return best(copies, reference.evaluation)

    def _scan(self, folder: Path, nesting: int) -> Iterator[tuple[str, Copy]]:
        for path in sorted([*folder.glob("studies/*.json"), *folder.glob("studies/versions/*.json")]):
            # macOS adds a hidden companion to each file of an archive.
            if not path.name.startswith(".") and (manifest := self._read(Manifest, path)):
                self.manifests.append(manifest)
        try:
            with os.scandir(folder) as entries:
                names = sorted(entry.name for entry in entries if entry.is_dir())
        except FileNotFoundError:
            return
        except OSError as error:
            self.problems.append(f"{folder} cannot be read: {error.strerror}")
            return
        for name in names:
            run = RunFolder(folder / name)
            if os.path.exists(path := run.record):  # noqa: PTH110  Path.exists raises if not allowed
                record = self._read(Record, path)
                yield name, Copy(run, record, unreadable=record is None)
            elif nesting and name not in _NO_RUNS:
                yield from self._scan(run.path, nesting - 1)

    def _read(self, kind: type[_S], path: Path) -> _S | None:
        try:
            content = path.read_bytes()
            if kind is Manifest:  # each is stored under two names, and can be large
                if content in self._manifest_files:
                    return None
                self._manifest_files.add(content)
            # `read` parses twice, to tell a newer format from damage. Only a refusal needs that.
            with suppress(ValidationError):
                if (stored := kind.model_validate_json(content)).format == FORMAT:
                    return stored
            return kind.read(path)
        except InputError as error:
            self.problems.append(str(error))
        except OSError as error:
            self.problems.append(f"{path} cannot be read: {error.strerror}")
        return None


def best(copies: list[Copy], evaluation: str) -> Copy:
    """A copy with a result before any other. Of two results the earlier counts, whichever is better."""

    def rank(copy: Copy) -> tuple:
        if (record := copy.record) is None:
            return (True, True, True)
        settled = evaluation in record.evaluations or record.status == "diverged"
        return (not settled, record.status != "finished" and not settled, False, record.provenance.started)

    return copies[0] if len(copies) == 1 else min(copies, key=rank)


def joined_manifests(archive: Archive) -> list[Manifest]:
    """Oldest first. Where two versions of a study disagree, the newer stands."""
    versions: dict[tuple[str, str], list[Manifest]] = defaultdict(list)
    for manifest in sorted(archive.manifests, key=lambda m: (m.created, m.command), reverse=True):
        versions[manifest.name, manifest.budget].append(manifest)
    joined = []
    for manifest, *older in reversed(versions.values()):
        for other in older:
            manifest = _joined(manifest, other, archive)
        joined.append(manifest)
    return joined


def _joined(newer: Manifest, older: Manifest, archive: Archive) -> Manifest:
    columns = _agreeing_columns(newer, older)
    cells = {(cell.row, cell.column): cell for cell in newer.cells}
    counted = {(run.folder, run.evaluation) for cell in newer.cells for run in cell.runs}
    gained, apart = set(), False
    for theirs in older.cells:
        # A seed that was asked for once and never started is no reason to change the table.
        runs = [run for run in theirs.runs if archive.find(run).record]
        if theirs.column not in columns:
            apart = apart or any((run.folder, run.evaluation) not in counted for run in runs)
            continue
        ours = cells[theirs.row, theirs.column].runs
        seeds = {run.seed for run in ours}
        if more := [run for run in runs if run.seed not in seeds]:
            everything = sorted(ours + more, key=lambda run: run.seed)
            cells[theirs.row, theirs.column] = Cell(row=theirs.row, column=theirs.column, runs=everything)
            gained.add(theirs.column)

    study = newer.study.model_copy(deep=True)
    study.notes += [APART] * (apart and APART not in study.notes)
    if not gained:
        return newer.model_copy(update={"study": study})
    for name in gained:  # a column with no data does not know its default metric
        study.column(name).metric = study.column(name).metric or older.study.column(name).metric
    changes = list(dict.fromkeys(_setting_changes(newer) + _setting_changes(older)))
    if (seeds_run := max(len(cell.runs) for cell in cells.values())) != study.seeds.get("paper", seeds_run):
        changes.append(f"seeds={seeds_run} ({study.seeds['paper']})")
    gained_data = {
        record.data["name"]
        for cell in cells.values()
        for run in cell.runs[:1]
        if cell.column in gained and (record := archive.find(run).record)
    }
    stand_ins = [text for text in older.stand_ins if text.startswith(tuple(gained_data))]
    return newer.model_copy(
        update={
            "study": study,
            "cells": list(cells.values()),
            "metrics": older.metrics | newer.metrics,
            "changes": changes,
            "stand_ins": sorted({*newer.stand_ins, *stand_ins}),
            "command": "\n".join(dict.fromkeys([*newer.command.split("\n"), older.command])),
        }
    )


def _agreeing_columns(newer: Manifest, older: Manifest) -> set[str]:
    """The columns in which every seed that both have is the same run, scored alike."""
    if _design(newer) != _design(older):
        return set()
    ours = {(cell.row, cell.column, run.seed): run for cell in newer.cells for run in cell.runs}
    shared: set[str] = set()
    conflicts: set[str] = set()
    for cell in older.cells:
        for run in cell.runs:
            if same_place := ours.get((cell.row, cell.column, run.seed)):
                (shared if same_place == run else conflicts).add(cell.column)
    # An override on one machine's command line shows in the runs that they share, or else in the changes.
    alike = shared - conflicts if shared or conflicts else _setting_changes(newer) == _setting_changes(older)
    return {column.name for column in newer.study.columns} - conflicts if alike else set()


def _design(manifest: Manifest) -> Any:
    study = manifest.study
    return study.base, study.rows, [(c.name, c.overrides, c.gradient_ratio) for c in study.columns]


def _setting_changes(manifest: Manifest) -> list[str]:
    return [change for change in manifest.changes if not change.startswith("seeds=")]


class Scoring(NamedTuple):
    """A run that has the evaluation that its reference names."""

    reference: RunReference
    record: Record

    @property
    def settings(self) -> dict[str, Any]:
        return self.record.evaluations[self.reference.evaluation].settings


def pairing_obstacle(a: Scoring, b: Scoring) -> str:
    """What two runs of one seed differ in that forbids their comparison, if anything."""
    if a.record.config.get("budget") != b.record.config.get("budget"):
        return "budget"
    if a.record.data.get("digest") != b.record.data.get("digest"):
        return "data"
    return "extractor" if _other_extractor(a, b) else ""


def pooling_obstacle(a: Scoring, b: Scoring) -> str:
    """The same for two seeds of a cell, whose data and scoring may differ where they follow the seed."""
    if a.record.config.get("budget") != b.record.config.get("budget"):
        return "budget"
    if a.record.data.get("digest") != b.record.data.get("digest"):
        nodes = (scoring.record.config.get("data") or {} for scoring in (a, b))
        if not _differ_by_seed(a, b, "data", *nodes):
            return "data"
    if _other_extractor(a, b):
        return "extractor"
    same = a.reference.evaluation == b.reference.evaluation
    if not (same or _differ_by_seed(a, b, "evaluation", a.settings, b.settings)):
        return "its evaluation"
    sources = {a.record.sources, b.record.sources} - {None}
    return "code" if a.record.revision != b.record.revision or len(sources) > 1 else ""


def _other_extractor(a: Scoring, b: Scoring) -> bool:
    # An evaluation's id covers its settings and the digest of its weights, but not their path.
    if a.reference.evaluation == b.reference.evaluation:
        return a.settings.get("extractor") != b.settings.get("extractor")
    return a.settings == b.settings or any(
        a.settings.get(key) != b.settings.get(key) for key in EXTRACTOR_KEYS
    )


def follows_seed(a: Any, b: Any, seeds: tuple[int, int]) -> bool:
    """Whether two values differ just where each holds its run's seed, as those of `fold${seed}.csv` do."""
    ours, theirs = (re.split(r"(\d+)", str(value)) for value in (a, b))
    differences = {pair for pair in zip_longest(ours, theirs) if pair[0] != pair[1]}
    return differences == {(str(seeds[0]), str(seeds[1]))}


def _differ_by_seed(a: Scoring, b: Scoring, name: str, *nodes: Mapping[str, Any]) -> bool:
    """Whether two config nodes differ by settings that follow the seed, and by no other that matters."""
    ours, theirs = nodes
    differing = {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}
    seeds = a.reference.seed, b.reference.seed
    following = {key for key in differing if follows_seed(ours.get(key), theirs.get(key), seeds)}
    return bool(following) and all(
        f"{name}.{key}" in a.record.provenance_keys for key in differing - following
    )
