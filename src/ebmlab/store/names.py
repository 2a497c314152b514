"""Name a run's parts, its folder and its group. This needs a stored config, and no Hydra or torch."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ebmlab.store.archive import follows_seed, result_settings
from ebmlab.store.records import Config

MAX_GROUP_WORDS_LENGTH = 120  # With the hash, a group's name stays within wandb's 128 characters.
_SEED_KEY = re.compile(r"[._](seed|random_state)$")  # such as `data.split_seed`


def option_name(config: Config, group: str) -> str:
    """Return the option that the group's node came from, or else the name of its class."""
    target = str((config.get(group) or {}).get("_target_", ""))
    return config.get("choices", {}).get(group) or target.rpartition(".")[2]


def experiment_name(config: Config) -> str:
    """Return `experiment.name`, or else the name of the module's class."""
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
    """Return the name that only the seeds of one setting share. `loaded` is the name of the data.

    It spells out the main settings and ends with a hash of all of them, as in
    `toy_quick_beta0.001_swiss_roll_small_mlp_spread_3fa9c1`. A setting that is itself a seed, such as
    `data.split_seed`, does not count.
    """
    ratio = config.get("gradient_ratio")
    words = [
        "pilot" if config.get("pilot") else "",
        experiment_name(config)[:40],
        config["budget"][:20],
        config["tag"][:40],
        f"ratio{ratio:g}" if ratio else f"beta{config['beta']:g}",
        folder_words(config, loaded)[2],
        option_name(config, "regulariser") if ratio or config["beta"] else "",
    ]
    settings = json.dumps([loaded, _group_settings(config)], sort_keys=True, default=str)
    return f"{_safe(*words)[:MAX_GROUP_WORDS_LENGTH]}_{hashlib.sha256(settings.encode()).hexdigest()[:6]}"


def sweep_group_names(jobs: Sequence[tuple[Config, str]]) -> list[str]:
    """Return the group of each job of a sweep, given each job's config and the name of its data.

    One resolved config cannot show that `data.path=fold0.csv` came from `fold${seed}.csv`, but the sweep's
    other seeds do. Each job gets the group of its counterpart among the jobs with the first job's seed.
    """
    first_seed = jobs[0][0]["seed"]
    first_jobs = {group_name(*job): _group_settings(job[0]) for job in jobs if job[0]["seed"] == first_seed}

    def counterpart(config: Config, loaded: str) -> str:
        own_name = group_name(config, loaded)
        if own_name in first_jobs:
            return own_name
        ours = _group_settings(config)
        seeds = (first_seed, config["seed"])
        differences = {}
        for name, theirs in first_jobs.items():
            keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
            if all(follows_seed(theirs.get(key), ours.get(key), seeds) for key in keys):
                differences[name] = len(keys)
        # A swept setting, such as `sampler.steps=1,2` beside `seed=1,2`, may only seem to follow the seed.
        return min(differences, key=differences.__getitem__, default=own_name)

    return [counterpart(*job) for job in jobs]


def _group_settings(config: Config) -> dict[str, Any]:
    """Return the dotted settings that the runs of a group have in common."""
    settings = result_settings(config, ()) | {"budget": config["budget"]}
    if ratio := config.get("gradient_ratio"):
        settings["gradient_ratio"] = ratio
        del settings["beta"]  # It was chosen to give that ratio.
    else:
        settings.pop("gradient_ratio", None)
    return {key: value for key, value in settings.items() if not _SEED_KEY.search(key)}


class Folders:
    """List the run folders of one runs folder, once."""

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
