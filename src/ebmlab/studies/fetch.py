"""`ebmlab fetch` downloads the data and weights that a study reads, with a dry run of each cell."""

import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from rich.console import Console
from rich.filesize import decimal

from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.watching import watching_files
from ebmlab.reports.console import make_console
from ebmlab.runs.calibration import run_config
from ebmlab.runs.config import compose, search_path
from ebmlab.runs.run import Run
from ebmlab.store.records import Config
from ebmlab.studies.definition import StudyRequest, load_study


def fetch(name: str, overrides: Sequence[str], config_dir: str | None) -> int:
    """Download all that can be had, and list it. Then raise `MissingDataError` if the study lacks more."""
    opened: set[Path] = set()
    with search_path(config_dir), watching_files(lambda path, _: opened.add(path)):
        request = load_study(name, overrides)
        runs, missing = _check_cells(request)
    console = make_console()
    for note in request.notes:
        console.print(note)
    names = dict.fromkeys(one.data_name for run in runs for one in (*run.needs.values(), run))
    console.print(f"{name}, budget={request.budget}. Data at hand: {', '.join(names) or 'none'}")
    _list_files(opened, request.first_config, console)
    for cause, is_required in missing.items():
        console.print(f"{'Missing' if is_required else 'Missing, but optional'}: {cause}", soft_wrap=True)
    if any(missing.values()):
        raise MissingDataError(f"{name} lacks what is listed as missing. A stand-in does not count.")
    console.print("With the same overrides and folders, it now runs with EBMLAB_OFFLINE=1.")
    return 0


def _check_cells(request: StudyRequest) -> tuple[list[Run], dict[str, bool]]:
    """Return a run for each cell that has its data, and each cause of missing data.

    A cause maps to true if the study requires a cell that it affects.
    """
    from ebmlab.runs.checks import Checker  # It imports torch, which a typo need not wait for.

    checker = Checker(elsewhere=True)
    runs = []
    causes: dict[str, str] = {}  # They are kept by source, so that a dead mirror costs its timeout once.
    missing: dict[str, bool] = defaultdict(bool)
    for row, column in product(request.study.rows, request.study.columns):
        composed = compose([*request.cell_overrides(row, column), *request.overrides])
        if (composed.get("data") or {}).get("stand_in"):
            composed.data.stand_in = False
        config = run_config(composed)
        sources = json.dumps([config.get(key) for key in ("experiment", "data", "evaluation")])
        if sources not in causes:
            try:
                runs.append(_without_stand_in(checker.check(config)))
            except InputError as error:
                if not any(isinstance(link, MissingDataError) for link in (error, error.__context__)):
                    raise
                causes[sources] = str(error)
        if sources in causes:
            missing[causes[sources]] |= not column.optional
    return runs, missing


def _without_stand_in(run: Run) -> Run:
    if run.stands_in_for:
        raise MissingDataError(f"{run.stands_in_for}, for which {run.data_name} would stand in")
    return run


def _list_files(opened: set[Path], config: Config, console: Console) -> None:
    """Print the data and weights among the opened files, folder by folder."""
    for setting, root in _download_folders(config).items():
        folders = defaultdict(list)
        for path in sorted(opened):
            if path.is_relative_to(root) and path.is_file():
                folders[path.parent].append(f"{path.name} ({decimal(path.stat().st_size)})")
        for folder, files in folders.items():
            console.print(f"In {folder}, found through {setting}: {', '.join(files)}", soft_wrap=True)


def _download_folders(config: Config) -> dict[str, Path]:
    """Return the folders that hold data and weights, each under the setting that moves it."""
    import torch

    folders = {"data_dir": config["data_dir"], "TORCH_HOME": torch.hub.get_dir()}
    if hub := sys.modules.get("huggingface_hub.constants"):
        folders["HF_HOME"] = hub.HF_HUB_CACHE
    if weights := (config.get("evaluation") or {}).get("weights"):
        folders["evaluation.weights"] = weights
    return {setting: Path(folder).expanduser().absolute() for setting, folder in folders.items()}
