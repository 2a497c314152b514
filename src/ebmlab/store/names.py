"""What a run's parts and its folder are called. This needs only a stored config, and no Hydra or torch."""

import re
from collections import defaultdict
from pathlib import Path

from ebmlab.store.records import Config


def option_name(config: Config, group: str) -> str:
    """Return the option that the group's node came from, or else the name of its class."""
    target = str((config.get(group) or {}).get("_target_", ""))
    return config.get("choices", {}).get(group) or target.rpartition(".")[2]


def experiment_name(config: Config) -> str:
    node = config.get("experiment") or {}
    return str(node.get("name") or node.get("_target_", "").rpartition(".")[2])


def data_name(config: Config, loaded: str) -> str:
    """Return the data's option if that is what was `loaded`. A file or a stand-in goes by its own name."""
    if not config.get("data"):
        return ""
    option = option_name(config, "data")
    return option if _letters(option) in _letters(loaded) else loaded


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def folder_words(config: Config, loaded: str) -> tuple[str, str, str]:
    """Return the parts of a folder's name: what comes before the seed, the seed, and what comes after.

    Older folders have only their id after the seed, so a pattern that ends with the seed finds both kinds.
    """
    before = _safe(
        experiment_name(config)[:40], config["budget"][:20], config["tag"][:40], f"beta{config['beta']:g}"
    )
    backbone = Path(str(config["experiment"].get("backbone") or "")).name
    after = _safe(data_name(config, loaded)[:32], option_name(config, "energy")[:32], backbone[:32])
    return before.lstrip(".-"), f"seed{config['seed']}", after.strip("_")


def _safe(*words: str) -> str:
    """Join the words, without any character that Hydra's parser or a shell would trip on."""
    return re.sub(r"[^A-Za-z0-9.-]+", "_", "_".join(filter(None, words)))


def group_name(config: Config, loaded: str) -> str:
    """Return the name that the seeds of one setting share."""
    before, _, after = folder_words(config, loaded)
    return _safe(before, after)


class Folders:
    """The run folders in one runs folder, which is listed once."""

    def __init__(self, runs_dir: Path) -> None:
        self._runs_dir = runs_dir
        self._by_start: dict[str, list[Path]] = defaultdict(list)
        self._by_id: dict[tuple[str, str], Path] = {}
        for path in sorted(runs_dir.glob("*_seed*")):
            # A tag or a file's name may look like a seed too.
            for seed in re.finditer(r"_seed\d+(?=_)", path.name):
                start = path.name[: seed.end()]
                self._by_start[start].append(path)
                self._by_id.setdefault((start, path.name.rpartition("_")[2]), path)

    def of(self, config: Config, loaded: str, run_id: str) -> Path:
        """Return the run's folder. It keeps the one that it has, even if its data has been renamed."""
        before, seed, after = folder_words(config, loaded)
        new = self._runs_dir / _safe(before, seed, after, run_id)
        return self._by_id.setdefault((f"{before}_{seed}", run_id), new)

    def alike(self, config: Config) -> list[Path]:
        """Return the folders that may hold a run with these settings."""
        before, seed, _ = folder_words(config, "")
        return self._by_start[f"{before}_{seed}"]
