"""From command-line overrides to one run's config, as plain values."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from ebmlab.errors import InputError

Config = dict[str, Any]
CONFIG_MODULE = "ebmlab.configs"


def _by_budget(usual: Any, exceptions: dict[str, Any], *, _root_: DictConfig) -> Any:
    return exceptions.get(_root_.budget, usual)


def _default_data_dir() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or (
        "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    )
    return os.environ.get("EBMLAB_DATA") or f"{cache}/ebmlab"


OmegaConf.register_new_resolver("by_budget", _by_budget, replace=True)
OmegaConf.register_new_resolver("default_data_dir", _default_data_dir, replace=True)


@contextmanager
def explained() -> Iterator[None]:
    """Turn Hydra's and OmegaConf's errors into one line."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        message = str(error).partition("Config search path")[0].partition("See https://")[0]
        if "To append to your config" in message:  # advice that only hides a typo
            message = f"unknown key: {message.partition('To append')[0]}"
        elif key := getattr(error, "full_key", None):
            message = f"{key}: {message.partition('full_key')[0]}"
        message = " ".join(message.split()) or " ".join(str(error.__cause__).split())
        raise InputError(message) from None


@contextmanager
def search_path(config_dir: str | None) -> Iterator[None]:
    """Let `compose` find our configs, and after them a user's."""
    if config_dir and not Path(config_dir).is_dir():
        raise InputError(f"--config-dir {config_dir} is not a folder")
    with hydra.initialize_config_module(CONFIG_MODULE, version_base="1.3"):
        if config_dir:
            loader = GlobalHydra.instance().config_loader()
            # The place that Hydra's own --config-dir takes.
            address = f"file://{Path(config_dir).resolve()}"
            loader.get_search_path().prepend("command-line", address, SearchPathQuery("schema"))
            loader.repository.initialize_sources(loader.get_search_path())  # type: ignore[attr-defined]
        yield


def options(group: str) -> list[str]:
    return GlobalHydra.instance().config_loader().get_group_options(group)


def parse(overrides: Sequence[str]) -> list[Override]:
    with explained():
        return OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides(list(overrides))


def compose(overrides: Sequence[str], name: str = "config", with_hydra: bool = False) -> DictConfig:
    with explained():
        return hydra.compose(name, list(overrides), return_hydra_config=with_hydra)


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
