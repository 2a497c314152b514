"""A study as stored: the schema of its YAML, and the manifest that lists its runs."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from ebmlab.records import Metric, Stored


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class _Line(_Strict):
    name: str
    overrides: list[str] = []


class Row(_Line):
    by_column: dict[str, list[str]] = {}  # more overrides, for single cells


class Column(_Line):
    metric: str = ""  # by default the first that the experiment declares
    label: str = ""  # shown in place of the name; unlike the name, it may refer to settings
    optional: bool = False  # if its data is missing, leave it empty and run the rest
    # If set, each row's β is chosen from a pilot run to give this ratio. A negative one gives a negative β.
    gradient_ratio: float | None = None

    @property
    def heading(self) -> str:
        return self.label or self.name


class Published(_Strict):
    source: str
    # row -> column -> a figure, or [mean, SEM]
    values: dict[str, dict[str, float | tuple[float, float]]]

    def figure(self, row: str, column: str) -> tuple[float, ...]:
        value = self.values.get(row, {}).get(column, ())
        return value if isinstance(value, tuple) else (value,)


class Claim(_Strict):
    """`row` beats `baseline` in `column` by `by`: in the metric's unit, or in percent if `relative`."""

    row: str
    baseline: str
    column: str
    by: float = Field(ge=0)
    relative: bool = False
    paper_metrics: list[str] = []  # if given, any other metric is a substitute


class Contrasts(_Strict):
    """Effects that nobody claimed: every other row against `row`, or every other column against `column`."""

    row: str | None = None
    column: str | None = None
    columns: list[str] = []  # where to compare; all with a better direction, if empty

    @model_validator(mode="after")
    def _one_baseline(self) -> Self:
        if (self.row is None) == (self.column is None):
            raise ValueError("give either a row or a column as the baseline")
        return self


class _Figure(_Strict):
    name: Annotated[str, Field(pattern=r"^[\w-]+$")]  # part of a file name
    title: str = ""
    rows: list[str] = []  # all, if empty
    columns: list[str] = []  # the first, if empty


class ImagesFigure(_Figure):
    """A stored image of each row's first seed."""

    kind: Literal["images"]
    image: str
    x_label: str = ""


class CurvesFigure(_Figure):
    """Columns of metrics.csv: a panel for each, with a line for each row."""

    kind: Literal["curves"]
    curves: list[str] = Field(min_length=1)
    against: str = "step"


class TrendFigure(_Figure):
    """The table's columns along the x axis, with a line for each row."""

    kind: Literal["trend"]
    x_label: str = ""


class SweepFigure(_Figure):
    """Metrics against a setting or another metric, with a point for each column.

    Each row gets a line of panels, and each entry of `panels` lists one panel's metrics.
    """

    kind: Literal["sweep"]
    against: str  # a metric, or a dotted config key
    panels: list[list[str]] = Field(min_length=1)  # an empty list stands for the columns' own metric
    x_label: str = ""


class FieldsFigure(_Figure):
    """Stored functions on the plane, from each row's first seed, on one colour scale."""

    kind: Literal["fields"]
    field: str
    reference: str | None = None  # a field of the first row, drawn before the others
    label: str = ""  # of the colour scale
    saturated: float = Field(0.001, ge=0, lt=1)  # the share of cells above the scale's top


class DistanceFigure(_Figure):
    """How far each row's weights are from those of `baseline`'s run with the same seed, over training."""

    kind: Literal["distance"]
    baseline: str


class CostFigure(_Figure):
    """Each row's metric against its training time, with any snapshots that were scored on the way."""

    kind: Literal["cost"]


FigureSpec = Annotated[
    ImagesFigure | CurvesFigure | TrendFigure | SweepFigure | FieldsFigure | DistanceFigure | CostFigure,
    Field(discriminator="kind"),
]


class Study(_Strict):
    title: str
    base: list[str] = []
    seeds: dict[str, PositiveInt]  # how many at each budget, counted from 0
    rows: list[Row] = Field(min_length=1)
    columns: list[Column] = Field(min_length=1)
    floor: str | None = None  # a trivial row: cells that do not beat it are flagged
    published: Published = Published(source="", values={})
    claims: list[Claim] = []
    contrasts: Contrasts | None = None
    figures: list[FigureSpec] = []
    notes: list[str] = []

    def column(self, name: str) -> Column:
        return next(column for column in self.columns if column.name == name)

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        rows = [*self.published.values, *([self.floor] if self.floor else [])]
        columns = [name for figures in self.published.values.values() for name in figures]
        columns += [name for row in self.rows for name in row.by_column]
        for claim in self.claims:
            rows += [claim.row, claim.baseline]
            columns.append(claim.column)
        if contrasts := self.contrasts:
            rows += filter(None, [contrasts.row])
            columns += filter(None, [contrasts.column, *contrasts.columns])
        for figure in self.figures:
            rows += [*figure.rows, *([figure.baseline] if isinstance(figure, DistanceFigure) else [])]
            columns += figure.columns
        for kind, declared, used in (("row", self.rows, rows), ("column", self.columns, columns)):
            names = [entry.name for entry in declared]
            if len(set(names)) < len(names):
                raise ValueError(f"two {kind}s have the same name")
            if unknown := [name for name in used if name not in names]:
                raise ValueError(f"there is no {kind} {unknown[0]!r}. The {kind}s: {', '.join(names)}")
        return self


class RunReference(BaseModel):
    seed: int
    folder: str  # relative to the runs folder, so that it can be moved
    evaluation: str


class Cell(BaseModel):
    row: str
    column: str
    runs: list[RunReference]
    missing: str = ""  # why there are no runs


class Manifest(Stored):
    name: str
    budget: str
    command: str
    created: str
    study: Study
    metrics: dict[str, Metric]
    cells: list[Cell]
    stand_ins: list[str] = []  # "X in place of Y", for each data set that was replaced
    changes: list[str] = []  # the settings that differ from budget=paper
    any_code: bool = False  # whether `reuse=any_code` took runs that other code made
    pilots: list[RunReference] = []  # runs that chose its settings, and are in no cell

    def path(self, runs_dir: Path) -> Path:
        return runs_dir / "studies" / f"{self.name}-{self.budget}.json"

    def write(self, path: Path) -> None:
        """Also keep it under a name of its own, which another machine's manifest cannot overwrite."""
        content = self.model_dump_json(exclude={"command", "created"}).encode()
        super().write(
            path.parent / "versions" / f"{path.stem}-{hashlib.sha256(content).hexdigest()[:12]}.json"
        )
        super().write(path)


def latest_manifests(runs_dir: Path) -> list[Manifest]:
    """Each study's most recent manifest."""
    manifests = sorted(map(Manifest.read, runs_dir.glob("studies/*.json")), key=lambda m: m.created)
    return list({manifest.name: manifest for manifest in manifests}.values())
