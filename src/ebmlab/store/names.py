"""What a run's parts and its folder are called. It needs only a stored config, and no Hydra or torch."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from ebmlab.store.records import Config


def option_name(group: str, node: Mapping[str, Any]) -> str:
    """The option of ours that a config's node came from, or else its class. A config does not say which."""
    target = str(node.get("_target_", ""))
    options = _options(group).get(target, {})
    shared = [key for key in node if all(key in option for option in options.values())]
    agreeing = {name: sum(node[key] == option[key] for key in shared) for name, option in options.items()}
    best = [name for name, count in agreeing.items() if count == max(agreeing.values())]
    return best[0] if len(best) == 1 else target.rpartition(".")[2]


@cache
def _options(group: str) -> dict[str, dict[str, Config]]:
    """By class. Values that only OmegaConf reads right, such as 1e-3, agree with nothing here."""
    options: dict[str, dict[str, Config]] = defaultdict(dict)
    for path in Path(str(files("ebmlab.configs")), group).glob("*.yaml"):
        if "_target_" in (node := yaml.safe_load(path.read_bytes()) or {}):
            options[node["_target_"]][path.stem] = node
    return options


def experiment_name(config: Config) -> str:
    node = config.get("experiment") or {}
    return str(node.get("name") or node.get("_target_", "").rpartition(".")[2])


def data_name(config: Config, loaded: str) -> str:
    """The option, if that is what was `loaded`. A user's file and a stand-in go by their own names."""
    if not config.get("data"):
        return ""
    option = option_name("data", config["data"])
    return option if _letters(option) in _letters(loaded) else loaded


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def folder_words(config: Config, loaded: str) -> tuple[str, str, str]:
    """What comes before the seed, the seed, and what comes after.

    Older folders have only their id after the seed, so a pattern that ends with the seed finds both kinds.
    """
    before = (
        experiment_name(config)[:40],
        config["budget"][:20],
        config["tag"][:40],
        f"beta{config['beta']:g}",
    )
    after = data_name(config, loaded)[:32], option_name("energy", config.get("energy") or {})[:32]
    backbone = Path(str(config["experiment"].get("backbone") or "")).name[:32]
    return _safe(*before).lstrip(".-"), f"seed{config['seed']}", _safe(*after, backbone).strip("_")


def _safe(*words: str) -> str:
    """With nothing that Hydra's parser or a shell would trip on."""
    return re.sub(r"[^A-Za-z0-9.-]+", "_", "_".join(filter(None, words)))


def group_name(config: Config, loaded: str) -> str:
    """What the seeds of one setting share."""
    before, _, after = folder_words(config, loaded)
    return _safe(before, after)


class Folders:
    """The run folders of one runs folder, listed once."""

    def __init__(self, runs_dir: Path) -> None:
        self._runs_dir = runs_dir
        self._by_start: dict[str, list[Path]] = defaultdict(list)
        self._by_id: dict[tuple[str, str], Path] = {}
        for path in sorted(runs_dir.glob("*_seed*")):
            for seed in re.finditer(r"_seed\d+(?=_)", path.name):  # a tag or a file's name may have one too
                self._by_start[start := path.name[: seed.end()]].append(path)
                self._by_id.setdefault((start, path.name.rpartition("_")[2]), path)

    def of(self, config: Config, loaded: str, identity: str) -> Path:
        """A run keeps the folder that it has, even if its data's file has been renamed since."""
        before, seed, after = folder_words(config, loaded)
        new = self._runs_dir / _safe(before, seed, after, identity)
        return self._by_id.setdefault((f"{before}_{seed}", identity), new)

    def alike(self, config: Config) -> list[Path]:
        """Those that may hold a run with these settings."""
        before, seed, _ = folder_words(config, "")
        return self._by_start[f"{before}_{seed}"]
