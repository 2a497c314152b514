"""Read a runs folder as a table of each run's status, settings and metrics, without Hydra or torch."""

import difflib
import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ebmlab.errors import InputError
from ebmlab.store.locks import is_locked
from ebmlab.store.manifests import Manifest
from ebmlab.store.names import data_name, experiment_name, option_name
from ebmlab.store.records import Record, RunFolder, dotted

if TYPE_CHECKING:
    import pandas

MAIN_KEYS = ("status", "study", "experiment", "data", "energy", "budget", "beta", "seed")
_NOT_LISTED = ("data_dir", "runs_dir", "reuse", "logger", "choices")

Filter = tuple[str, str]  # a key, and the text after its `=`


@dataclass(frozen=True)
class IndexedRun:
    """Hold one run's row in the index."""

    folder: Path
    status: str  # the record's status, or "interrupted", or "damaged"
    detail: str  # how far the run is, or why it has no result
    record: Record | None
    study: str  # the names of the studies whose latest version lists it, separated by commas

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Return the settings as a command line spells them: each group's option, and dotted keys.

        The `evaluation` settings are those of the scoring that `metrics` comes from.
        """
        record = self.record
        if not record:
            return {}
        config = {key: value for key, value in record.config.items() if key not in _NOT_LISTED}
        for evaluation in record.evaluations.values():
            if evaluation.metrics == record.metrics:
                config["evaluation"] = evaluation.settings
        settings = dotted(config)
        names = {
            group: option_name(record.config, group)
            for group, node in config.items()
            if isinstance(node, dict) and "_target_" in node
        }
        names["experiment"] = experiment_name(config)
        names["data"] = data_name(record.config, record.data.get("name", ""))
        names["init_from"] = Path(config.get("init_from") or "").name
        names["backbone"] = settings.pop("experiment.backbone", "")
        return settings | {group: name for group, name in names.items() if name}

    @property
    def metrics(self) -> dict[str, float]:
        return self.record.metrics if self.record else {}

    @property
    def is_pilot(self) -> bool:
        """Return whether the run only serves to choose β for runs that ask for a `gradient_ratio`."""
        return bool(self.record and self.record.config.get("pilot"))

    @cached_property
    def facts(self) -> dict[str, Any]:
        """Return all that a filter can ask about: the status, the study and the settings."""
        return {"status": self.status, "study": self.study} | self.settings

    def matches(self, key: str, text: str) -> bool:
        """Return whether the run passes the filter `key=text`, in which commas separate alternatives."""
        values = [self.facts.get(key)]
        if key == "study":
            values += self.study.split(", ")
        elif key == "data" and self.record:  # Data also goes by its name in reports, and by its option.
            is_file = "path" in (self.record.config.get("data") or {})
            values.append(self.record.data.get("name", ""))
            values.append("file" if is_file else option_name(self.record.config, "data"))
        elif key == "init_from":
            text = Path(text).name
        choices = [text] if text.startswith("[") else [text, *text.split(",")]
        return any(_is_spelled(value, choice) for value in values for choice in choices)


def _is_spelled(value: object, text: str) -> bool:
    """Return whether `text` is a way to write `value` in an override."""
    if isinstance(value, str):
        return value == text
    if isinstance(value, list):
        items = text.removeprefix("[").removesuffix("]").split(",") if text != "[]" else []
        words = [item.strip(" '\"") for item in items]
        return text.startswith("[") and len(words) == len(value) and all(map(_is_spelled, value, words))
    with suppress(ValueError):
        return value == (int(text) if text.isdigit() else float(text))
    return json.dumps(value) == text.lower()


def id_in(folder_name: str) -> str:
    """Return the run's id, with which the name of its folder ends."""
    return folder_name.rpartition("_")[2]


def entries(runs_dir: Path) -> list[IndexedRun]:
    """Return the runs that lie directly in a runs folder, in the order of their names. Nothing is written."""
    if runs_dir.exists() and not runs_dir.is_dir():
        raise InputError(f"{runs_dir} is not a folder")
    studies = _studies_by_run(runs_dir)
    any_run = RunFolder(Path("*"))
    folders = {path.parent for file in (any_run.record, any_run.lock) for path in runs_dir.glob(str(file))}
    runs = []
    for folder in sorted(folders):
        status, detail, record = _read_state(RunFolder(folder))
        names = studies[record.id] if record else []
        runs.append(IndexedRun(folder, status, detail, record, ", ".join(names)))
    return runs


def _studies_by_run(runs_dir: Path) -> dict[str, list[str]]:
    """Map each run's id to the names of the studies that list it."""
    studies: dict[str, list[str]] = defaultdict(list)
    for path in sorted(runs_dir.glob("studies/[!.]*.json")):
        with suppress(InputError, OSError):  # `ebmlab report` names a damaged manifest.
            manifest = Manifest.read(path)
            for run in manifest.runs():
                names = studies[id_in(run.folder)]
                if manifest.name not in names:
                    names.append(manifest.name)
    return studies


def _read_state(folder: RunFolder) -> tuple[str, str, Record | None]:
    """Return a run's status, its detail and its record. Only the lock tells running from interrupted."""
    try:
        record = folder.read()
        if record is None or record.status == "running":
            if is_locked(folder.lock):
                return "running", _read_progress(folder), record
            record = folder.read()  # It may have ended since the first look.
    except (InputError, OSError) as error:
        return "damaged", str(error).removeprefix(f"{folder.path}/"), None
    if record is None or record.status == "running":
        return "interrupted", "", record
    detail = "" if record.status == "finished" else record.message
    return record.status, detail, record


def _read_progress(folder: RunFolder) -> str:
    try:
        return f"{float(folder.progress.read_text()):.0%}"
    except (OSError, ValueError):  # Training has not started, or the file is being written.
        return ""


def folder_and_filters(words: Sequence[str]) -> tuple[Path, list[Filter]]:
    """Sort a command's words into at most one runs folder, and any number of `key=value` filters."""
    folders = []
    filters = []
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or "/" in key or Path(word).is_dir():
            folders.append(word)
        elif key == "runs_dir":
            folders.append(value)
        else:
            filters.append((key.lstrip("+"), value))
    if len(folders) > 1:
        raise InputError(f"give one runs folder, not {' and '.join(folders)}. A filter is key=value.")
    return Path(folders[0] if folders else "runs").expanduser(), filters


def matching(runs: list[IndexedRun], filters: Sequence[Filter]) -> list[IndexedRun]:
    """Return the runs that pass all the filters. A key that no run has is refused as a likely typo."""
    if not runs or not filters:
        return runs
    keys = {*MAIN_KEYS, "pilot", *(key for run in runs for key in run.facts)}
    for key, _ in filters:
        if key not in keys:
            similar = difflib.get_close_matches(key, keys, n=1)
            hint = f" Did you mean {similar[0]}?" if similar else ""
            raise InputError(f"no run has the setting {key}.{hint}")
    return [run for run in runs if all(run.matches(key, text) for key, text in filters)]


def runs_table(runs_dir: str | Path = "runs", *, pilots: bool = False) -> "pandas.DataFrame":
    """Return a table of the runs in a folder, with their settings and their latest metrics.

    It reads only the records, so it needs no model or data, and it works while runs are training.

    Args:
        runs_dir: The folder that holds the runs.
        pilots: Whether to include the pilot runs, which only choose β for a `gradient_ratio`. They are left
            out by default, so that they do not enter a mean. If included, their column `pilot` is true.

    Returns:
        A `pandas.DataFrame` with one row for each run, and these columns in order:

        - `status`: running, finished, diverged, failed, interrupted or damaged.
        - `study`: the studies whose latest version lists the run, or an empty string.
        - `experiment`, `data`, `energy`, `budget`, `beta` and `seed`.
        - Each metric of the run's latest scoring. One that has the name of another column gets a prefix,
          as in `metrics.loss`.
        - All other settings, under their dotted keys, such as `sampler.steps`.
        - `message`: why the run has no result, or how far it is.
        - `folder`: its path, which `ebmlab.load` takes.

        A metric or a setting that a run lacks is NaN.

    Raises:
        InputError: `runs_dir` is not a folder.

    Example:
        The mean accuracy for each β, over the seeds that have finished::

            table = ebmlab.runs_table("runs")
            table.query("status == 'finished'").groupby("beta")["accuracy"].mean()
    """
    import pandas  # `ebmlab list` should not wait for it.

    folder = Path(runs_dir).expanduser()
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    runs = [run for run in entries(folder) if pilots or not run.is_pilot]
    other_keys = sorted({key for run in runs for key in run.facts} - set(MAIN_KEYS))
    taken = {*MAIN_KEYS, *other_keys, "loss", "message", "folder"}
    column_of = {name: f"metrics.{name}" if name in taken else name for run in runs for name in run.metrics}
    rows = [
        run.facts
        | {column_of[name]: value for name, value in run.metrics.items()}
        | {"message": run.detail, "folder": str(run.folder)}
        for run in runs
    ]
    return pandas.DataFrame(rows, columns=[*MAIN_KEYS, *column_of.values(), *other_keys, "message", "folder"])
