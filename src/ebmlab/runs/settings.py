"""Check the keys and the types of a run's config, and refuse the settings that could not work."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt, ValidationError

from ebmlab import training
from ebmlab.errors import InputError
from ebmlab.runs.groups import FIXED_TRAINER_SETTINGS, GROUPS
from ebmlab.runs.runner import DISPLAY_SETTINGS
from ebmlab.runs.runners import runner_for
from ebmlab.store.records import Config, explain
from ebmlab.training import packages
from ebmlab.training.parts import Node, checked, is_subclass, target

CALIBRATION_KEYS = ("gradient_ratio", "pilot")  # A checked config has these only if they are set.
_NODES = ("experiment", "evaluation", "logger", "trainer", "callbacks", "backbone", *GROUPS)
# Lightning's own callbacks that only observe training.
_WATCHING_CALLBACKS = (
    "DeviceStatsMonitor",
    "LearningRateMonitor",
    "ModelCheckpoint",
    "ModelSummary",
    "RichModelSummary",
    "RichProgressBar",
    "TQDMProgressBar",
)
_ONE_DEVICE = "a run is one process on one device, which device= chooses"
_TRAINER_REFUSALS = {
    **dict.fromkeys(FIXED_TRAINER_SETTINGS, "ebmlab sets it"),
    **dict.fromkeys(("accelerator", "devices", "strategy", "num_nodes"), _ONE_DEVICE),
    **dict.fromkeys(("fast_dev_run", "barebones"), "it leaves no checkpoint or curves: try budget=smoke"),
    "logger": "choose one with logger=",
    "callbacks": "add one with +callbacks.NAME._target_=",
    "max_time": "the result would depend on the clock",
}


class _Values(BaseModel):
    """Validate the top-level keys that are not nodes."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    budget: str
    beta: StrictFloat
    gradient_ratio: StrictFloat | None = None  # the ratio that `beta` was chosen to give
    pilot: Literal[True] | None = None  # marks a run that only measures the ratio
    seed: Annotated[StrictInt, Field(ge=0)]
    tag: str
    reuse: Literal["same_code", "any_code"] = "same_code"
    init_from: str | None = None
    device: str
    data_dir: str
    runs_dir: str
    choices: dict[str, str] = {}  # the option that each group's node came from


def checked_config(config: Config) -> Config:
    """Check the config, and return it with typed values, absolute folders and the default optimiser."""
    values = _checked_values(config)
    if config.get("data") == {"_target_": None}:  # A user's module may have loaders of its own.
        config = {key: value for key, value in config.items() if key != "data"}
    runner = runner_for(config)
    groups = {group: config[group] for group in GROUPS if config.get(group)}
    for group in groups.keys() & {"optimizer", "scheduler"}:
        groups[group] = _without_nulls(groups[group])
    groups["trainer"] = _trainer_node(config)
    callbacks = {name: node for name, node in (config.get("callbacks") or {}).items() if node}
    has_beta_callback = any(
        is_subclass(target(node, f"callbacks.{name}"), training.Beta) for name, node in callbacks.items()
    )
    values |= runner.checked_nodes(groups, has_beta_callback)
    values |= {key: checked(node, key) for key, node in groups.items()}
    values["logger"] = checked(config.get("logger") or {}, "logger")
    values["callbacks"] = {name: checked(node, f"callbacks.{name}") for name, node in callbacks.items()}
    return values


def provenance_keys(config: Config) -> set[str]:
    """Return the dotted keys that do not affect results. A class lists its own as `provenance`."""
    runner = runner_for(config)
    nodes = {key: config[key] for key in ("experiment", *GROUPS) if key in config}
    nodes |= {f"callbacks.{name}": node for name, node in config["callbacks"].items()}
    nodes |= runner.scoring_nodes()
    keys = {f"trainer.{name}" for name in DISPLAY_SETTINGS}
    for key, node in nodes.items():
        kind = target(node, key)
        if _is_watching_callback(kind) and runner.only_watches(node):
            keys |= {f"{key}.{name}" for name in node}
        else:
            keys |= {f"{key}.{name}" for name in getattr(kind, "provenance", ())}
    return keys


def _is_watching_callback(kind: object) -> bool:
    return any(
        kind is getattr(package.callbacks, name)
        for package in packages.imported()
        for name in _WATCHING_CALLBACKS
    )


def _checked_values(config: Config) -> Config:
    # The key `backbone` is only a short way to write `experiment.backbone`.
    if config.get("backbone") not in (None, (config.get("experiment") or {}).get("backbone")):
        raise InputError("backbone would be ignored: experiment=continual takes it, as experiment.backbone")
    try:
        values = _Values(**{key: value for key, value in config.items() if key not in _NODES}).model_dump()
    except ValidationError as error:
        raise InputError(explain(error)) from None
    values["beta"] += 0.0  # This turns -0.0 into 0.0, which is the same run.
    if values["gradient_ratio"] is not None:
        values["gradient_ratio"] += 0.0
    for key in CALIBRATION_KEYS:
        if values[key] is None:
            del values[key]
    for key in ("data_dir", "runs_dir"):
        values[key] = str(Path(values[key]).expanduser().absolute())
    start = values.pop("init_from")
    if start == "":  # An unset shell variable leaves it like this.
        raise InputError("init_from is empty: give a run's folder")
    if start:
        path = Path(start).expanduser().absolute()
        values["init_from"] = str(path.parent if path.name == "model.pt" else path)
    return values


def _trainer_node(config: Config) -> Node:
    node = {"_target_": "pytorch_lightning.Trainer"} | _without_nulls(config.get("trainer") or {})
    if node.get("precision") in (32, "32", "32-true"):
        del node["precision"]  # These are all spellings of the default.
    for key in node:
        if key in _TRAINER_REFUSALS:
            raise InputError(f"trainer.{key} cannot be set: {_TRAINER_REFUSALS[key]}")
    return node


def _without_nulls(node: Node) -> Node:
    """Drop the nulls, which in Lightning's and torch's nodes leave a setting to the experiment."""
    return {key: value for key, value in node.items() if value is not None}
