"""Checking a config before any folder exists, and finding its run: a new one, or one that is there."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from pytorch_lightning import LightningModule
from pytorch_lightning.loggers import Logger

from ebmlab.errors import InputError
from ebmlab.experiments.base import Experiment
from ebmlab.files.atomic import require_writable
from ebmlab.runs import code, identity, stored
from ebmlab.runs.config import compose, plain
from ebmlab.runs.devices import computing, device_of, is_here
from ebmlab.runs.fit import (
    GROUPS,
    Dataset,
    is_ours,
    load_data,
    make_experiment,
    make_trainer,
    quiet_lightning,
    start_from,
)
from ebmlab.runs.identity import fingerprint, scoring_id, settings_id
from ebmlab.runs.run import Run
from ebmlab.runs.score import try_scoring
from ebmlab.runs.settings import checked_config, provenance_keys
from ebmlab.store.names import Folders, group_name
from ebmlab.store.records import Config, Record, RunFolder, dotted
from ebmlab.training.parts import build, nodes_in, target

_INHERITED = ("data_dir", "runs_dir", "device", "logger", "reuse")  # by a run that another needs
Earlier = list[tuple[RunFolder, Record]]


class Checker:
    """Checks the runs of one command, reading each data set once. Use it within `search_path`.

    For runs that will go `elsewhere`, the trial is on the CPU: a login node need not have their device.
    """

    def __init__(self, elsewhere: bool = False) -> None:
        self._elsewhere = elsewhere
        self._data: dict[str, Dataset] = {}
        self._runs: dict[str, Run] = {}
        self._earlier: dict[Path, Earlier] = {}  # by a run's folder: the runs with its settings
        self._compose, self._folders, self._read = cache(compose), cache(Folders), cache(_stored)

    def check(self, config: Config) -> Run:
        key = json.dumps(config, sort_keys=True)
        if key not in self._runs:
            self._runs[key] = self._check(checked_config(config))
        return self._runs[key]

    def _check(self, config: Config) -> Run:
        asked, device = config["device"], device_of(config, here=not self._elsewhere)
        config["device"] = asked if self._elsewhere else str(device)
        require_writable(Path(config["runs_dir"]), "runs_dir=")
        if not issubclass(target(config["logger"], "logger"), Logger):  # type: ignore[arg-type]
            raise InputError(f"logger._target_: {config['logger']['_target_']} is not a Lightning logger")
        if config["logger"]["_target_"].startswith("ebmlab."):  # others may make folders as they are built
            build(config["logger"], "logger")
        key = json.dumps([is_ours(config), config.get("data"), config["data_dir"]])
        try:
            if key not in self._data:
                self._data[key] = load_data(config)
            on_trial = config | {"device": "cpu"} if self._elsewhere else config
            with computing(on_trial):
                run, module = try_run(on_trial, self._data[key])
        except (InputError, OSError):
            raise
        except Exception as error:  # from a user's own part, or a shape that does not fit the data
            raise InputError(f"a trial of the settings failed: {type(error).__name__}: {error}") from error

        needs = {}
        for name, overrides in (module.needs() if isinstance(module, Experiment) else {}).items():
            needed = plain(self._compose((f"budget={config['budget']}", *overrides)))
            need = self.check(needed | {key: config[key] for key in _INHERITED})
            needs[name] = replace(need, overrides=tuple(overrides))
        run = replace(run, config=config, needs=needs, backend="" if self._elsewhere else run.backend)
        run = self._placed(run)
        # Begun on one device, a run is the same to the bit only if it goes on there.
        record = run.folder.read() if asked == "auto" and run.folder.checkpoints.exists() else None
        began = record.provenance.device if record and not self._elsewhere else str(device)
        if began != str(device) and is_here(began):
            return replace(run, config=config | {"device": began}, backend="")
        return run

    def _placed(self, run: Run) -> Run:
        """With its id and folder. Those are another code's run, if `reuse` allows that and there is one."""
        config, settings = run.config, settings_id(run.config, run.files)
        needs = {name: need.id for name, need in run.needs.items()}
        own = fingerprint(
            settings=settings,
            data=[run.data_digest, run.preprocessing_digest],
            files=run.files,
            code=run.code,
            needs=needs,
        )
        folders = self._folders(Path(config["runs_dir"]))
        while True:
            folder = RunFolder(folders.of(config, run.data_name, own))
            if not (record := folder.read()) or record.code == run.code:
                break
            own = fingerprint(after=own)  # other code has since gone on with that run
        run = replace(run, id=own, folder=folder, group=group_name(config, run.data_name))
        any_code = config["reuse"] == "any_code"
        if record and not any_code:
            return replace(run, reason=_scoring_reason(run, record))

        alike = folders.alike(config)
        earlier = [
            (other, kept)
            for other, kept, its_settings in filter(None, (self._read(p, _targets(config)) for p in alike))
            if its_settings == settings and ("init_from" in kept.config) == ("init_from" in config)
        ]
        earlier.sort(key=lambda found: (found[1].ended, found[1].id == own, found[1].provenance.started))
        if any_code:
            usable = [found for found in earlier if self._can_take(run, *found)]
            run = self._taken(run, *usable[-1]) if usable else run
            self._earlier[run.folder.path] = usable
            if usable or record:
                return run
        return replace(run, reason=_training_reason(run, earlier[-1][1])) if earlier else run

    def _can_take(self, run: Run, folder: RunFolder, record: Record) -> bool:
        """Whether it has the same inputs, and has got anywhere. Format 1 has no digests of named files."""
        same_files = record.files == run.files or not record.code
        same_needs = all(
            any(other.path.name == record.needs.get(name) for other, _ in self._earlier[need.folder.path])
            for name, need in run.needs.items()
        )
        begun = record.status == "diverged" or folder.model.exists() or folder.checkpoints.exists()
        begun = begun or any(_scored_alike(run, record))  # as a published record, which has no model
        return _same_data(run, record) and same_files and same_needs and begun

    def _taken(self, run: Run, folder: RunFolder, record: Record) -> Run:
        if record.id == run.id:
            return run
        needs = {}
        for name, need in run.needs.items():
            others = {other.path.name: (other, kept) for other, kept in self._earlier[need.folder.path]}
            needs[name] = self._taken(need, *others[record.needs[name]])
        scored = [name for name, _ in _scored_alike(run, record)]
        # Weights that other code trained may score differently in today's classes, so that has its own id.
        evaluation = scored[-1] if scored else fingerprint(scoring=run.evaluation, code=run.code)
        return replace(run, id=record.id, folder=folder, needs=needs, evaluation=evaluation, other_code=True)


def try_run(config: Config, dataset: Dataset, training: bool = True) -> tuple[Run, LightningModule]:
    """Build every part and try it briefly. The run has no id or folder yet."""
    module, backend = make_experiment(config, dataset), "torch"
    if training and (start := stored.start_of(config)):
        start_from(config, module, dataset, start)
    if isinstance(module, Experiment):
        data = module.to(device_of(config)).datamodule(dataset, {}) if training else None
        if data:
            backend = module.check(data)
            with quiet_lightning():
                module.trainer = make_trainer(config, module, Path())
            if data.steps:
                module.configure_optimizers()
    metrics, weights = try_scoring(config, module.to(device_of(config)), dataset)
    training_code = identity.training_code(config)
    scoring_code = identity.scoring_code(config, training_code)
    run = Run(
        id="",
        evaluation=fingerprint(settings=scoring_id(config), weights=weights, code=scoring_code),
        folder=RunFolder(Path()),
        config=config,
        data_name=dataset.name,
        data_digest=dataset.digest,
        preprocessing_digest=stored.preprocessing_digest(dataset),
        stands_in_for=getattr(dataset, "stands_in_for", None),
        backend=backend,
        metrics=metrics,
        provenance_keys=frozenset(provenance_keys(config)),
        group="",
        code=training_code,
        files=stored.input_files(config) if training else identity.named_files(config),
        scoring_code=scoring_code,
        extractor_digest=weights,
    )
    return run, module


def _same_data(run: Run, record: Record) -> bool:
    """Format 1 has no digest of names and scales."""
    preprocessing = record.data.get("coding", run.preprocessing_digest)
    return (record.data["digest"], preprocessing) == (run.data_digest, run.preprocessing_digest)


def _targets(config: Config) -> frozenset[str]:
    nodes = nodes_in([config.get(key) for key in ("experiment", *GROUPS[:5])])
    return frozenset(node["_target_"] for node in nodes)


def _stored(path: Path, targets: frozenset[str]) -> tuple[RunFolder, Record, str] | None:
    """A run and the id of its settings, if it has these classes: no other run's are imported."""
    with suppress(InputError, OSError):  # damaged, or with settings that today's classes no longer take
        if (record := RunFolder(path).read()) and _targets(record.config) == targets:
            config = checked_config(record.config | {"logger": {"_target_": "ebmlab.runs.CsvLogger"}})
            file_keys = record.files if record.code else identity.named_files(config)
            return RunFolder(path), record, settings_id(config, file_keys)
    return None


def _scored_alike(run: Run, record: Record) -> Iterator[tuple[str, code.Digests]]:
    """The record's evaluations that differ from the run's in their code alone."""
    for name, evaluation in record.evaluations.items():
        if evaluation.weights is None:  # format 1 knows the extractor's weights only by their path
            same_weights = evaluation.settings.get("weights") == run.config["evaluation"].get("weights")
        else:
            same_weights = evaluation.weights == run.extractor_digest
        with suppress(InputError):
            if same_weights and scoring_id(run.config | {"evaluation": evaluation.settings}) == scoring_id(
                run.config
            ):
                yield name, evaluation.code


def _scoring_reason(run: Run, record: Record) -> str:
    earlier = [] if run.evaluation in record.evaluations else list(_scored_alike(run, record))
    files = code.changed(earlier[-1][1], run.scoring_code) if earlier else []
    return f"scoring again, as {_listed(files)} changed" if files else ""


def _training_reason(run: Run, earlier: Record) -> str:
    if not earlier.code:
        return "training again, as an earlier ebmlab made the stored run. reuse=any_code would take it."
    values = dotted(run.config)
    causes = [f"{values.get(key, '')} ({key})".strip() for key in code.changed(earlier.files, run.files)]
    causes += ["the data"] * (not _same_data(run, earlier))
    files = code.changed(earlier.code, run.code)
    advice = ". reuse=any_code would take the earlier run." * bool(files and not causes)
    return f"training again, as {_listed([*causes, *files] or ['a run that it needs'])} changed{advice}"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
