"""The records and manifests of one or more runs folders, and which of their runs belong together."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from ebmlab.errors import InputError
from ebmlab.store.manifests import Cell, Manifest, RunReference
from ebmlab.store.records import FORMAT, Evaluation, Record, RunFolder, Stored, dotted

MAX_NESTING = 2  # a machine's whole runs folder may be copied in, as in runs/laptop/runs
_NO_RUNS = ("cache", "reports", "studies", "sweeps")
_S = TypeVar("_S", bound=Stored)
APART = (
    "Another version of this study differs in settings, data or code. Where it does, its runs are not "
    "counted here: `ebmlab report` tabulates them apart."
)
EXTRACTOR_KEYS = ("extractor", "weights", "weights_url")
# The keys of a config that do not say what is trained or how it is scored.
NOT_SETTINGS = frozenset({"seed", "budget", "device", "data_dir", "runs_dir", "logger", "reuse", "choices"})
# Settings that take their value from another, unless they are set themselves.
_ECHOES = {
    "optimizer.lr": "experiment.learning_rate",
    "optimizer.betas": "experiment.adam_betas",
    "trainer.gradient_clip_val": "experiment.clip_norm",
}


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
            for name, copy in self._scan(runs_dir, MAX_NESTING):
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
                if (stored := kind.model_validate_json(content)).format <= FORMAT:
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


def first_plan(manifest: Manifest, archive: Archive) -> int | None:
    """The number of seeds that was fixed before these runs gave any interval. None if there was just one.

    Each version of a study takes it from the version before, if that had begun the same runs.
    """
    versions = [m for m in archive.manifests if (m.name, m.budget) == (manifest.name, manifest.budget)]
    plans = [manifest.study.planned.get(manifest.budget)]
    for older in sorted(versions, key=lambda m: m.created, reverse=True):
        if older.created < manifest.created and _had_begun(older, manifest, archive):
            manifest = older
            plans.append(older.study.planned.get(older.budget))
    if plans[-1]:
        return plans[-1]
    # One that remembers no plan counts as having planned what it asked for, or less if a later one says.
    asked = manifest.study.seeds.get(manifest.budget)
    plans.append(asked if isinstance(asked, int) else max(len(cell.runs) for cell in manifest.cells))
    return min((plan for plan in plans if plan and plan > 1), default=None)


def _had_begun(older: Manifest, newer: Manifest, archive: Archive) -> bool:
    """Whether the first two pairs of some claim were the older one's, and started before the newer."""
    theirs = {run.folder for cell in older.cells for run in cell.runs}
    firsts = {(cell.row, cell.column): cell.runs[:2] for cell in newer.cells}

    def begun(runs: list[RunReference]) -> bool:
        records = (archive.find(run).record if run.folder in theirs else None for run in runs)
        return len(runs) == 2 and all(r and r.provenance.started < newer.created for r in records)

    claims = newer.study.claims
    if not claims:
        return any(map(begun, firsts.values()))
    return any(begun(firsts[c.row, c.column]) and begun(firsts[c.baseline, c.column]) for c in claims)


def result_settings(config: Mapping[str, Any], provenance_keys: Iterable[str]) -> dict[str, Any]:
    """A config's dotted settings, less those that do not affect results."""
    ignored = set(provenance_keys)
    settings = dotted({key: value for key, value in config.items() if key not in NOT_SETTINGS})
    return {key: value for key, value in settings.items() if key not in ignored}


def echoes(configs: Sequence[Mapping[str, Any]]) -> set[str]:
    """The dotted keys that only repeat another in all of these, and would name one change twice."""
    return {
        echo
        for echo, source in _ECHOES.items()
        if all(settings[echo] == settings.get(source) for settings in configs if echo in settings)
    }


def training_code(record: Record) -> dict[str, str]:
    """Digests by what they are of. Runs with other parts have other keys, which is no difference in code."""
    return {"format": "2"} | record.code  # Every later format describes code as format 2 does.


def changed_code(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    return [name for name, digest in ours.items() if theirs.get(name, digest) != digest]


@dataclass(frozen=True)
class ScoredRun:
    """A run that has the evaluation that its reference names."""

    reference: RunReference
    record: Record

    @property
    def evaluation(self) -> Evaluation:
        return self.record.evaluations[self.reference.evaluation]

    @cached_property
    def code(self) -> dict[str, str]:
        scoring = {f"{name}, in scoring": digest for name, digest in self.evaluation.code.items()}
        return training_code(self.record) | scoring


def pairing_obstacle(a: ScoredRun, b: ScoredRun, any_code: bool) -> str:
    """What two runs of one seed differ in that forbids their comparison, if anything."""
    if a.record.config.get("budget") != b.record.config.get("budget"):
        return "budget"
    if a.evaluation.examples and b.evaluation.examples:
        if a.evaluation.examples != b.evaluation.examples:
            return "data"
    elif a.record.data.get("digest") != b.record.data.get("digest"):
        return "data"
    if not any_code and changed_code(a.code, b.code):
        return "code"
    return "extractor" if _other_extractor(a, b, any_code) else _other_outliers(a, b)


def pooling_obstacle(a: ScoredRun, b: ScoredRun, any_code: bool) -> str:
    """The same for two seeds of a cell, whose data, files and scoring may follow the seed."""
    if a.record.config.get("budget") != b.record.config.get("budget"):
        return "budget"
    if _other_data(a.record, b.record):
        nodes = (scoring.record.config.get("data") or {} for scoring in (a, b))
        if not _differ_by_seed(a, b, "data", *nodes):
            return "data"
    if not any_code and changed_code(a.code, b.code):
        return "code"
    if _other_extractor(a, b, any_code):
        return "extractor"
    if outliers := _other_outliers(a, b):
        return outliers
    # A setting that came in a later release is null unless it is used, but for the split.
    ours, theirs = (
        {"split": "test"} | {k: v for k, v in run.evaluation.settings.items() if v is not None}
        for run in (a, b)
    )
    same = a.reference.evaluation == b.reference.evaluation or ours == theirs
    if not (same or _differ_by_seed(a, b, "evaluation", ours, theirs)):
        return "its evaluation"
    if a.record.files is not None and b.record.files is not None:
        ours, theirs = dotted(a.record.config), dotted(b.record.config)
        for key, _ in sorted(a.record.files.items() ^ b.record.files.items()):
            if not follows_seed(ours.get(key), theirs.get(key), (a.reference.seed, b.reference.seed)):
                return f"the content of {key}"
    return ""


def _other_data(a: Record, b: Record) -> bool:
    """Return whether two seeds had other data. Loaders that split by the seed have an empty `digest`."""
    if a.data.get("digest") != b.data.get("digest"):
        return True
    training = {record.data.get("training") for record in (a, b)} - {None}
    return bool(a.data.get("digest")) and len(training) > 1


def _other_extractor(a: ScoredRun, b: ScoredRun, any_code: bool) -> bool:
    ours, theirs = a.evaluation.settings, b.evaluation.settings
    weights = {run.evaluation.weights and run.evaluation.weights.partition("+")[0] for run in (a, b)}
    if a.reference.evaluation == b.reference.evaluation or None not in weights:
        return ours.get("extractor") != theirs.get("extractor") or len(weights - {None}) > 1
    # The hash of one run's weights is not known, other than as a part of its evaluation's id.
    if ours == theirs:
        return not any_code
    return any(ours.get(key) != theirs.get(key) for key in EXTRACTOR_KEYS)


def _other_outliers(a: ScoredRun, b: ScoredRun) -> str:
    """The digests of a user's own follow the extractor's, each after a +."""
    ours, theirs = ((run.evaluation.weights or "").split("+")[1:] for run in (a, b))
    return "the images of evaluation.ood" * (ours != theirs)


def follows_seed(a: Any, b: Any, seeds: tuple[int, int]) -> bool:
    """Whether two values differ just where each holds its run's seed, as those of `fold${seed}.csv` do."""
    ours, theirs = (re.split(r"(\d+)", str(value)) for value in (a, b))
    differences = {pair for pair in zip_longest(ours, theirs) if pair[0] != pair[1]}
    return differences == {(str(seeds[0]), str(seeds[1]))}


def _differ_by_seed(a: ScoredRun, b: ScoredRun, name: str, *nodes: Mapping[str, Any]) -> bool:
    """Whether two config nodes differ by settings that follow the seed, and by no other that matters."""
    ours, theirs = nodes
    differing = {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}
    seeds = a.reference.seed, b.reference.seed
    following = {key for key in differing if follows_seed(ours.get(key), theirs.get(key), seeds)}
    return bool(following) and all(
        f"{name}.{key}" in a.record.provenance_keys for key in differing - following
    )
