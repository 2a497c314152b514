"""A checked run, ready to hand to any process. Holding one needs no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ebmlab.records.record import Metric, RunFolder


@dataclass(frozen=True)
class Plan:
    id: str
    evaluation: str
    folder: RunFolder
    config: dict[str, Any]
    data_name: str
    data_digest: str
    stands_in_for: str | None
    backend: str
    metrics: dict[str, Metric]
    provenance_keys: frozenset[str]  # dotted keys that do not affect results
    group: str  # for wandb: the table cell
    needs: dict[str, "Plan"] = field(default_factory=dict)
    overrides: tuple[str, ...] = ()  # of a needed run: how it was asked for

    @property
    def runs_dir(self) -> Path:
        return self.folder.path.parent

    @property
    def name(self) -> str:
        return self.folder.path.name

    def settled(self) -> bool:
        """Whether there is nothing left to do. A diverged run would only diverge again."""
        record = self.folder.read()
        if record is None:
            return False
        return record.status == "diverged" or (
            record.status == "finished" and self.evaluation in record.evaluations
        )
