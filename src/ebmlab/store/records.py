"""Read and write a run's record.json and curves. This imports no torch, so reports start quickly."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ebmlab.errors import InputError
from ebmlab.files.atomic import replacing, write_text
from ebmlab.store import format1, format2

FORMAT = 3
LIBRARY_SUFFIX = " (library)"  # Under such a name, a record's `code` has a version in place of a hash.
# The note of a user's module that can be scored only on validation data.
NO_TEST_DATA = "The scores are on validation data, as there is no test_step or no test data."
TRAINING_SHARE = 0.9  # what a run's progress file holds when only scoring is left
COLLAPSED_VARIETY = 0.25  # An image model whose `sample_variety` is below this has collapsed.
COLLAPSED = "its samples are nearly all alike"
Config = dict[str, Any]  # a run's resolved settings, as plain values
CurveRow = dict[str, float]  # the values that were logged at one step


def explain(error: ValidationError, prefix: str = "") -> str:
    """Put pydantic's complaints on one line, each under its dotted key."""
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
    """Read and write a JSON file that names its format."""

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
    """Flatten nested settings into one level, with keys such as `sampler.steps`."""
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
    """Hold what an experiment declares about a metric. A diagnostic has no better direction."""

    unit: str = ""
    better: Literal["higher", "lower"] | None = None


class Evaluation(BaseModel):
    """Hold one scoring of a trained model."""

    settings: dict[str, Any]
    metrics: dict[str, float]
    notes: list[str] = []  # shown under the table
    caveats: list[str] = []  # why these scores are not the paper's; shown with a verdict
    collapsed: str = ""  # how the model is degenerate, if it is: such a seed counts against its row
    code: dict[str, str] = {}  # a hash of each source file that scored it
    details: dict[str, Any] = {}  # results that are not single numbers
    image_columns: dict[str, list[str]] = {}  # each stored image, with labels for its columns
    declared: dict[str, Metric] = {}  # each metric's unit and direction
    weights: str | None = None  # a hash of the extractor's weights, or None if it is not known
    examples: str = ""  # for a user's module: a hash of all the examples that it was scored on
    first_batch: dict[str, float] = {}  # and what it computed on one batch, by which a restore is checked

    @model_validator(mode="after")
    def _mark_collapse(self) -> Self:
        if self.metrics.get("sample_variety", 1) < COLLAPSED_VARIETY:
            self.collapsed = self.collapsed or COLLAPSED
        return self


class Provenance(BaseModel):
    """Say where, when and with what a run was made."""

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


class Record(Stored, format1.RecordFields):
    """Hold the content of a run's record.json."""

    id: str
    status: Status
    message: str = ""  # why it diverged or failed
    config: dict[str, Any]
    data: dict[str, str]  # its `name`, and hashes such as that of its values, `digest`
    needs: dict[str, str] = {}  # folders of the runs that this one builds on
    code: dict[str, str] = {}  # a hash of each source file that trained it
    # A hash of each file or folder that a setting names, under that key, or None if they are not known.
    files: dict[str, str] | None = {}
    provenance_keys: list[str] = []  # the dotted config keys that do not affect results
    metrics: dict[str, float] = {}  # those of the latest evaluation
    evaluations: dict[str, Evaluation] = {}
    provenance: Provenance

    @model_validator(mode="after")
    def _upgrade(self) -> Self:
        """Bring a record of an earlier format up to date. Its file changes only if it is written again."""
        format1.upgrade_record(self, dotted)
        self.config = format2.upgraded_config(self.config, self.format)
        self.format = max(self.format, FORMAT)
        return self

    @property
    def ended(self) -> bool:
        """Return whether the run has a result. Divergence is one too, as the run would only diverge again."""
        return self.status in ("finished", "diverged")


@dataclass(frozen=True)
class RunFolder:
    """Give the path of each file that a run keeps."""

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
    def replaced_model(self) -> Path:
        """Return where a model.pt that could not be restored is kept when its run is trained again."""
        return self.path / "replaced_model.pt"

    @property
    def data_files(self) -> Path:
        return self.path / "data_files.json"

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
    """Read the numbers that were logged in each row of a metrics.csv."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file)
        return [{name: float(text) for name, text in row.items() if text and name != "stage"} for row in rows]


def read_curve(path: Path, name: str, against: str = "step") -> dict[float, float]:
    """Read one column against another, where both were logged. A later row overrides an earlier one."""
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
