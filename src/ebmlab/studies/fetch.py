"""`ebmlab fetch`: get what a study reads, by trying each of its cells once."""

import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rich.filesize import decimal

from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.watching import watching_files
from ebmlab.reports.console import make_console
from ebmlab.runs.config import Config, compose, plain, search_path
from ebmlab.runs.run import Run
from ebmlab.studies.expansion import StudyRequest, load_study


def fetch(name: str, overrides: Sequence[str], config_dir: str | None) -> int:
    """Return 0, or raise `MissingDataError` once all that can be had is in place."""
    opened: set[Path] = set()
    with search_path(config_dir), watching_files(lambda path, _: opened.add(path)):
        request = load_study(name, overrides)
        runs, missing = _try_cells(request)
    console, config = make_console(), request.first_config
    names = dict.fromkeys(one.data_name for run in runs for one in (*run.needs.values(), run))
    console.print(f"{name}, budget={config['budget']}. Data at hand: {', '.join(names) or 'none'}")
    for setting, root in _places(config).items():
        folders = defaultdict(list)
        for path in sorted(path for path in opened if path.is_relative_to(root) and path.is_file()):
            folders[path.parent].append(f"{path.name} ({decimal(path.stat().st_size)})")
        for folder, files in folders.items():
            console.print(f"In {folder}, found through {setting}: {', '.join(files)}", soft_wrap=True)
    for cause, required in missing.items():
        console.print(f"{'Missing' if required else 'Missing, but optional'}: {cause}", soft_wrap=True)
    if any(missing.values()):
        raise MissingDataError(f"{name} lacks what is listed as missing. A stand-in does not count.")
    console.print("With the same overrides and folders, it now runs with EBMLAB_OFFLINE=1.")
    return 0


def _try_cells(request: StudyRequest) -> tuple[list[Run], dict[str, bool]]:
    """The cells' runs, and each reason for having none, with whether the study requires that cell."""
    from ebmlab.runs.checks import Checker  # torch, which a typo need not wait for

    study, checker, runs = request.study, Checker(elsewhere=True), []
    causes: dict[str, str] = {}  # so that a dead mirror costs its timeout once
    missing: dict[str, bool] = defaultdict(bool)
    for row, column in ((row, column) for row in study.rows for column in study.columns):
        config = plain(compose([*request.cell_overrides(row, column), *request.overrides]))
        if (config.get("data") or {}).get("stand_in"):
            config["data"]["stand_in"] = False
        sources = json.dumps([config.get(key) for key in ("experiment", "data", "evaluation")])
        try:
            if sources not in causes:
                if (run := checker.check(config)).stands_in_for:
                    raise MissingDataError(f"{run.stands_in_for}, for which {run.data_name} would stand in")
                runs.append(run)
                continue
        except InputError as error:
            if not any(isinstance(link, MissingDataError) for link in (error, error.__context__)):
                raise
            causes[sources] = str(error)
        missing[causes[sources]] |= not column.optional
    return runs, missing


def _places(config: Config) -> dict[str, Path]:
    """Where files are kept, under the setting that moves each place."""
    import torch

    places = {"data_dir": config["data_dir"], "TORCH_HOME": torch.hub.get_dir()}
    if hub := sys.modules.get("huggingface_hub.constants"):
        places["HF_HOME"] = hub.HF_HUB_CACHE
    if weights := (config.get("evaluation") or {}).get("weights"):
        places["evaluation.weights"] = weights
    return {setting: Path(place).expanduser().absolute() for setting, place in places.items()}
