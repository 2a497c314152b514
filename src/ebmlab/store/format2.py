"""Upgrade the config of a record of format 2 or earlier, in memory, when it is read."""

from collections import defaultdict
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

Node = dict[str, Any]

_FILE_READERS = {
    f"ebmlab.data.{name}"
    for name in ("MultilabelFile", "PointsFile", "ImageFile", "LabelledImageFile", "EpisodesFile")
}


def upgraded_config(config: dict[str, Any], stored_format: int = 2) -> dict[str, Any]:
    """Return a stored config with the keys that today's code needs to treat the run as it was."""
    return _with_choices(_split_by_position(config) if stored_format <= 2 else config)


def _split_by_position(config: dict[str, Any]) -> dict[str, Any]:
    """Name the rule by which these formats split a user's file, as it is no longer the default."""
    data, experiment = config.get("data") or {}, config.get("experiment") or {}
    if data.get("_target_") in _FILE_READERS:
        config = config | {"data": {**data, "split_by": data.get("split_by", "position")}}
    if experiment.get("_target_") == "ebmlab.experiments.Continual" and "data=file" in experiment.get(
        "pretraining", ()
    ):
        overrides = [*experiment["pretraining"], "data.split_by=position"]
        config = config | {"experiment": experiment | {"pretraining": overrides}}
    return config


def _with_choices(config: dict[str, Any]) -> dict[str, Any]:
    """Add `choices`, the option that each group's node came from, if the config does not have it."""
    if "choices" in config:
        return config
    choices = {}
    for group, node in config.items():
        if isinstance(node, dict) and (option := _likeliest_option(group, node)):
            choices[group] = option
    return config | {"choices": choices}


def _likeliest_option(group: str, node: Node) -> str | None:
    """Return the shipped option of the node's class that agrees with most of its values, unless two tie."""
    options = _shipped_options(group).get(str(node.get("_target_")), {})
    shared = [key for key in node if all(key in option for option in options.values())]
    agreeing = {name: sum(node[key] == option[key] for key in shared) for name, option in options.items()}
    best = [name for name, count in agreeing.items() if count == max(agreeing.values())]
    return best[0] if len(best) == 1 else None


@cache
def _shipped_options(group: str) -> dict[str, dict[str, Node]]:
    """Read the group's options by their class. Values that need OmegaConf, such as 1e-3, match nothing."""
    options: dict[str, dict[str, Node]] = defaultdict(dict)
    for path in Path(str(files("ebmlab.configs")), group).glob("*.yaml"):
        node = yaml.safe_load(path.read_bytes()) or {}
        if "_target_" in node:
            options[node["_target_"]][path.stem] = node
    return options
