"""Sending runs to wandb. The folder is the record, so a wandb that fails or hangs never costs the run."""

import atexit
import hashlib
import json
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal, Self

from ebmlab.errors import InputError
from ebmlab.files.network import offline
from ebmlab.store.manifests import Column, Manifest, Row
from ebmlab.store.records import Stored

PATIENCE_SECONDS = 120.0  # for starting, and for finishing, which includes any uploads
GRACE_SECONDS = 2.0  # for shutting down a service that has already hung
# A wandb agent or a parent's run leaves these WANDB_ variables, which would make one run of all of ours.
_INHERITED_RUN = ("RUN_ID", "NAME", "RUN_GROUP", "RESUME", "RESUME_FROM", "FORK_FROM")
_INHERITED_SWEEP = ("SWEEP_ID", "SWEEP_PARAM_PATH", "LAUNCH")


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def cell_group(study: str, row: Row, column: Column) -> str:
    """Columns that only read another metric of the same runs share their row's group."""
    own_runs = column.overrides or column.gradient_ratio is not None or column.name in row.by_column
    return " / ".join([study, row.name, *[column.name] * bool(own_runs)])


def study_group(manifest: Manifest) -> str:
    """Of the one run that holds the study's tables and figures."""
    return f"{manifest.name}, budget {manifest.budget}"


@dataclass(frozen=True)
class Entry:
    """What one wandb run is about."""

    folder: Path
    name: str
    group: str
    config: Mapping[str, object]
    content: str  # a digest of what may change while the folder and the group stay the same

    @classmethod
    def of_run(cls, folder: Path, group: str, config: Mapping[str, object]) -> Self:
        return cls(folder, folder.name, group, config, digest(config.get("evaluation")))


class Receipt(Stored):
    """Says that wandb got the whole of an `Entry`."""

    id: str  # wandb's
    online: bool
    content: str
    pictures: list[str]  # the keys that were logged with such values
    tables: list[str]

    @staticmethod
    def path(folder: Path, entity: str | None, project: str, group: str) -> Path:
        place = [entity, project, group] if entity else [project, group]
        return folder / "wandb" / "receipts" / f"{digest(place)}.json"

    @classmethod
    def find(cls, folder: Path, entity: str | None, project: str, group: str) -> Self | None:
        try:
            return cls.read(cls.path(folder, entity, project, group))
        except (OSError, InputError):
            return None


@dataclass
class Destination:
    """A wandb project, with the receipts of what it has."""

    mode: Literal["offline", "online"] = "offline"
    project: str = "ebmlab"
    entity: str | None = None

    def __post_init__(self) -> None:
        self.entity = self.entity or os.environ.get("WANDB_ENTITY") or None
        if self.mode == "online":
            require_account("mode=online")

    def has(self, entry: Entry) -> bool:
        receipt = Receipt.find(entry.folder, self.entity, self.project, entry.group)
        return bool(
            receipt and receipt.content == entry.content and (receipt.online or self.mode != "online")
        )

    def send(self, entry: Entry, history: Iterable[Mapping[str, object]], exit_code: int = 0) -> bool:
        """Log stored results as one wandb run, and return whether that worked."""
        thread = self.start(entry)
        for values in history:
            thread.log(values)
        return self.finish(thread, entry, exit_code, whole=True)

    def start(self, entry: Entry) -> "WandbThread":
        place = {"mode": self.mode, "project": self.project, "entity": self.entity, "dir": entry.folder}
        return WandbThread(**place, name=entry.name, group=entry.group[:128], config=dict(entry.config))

    def finish(self, thread: "WandbThread", entry: Entry, exit_code: int, whole: bool) -> bool:
        """Return whether it left a receipt, which only a `whole` run gets."""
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
            receipt.write(Receipt.path(entry.folder, self.entity, self.project, entry.group))
        except OSError as error:
            _warn_once(error)
            return False
        return True


def require_account(purpose: str) -> None:
    """Refuse what would otherwise wait at wandb's login prompt."""
    if offline():
        raise InputError(f"{purpose} conflicts with EBMLAB_OFFLINE")
    _require_login(purpose, frozenset(os.environ.items()))


@cache
def _require_login(purpose: str, environment: frozenset[tuple[str, str]]) -> None:
    """Ask in another process, as wandb keeps the settings that it first reads."""
    question = "import wandb; raise SystemExit(not wandb.login(verify=False, prompt=False))"
    # In offline mode its answer is always no, and unless silent it asks the server for the user's name.
    settings = {"WANDB_MODE": "online", "WANDB_SILENT": "true", "WANDB_ERROR_REPORTING": "false"}
    words = [sys.executable, "-P", "-c", question]
    answer = subprocess.run(words, env=dict(environment) | settings, input="", capture_output=True, text=True)
    if answer.returncode:
        cause = "".join(f" ({line})" for line in answer.stderr.splitlines()[-1:])
        raise InputError(f"{purpose} needs an API key: run `wandb login`, or set WANDB_API_KEY{cause}")


@dataclass
class _Health:
    warned: bool = False
    hung: bool = False  # a stuck thread may hold wandb's locks, so this process is done with wandb


health = _Health()


class WandbThread:
    """Takes the arguments of `wandb.init`. No method raises for wandb, and `log` never waits for it."""

    def __init__(self, **arguments: object) -> None:
        self.pictures: dict[str, None] = {}  # the keys, in order
        self.tables: dict[str, None] = {}
        self._queue: SimpleQueue[dict[str, Any] | int] = SimpleQueue()  # values, and at last the exit code
        self._started, self._ended = threading.Event(), threading.Event()
        self._id: str | None = None
        self._error: BaseException | None = None
        if not health.hung:
            threading.Thread(target=self._serve, args=(arguments,), daemon=True).start()
            self._wait_for(self._started)  # or its imports would count as training time

    def log(self, values: Mapping[str, object]) -> None:
        """Numbers, pictures (arrays, paths or lists of them), and tables (`wandb.Table`'s arguments)."""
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
            _warn_once(self._error)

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

        if isinstance(value, list):
            return [self._converted(name, picture) for picture in value]
        if isinstance(value, Path) or getattr(value, "ndim", False):
            self.pictures[name] = None
            return wandb.Image(str(value) if isinstance(value, Path) else value)
        if isinstance(value, dict):
            self.tables[name] = None
            return wandb.Table(**value)
        return value


def _warn_once(error: BaseException) -> None:
    if not health.warned:
        health.warned = True
        cause = f"{type(error).__name__}: {error}"
        warnings.warn(f"wandb failed, and the runs go on without it: {cause}", RuntimeWarning, stacklevel=1)


def _start(arguments: dict[str, Any]) -> Any:
    if arguments["mode"] == "offline":
        os.environ["WANDB_ERROR_REPORTING"] = "false"
    for name in (*_INHERITED_RUN, *_INHERITED_SWEEP):
        os.environ.pop(f"WANDB_{name}", None)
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
