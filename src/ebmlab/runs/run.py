"""A checked run, ready to hand to any process. Holding one needs no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from ebmlab.store.records import Metric, RunFolder


@dataclass(frozen=True)
class Run:
    id: str
    evaluation: str
    folder: RunFolder
    config: dict[str, Any]
    data_name: str
    data_digest: str
    preprocessing_digest: str  # of the data's names and scales
    stands_in_for: str | None
    backend: str  # empty if it is for another machine, which then checks it again
    metrics: dict[str, Metric]
    provenance_keys: frozenset[str]  # dotted keys that do not affect results
    group: str  # for wandb: the table cell
    needs: dict[str, "Run"] = field(default_factory=dict)
    overrides: tuple[str, ...] = ()  # of a needed run: how it was asked for
    code: dict[str, str] = field(default_factory=dict)  # as in its record, if today's code trains it
    files: dict[str, str] = field(default_factory=dict)
    scoring_code: dict[str, str] = field(default_factory=dict)
    extractor_digest: str = ""
    other_code: bool = False  # whether its folder was made by other code, and `reuse=any_code` took it
    reason: str = ""  # which files have changed, if an earlier run had these settings

    @property
    def runs_dir(self) -> Path:
        return self.folder.path.parent

    @property
    def declares_directions(self) -> bool:
        return any(metric.better for metric in self.metrics.values())

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def key(self) -> tuple[Path, str]:
        """Plans with one key ask for the same work."""
        return self.folder.path, self.evaluation

    def lock(self, blocking: bool = True) -> BaseFileLock:
        """Held by whoever works on the run. The system drops it with a dead process, so it is never stale."""
        return FileLock(self.folder.lock, blocking=blocking)

    def is_done(self) -> bool:
        """Whether there is nothing left to do. A diverged run would only diverge again."""
        record = self.folder.read()
        if record is None:
            return False
        return record.status == "diverged" or (
            record.status == "finished" and self.evaluation in record.evaluations
        )
