"""From command-line overrides to one run's config, as plain values."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, ValueType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, OverrideParseException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from ebmlab.errors import InputError
from ebmlab.store.records import Config

CONFIG_MODULE = "ebmlab.configs"
MAX_TRIALS = 10_000

# Hydra and YAML go by a value's looks, so that the tag 123e4567 would be infinity. These keys hold text.
_TEXT = re.compile(
    r"tag|runs_dir|data_dir|data\.(path|name)|experiment\.name|evaluation\.extractor|logger\.project"
    r"|study\.(title|notes\.\d+|published\.source|(rows|columns|figures)\.\d+\.(name|(x_)?label|metric|title))"
    r"|hydra\.(sweep\.dir|launcher\.name)"
)
_TEXT_OR_NULL = re.compile(
    r"data\.(test_path|environment|decimal)|evaluation\.(weights|weights_url)|.+\.feature_layer"
    r"|(experiment\.)?backbone"
    r"|logger\.(entity|name|prefix|save_dir)|hydra\.launcher\.(partition|account|qos|comment|constraint)"
    r"|hydra\.sweeper\.metric"
)
_COLUMN_NAMES = re.compile(r"data\.(labels|columns|nominal|ignore)")  # lists of text, in our own readers
_REPLACED_BY = {
    "experiment.learning_rate": ["optimizer.lr"],
    "experiment.adam_betas": ["optimizer.betas", "optimizer.momentum"],
    "experiment.cooldown": ["scheduler"],
    "experiment.decay": ["scheduler"],
    "experiment.clip_norm": ["trainer.gradient_clip_val"],
    **{f"energy.{name}": ["backbone"] for name in ("filters", "patch_size", "grid", "threshold")},
}
# An escaped character, a quoted item, or any other character.
_TOKEN = re.compile(r"""\\.|(?<![^,\[({: ])(['"])(?:\\.|(?!\1)[^\\])*\1|.""", re.DOTALL)


@dataclass
class TrialSampler:
    seed: int = 0
    n_startup_trials: int = 10  # drawn at random, before Optuna's TPE has scores to go by


@dataclass
class OptunaSweeper:
    """The `hydra.sweeper.*` of `hydra/sweeper=optuna`, under the names that Hydra's own plugin has."""

    defaults: list[Any] = field(default_factory=lambda: ["_self_", {"sampler": "tpe"}])
    _target_: str = "ebmlab.studies.tuning.tune"
    metric: str | None = None  # by default the experiment's first
    direction: str | None = None  # minimize or maximize, for a metric that has none
    n_trials: int = 20
    n_jobs: int | None = None  # trials at a time; by default as many as the launcher has room for
    sampler: TrialSampler = field(default_factory=TrialSampler)
    params: dict[str, Any] = field(default_factory=dict)  # sweeps, for a YAML file
    storage: Any = None  # these two are known only to be refused with a reason
    study_name: Any = None


def _by_budget(usual: Any, exceptions: dict[str, Any], *, _root_: DictConfig) -> Any:
    return exceptions.get(_root_.budget, usual)


def _by_backbone(without: Any, with_one: Any, *, _root_: DictConfig) -> Any:
    return with_one if OmegaConf.select(_root_, "experiment.backbone") else without


def _by_folder(for_a_file: Any, for_a_folder: Any, *, _root_: DictConfig) -> Any:
    path = str(OmegaConf.select(_root_, "data.path"))
    return for_a_folder if os.path.isdir(os.path.expanduser(path)) else for_a_file  # noqa: PTH111, PTH112


def default_data_dir() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or (
        "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    )
    return os.environ.get("EBMLAB_DATA") or f"{cache}/ebmlab"


OmegaConf.register_new_resolver("by_budget", _by_budget, replace=True)
OmegaConf.register_new_resolver("by_backbone", _by_backbone, replace=True)
OmegaConf.register_new_resolver("by_folder", _by_folder, replace=True)
OmegaConf.register_new_resolver("default_data_dir", default_data_dir, replace=True)
logging.getLogger("hydra.utils").setLevel(logging.CRITICAL)  # it logs the errors that it also raises


@contextmanager
def explained() -> Iterator[None]:
    """Turn Hydra's and OmegaConf's errors into one line."""
    try:
        yield
    except InputError:
        raise
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        message = str(error).partition("Config search path")[0].partition("See https://")[0]
        if isinstance(error, OverrideParseException):
            advice = f"If its value is text, {how_to_quote(error.override)}"
            message = f"cannot read {error.override}. {advice if '=' in error.override else 'Give key=value'}"
        elif message.startswith("Config group override"):
            message = "put quotes around an option whose name looks like a number; to have none, use ~group"
        elif "To append to your config" in message:  # advice that only hides a typo
            message = f"unknown key: {message.partition('To append')[0]}"
        elif key := getattr(error, "full_key", None):
            message = f"{key}: {message.partition('full_key')[0]}"
        message = " ".join(message.split()) or " ".join(str(error.__cause__).split())
        raise InputError(message) from None


class _UsersFolder(SearchPathPlugin):
    """Unlike `hydra.searchpath`, this is also searched for a primary config, such as a study."""

    path: Path | None = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.path:
            search_path.append("command-line", f"file://{self.path}")


@contextmanager
def search_path(config_dir: str | None) -> Iterator[None]:
    """Let `compose` find our configs, and after them a user's."""
    if config_dir and not Path(config_dir).is_dir():
        raise InputError(f"--config-dir {config_dir} is not a folder")
    for folder in ("preset", "protocol", "data/files") if config_dir else ():
        if any(Path(str(config_dir), folder).glob("*.yaml")):
            raise InputError(
                f"{config_dir}/{folder} would be ignored: write a budget's values with by_budget, "
                "and a data set's in pairing/<module>_<data>.yaml"
            )
    Plugins.instance().register(_UsersFolder)
    # After the plugins have been imported, as Hydra's own for Optuna would take this name.
    store = partial(ConfigStore.instance().store, provider="ebmlab")
    store("optuna", OptunaSweeper, "hydra/sweeper")
    store("tpe", TrialSampler, "hydra/sweeper/sampler")
    store("random", TrialSampler(n_startup_trials=MAX_TRIALS), "hydra/sweeper/sampler")
    _UsersFolder.path = Path(config_dir).resolve() if config_dir else None
    try:
        with hydra.initialize_config_module(CONFIG_MODULE, version_base="1.3"):
            yield
    finally:
        _UsersFolder.path = None


def options(group: str) -> list[str]:
    return GlobalHydra.instance().config_loader().get_group_options(group)


def parse(overrides: Sequence[str]) -> list[Override]:
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    with explained():
        return parser.parse_overrides(as_typed(overrides))


def compose(overrides: Sequence[str], name: str = "config", with_hydra: bool = False) -> DictConfig:
    with explained():
        config = hydra.compose(name, words := as_typed(overrides), with_hydra)
        if (with_columns := as_typed(overrides, config)) != words:
            config = hydra.compose(name, with_columns, with_hydra)
    require_text(config)
    _require_effect(config, {line.partition("=")[0].lstrip("+") for line in overrides})
    return config


def _require_effect(config: DictConfig, given: set[str]) -> None:
    """Refuse an override of the experiment's that the optimiser, scheduler or trainer takes the place of."""
    if not str(OmegaConf.select(config, "experiment._target_")).startswith("ebmlab."):
        return
    for key, others in _REPLACED_BY.items():
        for other in others if key in given else ():
            if OmegaConf.select(config, other) is not None:
                raise InputError(f"{key} would be ignored, as {other} takes its place")


def plain(config: DictConfig, complete: bool = True) -> Config:
    with explained():
        values = OmegaConf.to_container(config, resolve=True, throw_on_missing=complete)
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items()}


def shipped_targets(group: str) -> dict[str, str]:
    """Each of our options in a group, with the class that it names."""
    paths = sorted(Path(str(files(CONFIG_MODULE))).glob(f"{group}/*.yaml"))
    nodes = {path.stem: OmegaConf.load(path) for path in paths}
    return {name: target for name, node in nodes.items() if (target := OmegaConf.select(node, "_target_"))}


def as_typed(overrides: Sequence[str], config: DictConfig | None = None) -> list[str]:
    """The overrides, with quotes around any text that Hydra would change or could not read.

    The `config` that they give tells whether lists of columns are for one of our readers.
    """
    our_reader = config is not None and _has_our_reader(config)
    return [_line_as_typed(line, our_reader) for line in overrides]


def how_to_quote(override: str) -> str:
    key, _, value = override.partition("=")
    line = f"{key}={_quoted(value)}"
    for_shell = shlex.quote(line) if re.search(r'["$`!\\]', line) else f'"{line}"'
    return f"quote it, as in {for_shell}"


def require_text(config: DictConfig) -> None:
    """Refuse a number or a truth value in place of text: how it was written is lost."""
    our_reader = _has_our_reader(config)
    for key, value in _leaves(OmegaConf.to_container(config)):
        is_column = our_reader and _COLUMN_NAMES.fullmatch(key.rpartition(".")[0])
        if isinstance(value, int | float) and (is_column or _is_text(key)):
            raise InputError(f"{key} is text, but was read as {value}: put it in quotes")


def _is_text(key: str) -> bool:
    return bool(_TEXT.fullmatch(key) or _TEXT_OR_NULL.fullmatch(key))


def _has_our_reader(config: DictConfig) -> bool:
    return str(OmegaConf.select(config, "data._target_")).startswith("ebmlab.")


def _leaves(node: object, key: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(child, f"{key}.{name}" if key else str(name))
    else:
        yield key, node


@cache
def _line_as_typed(line: str, our_reader: bool) -> str:
    head, equals, value = line.partition("=")
    key = head.lstrip("+~")
    if not value.strip():
        return line
    is_names = our_reader and bool(_COLUMN_NAMES.fullmatch(key))
    return head + equals + _as_typed(value, _is_text(key), not _TEXT.fullmatch(key), is_names)


def _as_typed(value: str, is_text: bool, may_be_null: bool, holds_text: bool = False) -> str:
    """`value` is one item, a list, or a sweep over those."""
    value = re.sub(r"(?<![\\ ]) +$", "", value.lstrip())
    if len(items := _split(value)) > 1 and all(map(str.strip, items)):
        return ",".join(_as_typed(item, is_text, may_be_null, holds_text) for item in items)
    if sweep := re.fullmatch(r"(choice|shuffle)\((.+)\)", value):
        return f"{sweep[1]}({_as_typed(sweep[2], is_text, may_be_null, holds_text)})"
    if not is_text and re.fullmatch(r"\[.*\S.*\]", value):
        return f"[{_as_typed(value[1:-1], holds_text, not holds_text)}]"
    try:
        read = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        # A broken sweep, list, mapping or quotation is an error, not a name.
        stands = not is_text and (len(items) > 1 or value.startswith(("[", "{", "'", '"')))
    else:
        is_null, is_range = read.value() is None, read.value_type == ValueType.RANGE_SWEEP
        stands = not is_text or isinstance(read.value(), str) or is_range or (is_null and may_be_null)
    return value if stands else _quoted(re.sub(r"\\([\\()\[\]{}:=, \t])", r"\1", value))


def _split(value: str) -> list[str]:
    """At the commas outside any brackets and quotes."""
    items, depth = [""], 0
    for token in (match[0] for match in _TOKEN.finditer(value)):
        depth = max(0, depth + (token in ("(", "[", "{")) - (token in (")", "]", "}")))
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    return items


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
