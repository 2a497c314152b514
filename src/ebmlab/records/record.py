"""A run's folder and its record.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from ebmlab.records.stored import Stored

Status = Literal["running", "finished", "diverged", "failed"]
TRAINING_TIME = "training_core_seconds"  # provenance, which a study may show like a metric


class Metric(BaseModel, frozen=True):
    """What an experiment declares about a metric. A diagnostic has no better direction."""

    unit: str = ""
    better: Literal["lower", "higher"] | None = None


class Evaluation(BaseModel):
    """One scoring of a trained model."""

    settings: dict[str, Any]
    metrics: dict[str, float]
    notes: list[str] = []  # shown under the table
    caveats: list[str] = []  # why these scores are not the paper's; shown with a verdict
    details: dict[str, Any] = {}  # results that are not single numbers
    image_columns: dict[str, list[str]] = {}  # each stored image, with labels for its columns
    declared: dict[str, Metric] = {}  # each metric's unit and direction


class Provenance(BaseModel):
    commit: str | None
    dirty: bool | None
    versions: dict[str, str]
    hardware: str
    device: str
    threads: int
    backend: str
    started: str
    wall_seconds: float = 0.0
    attempts: int = 1
    training_core_seconds: float = 0.0  # processor time in gradient steps, summed over threads


class Record(Stored):
    id: str
    status: Status
    message: str = ""  # why it diverged or failed
    config: dict[str, Any]
    revision: int
    data: dict[str, str]  # name and digest
    needs: dict[str, str] = {}  # folders of the runs that this one builds on
    sources: str | None = None  # a digest of the user's own classes; empty if there are none
    provenance_keys: list[str] = []  # the dotted config keys that do not affect results
    metrics: dict[str, float] = {}  # of the latest evaluation
    evaluations: dict[str, Evaluation] = {}
    provenance: Provenance

    @property
    def ended(self) -> bool:
        """A diverged run is a result too: it would only diverge again."""
        return self.status in ("finished", "diverged")


@dataclass(frozen=True)
class RunFolder:
    """Where a run keeps each thing."""

    path: Path

    @property
    def record(self) -> Path:
        return self.path / "record.json"

    @property
    def lock(self) -> Path:
        return self.path / "lock"

    @property
    def traceback(self) -> Path:
        return self.path / "traceback.txt"

    @property
    def curves(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def model(self) -> Path:
        return self.path / "model.pt"

    @property
    def progress(self) -> Path:
        return self.path / "progress"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def checkpoint(self, stage: str) -> Path:
        return self.checkpoints / f"{stage}.pt"

    def image(self, evaluation: str, name: str) -> Path:
        return self.path / "evaluations" / evaluation / f"{name}.png"

    def example_scores(self, evaluation: str, metric: str) -> Path:
        return self.path / "evaluations" / evaluation / f"{metric}.npy"

    def arrays(self, evaluation: str, name: str) -> Path:
        return self.path / "evaluations" / evaluation / f"{name}.npz"

    def read(self) -> Record | None:
        return Record.read(self.record) if self.record.exists() else None

    def write(self, record: Record) -> None:
        record.write(self.record)
