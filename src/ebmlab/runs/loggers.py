"""Views of a run. The run's folder is the record, so a logger that fails never costs the run."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ebmlab.errors import DivergenceError, InputError
from ebmlab.network import offline
from ebmlab.records.receipts import Receipt, digest
from ebmlab.records.record import RunFolder
from ebmlab.runs.wandb_thread import WandbThread, warn_once

# Takes numbers, and pictures as (height, width, 3) arrays.
Log = Callable[[Mapping[str, Any]], None]


@dataclass(frozen=True)
class CsvLogger:
    """Only metrics.csv, which every run writes."""

    @contextmanager
    def open(self, folder: Path, group: str, config: dict[str, Any]) -> Iterator[Log]:
        yield lambda values: None


@dataclass(frozen=True)
class Entry:
    """What one wandb run is about."""

    folder: Path
    name: str
    group: str
    config: dict[str, Any]
    content: str  # see `Receipt`


@dataclass(frozen=True)
class WandbLogger:
    """A wandb run for each attempt at a run: offline pieces that shared an id would overwrite each other."""

    mode: Literal["offline", "online"] = "offline"
    project: str = "ebmlab"
    entity: str | None = None

    def __post_init__(self) -> None:
        if self.mode == "online":
            require_account("mode=online")

    @contextmanager
    def open(self, folder: Path, group: str, config: dict[str, Any]) -> Iterator[Log]:
        entry, run = (
            Entry(folder, folder.name, group, config, digest(config["evaluation"])),
            RunFolder(folder),
        )
        first = not any(path.exists() for path in (run.curves, run.model, run.checkpoints))
        thread, exit_code, ended = self._start(entry), 1, False
        try:
            yield thread.log
            exit_code, ended = 0, True
        except DivergenceError:
            ended = True
            raise
        finally:
            self._finish(thread, entry, exit_code, whole=first and ended)

    def has(self, entry: Entry) -> bool:
        receipt = Receipt.find(entry.folder, self.project, entry.group)
        return bool(
            receipt and receipt.content == entry.content and (receipt.online or self.mode != "online")
        )

    def send(self, entry: Entry, history: Iterable[Mapping[str, Any]], exit_code: int = 0) -> bool:
        """Log stored results as one wandb run, and return whether that worked."""
        thread = self._start(entry)
        for values in history:
            thread.log(values)
        return self._finish(thread, entry, exit_code, whole=True)

    def _start(self, entry: Entry) -> WandbThread:
        place = {"mode": self.mode, "project": self.project, "entity": self.entity, "dir": entry.folder}
        return WandbThread(**place, name=entry.name, group=entry.group[:128], config=entry.config)

    def _finish(self, thread: WandbThread, entry: Entry, exit_code: int, whole: bool) -> bool:
        run_id = thread.finish(exit_code)
        if not (run_id and whole):
            return False
        receipt = Receipt(
            id=run_id,
            online=self.mode == "online",
            content=entry.content,
            pictures=list(thread.pictures),
            tables=list(thread.tables),
        )
        try:
            receipt.write(Receipt.path(entry.folder, self.project, entry.group))
        except OSError as error:
            warn_once(error)
            return False
        return True


def require_account(purpose: str) -> None:
    """Refuse what would otherwise wait at wandb's login prompt."""
    from requests.utils import get_netrc_auth

    if offline():
        raise InputError(f"{purpose} conflicts with EBMLAB_OFFLINE")
    host = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
    if not (any(map(os.environ.get, ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"))) or get_netrc_auth(host)):
        raise InputError(f"{purpose} needs an API key: run `wandb login`, or set WANDB_API_KEY")
