"""Sending runs to wandb. The folder is the record, so a wandb that fails or hangs never costs the run."""

import atexit
import hashlib
import json
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal, Self

from ebmlab.errors import DivergenceError, InputError
from ebmlab.manifests import Column, Manifest, Row
from ebmlab.network import offline
from ebmlab.records import RunFolder, Stored


class Receipt(Stored):
    id: str  # wandb's
    online: bool
    content: str  # a digest of what may change while the folder and the group stay the same
    pictures: list[str]  # the keys that were logged with such values
    tables: list[str]

    @staticmethod
    def path(folder: Path, project: str, group: str) -> Path:
        return folder / "wandb" / "receipts" / f"{digest([project, group])}.json"

    @classmethod
    def find(cls, folder: Path, project: str, group: str) -> Self | None:
        try:
            return cls.read(cls.path(folder, project, group))
        except (OSError, InputError):
            return None


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def cell_group(study: str, row: Row, column: Column) -> str:
    """Columns that only read another metric of the same runs share their row's group."""
    own_runs = column.overrides or column.gradient_ratio is not None or column.name in row.by_column
    return " / ".join([study, row.name, *[column.name] * bool(own_runs)])


def study_group(manifest: Manifest) -> str:
    """Of the one run that holds the study's tables and figures."""
    return f"{manifest.name}, budget {manifest.budget}"


PATIENCE_SECONDS = 120.0  # for starting, and for finishing, which includes any uploads
GRACE_SECONDS = 2.0  # for shutting down a service that has already hung


@dataclass
class _Health:
    warned: bool = False
    hung: bool = False  # a stuck thread may hold wandb's locks, so this process is done with wandb


health = _Health()


class WandbThread:
    """Takes the arguments of `wandb.init`. No method raises for wandb, and `log` never waits for it."""

    def __init__(self, **arguments: Any) -> None:
        self.pictures: dict[str, None] = {}  # the keys, in order
        self.tables: dict[str, None] = {}
        self._queue: SimpleQueue[dict[str, Any] | int] = SimpleQueue()  # values, and at last the exit code
        self._started, self._ended = threading.Event(), threading.Event()
        self._id: str | None = None
        self._error: BaseException | None = None
        if not health.hung:
            threading.Thread(target=self._serve, args=(arguments,), daemon=True).start()
            self._wait_for(self._started)  # or its imports would count as training time

    def log(self, values: Mapping[str, Any]) -> None:
        """Numbers, pictures as arrays or paths, and tables as the arguments of `wandb.Table`."""
        if not (health.hung or self._error):
            self._queue.put(dict(values))

    def finish(self, exit_code: int) -> str | None:
        """The wandb run's id, if it got everything."""
        self._queue.put(exit_code)
        self._wait_for(self._ended)
        return self._id

    def _wait_for(self, event: threading.Event) -> None:
        if not health.hung and not event.wait(PATIENCE_SECONDS):
            health.hung, self._error = True, TimeoutError(f"no answer in {PATIENCE_SECONDS:g} s")
            _stop_service()
        if self._error:
            warn_once(self._error)

    def _serve(self, arguments: dict[str, Any]) -> None:
        try:
            run = _start(arguments)
            self._started.set()
            while isinstance(entry := self._queue.get(), dict):
                run.log({name: self._converted(name, value) for name, value in entry.items()})
            run.finish(exit_code=entry)
            self._id = run.id
        except (Exception, SystemExit) as error:
            self._error = error
            _teardown()  # the next run gets a new service
        finally:
            self._started.set()
            self._ended.set()

    def _converted(self, name: str, value: Any) -> Any:
        import wandb

        if isinstance(value, Path) or getattr(value, "ndim", False):
            self.pictures[name] = None
            return wandb.Image(str(value) if isinstance(value, Path) else value)
        if isinstance(value, dict):
            self.tables[name] = None
            return wandb.Table(**value)
        return value


def warn_once(error: BaseException) -> None:
    if not health.warned:
        health.warned = True
        cause = f"{type(error).__name__}: {error}"
        warnings.warn(f"wandb failed, and the runs go on without it: {cause}", RuntimeWarning, stacklevel=1)


def _start(arguments: dict[str, Any]) -> Any:
    if arguments["mode"] == "offline":
        os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    # Its system monitor probes a cloud metadata address.
    settings = wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_meta=True)
    run = wandb.init(**arguments, reinit="finish_previous", settings=settings)
    # The latest hook runs first, so ours takes the place of wandb's, which has no time limit.
    atexit.unregister(_stop_service)
    atexit.register(_stop_service)
    run.define_metric("*", step_metric="step")
    return run


def _stop_service() -> None:
    thread = threading.Thread(target=_teardown, daemon=True)
    with suppress(RuntimeError):  # early releases of Python 3.12 start no thread at exit
        thread.start()
        thread.join(GRACE_SECONDS if health.hung else PATIENCE_SECONDS)


def _teardown() -> None:
    with suppress(Exception, SystemExit):  # it exits with the status of a service that died
        import wandb

        wandb.teardown(exit_code=1)  # for any run that is still open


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
