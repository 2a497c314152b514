"""A run's id is a hash of its settings, its data, the files that its settings name, and its code."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from ebmlab.errors import InputError
from ebmlab.files.arrays import digest, file_digest
from ebmlab.files.stamps import files_below
from ebmlab.runs import code
from ebmlab.runs.groups import GROUPS, SHARED_SETTINGS, Dataset
from ebmlab.runs.runners import runner_for
from ebmlab.runs.settings import provenance_keys
from ebmlab.store.records import Config, Metric
from ebmlab.training.parts import Node, is_node, nodes_in, parameters, target

# The arguments of these packages' classes name no inputs, or else data, whose values are hashed anyway.
_PACKAGES_WITHOUT_FILES = ("ebmlab.", "pytorch_lightning.", "lightning.", "torch.")


def fingerprint(**facts: object) -> str:
    """Hash any plain values into twelve characters."""
    text = json.dumps(to_jsonable_python(facts, fallback=str), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def settings_id(config: Config, file_keys: Collection[str]) -> str:
    """Hash the settings that affect training. For the `file_keys`, only the file's name counts."""
    unused = provenance_keys(config)
    nodes = {
        key: _non_default_settings(node, key, unused, file_keys)
        for key, node in _training_nodes(config).items()
    }
    return fingerprint(**nodes, **{key: config[key] for key in ("budget", "beta", "seed", "tag")})


def scoring_id(config: Config) -> str:
    """Hash the settings that affect scoring."""
    unused = provenance_keys(config)
    nodes = runner_for(config).scoring_nodes()
    settings = {key: _non_default_settings(node, key, unused, ()) for key, node in nodes.items()}
    return fingerprint(settings=settings or config["evaluation"])


def preprocessing_digest(dataset: Dataset) -> str:
    """Hash the data's names and scales. Numbers count in single precision, so that machines agree."""
    values = dict(getattr(dataset, "preprocessing", {}))
    rounded = {key: digest(np.float32(values[key])) for key in ("fill", "shift", "scale") if key in values}
    return fingerprint(coding=values | rounded)


def training_code(config: Config) -> code.Digests:
    """Hash each source file that training imports, and give the version of each library."""
    modules = _modules(list(_training_nodes(config).values()))
    return code.digests([runner_for(config).training_module, *modules])


def scoring_code(config: Config, training: code.Digests) -> code.Digests:
    """Hash the code and the files that scoring uses beyond the `training` code."""
    runner = runner_for(config)
    nodes = [*_training_nodes(config).values(), *runner.scoring_nodes().values()]
    everything = code.digests([runner.scoring_module, *_modules(nodes)], scoring=True)
    functions = config["evaluation"].get("metrics", {})
    user_metrics = {f"evaluation.metrics.{name}": node for name, node in functions.items()}
    for key, node in user_metrics.items():
        module = getattr(target(node, key), "__module__", None) or ""
        file = f"{module.replace('.', '/')}.py"
        if not module.startswith("ebmlab.") and file in training:
            raise InputError(
                f"{key}: training uses {file} too, so each edit of the metric would train the run again. "
                "Move the function to a file of its own."
            )
    descriptions = {f"{key}.{name}" for key in user_metrics for name in Metric.model_fields}
    files = _file_digests(config, user_metrics, descriptions)
    return dict(sorted(everything.items() - training.items())) | files


def named_files(config: Config) -> dict[str, str]:
    """Hash each file or folder that a training setting names, under that setting's dotted key."""
    skipped = provenance_keys(config) | {f"experiment.{name}" for name in SHARED_SETTINGS}
    return _file_digests(config, _training_nodes(config), skipped) | runner_for(config).input_digests()


def _file_digests(config: Config, nodes: dict[str, Node], skipped: Collection[str]) -> dict[str, str]:
    runs_dir = Path(config["runs_dir"]).resolve()
    digests = {}
    for node_key, node in nodes.items():
        for key, text in _possible_paths(node_key, node):
            if key in skipped or not (path := _existing_path(key, text)):
                continue
            if runs_dir.is_relative_to(path.resolve()):
                if re.fullmatch(r"\./?", text):
                    continue  # Many DataModules default to "./". The files that they open are recorded.
                raise InputError(
                    f"{key}={text} holds runs_dir. A run depends on every file that its settings name, "
                    "so give a folder that holds only its inputs."
                )
            digests[key] = _path_digest(path)
    return digests


def _existing_path(key: str, text: str) -> Path | None:
    # A value such as "/" is a separator and not the root folder, unless its key says otherwise.
    is_punctuation = not re.search(r"\w", text) and not re.search(r"dir|path|root|folder", key)
    # Unlike Path's methods, these do not raise for an unknown user or for a name that is too long.
    path = os.path.expanduser(text)  # noqa: PTH111
    if not text or is_punctuation or not os.path.exists(path):  # noqa: PTH110
        return None
    return Path(path)


def _training_nodes(config: Config) -> dict[str, Node]:
    nodes = {key: config[key] for key in ("experiment", "trainer", *GROUPS) if key in config}
    nodes |= {f"callbacks.{name}": node for name, node in config["callbacks"].items()}
    unused = provenance_keys(config)
    return {key: node for key, node in nodes.items() if f"{key}._target_" not in unused}


def _non_default_settings(value: Any, key: str, unused: Collection[str], file_keys: Collection[str]) -> Any:
    """Drop each argument that is at its default, so that a setting which is added later changes no id."""
    if key in file_keys:
        return Path(value).name
    if isinstance(value, list):
        return [_non_default_settings(item, f"{key}.{i}", unused, file_keys) for i, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    defaults: dict[str, object] = {"placebo": False}
    # What an optimiser or a scheduler is not given comes from the experiment, and not from its defaults.
    if is_node(value) and key not in ("optimizer", "scheduler"):
        for name, parameter in parameters(target(value, key)).items():
            defaults[name] = to_jsonable_python(parameter.default, fallback=str)
    return {
        name: _non_default_settings(item, f"{key}.{name}", unused, file_keys)
        for name, item in value.items()
        if f"{key}.{name}" not in unused and (name not in defaults or item != defaults[name])
    }


def _modules(nodes: list[Node]) -> Iterator[str]:
    """Yield the modules that define the nodes' targets."""
    for node in nodes_in(nodes):
        path = node["_target_"]
        yield getattr(target(node, path), "__module__", None) or path
        if not path.startswith("ebmlab."):
            # The module that a user's class is imported from may have changed it.
            yield from (path.rsplit(".", depth)[0] for depth in range(1, path.count(".") + 1))


def _possible_paths(key: str, value: object, may_name_files: bool = True) -> Iterator[tuple[str, str]]:
    """Yield each string below `value` with its dotted key, including the defaults that name a file."""
    if is_node(value):
        may_name_files = not value["_target_"].startswith(_PACKAGES_WITHOUT_FILES)
        default_files = {
            name: str(parameter.default)
            for name, parameter in parameters(target(value, key)).items()
            if isinstance(parameter.default, str | Path) and os.path.isfile(parameter.default)  # noqa: PTH113
        }
        value = default_files | {name: item for name, item in value.items() if name != "_target_"}
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _possible_paths(f"{key}.{name}", item, may_name_files)
    elif isinstance(value, str) and may_name_files:
        yield key, value


def _path_digest(path: Path) -> str:
    """Hash a file, or all the files below a folder except the hidden ones."""
    files = [path, *files_below(path)]
    contents = {file.relative_to(path).as_posix(): file_digest(file) for file in files if file.is_file()}
    return fingerprint(contents=contents)
