"""Send runs to a wandb project, and keep receipts so that nothing is sent twice."""

import hashlib
import json
import os
import re
import secrets
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from ebmlab.errors import InputError
from ebmlab.files.network import offline
from ebmlab.store import format1
from ebmlab.store.manifests import Column, Manifest, Row
from ebmlab.store.records import Stored
from ebmlab.tracking.links import link_log
from ebmlab.tracking.media import wandb_images, wandb_object
from ebmlab.tracking.thread import WandbThread, warn_of_failure

MAX_GROUP_LENGTH = 128  # wandb's limit


def digest(content: object) -> str:
    """Hash plain values into sixteen characters."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def cell_group(study: str, row: Row, column: Column) -> str:
    """Return the wandb group of a table cell.

    A column that only reads another metric from the same runs shares the group of its row.
    """
    words = [study, row.name]
    if column.overrides or column.gradient_ratio is not None or column.name in row.by_column:
        words.append(column.name)
    return " / ".join(words)


def study_group(manifest: Manifest) -> str:
    """Return the group, and the name, of the summary run with a study's or a sweep's tables."""
    return f"{manifest.name}, budget {manifest.budget}"


@dataclass(frozen=True)
class WandbRunSpec:
    """Describe a wandb run: where its log goes, what it is called, and which results it stands for."""

    folder: Path  # It lies directly in the runs folder, and the log goes to its subfolder `wandb`.
    name: str
    group: str
    config: Mapping[str, object]
    content: str  # a hash of whatever may change while the folder and the group stay the same
    job_type: Literal["train", "summary"] = "train"

    @classmethod
    def of_run(cls, folder: Path, group: str, config: Mapping[str, object]) -> Self:
        """Describe the wandb run of a training run. Other scoring settings make it another one."""
        return cls(folder, folder.name, group, config, digest(config.get("evaluation")))

    def new_id(self) -> str:
        """Return a random wandb id that starts with β and the seed, because the viewer lists runs by id."""
        words = re.search(r"beta[\w.-]{1,16}?_seed\d{1,20}", self.name, re.ASCII)
        label = words[0] if words and self.job_type == "train" else self.job_type
        return f"{label}_{secrets.token_hex(5)}"


@dataclass(frozen=True)
class Outcome:
    """Say how an attempt at a run ended."""

    status: Literal["finished", "diverged", "failed", "interrupted"]
    reason: str = ""

    def show_in(self, run: Any) -> None:
        """Write the outcome where wandb's website and its terminal viewer show it."""
        run.summary["status"] = self.status
        if self.status != "finished":
            run.tags = (*run.tags, self.status)
        if self.reason:
            run.summary["reason"] = self.reason
            run.notes = f"{self.status}: {self.reason}"


@dataclass(frozen=True)
class StoredResults:
    """Hold the content of a wandb run that is logged from files, and not during training."""

    curves: Iterable[Mapping[str, float]] = ()
    scores: Mapping[str, float] = field(default_factory=dict)
    images: Mapping[str, Any] = field(default_factory=dict)  # each is a path or an array of pixels
    tables: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # the arguments of `wandb.Table`
    text: str = ""  # It goes to the run's console log.
    outcome: Outcome = Outcome("finished")


class Receipt(Stored):
    """Record that wandb got all of a run's results."""

    id: str  # the id of the wandb run
    online: bool
    content: str  # as in `WandbRunSpec`
    pictures: list[str]  # the keys that were logged with images
    tables: list[str]  # the keys that were logged with tables

    @staticmethod
    def path(folder: Path, entity: str | None, project: str, group: str) -> Path:
        key = [entity, project, group] if entity else format1.receipt_key(project, group)
        return folder / "wandb" / "receipts" / f"{digest(key)}.json"

    @classmethod
    def find(cls, folder: Path, entity: str | None, project: str, group: str) -> Self | None:
        """Read the receipt for a group of a project. Return None if it is missing or damaged."""
        try:
            return cls.read(cls.path(folder, entity, project, group))
        except (OSError, InputError):
            return None


@dataclass
class Destination:
    """Send runs to one wandb project. No method raises an error of wandb's."""

    mode: Literal["offline", "online"] = "offline"
    project: str = "ebmlab"
    entity: str | None = None

    def __post_init__(self) -> None:
        self.entity = self.entity or os.environ.get("WANDB_ENTITY") or None
        if self.mode == "online":
            require_account("mode=online")

    def has(self, spec: WandbRunSpec) -> bool:
        """Return whether these results were logged before. In online mode, an offline log does not count."""
        receipt = Receipt.find(spec.folder, self.entity, self.project, spec.group)
        if receipt is None or receipt.content != spec.content:
            return False
        return receipt.online or self.mode != "online"

    def send(self, spec: WandbRunSpec, results: StoredResults) -> bool:
        """Log stored results as one wandb run, and return whether that worked."""
        thread = self.start(spec)

        def log(run: Any) -> None:
            for row in results.curves:
                run.log(row)
            images = {key: wandb_images([image], {}) for key, image in results.images.items()}
            if images:
                run.log(images)
            # In the history, each score and each table's size would become a chart of one point.
            tables = {key: wandb_object("Table", **table) for key, table in results.tables.items()}
            run.summary.update({**results.scores, **tables})
            thread.note_media(images | tables)

        thread.send(log)
        if results.text:
            thread.send(lambda run: run.write_logs(results.text), is_essential=False)
        return self.finish(thread, spec, results.outcome, is_complete=True)

    def start(self, spec: WandbRunSpec) -> WandbThread:
        """Start a wandb run, and link to its log from the runs folder."""
        folder = spec.folder.absolute()
        with suppress(OSError):  # wandb reports a folder that it cannot use.
            folder.mkdir(exist_ok=True)
        thread = WandbThread(
            mode=self.mode,
            project=self.project,
            entity=self.entity,
            dir=folder,
            id=spec.new_id(),
            name=spec.name,
            group=spec.group[:MAX_GROUP_LENGTH],
            job_type=spec.job_type,
            config=dict(spec.config),
        )
        if files := thread.call(lambda run: run.dir):
            link_log(Path(files).parent, folder.parent)
        return thread

    def finish(self, thread: WandbThread, spec: WandbRunSpec, outcome: Outcome, is_complete: bool) -> bool:
        """End a wandb run, and return whether it got a receipt.

        Only a complete run gets one: a run that has every step and its result, and is not a piece of one.
        """
        thread.send(outcome.show_in)
        run_id = thread.finish(exit_code=0 if outcome.status == "finished" else 1)
        if not (run_id and is_complete):
            return False
        receipt = Receipt(
            id=run_id,
            online=self.mode == "online",
            content=spec.content,
            pictures=list(thread.image_keys),
            tables=list(thread.table_keys),
        )
        try:
            receipt.write(Receipt.path(spec.folder, self.entity, self.project, spec.group))
        except OSError as error:
            warn_of_failure(error)
            return False
        return True


def require_account(purpose: str) -> None:
    """Raise `InputError` if there is no wandb login, because wandb would wait at its login prompt."""
    if offline():
        raise InputError(f"{purpose} conflicts with EBMLAB_OFFLINE. Unset that variable to use the network.")
    _require_login(purpose, frozenset(os.environ.items()))


@cache
def _require_login(purpose: str, environment: frozenset[tuple[str, str]]) -> None:
    """Look for the login in another process, because wandb keeps the settings that it first reads."""
    program = "import wandb; raise SystemExit(not wandb.login(verify=False, prompt=False))"
    # In offline mode wandb finds no login, and unless it is silent it asks the server for the user's name.
    settings = {"WANDB_MODE": "online", "WANDB_SILENT": "true", "WANDB_ERROR_REPORTING": "false"}
    command = [sys.executable, "-P", "-c", program]
    result = subprocess.run(
        command, env=dict(environment) | settings, input="", capture_output=True, text=True
    )
    if result.returncode == 0:
        return
    message = f"{purpose} needs an API key: run `wandb login`, or set WANDB_API_KEY"
    if lines := result.stderr.splitlines():
        message += f" ({lines[-1]})"
    raise InputError(message)
