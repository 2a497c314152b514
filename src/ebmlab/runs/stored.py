"""Open a finished run, wherever its folder now is. Only its stored config counts, not today's YAML."""

import copy
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ebmlab.errors import InputError
from ebmlab.files.arrays import file_digest
from ebmlab.runs import code
from ebmlab.runs.config import default_data_dir, parse, search_path
from ebmlab.runs.devices import is_here
from ebmlab.runs.identity import named_files, training_code
from ebmlab.runs.runners import runner_for
from ebmlab.runs.settings import checked_config, provenance_keys
from ebmlab.store.records import Config, Record, RunFolder
from ebmlab.training.checkpoints import State
from ebmlab.training.tracebacks import describe

CSV_LOGGER = {"_target_": "ebmlab.runs.CsvLogger"}


def open_run(path: Path, warn: bool = True) -> tuple[RunFolder, Record, Config]:
    """Find a finished run, and check its config against today's classes. Warn if its code has changed."""
    folder, record, config = find_run(path)
    config = checked_config(config)
    if warn and (files := code.changed_sources(record.code, training_code(config))):
        message = f"{files[0]} has changed since {path} was trained, so its model may act differently"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return folder, record, config


def find_run(path: Path) -> tuple[RunFolder, Record, Config]:
    """Read a finished run's record, and adapt its config to this machine. No class is imported."""
    folder = RunFolder(path.expanduser().resolve())
    record = folder.read()
    if record is None:
        raise InputError(f"{path} is not a run's folder: it has no record.json. See ebmlab list.")
    if record.status != "finished":
        cause = f" ({record.message})" if record.message else ""
        raise InputError(f"{path} is not a finished run: its status is {record.status}{cause}")
    if not folder.model.exists():
        raise InputError(f"{path} has its record, but not its {folder.model.name}")

    config = _relocated(record.config, Path(record.config["runs_dir"]), folder.path.parent)
    config |= {"runs_dir": str(folder.path.parent), "logger": CSV_LOGGER}
    if not Path(config["data_dir"]).is_dir():  # It was trained on another machine.
        config["data_dir"] = default_data_dir()
    if not is_here(record.provenance.device):
        config["device"] = "auto"
    return folder, record, config


def _relocated(value: Any, old_runs_dir: Path, new_runs_dir: Path) -> Any:
    """Update the absolute paths in a config that have moved together with the runs folder."""
    if isinstance(value, dict):
        return {key: _relocated(item, old_runs_dir, new_runs_dir) for key, item in value.items()}
    if isinstance(value, list):
        return [_relocated(item, old_runs_dir, new_runs_dir) for item in value]
    # Unlike Path's method, `os.path.exists` does not raise for text that is too long to be a path.
    if isinstance(value, str) and Path(value).is_absolute() and not os.path.exists(value):  # noqa: PTH110
        moved = os.path.normpath(new_runs_dir / os.path.relpath(value, old_runs_dir))
        if os.path.exists(moved):  # noqa: PTH110
            return moved
    return value


def start_of(config: Config) -> State | None:
    """Return the model that `init_from` names, if it is set."""
    if "init_from" not in config:
        return None
    try:
        folder, record, earlier_config = open_run(Path(config["init_from"]), warn=False)
        return runner_for(earlier_config).read_model(folder, record)
    except InputError as error:
        raise InputError(f"init_from: {error}") from None


def input_files(config: Config) -> dict[str, str]:
    """Hash the files that the settings name, and the weights that the run starts from."""
    files = named_files(config)
    if start := config.get("init_from"):
        files["init_from"] = file_digest(RunFolder(Path(start)).model)[:12]
    return files


def parse_changes(stored: Config, overrides: Sequence[str]) -> dict[str, object]:
    """Return the overrides by their dotted keys, and refuse any that would ask for another model."""
    locations = [key for key in provenance_keys(stored) if key.startswith(("data.", "sampler.", "energy."))]
    allowed = ["data_dir", "device", *sorted(locations)]
    with search_path(None):
        parsed = parse(overrides)
    for override in parsed:
        key = override.key_or_group
        if not (key in allowed or re.fullmatch(r"evaluation\.([^.]+|metrics\..+)", key)):
            raise InputError(
                f"{key} cannot change, as the model is already trained: use ebmlab train for that. "
                f"These can: evaluation.*, {', '.join(allowed)}"
            )
        if override.is_sweep_override() or override.is_delete():
            raise InputError(f"{override.input_line}: give one value, and quote it if it has a comma")
    return {override.key_or_group: override.value() for override in parsed}


def with_changes(stored: Config, evaluation: Mapping[str, object], changes: Mapping[str, object]) -> Config:
    """Return the checked config after setting the `evaluation` values, and then the dotted `changes`."""
    config = copy.deepcopy(stored)
    if "steps" in evaluation or "evaluation.steps" in changes:
        config["evaluation"].pop("step_choices", None)  # The choices would overrule a given length.
    config["evaluation"] |= evaluation
    for key, value in changes.items():
        *groups, name = key.split(".")
        node = config
        for group in groups:
            node = node.setdefault(group, {})
            if not isinstance(node, dict):
                raise InputError(f"unknown key {key}")
        node[name] = value
    return checked_config(config)


def chosen_length(config: Config, record: Record) -> dict[str, int]:
    """Return the chains' length as an `evaluation` setting, if scoring chose it on validation data."""
    steps = config["evaluation"].get("step_choices") and record.metrics.get("chain_steps")
    return {"steps": int(steps)} if steps else {}


@contextmanager
def explained(run: Path) -> Iterator[None]:
    """Report an error, such as weights that no longer fit a user's edited class, as bad input."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{run} cannot be used: {describe(error)}") from error
