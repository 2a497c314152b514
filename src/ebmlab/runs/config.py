"""Compose one run's config from command-line overrides, with Hydra."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, OverrideParseException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from ebmlab.errors import InputError
from ebmlab.runs.quoting import as_typed, how_to_quote, require_text
from ebmlab.store.records import Config

CONFIG_MODULE = "ebmlab.configs"
MAX_TRIALS = 10_000
BETA_KEYS = ("beta", "gradient_ratio")  # These are two ways to say how strong the regulariser is.

_NAMED_GROUPS = ("data", "energy", "loss", "sampler", "regulariser", "optimizer", "scheduler", "trainer")
# Each of these settings has no effect once one of the others is set.
_REPLACED_BY = {
    "experiment.learning_rate": ["optimizer.lr"],
    "experiment.adam_betas": ["optimizer.betas", "optimizer.momentum"],
    "experiment.cooldown": ["scheduler"],
    "experiment.decay": ["scheduler"],
    "experiment.clip_norm": ["trainer.gradient_clip_val"],
    **{f"energy.{name}": ["backbone"] for name in ("filters", "patch_size", "grid", "threshold")},
}


@dataclass
class TrialSampler:
    seed: int = 0
    n_startup_trials: int = 10  # drawn at random, before Optuna's TPE has scores to go by


@dataclass
class OptunaSweeper:
    """Hold the `hydra.sweeper.*` of `hydra/sweeper=optuna`, under the names in Hydra's own plugin."""

    defaults: list[Any] = field(default_factory=lambda: ["_self_", {"sampler": "tpe"}])
    _target_: str = "ebmlab.studies.tuning.tune"
    metric: str | None = None  # by default the experiment's first
    direction: str | None = None  # minimize or maximize, for a metric that has none
    n_trials: int = 20
    n_jobs: int | None = None  # trials at a time; by default as many as the launcher has room for
    sampler: TrialSampler = field(default_factory=TrialSampler)
    params: dict[str, Any] = field(default_factory=dict)  # sweeps, for a YAML file
    storage: Any = None  # This and the next exist only to be refused with a reason.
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
logging.getLogger("hydra.utils").setLevel(logging.CRITICAL)  # It logs the errors that it also raises.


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
        elif "To append to your config" in message:  # Hydra's advice would only hide a typo.
            message = f"unknown key: {message.partition('To append')[0]}"
        elif key := getattr(error, "full_key", None):
            message = f"{key}: {message.partition('full_key')[0]}"
        message = " ".join(message.split()) or " ".join(str(error.__cause__).split())
        raise InputError(message) from None


class _UsersFolder(SearchPathPlugin):
    """Add the user's config folder. Unlike `hydra.searchpath`, it can also hold a study's file."""

    path: Path | None = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.path:
            search_path.append("command-line", f"file://{self.path}")


@contextmanager
def search_path(config_dir: str | None) -> Iterator[None]:
    """Let `compose` find our configs, and after them a user's."""
    if config_dir and not Path(config_dir).is_dir():
        raise InputError(f"--config-dir {config_dir} is not a folder")
    Plugins.instance().register(_UsersFolder)
    # This must follow the import of the plugins, as Hydra's own for Optuna would take this name.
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


def key_of(override: str) -> str:
    """Return the key or the group that an override names."""
    return override.partition("=")[0].lstrip("+~").strip()


def compose(overrides: Sequence[str], name: str = "config", with_hydra: bool = False) -> DictConfig:
    """Compose a config from the overrides. A run's config also gets its `choices`."""
    with explained():
        quoted = as_typed(overrides)
        config = hydra.compose(name, quoted, return_hydra_config=True)
        # Only the config shows whether a list holds the names of columns, which need quotes too.
        if (with_columns := as_typed(overrides, config)) != quoted:
            config = hydra.compose(name, with_columns, return_hydra_config=True)
        selected = dict(config.hydra.runtime.choices)
        with open_dict(config):
            if name == "config":
                config.choices = _choices(config, selected)
                _keep_beta_or_ratio(config, with_columns)
            if not with_hydra:
                del config["hydra"]
    require_text(config)
    if selected.get("module"):
        _require_effect(config, {line.partition("=")[0].lstrip("+") for line in overrides})
    return config


def _keep_beta_or_ratio(config: DictConfig, overrides: list[str]) -> None:
    """Reset whichever of `beta` and `gradient_ratio` was set earlier. Overrides come after all files."""
    if config.get("gradient_ratio") is None:
        return
    source = "the overrides give"
    given = {key_of(line) for line in overrides}.intersection(BETA_KEYS)
    if not given:
        source, given = _last_file_with_beta(overrides)
    if len(given) > 1:
        raise InputError(f"{source} both beta and gradient_ratio, which chooses beta: keep one of them")
    if given == {"beta"}:
        config.gradient_ratio = None
    else:
        config.beta = 0.0


def _last_file_with_beta(overrides: list[str]) -> tuple[str, set[str]]:
    """Find the last config file that sets `beta` or `gradient_ratio`. Return its name and those keys."""
    loader = GlobalHydra.instance().config_loader()
    for default in reversed(loader.compute_defaults_list("config", overrides, RunMode.RUN).defaults):
        if not default.package:  # Only a file in the global package has top-level keys.
            content = loader.repository.load_config(default.config_path).config  # type: ignore[attr-defined]
            values = dict(content.items_ex(resolve=False))
            if given := {key for key in BETA_KEYS if values.get(key) is not None}:
                return f"{default.config_path} gives", given
    return "", set()


def _choices(config: DictConfig, selected: Mapping[Any, Any]) -> dict[str, str]:
    """Return the selected option of each group, unless its `_target_` has been replaced."""
    repository = GlobalHydra.instance().config_loader().repository  # type: ignore[attr-defined]
    choices = {}
    for group in _NAMED_GROUPS:
        option = selected.get(group) and repository.load_config(f"{group}/{selected[group]}")
        target = option and OmegaConf.select(option.config, "_target_")
        if target and target == OmegaConf.select(config, f"{group}._target_"):
            choices[group] = selected[group]
    return choices


def _require_effect(config: DictConfig, given: set[str]) -> None:
    """Refuse an override of a key from configs/module/ when another setting takes its place."""
    for key in given.intersection(_REPLACED_BY):
        for other in _REPLACED_BY[key]:
            if OmegaConf.select(config, other) is not None:
                raise InputError(f"{key} would be ignored, as {other} takes its place")


def plain(config: DictConfig, complete: bool = True) -> Config:
    """Resolve a config into plain values. If it must be `complete`, a missing value is an error."""
    with explained():
        values = OmegaConf.to_container(config, resolve=True, throw_on_missing=complete)
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items()}


def shipped_targets(group: str) -> dict[str, str]:
    """Return each of our options in a group, with the class that it names."""
    paths = sorted(Path(str(files(CONFIG_MODULE))).glob(f"{group}/*.yaml"))
    nodes = {path.stem: OmegaConf.load(path) for path in paths}
    return {name: target for name, node in nodes.items() if (target := OmegaConf.select(node, "_target_"))}
