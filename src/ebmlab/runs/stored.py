"""Opening a finished run, wherever its folder now is. Its stored config counts, and today's play no part."""

import copy
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ebmlab.errors import InputError
from ebmlab.files.arrays import digest, file_digest
from ebmlab.files.network import no_downloads
from ebmlab.runs import code
from ebmlab.runs.config import default_data_dir, parse, search_path
from ebmlab.runs.devices import is_here
from ebmlab.runs.fit import Dataset, is_ours, load_data
from ebmlab.runs.identity import fingerprint, named_files, training_code
from ebmlab.runs.settings import checked_config, provenance_keys
from ebmlab.store.records import Config, Record, RunFolder
from ebmlab.training import checkpoints
from ebmlab.training.checkpoints import State
from ebmlab.training.parts import target


def open_run(path: Path, warn: bool = True) -> tuple[RunFolder, Record, Config]:
    folder = RunFolder(path.expanduser().resolve())
    if (record := folder.read()) is None:
        raise InputError(f"{path} is not a run's folder: it has no record.json. See ebmlab list.")
    if record.status != "finished":
        cause = f" ({record.message})" if record.message else ""
        raise InputError(f"{path} is not a finished run: its status is {record.status}{cause}")
    if not folder.model.exists():
        raise InputError(f"{path} has its record, but not its {folder.model.name}")
    here = {"runs_dir": str(folder.path.parent), "logger": {"_target_": "ebmlab.runs.CsvLogger"}}
    if not Path(record.config["data_dir"]).is_dir():  # it was trained on another machine
        here["data_dir"] = default_data_dir()
    if not is_here(record.provenance.device):
        here["device"] = "auto"
    config = checked_config(record.config | here)
    if warn and (files := code.changed(record.code, training_code(config))):
        what = files[0] if record.code else "ebmlab"
        message = f"{what} has changed since {path} was trained, so its model may act differently"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return folder, record, config


def read_model(folder: RunFolder, record: Record, config: Config) -> State:
    """Its model.pt. One of format 1 gets its names, scales and sizes from the data again."""
    model = checkpoints.load(folder.model)
    if is_ours(config) and "coding" not in model:
        dataset = training_data(config, record)
        sizes = target(config["experiment"], "experiment").sizes_of(dataset)  # type: ignore[attr-defined]
        settings = {"sizes": sizes, "parts": {"energy": config.get("energy")}}
        model |= {"coding": getattr(dataset, "preprocessing", {}), "hyper_parameters": settings}
    return model


def start_of(config: Config) -> State | None:
    """The model that `init_from` names."""
    if "init_from" not in config:
        return None
    try:
        folder, record, its_config = open_run(Path(config["init_from"]), warn=False)
        return read_model(folder, record, its_config)
    except InputError as error:
        raise InputError(f"init_from: {error}") from None


def input_files(config: Config) -> dict[str, str]:
    """The digests of the files that the settings name, and of the weights that the run starts from."""
    files = named_files(config)
    if start := config.get("init_from"):
        files["init_from"] = file_digest(RunFolder(Path(start)).model)[:12]
    return files


def preprocessing_digest(dataset: Dataset) -> str:
    """Numbers count in single precision, as the data's values do, so that machines agree."""
    preprocessing = dict(getattr(dataset, "preprocessing", {}))
    rounded = {
        key: digest(np.float32(preprocessing[key]))
        for key in ("fill", "shift", "scale")
        if key in preprocessing
    }
    return fingerprint(preprocessing=preprocessing | rounded)


def changes_in(stored: Config, overrides: Sequence[str]) -> dict[str, object]:
    """The overrides by their dotted keys. Any that would ask for another model is refused."""
    free = sorted(key for key in provenance_keys(stored) if key.startswith(("data.", "sampler.", "energy.")))
    free = ["data_dir", "device", *free]
    with search_path(None):
        parsed = parse(overrides)
    for override in parsed:
        key = override.key_or_group
        if not (key in free or re.fullmatch(r"evaluation\.([^.]+|metrics\..+)", key)):
            raise InputError(
                f"{key} cannot change, as the model is already trained: use ebmlab train for that. "
                f"These can: evaluation.*, {', '.join(free)}"
            )
        if override.is_sweep_override() or override.is_delete():
            raise InputError(f"{override.input_line}: give one value, and quote it if it has a comma")
    return {override.key_or_group: override.value() for override in parsed}


def changed(stored: Config, evaluation: Mapping[str, object], changes: Mapping[str, object]) -> Config:
    config = copy.deepcopy(stored)
    if "steps" in evaluation or "evaluation.steps" in changes:  # which the choices would overrule
        config["evaluation"].pop("step_choices", None)
    config["evaluation"] |= evaluation
    for key, value in changes.items():
        *groups, name = key.split(".")
        node = config
        for group in groups:
            if not isinstance(node := node.setdefault(group, {}), dict):
                raise InputError(f"unknown key {key}")
        node[name] = value
    return checked_config(config)


def chosen_length(config: Config, record: Record) -> dict[str, int]:
    """The chains' setting, if scoring chose it."""
    steps = config["evaluation"].get("step_choices") and record.metrics.get("chain_steps")
    return {"steps": int(steps)} if steps else {}


def training_data(config: Config, record: Record) -> Dataset:
    wanted, dataset = record.data, load_data(config)
    if dataset.digest == wanted["digest"]:
        return dataset
    # The run may have had a stand-in, for data that has arrived since.
    with suppress(InputError), no_downloads(), TemporaryDirectory() as empty:
        if (stand_in := load_data(config | {"data_dir": empty})).digest == wanted["digest"]:
            return stand_in
    found = "has changed" if dataset.name == wanted["name"] else f"is not at hand, and {dataset.name} is"
    raise InputError(
        f"the run was trained on {wanted['name']}, which {found}. "
        "Say where the original is, with data_dir= or data.path="
    )


@contextmanager
def explained(run: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # such as weights that no longer fit a user's edited class
        cause = " ".join(str(error).split())[:500]
        raise InputError(f"{run} cannot be used: {type(error).__name__}: {cause}") from error
