"""A runs folder as a table: each run's status, settings and metrics. It imports no Hydra or torch."""

import difflib
import fcntl
import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ebmlab.errors import InputError
from ebmlab.store.manifests import Manifest
from ebmlab.store.names import data_name, experiment_name, option_name
from ebmlab.store.records import Record, RunFolder, dotted

if TYPE_CHECKING:
    import pandas

FIRST = ("status", "study", "experiment", "data", "energy", "budget", "beta", "seed")
_NO_SETTINGS = ("data_dir", "runs_dir", "reuse", "logger", "choices")


@dataclass(frozen=True)
class IndexedRun:
    folder: Path
    status: str  # a record's, or interrupted, or damaged
    detail: str  # how far it is, or why it has no result
    record: Record | None
    study: str

    @cached_property
    def settings(self) -> dict[str, Any]:
        """As on the command line: each group's option, and dotted keys. Scoring's are those of `metrics`."""
        if not (record := self.record):
            return {}
        config = {key: value for key, value in record.config.items() if key not in _NO_SETTINGS}
        for evaluation in record.evaluations.values():
            if evaluation.metrics == record.metrics:
                config["evaluation"] = evaluation.settings
        names = {
            group: option_name(record.config, group)
            for group, node in config.items()
            if isinstance(node, dict) and "_target_" in node
        }
        names |= {
            "experiment": experiment_name(config),
            "data": data_name(record.config, record.data.get("name", "")),
        }
        names["init_from"] = Path(config.get("init_from") or "").name
        settings = dotted(config)
        names["backbone"] = settings.pop("experiment.backbone", "")
        return settings | {group: name for group, name in names.items() if name}

    @property
    def metrics(self) -> dict[str, float]:
        return self.record.metrics if self.record else {}

    @cached_property
    def facts(self) -> dict[str, Any]:
        return {"status": self.status, "study": self.study} | self.settings

    def has(self, key: str, text: str) -> bool:
        values = [self.facts.get(key)]
        if key == "study":
            values += self.study.split(", ")
        elif key == "data" and self.record:  # also as it was asked for, and as reports name it
            node = self.record.config.get("data") or {}
            values += [
                self.record.data.get("name", ""),
                "file" if "path" in node else option_name(self.record.config, key),
            ]
        text = Path(text).name if key == "init_from" else text
        choices = [text] if text.startswith("[") else [text, *text.split(",")]
        return any(_equal(value, choice) for value in values for choice in choices)


def _equal(value: object, text: str) -> bool:
    if isinstance(value, str):
        return value == text
    if isinstance(value, list):
        items = text.removeprefix("[").removesuffix("]").split(",") if text != "[]" else []
        words = [item.strip(" '\"") for item in items]
        return text.startswith("[") and len(words) == len(value) and all(map(_equal, value, words))
    with suppress(ValueError):
        return value == (int(text) if text.isdigit() else float(text))
    return json.dumps(value) == text.lower()


def entries(runs_dir: Path) -> list[IndexedRun]:
    if runs_dir.exists() and not runs_dir.is_dir():
        raise InputError(f"{runs_dir} is not a folder")
    studies: dict[str, dict[str, None]] = defaultdict(dict)
    for path in sorted(runs_dir.glob("studies/[!.]*.json")):
        with suppress(InputError, OSError):  # a report names it
            manifest = Manifest.read(path)
            for run in manifest.runs():
                studies[run.folder.rpartition("_")[2]][manifest.name] = None
    any_run = RunFolder(Path("*"))
    paths = {path.parent for file in (any_run.record, any_run.lock) for path in runs_dir.glob(str(file))}
    states = ((path, *_state(RunFolder(path))) for path in sorted(paths))
    return [
        IndexedRun(path, status, detail, record, ", ".join(studies[record.id if record else ""]))
        for path, status, detail, record in states
    ]


def _state(folder: RunFolder) -> tuple[str, str, Record | None]:
    try:
        record = folder.read()
        if record is None or record.status == "running":
            if is_locked(folder):
                return "running", _progress(folder), record
            record = folder.read()  # it may have ended since the first look
    except (InputError, OSError) as error:
        return "damaged", str(error).removeprefix(f"{folder.path}/"), None
    if record is None or record.status == "running":
        return "interrupted", "", record
    return record.status, "" if record.status == "finished" else record.message, record


def is_locked(folder: RunFolder) -> bool:
    """Not through filelock, which writes. A run that starts at this instant just waits for the lock."""
    try:
        with folder.lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:  # held; or there is no flock here, and then the file exists only while it is held
        return True
    return False


def _progress(folder: RunFolder) -> str:
    try:
        return f"{float(folder.progress.read_text()):.0%}"
    except (OSError, ValueError):  # not started, or being written
        return ""


def place_and_filters(words: Sequence[str]) -> tuple[Path, list[tuple[str, str]]]:
    """A command's words: at most one runs folder, and any number of `key=value`."""
    folders, filters = [], []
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


def matching(runs: list[IndexedRun], filters: Sequence[tuple[str, str]]) -> list[IndexedRun]:
    keys = {*FIRST, *(key for run in runs for key in run.facts)} if filters else set()
    for key, _ in filters:
        if runs and key not in keys:
            near = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(key, keys, 1))
            raise InputError(f"no run has the setting {key}.{near}")
    return [run for run in runs if all(run.has(*pair) for pair in filters)]


def runs_table(runs_dir: str | Path = "runs") -> "pandas.DataFrame":
    """A row for each run: its status, study, main settings, latest metrics, other settings, and folder.

    A metric with the name of another column, such as `loss`, is called `metrics.loss`.
    """
    import pandas  # which `ebmlab list` should not wait for

    if not (folder := Path(runs_dir).expanduser()).is_dir():
        raise InputError(f"{folder} is not a folder")
    runs = entries(folder)
    rest = sorted({key for run in runs for key in run.facts} - set(FIRST))
    taken = {*FIRST, *rest, "loss", "message", "folder"}
    metrics = {name: f"metrics.{name}" if name in taken else name for run in runs for name in run.metrics}
    rows = [
        run.facts
        | {metrics[name]: value for name, value in run.metrics.items()}
        | {"message": run.detail, "folder": str(run.folder)}
        for run in runs
    ]
    return pandas.DataFrame(rows, columns=[*FIRST, *metrics.values(), *rest, "message", "folder"])
