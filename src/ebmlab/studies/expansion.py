"""From a study's YAML and a command's overrides to checked runs, and the manifest that lists them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf, open_dict
from pydantic import ValidationError

from ebmlab.errors import InputError, MissingDataError
from ebmlab.runs.config import Config, compose, explained, options, parse, plain, search_path
from ebmlab.runs.run import Run
from ebmlab.store.archive import echoes, result_settings
from ebmlab.store.manifests import Cell, Column, Manifest, Row, RunReference, Study
from ebmlab.store.records import TRAINING_TIME, Metric, dotted, explain
from ebmlab.tracking.client import cell_group

_OVERRIDES: Any = {"base": True} | {
    key: {"__all__": {"overrides", "by_column"}} for key in ("rows", "columns")
}
MAX_RUNS = 10_000
FIRST_SEEDS = 3  # of a study whose own file says `auto`
# Keys that a study's file may leave out, and that need no + on the command line.
_OPTIONAL_KEY = re.compile(
    r"study\.(placebo|floor|first_seed|max_seeds|max_core_hours"
    r"|planned\.\w+|columns\.\d+\.(better|page_only))="
)


@dataclass(frozen=True)
class StudyRequest:
    """A study as one command asks for it. Nothing outside this package holds one."""

    name: str
    study: Study
    overrides: list[str]  # the user's, for every run
    first_config: Config
    seeds: int  # of each cell, to begin with
    launching: Sequence[str] = ()  # the user's overrides of Hydra's own settings
    # How many `auto` has raised that to, for the cells with these overrides.
    more_seeds: Mapping[tuple[str, ...], int] = field(default_factory=dict)

    @property
    def budget(self) -> str:
        return str(self.first_config["budget"])

    def cell_overrides(self, row: Row, column: Column) -> tuple[str, ...]:
        return _cell_overrides(self.study, row, column)

    def cell_seeds(self, row: Row, column: Column) -> int:
        return self.more_seeds.get(self.cell_overrides(row, column), self.seeds)


def load_study(name: str, overrides: Sequence[str]) -> StudyRequest:
    """Call it within `search_path`. Keys that start with `study.` change the study itself."""
    if name not in options("study"):
        raise InputError(f"there is no study {name!r}. Choose one of: {', '.join(options('study'))}")
    parsed = parse(overrides)
    if sweeps := [override.input_line for override in parsed if override.is_sweep_override()]:
        raise InputError(f"{sweeps[0]} is a sweep, which `ebmlab train -m` runs; a study takes single values")
    for_study = [str(o.input_line) for o in parsed if o.key_or_group.startswith("study.")]
    for_hydra = [str(o.input_line) for o in parsed if o.is_hydra_override()]
    for_runs = [str(o.input_line) for o in parsed if o.input_line not in (*for_study, *for_hydra)]
    forced = ["++" + line if _OPTIONAL_KEY.match(line) else line for line in for_study]
    node = compose(forced, f"study/{name}").get("study", OmegaConf.create())
    as_written = _validated(OmegaConf.to_container(node))
    config = compose([*_cell_overrides(as_written, as_written.rows[0], as_written.columns[0]), *for_runs])
    first_config = plain(config)

    # Text may refer to the runs' settings, as in `fid_${evaluation.extractor}`. Overrides stay as they
    # are written, so that each run resolves them against its own config.
    with explained(), open_dict(config):
        config.study = as_written.model_dump(mode="json", exclude=_OVERRIDES)
    study = _validated(plain(config)["study"])
    study.base, study.rows = as_written.base, as_written.rows
    for column, written in zip(study.columns, as_written.columns, strict=True):
        column.overrides = written.overrides

    own = [line.overrides for line in (*study.rows, *study.columns)]
    own += [overrides for row in study.rows for overrides in row.by_column.values()]
    varied = {override.key_or_group for overrides in own for override in parse(overrides)}
    budget = first_config["budget"]
    for key in (override.key_or_group for override in parsed):
        if key == "seed":
            raise InputError(f"a study chooses its seeds: set study.seeds.{budget}=N for N of them, or auto")
        if key in varied:
            raise InputError(f"{name} sets {key} in its rows or columns, so your value would be ignored")
        if key.startswith("study.max_") and study.seeds.get(budget) != "auto":
            raise InputError(f"{key} would be ignored without study.seeds.{budget}=auto")
    if budget not in study.seeds:
        raise InputError(f"study.seeds has no entry for budget={budget}")
    if unknown := [key for key in study.planned if key not in study.seeds]:
        raise InputError(f"study.planned.{unknown[0]} names no budget of study.seeds")
    seeds = study.seeds[budget]
    if seeds == "auto":
        if not study.claims:
            raise InputError(f"study.seeds.{budget}=auto adds seeds to decide claims, and {name} has none")
        usual = OmegaConf.select(compose([], f"study/{name}"), f"study.seeds.{budget}")
        seeds = study.planned.get(budget) or (usual if isinstance(usual, int) and usual > 1 else FIRST_SEEDS)
        if seeds > study.max_seeds:
            raise InputError(f"{name} begins with {seeds} seeds, more than study.max_seeds={study.max_seeds}")
    return StudyRequest(name, study, for_runs, first_config, seeds, for_hydra)


def _cell_overrides(study: Study, row: Row, column: Column) -> tuple[str, ...]:
    return (*study.base, *column.overrides, *row.overrides, *row.by_column.get(column.name, ()))


def _validated(values: Any) -> Study:
    try:
        return Study.model_validate(values)
    except ValidationError as error:
        raise InputError(explain(error, "study")) from None


def expand(
    request: StudyRequest, config_dir: str | None, command: str, elsewhere: bool = False
) -> tuple[Manifest, list[Run]]:
    """Check every run. The runs come without repeats: needed runs first, then seed by seed."""
    from ebmlab.runs.checks import Checker  # imports torch, so a worker calls this

    study, checker, composed = request.study, Checker(elsewhere), cache(compose)

    @cache  # resolving takes as long as checking, and columns often share their runs
    def resolved(overrides: tuple[str, ...], seed: int, complete: bool = True) -> Config:
        config = composed(overrides)
        config.seed = seed
        return plain(config, complete)

    counts = [request.cell_seeds(row, column) for row in study.rows for column in study.columns]
    if sum(counts) > MAX_RUNS:
        raise InputError(f"the study has more than {MAX_RUNS:,} rows × columns × seeds")
    cells: list[Cell] = []
    runs: dict[tuple[str, str], Run] = {}
    metrics: dict[str, Metric] = {}
    changes: dict[str, set[str]] = defaultdict(set)
    # A study with no claims may be pointed at another experiment, whose own protocol is then the reference.
    subject = [] if study.claims else [o for o in request.overrides if o.startswith("experiment=")]
    with search_path(config_dir):
        for row, column in ((row, column) for row in study.rows for column in study.columns):
            overrides = request.cell_overrides(row, column)
            cells.append(cell := Cell(row=row.name, column=column.name, runs=[]))
            try:
                for seed in range(study.first_seed, study.first_seed + request.cell_seeds(row, column)):
                    run = checker.check(resolved((*overrides, *request.overrides), seed))
                    group = cell_group(request.name, row, column)
                    runs.setdefault((run.id, run.evaluation), replace(run, group=group))
                    cell.runs.append(RunReference(seed=seed, folder=run.name, evaluation=run.evaluation))
            except MissingDataError as error:
                if not column.optional:
                    raise
                # Reports get shared, so they do not name this machine's folders.
                data_dir = Path(composed((*overrides, *request.overrides)).data_dir).expanduser()
                cell.missing = str(error).replace(str(data_dir), "<data_dir>")
                continue
            if not (column.metric or run.metrics):
                raise InputError(
                    f"the column {column.name!r} needs a metric, as its experiment declares none"
                )
            if not column.metric:
                column.metric = next(iter(run.metrics))
                if (note := f"Columns that name no metric show {column.metric}.") not in study.notes:
                    study.notes.insert(0, note)
            if column.metric == TRAINING_TIME:
                metrics[TRAINING_TIME] = Metric(unit="s")
            elif run.metrics and column.metric not in run.metrics:
                choices = ", ".join(run.metrics)
                raise InputError(f"the column {column.name!r} wants {column.metric}; the runs give {choices}")
            metrics |= run.metrics
            compared = [
                ("", run, [*overrides, *subject]),
                *((f"{n}: ", need, need.overrides) for n, need in run.needs.items()),
            ]
            for prefix, one, asked in compared:
                paper = resolved((*asked, "budget=paper"), one.config["seed"], complete=False)
                for key, change in _changes(one, paper):
                    changes[prefix + key].add(change)

    needed = {(need.id, need.evaluation): need for run in runs.values() for need in run.needs.values()}
    ordered = needed | dict(sorted(runs.items(), key=lambda item: item[1].config["seed"]))
    stand_ins = {f"{p.data_name} in place of {p.stands_in_for}" for p in runs.values() if p.stands_in_for}
    manifest = Manifest(
        name=request.name,
        budget=request.budget,
        command=command,
        created=datetime.now(UTC).isoformat(),
        study=study,
        metrics=metrics,
        cells=cells,
        stand_ins=sorted(stand_ins),
        any_code=any(run.other_code for run in ordered.values()),
        changes=[f"{key}={' or '.join(sorted(values))}" for key, values in changes.items()],
    )
    if isinstance(full := study.seeds.get("paper"), int) and full != max(counts):
        manifest.changes.append(f"seeds={max(counts)} ({full})")
    for column in (study.column(claim.column) for claim in study.claims):
        if not manifest.better(column) and any(cell.runs for cell in cells if cell.column == column.name):
            raise InputError(
                f"a claim is made about {column.metric}, which has no better direction: give the column "
                f"{column.name!r} `better: higher` or `better: lower`"
            )
    return manifest, list(ordered.values())


def _changes(run: Run, paper: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each setting that differs from the paper's, with the paper's value in brackets."""
    theirs = dotted(paper)
    ours = result_settings(run.config, run.provenance_keys)
    ignored = {"tag", *echoes([ours, theirs])}
    for key, value in ours.items():
        if key not in ignored and value != theirs.get(key):
            yield key, f"{_shown(value)} ({_shown(theirs.get(key))})"


def _shown(value: Any) -> str:
    return "unset" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
