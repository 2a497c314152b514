"""Read the records and manifests of runs folders, and decide which of their runs belong together."""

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
from ebmlab.store.records import (
    FORMAT,
    LIBRARY_SUFFIX,
    Evaluation,
    Provenance,
    Record,
    RunFolder,
    Stored,
    dotted,
)

MAX_NESTING = 2  # Another machine's whole runs folder may be copied in, as in runs/laptop/runs.
_FOLDERS_WITHOUT_RUNS = ("cache", "reports", "studies", "sweeps", "wandb")
_IN_SCORING = ", in scoring"  # This keeps the hashes of scoring apart from those of training.
_S = TypeVar("_S", bound=Stored)
OTHER_VERSION_NOTE = (
    "Another version of this study differs in settings, data or code. Where it does, its runs are not "
    "counted here: `ebmlab report` tabulates them separately."
)
EXTRACTOR_KEYS = ("extractor", "weights", "weights_url")
# These keys of a config do not say what is trained or how it is scored.
NOT_SETTINGS = frozenset({"seed", "budget", "device", "data_dir", "runs_dir", "logger", "reuse", "choices"})
# Each of these settings takes its value from another, unless it is set itself.
_ECHOES = {
    "optimizer.lr": "experiment.learning_rate",
    "optimizer.betas": "experiment.adam_betas",
    "trainer.gradient_clip_val": "experiment.clip_norm",
}


@dataclass(frozen=True, slots=True)
class Copy:
    """A copy is one folder of a run. Its `record` is None if that is missing or cannot be read."""

    folder: RunFolder
    record: Record | None
    unreadable: bool = False


class Archive:
    """An archive holds every record and manifest in one or more runs folders.

    Attributes:
        runs_dir: The first of the folders, to which reports are written.
        manifests: Every version of every study.
        problems: A message for each file that could not be read.
        by_id: The copies of each run. There are several if machines repeated a run, or a user copied it.
    """

    def __init__(self, *runs_dirs: Path) -> None:
        self.runs_dir = runs_dirs[0]
        self.manifests: list[Manifest] = []
        self.problems: list[str] = []
        self.by_id: dict[str, list[Copy]] = defaultdict(list)
        self._by_name: dict[str, list[Copy]] = defaultdict(list)
        self._manifest_files: set[bytes] = set()
        for runs_dir in {path.resolve(): path for path in runs_dirs}.values():
            for name, copy in self._scan(runs_dir, MAX_NESTING):
                self._by_name[name].append(copy)
                if copy.record:
                    self.by_id[copy.record.id].append(copy)

    def find(self, reference: RunReference) -> Copy:
        """Return the copy of a run that got furthest, even if its folder has been renamed."""
        name = reference.folder
        run_id = name.rpartition("_")[2]
        copies = self.by_id.get(run_id) or self._by_name.get(name)
        if not copies:
            return Copy(RunFolder(self.runs_dir / name), None)
        return best(copies, reference.evaluation)

    def _scan(self, folder: Path, nesting: int) -> Iterator[tuple[str, Copy]]:
        """Read a folder's manifests, and yield its runs by name, looking `nesting` levels further down."""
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
            if os.path.exists(run.record):  # noqa: PTH110  Path.exists raises without permission.
                record = self._read(Record, run.record)
                yield name, Copy(run, record, unreadable=record is None)
            elif nesting and name not in _FOLDERS_WITHOUT_RUNS:
                yield from self._scan(run.path, nesting - 1)

    def _read(self, kind: type[_S], path: Path) -> _S | None:
        """Parse a file. Return None for a manifest that was read already, or after noting a problem."""
        try:
            content = path.read_bytes()
            if kind is Manifest:  # Each is stored under two names, and can be large.
                if content in self._manifest_files:
                    return None
                self._manifest_files.add(content)
            # `read` parses twice, to tell a newer format from damage. Only a refusal needs that.
            with suppress(ValidationError):
                stored = kind.model_validate_json(content)
                if stored.format <= FORMAT:
                    return stored
            return kind.read(path)
        except InputError as error:
            self.problems.append(str(error))
        except OSError as error:
            self.problems.append(f"{path} cannot be read: {error.strerror}")
        return None


def best(copies: list[Copy], evaluation: str) -> Copy:
    """Choose the copy of a run that got furthest. Of two results the earlier counts, whichever is better."""

    def rank(copy: Copy) -> tuple[int, str]:
        record = copy.record
        if record is None:
            return 3, ""
        if evaluation in record.evaluations or record.status == "diverged":
            return 0, record.provenance.started
        return (1 if record.status == "finished" else 2), record.provenance.started

    return copies[0] if len(copies) == 1 else min(copies, key=rank)


def joined_manifests(archive: Archive) -> list[Manifest]:
    """Join the versions of each study at each budget, and return the studies oldest first.

    Where two versions disagree, the newer stands.
    """
    versions: dict[tuple[str, str], list[Manifest]] = defaultdict(list)
    for manifest in sorted(archive.manifests, key=lambda m: (m.created, m.command), reverse=True):
        versions[manifest.name, manifest.budget].append(manifest)
    joined = []
    for manifest, *older_versions in reversed(versions.values()):
        for older in older_versions:
            manifest = _join(manifest, older, archive)
        joined.append(manifest)
    return joined


def _join(newer: Manifest, older: Manifest, archive: Archive) -> Manifest:
    """Add the older version's further seeds to the newer version, in the columns where the two agree."""
    agreeing = _agreeing_columns(newer, older)
    cells = {(cell.row, cell.column): cell for cell in newer.cells}
    counted = {(run.folder, run.evaluation) for cell in newer.cells for run in cell.runs}
    study = newer.study.model_copy(deep=True)
    extended_columns = set()
    for old_cell in older.cells:
        # A seed that was asked for once and never started is no reason to change the table.
        started = [run for run in old_cell.runs if archive.find(run).record]
        if old_cell.column not in agreeing:
            leaves_runs_out = any((run.folder, run.evaluation) not in counted for run in started)
            if leaves_runs_out and OTHER_VERSION_NOTE not in study.notes:
                study.notes.append(OTHER_VERSION_NOTE)
            continue
        place = (old_cell.row, old_cell.column)
        seeds = {run.seed for run in cells[place].runs}
        if further := [run for run in started if run.seed not in seeds]:
            runs = sorted(cells[place].runs + further, key=lambda run: run.seed)
            cells[place] = Cell(row=old_cell.row, column=old_cell.column, runs=runs)
            extended_columns.add(old_cell.column)
    if not extended_columns:
        return newer.model_copy(update={"study": study})

    for name in extended_columns:  # A column that had no data does not know its default metric.
        study.column(name).metric = study.column(name).metric or older.study.column(name).metric
    changes = list(dict.fromkeys(_setting_changes(newer) + _setting_changes(older)))
    seeds_run = max(len(cell.runs) for cell in cells.values())
    if seeds_run != study.seeds.get("paper", seeds_run):
        changes.append(f"seeds={seeds_run} ({study.seeds['paper']})")
    extended_cells = [cell for cell in cells.values() if cell.column in extended_columns]
    return newer.model_copy(
        update={
            "study": study,
            "cells": list(cells.values()),
            "metrics": older.metrics | newer.metrics,
            "changes": changes,
            "stand_ins": sorted({*newer.stand_ins, *_stand_ins_used(older, extended_cells, archive)}),
            "command": "\n".join(dict.fromkeys([*newer.command.split("\n"), older.command])),
        }
    )


def _stand_ins_used(manifest: Manifest, cells: list[Cell], archive: Archive) -> list[str]:
    """Return those of a manifest's stand-in data sets that these cells' runs used."""
    records = (archive.find(cell.runs[0]).record for cell in cells if cell.runs)
    names = tuple(record.data["name"] for record in records if record)
    return [stand_in for stand_in in manifest.stand_ins if stand_in.startswith(names)]


def _agreeing_columns(newer: Manifest, older: Manifest) -> set[str]:
    """Return the columns in which every seed that both versions have is the same run, scored alike."""
    if _design(newer) != _design(older):
        return set()
    newer_runs = {(cell.row, cell.column, run.seed): run for cell in newer.cells for run in cell.runs}
    shared: set[str] = set()
    conflicting: set[str] = set()
    for cell in older.cells:
        for run in cell.runs:
            counterpart = newer_runs.get((cell.row, cell.column, run.seed))
            if counterpart == run:
                shared.add(cell.column)
            elif counterpart:
                conflicting.add(cell.column)
    # An override on one machine's command line shows in the seeds that both have, or else in the changes.
    if shared or conflicting:
        same_settings = bool(shared - conflicting)
    else:
        same_settings = _setting_changes(newer) == _setting_changes(older)
    if not same_settings:
        return set()
    return {column.name for column in newer.study.columns} - conflicting


def _design(manifest: Manifest) -> object:
    """Return the parts of a study that decide which runs it has."""
    study = manifest.study
    columns = [(column.name, column.overrides, column.gradient_ratio) for column in study.columns]
    return study.base, study.rows, columns


def _setting_changes(manifest: Manifest) -> list[str]:
    return [change for change in manifest.changes if not change.startswith("seeds=")]


def first_plan(manifest: Manifest, archive: Archive) -> int | None:
    """Return the number of seeds that was fixed before these runs gave any interval, or None if it was one.

    Each version of a study takes the number from the version before, if that had begun the same runs.
    """
    versions = [m for m in archive.manifests if (m.name, m.budget) == (manifest.name, manifest.budget)]
    earliest = manifest
    plans = [manifest.study.planned.get(manifest.budget)]
    for older in sorted(versions, key=lambda version: version.created, reverse=True):
        if older.created < earliest.created and _had_begun(older, earliest, archive):
            earliest = older
            plans.append(older.study.planned.get(older.budget))
    if plans[-1]:
        return plans[-1]
    # A version that stores no plan counts as having planned the seeds that it asked for, unless a later
    # version names fewer.
    asked = earliest.study.seeds.get(earliest.budget)
    plans.append(asked if isinstance(asked, int) else max(len(cell.runs) for cell in earliest.cells))
    return min((plan for plan in plans if plan and plan > 1), default=None)


def _had_begun(older: Manifest, newer: Manifest, archive: Archive) -> bool:
    """Tell whether the older version had started the first two pairs of some claim of the newer one."""
    older_folders = {run.folder for cell in older.cells for run in cell.runs}
    first_two = {(cell.row, cell.column): cell.runs[:2] for cell in newer.cells}

    def started_earlier(run: RunReference) -> bool:
        record = archive.find(run).record if run.folder in older_folders else None
        return record is not None and record.provenance.started < newer.created

    def begun(row: str, column: str) -> bool:
        runs = first_two[row, column]
        return len(runs) == 2 and all(map(started_earlier, runs))

    claims = newer.study.claims
    if not claims:
        return any(begun(row, column) for row, column in first_two)
    return any(begun(claim.row, claim.column) and begun(claim.baseline, claim.column) for claim in claims)


def result_settings(config: Mapping[str, Any], provenance_keys: Iterable[str]) -> dict[str, Any]:
    """Return a config's settings under dotted keys, without those that do not affect results."""
    ignored = set(provenance_keys)
    settings = dotted({key: value for key, value in config.items() if key not in NOT_SETTINGS})
    return {key: value for key, value in settings.items() if key not in ignored}


def echoes(configs: Sequence[Mapping[str, Any]]) -> set[str]:
    """Return the dotted keys that only repeat another in all these configs, and would name a change twice."""
    return {
        echo
        for echo, source in _ECHOES.items()
        if all(settings[echo] == settings.get(source) for settings in configs if echo in settings)
    }


def training_code(record: Record) -> dict[str, str]:
    """Return the hash of each source file that trained a run, and the version of each library."""
    return {"format": "2"} | record.code  # Every later format describes code as format 2 does.


def changed_code(ours: Mapping[str, str], theirs: Mapping[str, str]) -> list[str]:
    """Return the files and libraries that both runs used, but in different versions.

    A file that only one of them used is no difference in code: it comes from using another part.
    """
    return [name for name, digest in ours.items() if theirs.get(name, digest) != digest]


def library_versions(code: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the name and version of each library among a run's hashes, for training and for scoring."""
    entries = ((name.removesuffix(_IN_SCORING), version) for name, version in code.items())
    return [
        (name.removesuffix(LIBRARY_SUFFIX), version)
        for name, version in entries
        if name.endswith(LIBRARY_SUFFIX)
    ]


def code_difference(first: Mapping[str, str], second: Mapping[str, str]) -> str:
    """Describe how two runs differ in code, naming each library's two versions. Return "" if they do not."""
    changed = changed_code(first, second)
    before = library_versions({name: first[name] for name in changed})
    after = library_versions({name: second[name] for name in changed})
    differences = ["code"] if len(changed) > len(before) else []
    for (library, old), (_, new) in zip(before, after, strict=True):
        differences.append(f"the version of {library} ({old} and {new})")
    return " and ".join(dict.fromkeys(differences))


def device_name(provenance: Provenance) -> str:
    """Name a run's type of device, and the model of a CUDA card.

    Runs draw the same random numbers from one seed only if they agree in this. The card's index does not
    matter, and neither does the model of CPU.
    """
    kind = provenance.device.partition(":")[0]
    _, separator, card = provenance.hardware.partition("), ")  # The card follows the processor.
    return card if kind == "cuda" and separator else kind


@dataclass(frozen=True)
class ScoredRun:
    """A scored run is a record that has the evaluation that a manifest's reference names."""

    reference: RunReference
    record: Record

    @property
    def evaluation(self) -> Evaluation:
        """Return the evaluation that the reference names."""
        return self.record.evaluations[self.reference.evaluation]

    @cached_property
    def code(self) -> dict[str, str]:
        """Return the hashes and library versions behind both the training and the scoring."""
        scoring = {name + _IN_SCORING: digest for name, digest in self.evaluation.code.items()}
        return training_code(self.record) | scoring


def pairing_obstacle(a: ScoredRun, b: ScoredRun, any_code: bool) -> str:
    """Name a difference that forbids comparing two runs of one seed, or return "" if there is none."""
    if a.record.config.get("budget") != b.record.config.get("budget"):
        return "budget"
    # Rows of a user's module may train on different data, if they are scored on the same examples.
    if a.evaluation.examples and b.evaluation.examples:
        if a.evaluation.examples != b.evaluation.examples:
            return "data"
    elif a.record.data.get("digest") != b.record.data.get("digest"):
        return "data"
    return _code_or_scoring_obstacle(a, b, any_code)


def pooling_obstacle(a: ScoredRun, b: ScoredRun, any_code: bool) -> str:
    """Name a difference that forbids averaging two seeds of one cell, or return "" if there is none.

    Their data, files and evaluation may differ where a setting follows the seed, as `fold${seed}.csv` does.
    """
    if a.record.config.get("budget") != b.record.config.get("budget"):
        return "budget"
    if _other_data(a.record, b.record):
        data_nodes = [run.record.config.get("data") or {} for run in (a, b)]
        if not _differ_by_seed(a, b, "data", *data_nodes):
            return "data"
    if obstacle := _code_or_scoring_obstacle(a, b, any_code):
        return obstacle
    if _other_evaluation(a, b):
        return "its evaluation"
    if key := _setting_with_other_file(a, b):
        return f"the content of {key}"
    return ""


def _code_or_scoring_obstacle(a: ScoredRun, b: ScoredRun, any_code: bool) -> str:
    if not any_code and (difference := code_difference(a.code, b.code)):
        return difference
    if _other_extractor(a, b, any_code):
        return "extractor"
    if _outlier_hashes(a) != _outlier_hashes(b):
        return "the images of evaluation.ood"
    return ""


def _other_data(a: Record, b: Record) -> bool:
    """Tell whether two seeds had different data. Loaders that split by the seed have an empty `digest`."""
    if a.data.get("digest") != b.data.get("digest"):
        return True
    training_hashes = {record.data.get("training") for record in (a, b)} - {None}
    return bool(a.data.get("digest")) and len(training_hashes) > 1


def _other_extractor(a: ScoredRun, b: ScoredRun, any_code: bool) -> bool:
    """Tell whether two runs were scored with different feature extractors, or different weights of one."""
    ours = a.evaluation.settings
    theirs = b.evaluation.settings
    hashes = {_extractor_hash(a), _extractor_hash(b)}
    if a.reference.evaluation == b.reference.evaluation or None not in hashes:
        return ours.get("extractor") != theirs.get("extractor") or len(hashes - {None}) > 1
    # One run's hash is known only as a part of its evaluation's id. If the ids differ under equal settings,
    # then the weights or the code differ.
    if ours == theirs:
        return not any_code
    return any(ours.get(key) != theirs.get(key) for key in EXTRACTOR_KEYS)


def _extractor_hash(run: ScoredRun) -> str | None:
    weights = run.evaluation.weights
    return None if weights is None else weights.partition("+")[0]


def _outlier_hashes(run: ScoredRun) -> list[str]:
    """Return the hashes of a user's outlier images. They are stored after the extractor's, each after a +."""
    return (run.evaluation.weights or "").split("+")[1:]


def _other_evaluation(a: ScoredRun, b: ScoredRun) -> bool:
    """Tell whether two seeds were scored under different settings, other than ones that follow the seed."""
    if a.reference.evaluation == b.reference.evaluation:
        return False
    ours = _evaluation_settings(a)
    theirs = _evaluation_settings(b)
    return ours != theirs and not _differ_by_seed(a, b, "evaluation", ours, theirs)


def _evaluation_settings(run: ScoredRun) -> dict[str, Any]:
    """Return the settings in use. One that a later release added is null unless used, except the split."""
    in_use = {key: value for key, value in run.evaluation.settings.items() if value is not None}
    return {"split": "test"} | in_use


def _setting_with_other_file(a: ScoredRun, b: ScoredRun) -> str:
    """Return a setting whose file differs between two seeds though its name does not follow the seed."""
    if a.record.files is None or b.record.files is None or a.record.files == b.record.files:
        return ""
    ours = dotted(a.record.config)
    theirs = dotted(b.record.config)
    seeds = (a.reference.seed, b.reference.seed)
    for key, _ in sorted(a.record.files.items() ^ b.record.files.items()):
        if not follows_seed(ours.get(key), theirs.get(key), seeds):
            return key
    return ""


def follows_seed(a: Any, b: Any, seeds: tuple[int, int]) -> bool:
    """Tell whether two values differ only where each holds its run's seed, as fold0.csv and fold1.csv do."""
    pieces = zip_longest(re.split(r"(\d+)", str(a)), re.split(r"(\d+)", str(b)))
    differences = {(ours, theirs) for ours, theirs in pieces if ours != theirs}
    return differences == {(str(seeds[0]), str(seeds[1]))}


def _differ_by_seed(
    a: ScoredRun, b: ScoredRun, group: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]
) -> bool:
    """Tell whether two nodes of a config group differ in a setting that follows the seed.

    Any other setting in which they differ must be one that does not affect results.
    """
    differing = {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}
    seeds = (a.reference.seed, b.reference.seed)
    following = {key for key in differing if follows_seed(ours.get(key), theirs.get(key), seeds)}
    others = {f"{group}.{key}" for key in differing - following}
    return bool(following) and others <= set(a.record.provenance_keys)
