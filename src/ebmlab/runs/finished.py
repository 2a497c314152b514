"""A finished run, opened wherever its folder now is. Today's configs play no part."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from omegaconf import OmegaConf

from ebmlab.errors import InputError
from ebmlab.experiments.contract import Checked, Experiment, Setup, State
from ebmlab.network import no_downloads
from ebmlab.records import Record, RunFolder
from ebmlab.runs import checkpoints
from ebmlab.runs.config import parse, plain, search_path
from ebmlab.runs.identity import evaluation_id, run_id
from ebmlab.runs.planning import load_data
from ebmlab.runs.run import Run
from ebmlab.runs.settings import Settings


@dataclass(frozen=True)
class FinishedRun:
    folder: RunFolder
    record: Record
    stored: Settings

    @classmethod
    def at(cls, path: Path) -> "FinishedRun":
        folder = RunFolder(path.expanduser().resolve())
        if (record := folder.read()) is None:
            raise InputError(f"{path} is not a run's folder: it has no record.json. See ebmlab list.")
        if record.status != "finished":
            cause = f" ({record.message})" if record.message else ""
            raise InputError(f"{path} is not a finished run: its status is {record.status}{cause}")
        if not folder.model.exists():
            raise InputError(f"{path} has its record, but not its {folder.model.name}")
        run = cls(folder, record, Settings.of(record.config))
        if run._id_today() != record.id:
            message = f"the code of {path} has changed since it was trained, so its model may act differently"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return run

    @property
    def experiment(self) -> Experiment:
        return self.stored.experiment

    def changes(self, overrides: Sequence[str]) -> dict[str, Any]:
        """The overrides by their dotted keys. Any that would ask for another model is refused."""
        free = [f"{group}.{key}" for group, part in self.stored.training.items() for key in part.provenance]
        free = ["data_dir", "device", *free]
        with search_path(None):
            parsed = parse(overrides)
        for override in parsed:
            key = override.key_or_group
            if not (key in free or (key.startswith("evaluation.") and key.count(".") == 1)):
                raise InputError(
                    f"{key} cannot change, as the model is already trained: use ebmlab train for that. "
                    f"These can: evaluation.*, {', '.join(free)}"
                )
            if override.is_sweep_override() or override.is_delete():
                raise InputError(f"{override.input_line}: give one value, and quote it if it has a comma")
        return {override.key_or_group: override.value() for override in parsed}

    def settings(self, changes: Mapping[str, Any], evaluation_defaults: Mapping[str, Any]) -> Settings:
        config = copy.deepcopy(self.record.config)
        config["runs_dir"] = str(self.folder.path.parent)
        config["evaluation"] = {**(config.get("evaluation") or {}), **evaluation_defaults}
        if not Path(config["data_dir"]).is_dir():  # it was trained on another machine
            config |= plain(OmegaConf.create({"data_dir": "${default_data_dir:}"}))
        for key, value in changes.items():
            group, _, name = key.rpartition(".")
            (config[group] if group else config)[name] = value
        return Settings.of(config)

    def data(self, settings: Settings) -> Any:
        """The very data that the run was trained on."""
        wanted, data = self.record.data, load_data(settings)
        if data.digest == wanted["digest"]:
            return data
        # The run may have had a stand-in, for data that has arrived since.
        with suppress(InputError), no_downloads(), TemporaryDirectory() as empty:
            if (stand_in := settings.build("data").load(Path(empty))).digest == wanted["digest"]:
                return stand_in
        found = "has changed" if data.name == wanted["name"] else f"is not at hand, and {data.name} is"
        raise InputError(
            f"the run was trained on {wanted['name']}, which {found}. "
            "Say where the original is, with data_dir= or data.path="
        )

    def needed(self) -> dict[str, State]:
        """The models of the runs that it built on, as far as they still lie beside it."""
        paths = {
            key: RunFolder(self.folder.path.parent / name).model for key, name in self.record.needs.items()
        }
        return {key: checkpoints.load(path) for key, path in paths.items() if path.exists()}

    def plan(self, settings: Settings, setup: Setup, checked: Checked) -> Run:
        """Under changed code the evaluation gets another id, so that it replaces none that a table shows."""
        today = self._id_today()
        changed = {} if today == self.record.id else {"code": today}
        return Run(
            id=today,
            evaluation=evaluation_id(settings, checked.evaluation_digest, **changed),
            folder=self.folder,
            config=dict(setup.config),
            data_name=setup.data.name,
            data_digest=setup.data.digest,
            stands_in_for=getattr(setup.data, "stands_in_for", None),
            backend=checked.backend,
            metrics=self.experiment.metrics(setup),
            provenance_keys=frozenset(),
            group="",
        )

    def _id_today(self) -> str:
        """It differs from the record's if the experiment's revision or a user's class has changed."""
        needed = {key: name.rpartition("_")[2] for key, name in self.record.needs.items()}
        return run_id(self.stored, self.record.data["digest"], needed)
