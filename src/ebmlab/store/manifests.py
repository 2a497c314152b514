"""A study as stored: the schema of its YAML, and the manifest that lists its runs."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ebmlab.store.records import Metric, Stored

PLACEBO, PLACEBO_OVERRIDE = "Placebo", "++experiment.placebo=true"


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
    better: Literal["higher", "lower"] | None = None  # by default what the experiment declares
    page_only: bool = False  # leave it out of the terminal's table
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
    # column -> the metrics that are on the scale of its figures; a column that is not named has any
    metrics: dict[str, list[str]] = {}

    def figure(self, row: str, column: str) -> tuple[float, ...]:
        value = self.values.get(row, {}).get(column, ())
        return value if isinstance(value, tuple) else (value,)

    def decimals(self, column: str) -> int:
        """Those of the most precise figure: YAML drops trailing zeros."""
        numbers = (number for row in self.values for number in self.figure(row, column))
        return max((len(f"{number:.10f}".rstrip("0").partition(".")[2]) for number in numbers), default=0)


class Claim(_Strict):
    """A claim says that `row` beats `baseline` in `column` by at least the size `by`.

    `by` and `margin` are in the metric's unit, or in percent of the baseline if `relative` is set.
    """

    row: str
    baseline: str
    column: str
    by: float = Field(ge=0)
    relative: bool = False
    margin: float | None = Field(None, ge=0)  # A smaller effect is negligible. The default is `by` / 10.
    paper_metrics: list[str] = []  # If these are given, any other metric is a substitute.

    @model_validator(mode="after")
    def _check_margin(self) -> Self:
        if self.by and self.margin is not None and self.margin >= self.by:
            raise ValueError("margin must be less than by, or the claimed gain would itself be negligible")
        return self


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


class SettingFigure(_Figure):
    """Each column's metric against a numeric setting, with a point for each row."""

    kind: Literal["setting"]
    against: str = "beta"
    lines: dict[str, list[str]] = {}  # each line's label and rows; one line of all rows, if empty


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


class LengthsFigure(_Figure):
    """Each row's Fréchet distance against the length of its chains."""

    kind: Literal["lengths"]


class TrialsFigure(_Figure):
    """The rows as points, against each setting that their overrides give and in the order of the cells."""

    kind: Literal["trials"]
    logarithmic: dict[str, bool]  # each setting, and whether its axis is


FigureSpec = Annotated[
    ImagesFigure
    | CurvesFigure
    | TrendFigure
    | SweepFigure
    | SettingFigure
    | FieldsFigure
    | DistanceFigure
    | CostFigure
    | LengthsFigure
    | TrialsFigure,
    Field(discriminator="kind"),
]


class Study(_Strict):
    title: str
    base: list[str] = []
    seeds: dict[str, PositiveInt | Literal["auto"]]  # how many at each budget
    first_seed: NonNegativeInt = 0  # a later one gives seeds that no earlier study has seen
    # How many were fixed before any result was seen. A manifest keeps this when seeds are added.
    planned: dict[str, Annotated[int, Field(ge=2)]] = {}
    max_seeds: PositiveInt = 20  # where `auto` stops
    max_core_hours: PositiveFloat | None = None
    rows: list[Row] = Field(min_length=1)
    columns: list[Column] = Field(min_length=1)
    floor: str | None = None  # a trivial row: cells that do not beat it are flagged
    placebo: bool | str = False  # the row that the row "Placebo" repeats; true for the baseline
    published: Published = Published(source="", values={})
    claims: list[Claim] = []
    contrasts: Contrasts | None = None
    figures: list[FigureSpec] = []
    labels: dict[str, str] = {}  # for axes: the words for a metric, a curve or a dotted setting
    notes: list[str] = []

    def column(self, name: str) -> Column:
        return next(column for column in self.columns if column.name == name)

    @model_validator(mode="after")
    def _add_placebo(self) -> Self:
        """A study's own row of that name stands, as does the one that an earlier validation added."""
        names = [row.name for row in self.rows]
        if self.placebo is True:
            contrasted = self.contrasts.row if self.contrasts else None
            self.placebo = self.claims[0].baseline if self.claims else contrasted or names[0]
        if self.placebo in names and PLACEBO not in names:
            row = self.rows[place := names.index(self.placebo)]
            changes = {"name": PLACEBO, "overrides": [*row.overrides, PLACEBO_OVERRIDE]}
            self.rows.insert(place + 1, row.model_copy(update=changes, deep=True))
        return self

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        rows = [*self.published.values, *(str(name) for name in (self.floor, self.placebo) if name)]
        columns = [name for figures in self.published.values.values() for name in figures]
        columns += [*self.published.metrics, *(name for row in self.rows for name in row.by_column)]
        for claim in self.claims:
            rows += [claim.row, claim.baseline]
            columns.append(claim.column)
        if contrasts := self.contrasts:
            rows += filter(None, [contrasts.row])
            columns += filter(None, [contrasts.column, *contrasts.columns])
        for figure in self.figures:
            rows += [*figure.rows, *([figure.baseline] if isinstance(figure, DistanceFigure) else [])]
            rows += [row for line in getattr(figure, "lines", {}).values() for row in line]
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
    capped: str = ""  # the cap at which `seeds: auto` left a claim undecided
    pilots: list[RunReference] = []  # runs that chose its settings, and are in no cell
    best: str = ""  # of a search: the command that scores its best settings on test data

    def better(self, column: Column) -> Literal["higher", "lower"] | None:
        return column.better or self.metrics.get(column.metric, Metric()).better

    def runs(self) -> list[RunReference]:
        return [*self.pilots, *(run for cell in self.cells for run in cell.runs)]

    def path(self, runs_dir: Path) -> Path:
        return runs_dir / "studies" / f"{self.name}-{self.budget}.json"

    def write(self, path: Path) -> None:
        """Also keep it under a name of its own, which another machine's manifest cannot overwrite."""
        content = self.model_dump_json(exclude={"command", "created"}).encode()
        version = path.parent / "versions" / f"{path.stem}-{hashlib.sha256(content).hexdigest()[:12]}.json"
        if not version.exists():  # its date tells which plan came first
            super().write(version)
        super().write(path)


def latest_manifests(runs_dir: Path) -> list[Manifest]:
    """Each study's most recent manifest."""
    manifests = sorted(map(Manifest.read, runs_dir.glob("studies/*.json")), key=lambda m: m.created)
    return list({manifest.name: manifest for manifest in manifests}.values())
