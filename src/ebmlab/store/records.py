"""A run's folder, its record.json and its curves. Nothing here imports torch, so reports start quickly."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ebmlab.errors import InputError
from ebmlab.files.atomic import replacing, write_text

FORMAT = 2
COLLAPSED_VARIETY, COLLAPSED = 0.25, "its samples are nearly all alike"
Config = dict[str, Any]  # a run's resolved settings, as plain values
CurveRow = dict[str, float]  # the values that were logged at one step


def explain(error: ValidationError, prefix: str = "") -> str:
    """pydantic's complaints on one line, each under its dotted key."""
    complaints = []
    for problem in error.errors():
        key = ".".join(map(str, filter(None, (prefix, *map(str, problem["loc"])))))
        unknown = problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        complaint = "unknown key" if unknown else problem["msg"].removeprefix("Value error, ")
        complaints.append(f"{key}: {complaint}" if key else complaint)
    return "; ".join(complaints)


class _Header(BaseModel):
    format: int


class Stored(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = FORMAT

    @classmethod
    def read(cls, path: Path) -> Self:
        content = path.read_bytes()
        try:
            if (found := _Header.model_validate_json(content).format) > FORMAT:
                raise InputError(f"{path} has format {found}, which needs a newer ebmlab")
            return cls.model_validate_json(content)
        except ValidationError as error:
            raise InputError(f"{path} is damaged: {explain(error)}") from None

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=1) + "\n")


def dotted(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= dotted(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


Status = Literal["running", "finished", "diverged", "failed"]
TRAINING_TIME = "training_core_seconds"  # provenance, which a study may show like a metric
BY_FOLD = "{} by fold"  # the key, in an evaluation's details, of a cross-validated metric's list of scores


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
    collapsed: str = ""  # how the model is degenerate, if it is: such a seed counts against its row
    code: dict[str, str] = {}  # a digest of each source file that scored it
    details: dict[str, Any] = {}  # results that are not single numbers
    image_columns: dict[str, list[str]] = {}  # each stored image, with labels for its columns
    declared: dict[str, Metric] = {}  # each metric's unit and direction
    weights: str | None = None  # a digest of the extractor's; format 1 has none

    @model_validator(mode="after")
    def _collapse_in_format_1(self) -> Self:
        if self.metrics.get("sample_variety", 1) < COLLAPSED_VARIETY:
            self.collapsed = self.collapsed or COLLAPSED
        return self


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
    numerics: dict[str, bool] = {}  # on CUDA: whether it was deterministic, and used TF32
    training_core_seconds: float = 0.0  # processor time in gradient steps, summed over threads


class Record(Stored):
    id: str
    status: Status
    message: str = ""  # why it diverged or failed
    config: dict[str, Any]
    revision: int | None = None  # format 1 has this and `sources` in place of `code`
    data: dict[str, str]  # its name, a `digest` of its values, and from format 2 one of its `preprocessing`
    needs: dict[str, str] = {}  # folders of the runs that this one builds on
    sources: str | None = None  # a digest of the user's own classes; empty if there are none
    code: dict[str, str] = {}  # a digest of each source file that trained it
    files: dict[str, str] = {}  # a digest of each file or folder that a setting names, under that key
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

    @property
    def checkpoint(self) -> Path:
        return self.checkpoints / "train.pt"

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


def write_curves(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    columns = list(dict.fromkeys(["stage", "step", *(name for row in rows for name in row)]))
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows({"stage": "train"} | dict(row) for row in rows)


def read_rows(path: Path) -> list[dict[str, float]]:
    """Each row's logged numbers."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file)
        return [{name: float(text) for name, text in row.items() if text and name != "stage"} for row in rows]


def read_curve(path: Path, name: str, against: str = "step") -> dict[float, float]:
    """One column against another, where both were logged. A later stage overrides an earlier one."""
    if not path.exists():
        return {}
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file)
        return {float(row[against]): float(row[name]) for row in rows if row.get(name) and row.get(against)}


def curve_names(path: Path) -> list[str]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8", newline="", errors="replace") as file:
        return [name for name in next(csv.reader(file), []) if name not in ("stage", "step")]
