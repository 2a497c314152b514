"""Give a checked run its id and folder, and explain why an earlier run could not be used."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from ebmlab.errors import InputError
from ebmlab.runs import code, identity
from ebmlab.runs.identity import fingerprint, scoring_id, settings_id
from ebmlab.runs.run import Run
from ebmlab.runs.settings import CALIBRATION_KEYS, checked_config
from ebmlab.runs.stored import CSV_LOGGER
from ebmlab.store.data_files import changed_data_files
from ebmlab.store.names import Folders, group_name
from ebmlab.store.records import Config, Record, RunFolder, dotted
from ebmlab.training.parts import nodes_in

MAX_NAMED = 5
_GROUPS_WITH_CLASSES = ("experiment", "data", "energy", "loss", "sampler", "regulariser")


@dataclass(frozen=True)
class _StoredRun:
    folder: RunFolder
    record: Record
    settings: str  # the hash of its settings, by today's rules


class Matcher:
    """Match the runs of one command with the folders on disk, which it lists and reads once."""

    def __init__(self) -> None:
        self._folders = cache(Folders)
        self._read = cache(_read_stored_run)
        self._usable: dict[Path, list[_StoredRun]] = {}  # by a run's folder: what `any_code` could adopt

    def place(self, run: Run) -> Run:
        """Assign the run its id and folder. With `reuse=any_code`, adopt a matching run of other code."""
        settings = settings_id(run.config, run.files)
        run = self._in_its_own_folder(run, settings)
        record = run.folder.read()
        any_code = run.config["reuse"] == "any_code"
        if record and not any_code:
            return replace(run, reason=_scoring_reason(run, record))

        earlier = self._with_the_same_settings(run, settings)
        if any_code:
            usable = [found for found in earlier if self._can_adopt(run, found)]
            if usable:
                run = self._adopted(run, usable[-1])
            self._usable[run.folder.path] = usable
            if usable or record:
                return run
        earlier = [
            found for found in earlier if _calibration(found.record.config) == _calibration(run.config)
        ]
        return replace(run, reason=_training_reason(run, earlier[-1])) if earlier else run

    def _in_its_own_folder(self, run: Run, settings: str) -> Run:
        run_id = fingerprint(
            settings=settings,
            data=[run.data_digest, run.preprocessing_digest, run.training_data_digest],
            files=run.files,
            code=run.code,
            needs={name: need.id for name, need in run.needs.items()},
            **_calibration(run.config),
        )
        folders = self._folders(Path(run.config["runs_dir"]))
        while True:
            folder = RunFolder(folders.of(run.config, run.data_name, run_id))
            record = folder.read()
            if not record or (record.code == run.code and not changed_data_files(folder)):
                return replace(run, id=run_id, folder=folder, group=group_name(run.config, run.data_name))
            # Other code has since resumed that run, or a file that it read while training has changed.
            run_id = fingerprint(after=run_id)

    def _with_the_same_settings(self, run: Run, settings: str) -> list[_StoredRun]:
        """Return the stored runs with these settings. The one that is most worth adopting comes last."""
        config = run.config
        paths = self._folders(Path(config["runs_dir"])).alike(config)
        matches = [
            found
            for found in (self._read(path, _targets(config)) for path in paths)
            if found and found.settings == settings
            if ("init_from" in found.record.config) == ("init_from" in config)
        ]
        return sorted(
            matches,
            key=lambda found: (
                found.record.ended,
                found.record.id == run.id,
                found.record.provenance.started,
            ),
        )

    def _can_adopt(self, run: Run, found: _StoredRun) -> bool:
        """Return whether a stored run has the same inputs, and has anything to show for them."""
        folder, record = found.folder, found.record
        same_files = record.files in (None, run.files) and not changed_data_files(folder)
        same_needs = all(
            any(other.folder.path.name == record.needs.get(name) for other in self._usable[need.folder.path])
            for name, need in run.needs.items()
        )
        has_progress = (
            record.status == "diverged"
            or folder.model.exists()
            or folder.checkpoints.exists()
            or any(_scored_alike(run, record))  # A published record has its scores, but no model.
        )
        return _same_data(run, record) and same_files and same_needs and has_progress

    def _adopted(self, run: Run, found: _StoredRun) -> Run:
        record = found.record
        if record.id == run.id:
            return run
        needs = {}
        for name, need in run.needs.items():
            candidates = {other.folder.path.name: other for other in self._usable[need.folder.path]}
            needs[name] = self._adopted(need, candidates[record.needs[name]])
        scored = [name for name, _ in _scored_alike(run, record)]
        # Weights that other code trained may score differently in today's classes, so that has its own id.
        evaluation = scored[-1] if scored else fingerprint(scoring=run.evaluation, code=run.code)
        return replace(
            run, id=record.id, folder=found.folder, needs=needs, evaluation=evaluation, other_code=True
        )


def _calibration(config: Config) -> Config:
    """Return the keys that say where β came from.

    They are part of the id, so that all seeds of a setting have the same record of that. They do not change
    training, so `reuse=any_code` adopts a run whatever it says.
    """
    return {key: config[key] for key in CALIBRATION_KEYS if key in config}


def _same_data(run: Run, record: Record) -> bool:
    """Compare the hashes of the data that the record has."""
    return all(
        record.data[key] == digest
        for key, digest in run.data_facts.items()
        if key != "name" and key in record.data
    )


def _targets(config: Config) -> frozenset[str]:
    nodes = nodes_in([config.get(key) for key in _GROUPS_WITH_CLASSES])
    return frozenset(node["_target_"] for node in nodes)


def _read_stored_run(path: Path, targets: frozenset[str]) -> _StoredRun | None:
    """Read a run if it names the classes in `targets`, so that no other run's classes are imported."""
    folder = RunFolder(path)
    with suppress(InputError, OSError):  # It is damaged, or today's classes no longer take its settings.
        record = folder.read()
        if record and _targets(record.config) == targets:
            config = checked_config(record.config | {"logger": CSV_LOGGER})
            file_keys = identity.named_files(config) if record.files is None else record.files
            return _StoredRun(folder, record, settings_id(config, file_keys))
    return None


def _scored_alike(run: Run, record: Record) -> Iterator[tuple[str, code.Digests]]:
    """Yield the id and the code of each evaluation that differs from the run's in its code alone."""
    for name, evaluation in record.evaluations.items():
        if evaluation.weights is None:  # Their hash is not known, so their path must do.
            same_weights = evaluation.settings.get("weights") == run.config["evaluation"].get("weights")
        else:
            same_weights = evaluation.weights == run.extractor_digest
        with suppress(InputError):
            as_recorded = run.config | {"evaluation": evaluation.settings}
            if same_weights and scoring_id(as_recorded) == scoring_id(run.config):
                yield name, evaluation.code


def _scoring_reason(run: Run, record: Record) -> str:
    if run.evaluation in record.evaluations:
        return ""
    earlier_code = [digests for _, digests in _scored_alike(run, record)]
    files = code.changed(earlier_code[-1], run.scoring_code) if earlier_code else []
    return f"scoring again, as {_listed(files)} changed" if files else ""


def _training_reason(run: Run, earlier: _StoredRun) -> str:
    record, values = earlier.record, dotted(run.config)
    changed_keys = [] if record.files is None else code.changed(record.files, run.files)
    causes = [f"{values.get(key, '')} ({key})".strip() for key in changed_keys]
    causes += changed_data_files(earlier.folder)
    if not _same_data(run, record):
        causes.append("the data")
    files = code.changed_sources(record.code, run.code)
    reason = f"training again, as {_listed([*causes, *files] or ['a run that it needs'])} changed"
    if files and not causes:
        reason += ". reuse=any_code would take the earlier run."
    return reason


def _listed(names: list[str]) -> str:
    shown = ", ".join(names[:MAX_NAMED])
    return f"{shown} and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else shown
