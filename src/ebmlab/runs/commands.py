"""Work out the `ebmlab train` command that gives stored configs. This module does not import torch."""

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString

from ebmlab.errors import InputError
from ebmlab.runs.config import compose, options, plain, search_path, shipped_targets
from ebmlab.store.archive import follows_seed
from ebmlab.store.records import Config, dotted

SEED = "${seed}"
# Configs are composed at a seed that nobody uses, to tell a default that follows the seed from a fixed one.
_PROBE_SEED = 987_654_321
_MAX_ROUNDS = 3
_LEFT_TO_THE_COMMAND = ("seed", "device", "runs_dir", "choices")
_PLAIN_TEXT = re.compile(r"(?!(?:null|true|false|inf|nan)$)[a-z_/][\w./-]*", re.IGNORECASE | re.ASCII)


def train_command(settings: Sequence[Sequence[Config]], runs_dir: Path) -> str:
    """Return a shell command that trains these settings, or two of them on separate lines.

    A record does not keep the command that made it. This starts from the experiment and the options that the
    config names, and adds an override for each value that then differs.

    Args:
        settings: For each setting, the stored config of each of its seeds. If the first of two settings only
            lacks the regulariser of the second, one command sweeps over both.
        runs_dir: Where the runs should go.

    Raises:
        InputError: If no overrides give these configs.
    """
    wanted = [_wanted_values(configs) for configs in settings]
    with nullcontext() if GlobalHydra.instance().is_initialized() else search_path(None):
        if len(wanted) == 2 and _only_lacks_the_regulariser(*wanted):
            key = "gradient_ratio" if "gradient_ratio" in wanted[1] else "beta"
            overrides = _overrides(settings[1][0], wanted[1])
            overrides = [line for line in overrides if line.partition("=")[0].lstrip("+") != key]
            return _command([*overrides, f"{key}=0,{_spelled(wanted[1][key])}"], settings[1], runs_dir)
        return "\n".join(
            _command(_overrides(configs[0], values), configs, runs_dir)
            for configs, values in zip(settings, wanted, strict=True)
        )


def _command(overrides: list[str], configs: Sequence[Config], runs_dir: Path) -> str:
    words = ["ebmlab", "train", "-m", *overrides, "seed=" + ",".join(str(c["seed"]) for c in configs)]
    if runs_dir.resolve() != Path("runs").resolve():
        words.append(f"runs_dir={_spelled(str(runs_dir))}")
    return shlex.join(words)


def _only_lacks_the_regulariser(baseline: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    differing = {key for key in baseline.keys() | other.keys() if baseline.get(key) != other.get(key)}
    is_unregularised = not (baseline.get("beta") or baseline.get("gradient_ratio"))
    is_regularised = bool(other.get("beta") or other.get("gradient_ratio"))
    groups = {key.partition(".")[0] for key in differing}
    return is_unregularised and is_regularised and groups <= {"beta", "gradient_ratio", "regulariser"}


def _settings(config: Config) -> dict[str, Any]:
    return dotted({key: value for key, value in config.items() if key not in _LEFT_TO_THE_COMMAND})


def _wanted_values(configs: Sequence[Config]) -> dict[str, Any]:
    """Return the dotted values that one setting's seeds share, with `${seed}` where they follow the seed."""
    values = _settings(configs[0])
    last = _settings(configs[-1])
    for key, value in values.items():
        if follows_seed(value, last.get(key), (configs[0]["seed"], configs[-1]["seed"])):
            ours, theirs = (re.split(r"(\d+)", str(text)) for text in (value, last[key]))
            values[key] = "".join(a if a == b else SEED for a, b in zip(ours, theirs, strict=True))
    if "gradient_ratio" in values:  # A pilot run chooses β, and a command may not give both.
        del values["beta"]
    if not Path(values.get("data_dir", "")).is_dir():  # It is that of another machine.
        del values["data_dir"]
    return values


def _overrides(config: Config, wanted: Mapping[str, Any]) -> list[str]:
    """Return overrides that compose to the `wanted` values. `config` names the options to start from."""
    name = (config.get("experiment") or {}).get("name")
    if name in options("experiment"):
        with suppress(InputError):
            return _completed(_options(name, config), wanted)
    # This experiment presets nothing, so any config can be spelled out on top of it.
    return _completed(_options("lightning", config), wanted)


def _options(experiment: str, config: Config) -> list[str]:
    """Select the experiment, the budget, and those of the config's options that are not its defaults."""
    overrides = [f"experiment={experiment}"]
    defaults = _composed(overrides)
    if config["budget"] != defaults["budget"] and config["budget"] in options("budget"):
        overrides.append(f"budget={config['budget']}")
    chosen = dict(config.get("choices", {}))
    data = config.get("data") or {}
    if "path" in data and str(data.get("_target_")).startswith("ebmlab."):
        chosen.setdefault("data", "file")
    logger = (config.get("logger") or {}).get("_target_")
    if logger != defaults["logger"]["_target_"]:
        for name, target in shipped_targets("logger").items():
            if target == logger:
                chosen["logger"] = name
    for group, option in chosen.items():
        if option != defaults["choices"].get(group) and option in options(group):
            overrides.append(f"{group}={option}")
    return overrides


def _completed(overrides: list[str], wanted: Mapping[str, Any]) -> list[str]:
    """Add overrides until the composed values are the wanted ones. One value can change another's default."""
    for _ in range(_MAX_ROUNDS):
        missing = _differences(_settings(_composed(overrides)), wanted)
        if not missing:
            return overrides
        overrides = [*overrides, *missing]
    raise InputError(f"no overrides give this config: {missing[0]} does not take effect")


def _composed(overrides: list[str]) -> Config:
    return plain(compose([*overrides, f"seed={_PROBE_SEED}"]), complete=False)


def _differences(composed: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """Return an override for each value that is not as wanted."""
    overrides = []
    for key, value in wanted.items():
        if key not in composed:
            overrides.append(f"++{key}={_spelled(value)}")
        elif isinstance(value, str) and SEED in value:
            if str(composed[key]) != value.replace(SEED, str(_PROBE_SEED)):
                overrides.append(f"{key}={_spelled(value)}")
        elif composed[key] != value:
            overrides.append(f"{key}={_spelled(value)}")
    # A stored config leaves out nulls. Any other argument that it lacks belongs to a class that was replaced.
    unwanted = [
        key for key, value in composed.items() if key not in wanted and "." in key and value is not None
    ]
    return overrides + [f"~{key}" for key in unwanted]


def _spelled(value: Any) -> str:
    """Write a value in Hydra's grammar for overrides."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return "[" + ",".join(map(_spelled, value)) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelled(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str) and value != SEED and not _PLAIN_TEXT.fullmatch(value):
        return QuotedString(value, Quote.double).with_quotes()
    return str(value)
