"""A run's id: a hash of its settings, its data, the files that its settings name, and its code."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from ebmlab.errors import InputError
from ebmlab.files.arrays import file_digest
from ebmlab.runs import code
from ebmlab.runs.fit import GROUPS, SHARED_SETTINGS, fit, is_ours
from ebmlab.runs.score import score, scoring_node
from ebmlab.runs.settings import provenance_keys
from ebmlab.store.records import Config, Metric
from ebmlab.training.parts import Node, is_node, nodes_in, parameters, target

# Their arguments name no inputs, or else data, which has a digest of its values.
_NAME_NO_FILES = ("ebmlab.", "pytorch_lightning.", "torch.")


def fingerprint(**facts: object) -> str:
    text = json.dumps(to_jsonable_python(facts, fallback=str), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def settings_id(config: Config, file_keys: Collection[str]) -> str:
    """Of all that training is told. Where a setting names a file, its folder does not count."""
    unused = provenance_keys(config)
    nodes = {
        key: _non_default_settings(node, key, unused, file_keys)
        for key, node in _training_nodes(config).items()
    }
    return fingerprint(**nodes, **{key: config[key] for key in ("budget", "beta", "seed", "tag")})


def scoring_id(config: Config) -> str:
    """Of all that scoring is told."""
    if not is_ours(config):
        return str(config["evaluation"].get("split", ""))
    return fingerprint(
        settings=_non_default_settings(scoring_node(config), "evaluation", provenance_keys(config), ())
    )


def training_code(config: Config) -> code.Digests:
    return code.digests([fit.__module__, *_modules(list(_training_nodes(config).values()))])


def scoring_code(config: Config, training: code.Digests) -> code.Digests:
    """What scoring runs beyond the training code."""
    nodes = [*_training_nodes(config).values(), *([scoring_node(config)] if is_ours(config) else [])]
    everything = code.digests([score.__module__, *_modules(nodes)], scoring=True)
    own = {
        f"evaluation.metrics.{name}": node for name, node in config["evaluation"].get("metrics", {}).items()
    }
    for key, node in own.items():
        module = getattr(target(node, key), "__module__", None) or ""
        if not module.startswith("ebmlab.") and (file := f"{module.replace('.', '/')}.py") in training:
            raise InputError(
                f"{key}: training uses {file} too, so each edit of the metric would train the run again. "
                "Move the function to a file of its own."
            )
    described = {f"{key}.{name}" for key in own for name in Metric.model_fields}
    return dict(sorted(everything.items() - training.items())) | _files(config, own, described)


def named_files(config: Config) -> dict[str, str]:
    """A digest of each file or folder that a training setting names, under that setting's dotted key."""
    skipped = provenance_keys(config) | {f"experiment.{name}" for name in SHARED_SETTINGS}
    digests = _files(config, _training_nodes(config), skipped)
    if is_ours(config):
        named = target(config["experiment"], "experiment").input_digests(config["experiment"])  # type: ignore[attr-defined]
        digests |= {f"experiment.{name}": digest for name, digest in named.items()}
    return digests


def _files(config: Config, nodes: dict[str, Node], skipped: Collection[str]) -> dict[str, str]:
    runs_dir, digests = Path(config["runs_dir"]).resolve(), {}
    for key, text in (found for item in nodes.items() for found in _texts(*item)):
        path = Path(os.path.expanduser(text))  # noqa: PTH111  Path's raises for an unknown user
        is_word = not re.search(r"\w", text) and not re.search(r"dir|path|root|folder", key)  # such as "/"
        if key in skipped or not text or is_word or not os.path.exists(path):  # noqa: PTH110  too long a name
            continue
        if runs_dir.is_relative_to(path.resolve()):
            raise InputError(
                f"{key}={text} holds runs_dir. A run depends on every file that its settings name, "
                "so give a folder that holds only its inputs."
            )
        digests[key] = _path_digest(path)
    return digests


def _training_nodes(config: Config) -> dict[str, Node]:
    nodes = {key: config[key] for key in ("experiment", "trainer", *GROUPS) if key in config}
    nodes |= {f"callbacks.{name}": node for name, node in config["callbacks"].items()}
    unused = provenance_keys(config)
    return {key: node for key, node in nodes.items() if f"{key}._target_" not in unused}


def _non_default_settings(value: Any, key: str, unused: Collection[str], file_keys: Collection[str]) -> Any:
    """An argument at its constructor's default is left out, so that a setting added later changes nothing."""
    if key in file_keys:
        return Path(value).name
    if isinstance(value, list):
        return [_non_default_settings(item, f"{key}.{i}", unused, file_keys) for i, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    # What an optimiser or a scheduler is not given comes from the experiment, and not from its defaults.
    known = parameters(target(value, key)) if is_node(value) and key not in ("optimizer", "scheduler") else {}
    defaults = {"placebo": False} | {n: to_jsonable_python(p.default, fallback=str) for n, p in known.items()}
    return {
        name: _non_default_settings(item, f"{key}.{name}", unused, file_keys)
        for name, item in value.items()
        if f"{key}.{name}" not in unused and (name not in defaults or item != defaults[name])
    }


def _modules(nodes: list[Node]) -> Iterator[str]:
    for node in nodes_in(nodes):
        path = node["_target_"]
        yield getattr(target(node, path), "__module__", None) or path
        if not path.startswith("ebmlab."):  # where it is imported from may have changed it
            yield from (path.rsplit(".", depth)[0] for depth in range(1, path.count(".") + 1))


def _texts(key: str, value: object, counts: bool = True) -> Iterator[tuple[str, str]]:
    if is_node(value):
        counts = not value["_target_"].startswith(_NAME_NO_FILES)
        defaults = {name: p.default for name, p in parameters(target(value, key)).items() if counts}
        files = {n: str(d) for n, d in defaults.items() if isinstance(d, str | Path) and os.path.isfile(d)}  # noqa: PTH113
        value = files | {name: item for name, item in value.items() if name != "_target_"}
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(f"{key}.{name}", item, counts)
    elif isinstance(value, str) and counts:
        yield key, value


def _path_digest(path: Path) -> str:
    files, seen = [path] * path.is_file(), set()
    for parent, folders, names in os.walk(path, followlinks=True):
        looped = (real := os.path.realpath(parent)) in seen
        seen.add(real)
        folders[:] = [] if looped else sorted(f for f in folders if not f.startswith((".", "__pycache__")))
        files += [] if looped else [Path(parent, name) for name in names if not name.startswith(".")]
    contents = {file.relative_to(path).as_posix(): file_digest(file) for file in files if file.is_file()}
    return fingerprint(contents=contents)
