"""Define the schema of a study's YAML file, and the manifest that lists the study's runs."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ebmlab.reports.directions import Better
from ebmlab.store.records import Metric, Stored
from ebmlab.studies.catalogue import Group

PLACEBO = "Placebo"  # the name of the row that repeats another with its initial weights barely moved
PLACEBO_OVERRIDE = "++experiment.placebo=true"


class _Strict(BaseModel):
    """Refuse unknown keys and numbers that are not finite, and read a name such as 0.1 as text."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class _Line(_Strict):
    """A row and a column both have a name, and Hydra overrides for their runs."""

    name: str
    overrides: list[str] = []


class Row(_Line):
    """A row is one method or setting in a study's table."""

    by_column: dict[str, list[str]] = {}  # further overrides for single cells, by the column's name


class Column(_Line):
    """A column shows one metric. With overrides, it also has runs of its own."""

    metric: str = ""  # The default is the first metric that the experiment declares.
    label: str = ""  # This is shown in place of the name. Unlike the name, it may refer to settings.
    better: Better | None = None  # The default is what the experiment declares.
    page_only: bool = False  # If set, the terminal's table leaves the column out.
    optional: bool = False  # If set and the column's data is missing, the rest of the study still runs.
    # If set, each row's β is chosen from a pilot run to give this ratio. A negative one gives a negative β.
    gradient_ratio: float | None = None

    @property
    def heading(self) -> str:
        """Return the column's label, or else its name."""
        return self.label or self.name


class Published(_Strict):
    """These are a paper's figures, which a report shows beside ours."""

    source: str
    # By row and then by column, each figure is one number or [mean, SEM].
    values: dict[str, dict[str, float | tuple[float, float]]]
    # By column, these metrics are on the scale of its figures. In a column that is not named, any metric is.
    metrics: dict[str, list[str]] = {}

    def figure(self, row: str, column: str) -> tuple[float, ...]:
        """Return a cell's figure as (mean,) or (mean, SEM), or () if the paper has none."""
        value = self.values.get(row, {}).get(column, ())
        return value if isinstance(value, tuple) else (value,)

    def decimals(self, column: str) -> int:
        """Count the decimals of the column's most precise figure, as YAML drops the others' final zeros."""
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
    margin: Annotated[float, Field(ge=0)] | None = None  # A smaller effect is negligible. Default: by / 10.
    paper_metrics: list[str] = []  # If these are given, any other metric is a substitute.

    @model_validator(mode="after")
    def _check_margin(self) -> Self:
        if self.by and self.margin is not None and self.margin >= self.by:
            raise ValueError("margin must be less than by, or the claimed gain would itself be negligible")
        return self


class Contrasts(_Strict):
    """Contrasts compare every other row with `row`, or every other column with `column`, without a claim."""

    row: str | None = None
    column: str | None = None
    columns: list[str] = []  # By default, every column that has a better direction is compared.

    @model_validator(mode="after")
    def _one_baseline(self) -> Self:
        if (self.row is None) == (self.column is None):
            raise ValueError("give either a row or a column as the baseline")
        return self


class _Figure(_Strict):
    """Every kind of figure has these settings."""

    name: Annotated[str, Field(pattern=r"^[\w-]+$")]  # This becomes part of a file's name.
    title: str = ""
    rows: list[str] = []  # The default is all rows.
    columns: list[str] = []  # The default is the first column.


class ImagesFigure(_Figure):
    """Show a stored image from each row's first seed."""

    kind: Literal["images"]
    image: str
    x_label: str = ""


class CurvesFigure(_Figure):
    """Plot columns of metrics.csv, each in a panel of its own, with a line for each row."""

    kind: Literal["curves"]
    curves: list[str] = Field(min_length=1)
    against: str = "step"


class TrendFigure(_Figure):
    """Plot the table's columns along the x axis, with a line for each row."""

    kind: Literal["trend"]
    x_label: str = ""


class SweepFigure(_Figure):
    """Plot metrics against a setting or another metric, with a point for each column.

    Each row gets a line of panels, and each entry of `panels` lists one panel's metrics.
    """

    kind: Literal["sweep"]
    against: str  # a metric, or a dotted config key
    panels: list[list[str]] = Field(min_length=1)  # An empty list stands for the columns' own metric.
    x_label: str = ""


class SettingFigure(_Figure):
    """Plot each column's metric against a numeric setting, with a point for each row."""

    kind: Literal["setting"]
    against: str = "beta"
    lines: dict[str, list[str]] = {}  # This maps a line's label to its rows. By default one line has all.


class FieldsFigure(_Figure):
    """Show stored functions on the plane, from each row's first seed, on one colour scale."""

    kind: Literal["fields"]
    field: str
    reference: str | None = None  # This field of the first row is drawn before the others.
    label: str = ""  # the label of the colour scale
    saturated: float = Field(0.001, ge=0, lt=1)  # the share of cells above the scale's top


class DistanceFigure(_Figure):
    """Plot how far each row's weights move from those of `baseline`'s run with the same seed."""

    kind: Literal["distance"]
    baseline: str


class CostFigure(_Figure):
    """Plot each row's metric against its training time, with any snapshots that were scored on the way."""

    kind: Literal["cost"]


class LengthsFigure(_Figure):
    """Plot each row's Fréchet distance against the length of its chains."""

    kind: Literal["lengths"]


class TrialsFigure(_Figure):
    """Plot the rows as points, against each setting in their overrides and against the cells' order."""

    kind: Literal["trials"]
    logarithmic: dict[str, bool]  # This says for each setting whether its axis is logarithmic.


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
    """A study is a table of runs, with the claims, contrasts and figures that its report gives."""

    title: str
    # These two only help a reader to choose a study, so a manifest does not store them.
    group: Group | None = Field(default=None, exclude=True)
    question: str = Field(default="", exclude=True)  # one line that says what the study asks
    base: list[str] = []  # the overrides that all runs share
    seeds: dict[str, PositiveInt | Literal["auto"]]  # the number of seeds at each budget
    first_seed: NonNegativeInt = 0  # A later one gives seeds that no earlier study has seen.
    # This many seeds were fixed before any result was seen. A manifest keeps it when seeds are added.
    planned: dict[str, Annotated[int, Field(ge=2)]] = {}
    max_seeds: PositiveInt = 20  # `auto` stops here, or at `max_core_hours`.
    max_core_hours: PositiveFloat | None = None
    rows: list[Row] = Field(min_length=1)
    columns: list[Column] = Field(min_length=1)
    floor: str | None = None  # This names a trivial row. Cells that do not beat it are flagged.
    placebo: bool | str = False  # The row "Placebo" repeats this row. True means the first baseline.
    published: Published = Published(source="", values={})
    claims: list[Claim] = []
    contrasts: Contrasts | None = None
    figures: list[FigureSpec] = []
    labels: dict[str, str] = {}  # Axes and headings use these for a metric, a curve or a dotted setting.
    notes: list[str] = []

    def column(self, name: str) -> Column:
        """Return the column of this name."""
        return next(column for column in self.columns if column.name == name)

    @model_validator(mode="after")
    def _add_placebo(self) -> Self:
        """Insert the row "Placebo" after the row that it repeats, unless the study has one already."""
        names = [row.name for row in self.rows]
        if self.placebo is True:
            contrasted = self.contrasts.row if self.contrasts else None
            self.placebo = self.claims[0].baseline if self.claims else contrasted or names[0]
        if self.placebo in names and PLACEBO not in names:
            position = names.index(self.placebo)
            repeated = self.rows[position]
            changes = {"name": PLACEBO, "overrides": [*repeated.overrides, PLACEBO_OVERRIDE]}
            self.rows.insert(position + 1, repeated.model_copy(update=changes, deep=True))
        return self

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        _check_references("row", self.rows, self._referenced_rows())
        _check_references("column", self.columns, self._referenced_columns())
        return self

    def _referenced_rows(self) -> Iterator[str]:
        yield from self.published.values
        yield from (str(name) for name in (self.floor, self.placebo) if name)
        for claim in self.claims:
            yield from (claim.row, claim.baseline)
        if self.contrasts and self.contrasts.row:
            yield self.contrasts.row
        for figure in self.figures:
            yield from figure.rows
            if isinstance(figure, DistanceFigure):
                yield figure.baseline
            if isinstance(figure, SettingFigure):
                for rows in figure.lines.values():
                    yield from rows

    def _referenced_columns(self) -> Iterator[str]:
        for figures in self.published.values.values():
            yield from figures
        yield from self.published.metrics
        for row in self.rows:
            yield from row.by_column
        yield from (claim.column for claim in self.claims)
        if self.contrasts:
            yield from (name for name in (self.contrasts.column, *self.contrasts.columns) if name)
        for figure in self.figures:
            yield from figure.columns


def _check_references(kind: str, declared: Sequence[_Line], referenced: Iterable[str]) -> None:
    """Check that the rows or columns have distinct names, and that the study refers to no others."""
    names = [line.name for line in declared]
    if len(set(names)) < len(names):
        raise ValueError(f"two {kind}s have the same name. Rename one of them")
    if unknown := [name for name in referenced if name not in names]:
        raise ValueError(f"there is no {kind} {unknown[0]!r}. The {kind}s: {', '.join(names)}")


class RunReference(BaseModel):
    """A reference names a run, and the evaluation of it that a cell shows."""

    seed: int
    folder: str  # This is relative to the runs folder, so that the runs folder can be moved.
    evaluation: str


class Cell(BaseModel):
    """A cell lists the runs of one row and column, one for each seed."""

    row: str
    column: str
    runs: list[RunReference]
    missing: str = ""  # why there are no runs


class Manifest(Stored):
    """A manifest stores a study at one budget, with the runs in each of its cells."""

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
    pilots: list[RunReference] = []  # These runs chose the study's settings, and are in no cell.
    best: str = ""  # For a search, this command scores the best settings on test data.

    def better(self, column: Column) -> Better | None:
        """Return the direction that the column gives, or else the one that its metric declares."""
        return column.better or self.metrics.get(column.metric, Metric()).better

    def runs(self) -> list[RunReference]:
        """Return the pilot runs and the runs of every cell."""
        return [*self.pilots, *(run for cell in self.cells for run in cell.runs)]

    def path(self, runs_dir: Path) -> Path:
        """Return where a runs folder keeps the latest version of this manifest."""
        return runs_dir / "studies" / f"{self.name}-{self.budget}.json"

    def write(self, path: Path) -> None:
        """Write the manifest, and a copy named by its hash, which another machine's cannot overwrite."""
        content = self.model_dump_json(exclude={"command", "created"}).encode()
        version = path.parent / "versions" / f"{path.stem}-{hashlib.sha256(content).hexdigest()[:12]}.json"
        if not version.exists():  # The first copy's date tells which plan came first.
            super().write(version)
        super().write(path)


def latest_manifests(runs_dir: Path) -> list[Manifest]:
    """Return each study's most recent manifest."""
    manifests = sorted(map(Manifest.read, runs_dir.glob("studies/*.json")), key=lambda m: m.created)
    return list({manifest.name: manifest for manifest in manifests}.values())
