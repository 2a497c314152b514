"""Read a study's YAML together with a command's overrides. This module does not import torch."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict
from pydantic import ValidationError

from ebmlab.errors import InputError
from ebmlab.runs.config import BETA_KEYS, compose, explained, key_of, options, parse, plain
from ebmlab.runs.precedence import command_line_notes, keys_set_by, merged, replacements, yielding_to
from ebmlab.store.manifests import Column, Row, Study
from ebmlab.store.records import Config, explain

FIRST_SEEDS = 3  # A study whose own file says `auto` begins with this many.
# The fields of a study that hold overrides, in the form that pydantic's `exclude` takes.
_OVERRIDE_FIELDS: Any = {
    "base": True,
    "rows": {"__all__": {"overrides", "by_column"}},
    "columns": {"__all__": {"overrides"}},
}
# A study's file may leave these keys out, and they need no + on the command line.
_OPTIONAL_KEY = re.compile(
    r"study\.(placebo|floor|first_seed|max_seeds|max_core_hours"
    r"|planned\.\w+|columns\.\d+\.(better|page_only))="
)


@dataclass(frozen=True)
class StudyRequest:
    """A request holds a study as one command asks for it."""

    name: str
    study: Study
    overrides: list[str]  # the command line's overrides, which apply to every run
    first_config: Config  # the config of the first cell
    seeds: int  # how many seeds each cell has to begin with
    launching: Sequence[str] = ()  # the command line's overrides of Hydra's own settings
    # How many seeds `auto` has given to a cell, under the cell's overrides.
    more_seeds: Mapping[tuple[str, ...], int] = field(default_factory=dict)
    notes: Sequence[str] = ()  # lines to print about the command line

    @property
    def budget(self) -> str:
        return str(self.first_config["budget"])

    def cell_overrides(self, row: Row, column: Column) -> tuple[str, ...]:
        """Return the overrides that the study gives a cell. The command line's go after them."""
        return _cell_overrides(self.study, row, column, self.overrides)

    def cell_seeds(self, row: Row, column: Column) -> int:
        """Return how many seeds the cell has."""
        return self.more_seeds.get(self.cell_overrides(row, column), self.seeds)


def load_study(name: str, overrides: Sequence[str]) -> StudyRequest:
    """Read and check a study. Call it within `search_path`.

    An override whose key starts with `study.` changes the study itself. The others go to every run.
    """
    if name not in options("study"):
        raise InputError(f"there is no study {name!r}. Choose one of: {', '.join(options('study'))}")
    for_study, for_hydra, for_runs = _sorted_by_purpose(overrides)
    forced = ["++" + line if _OPTIONAL_KEY.match(line) else line for line in for_study]
    node = compose(forced, f"study/{name}").get("study", OmegaConf.create())
    as_written = _validated(OmegaConf.to_container(node))
    _check_levels(as_written)
    _check_command_line(name, as_written, for_runs)

    first_cell = _cell_overrides(as_written, as_written.rows[0], as_written.columns[0], for_runs)
    config = compose([*first_cell, *for_runs])
    first_config = plain(config)
    study = _with_text_resolved(as_written, config)
    budget = first_config["budget"]
    if any(key_of(line) == "seed" for line in for_runs):
        raise InputError(f"a study chooses its seeds: set study.seeds.{budget}=N for N of them, or auto")
    for key in map(key_of, for_study):
        if key.startswith("study.max_") and study.seeds.get(budget) != "auto":
            raise InputError(f"{key} would be ignored without study.seeds.{budget}=auto")
    seeds = _first_seeds(name, study, budget)
    notes = command_line_notes(overrides)
    return StudyRequest(name, study, for_runs, first_config, seeds, for_hydra, notes=notes)


def _sorted_by_purpose(overrides: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """Return the overrides that are for the study, those for Hydra, and those for the runs."""
    for_study = []
    for_hydra = []
    for_runs = []
    for override in parse(overrides):
        line = str(override.input_line)
        if override.is_sweep_override():
            raise InputError(f"{line} is a sweep, which `ebmlab train -m` runs; a study takes single values")
        if override.key_or_group.startswith("study."):
            for_study.append(line)
        elif override.is_hydra_override():
            for_hydra.append(line)
        else:
            for_runs.append(line)
    return for_study, for_hydra, for_runs


def _validated(values: Any) -> Study:
    try:
        return Study.model_validate(values)
    except ValidationError as error:
        raise InputError(explain(error, "study")) from None


def _cell_overrides(study: Study, row: Row, column: Column, command_line: Sequence[str]) -> tuple[str, ...]:
    base = yielding_to(command_line, study.base)
    return merged(base, _column_overrides(column), row.overrides, row.by_column.get(column.name, ()))


def _column_overrides(column: Column) -> list[str]:
    if column.gradient_ratio is None:
        return column.overrides
    return [*column.overrides, f"gradient_ratio={column.gradient_ratio!r}"]


def _levels_below_base(study: Study) -> Iterator[tuple[str, list[str]]]:
    """Yield the overrides of each column, row and single cell, with the words that name them."""
    for column in study.columns:
        yield f"the column {column.name!r}", _column_overrides(column)
    for row in study.rows:
        yield f"the row {row.name!r}", row.overrides
        for column_name, overrides in row.by_column.items():
            yield f"the row {row.name!r}, in the column {column_name!r},", overrides


def _check_levels(study: Study) -> None:
    """Refuse any override in the study's file that could not take effect."""
    for place, overrides in [("the base", study.base), *_levels_below_base(study)]:
        for override in parse(overrides):
            line, key = override.input_line, override.key_or_group
            if override.is_sweep_override():
                raise InputError(f"{place} has the sweep {line}: give each value a row or a column")
            if key == "seed":
                raise InputError(
                    f"{place} sets {line}, but a study chooses its seeds: use seeds and first_seed"
                )
            if overrides is not study.base and (override.is_hydra_override() or key == "runs_dir"):
                raise InputError(f"{place} sets {line}, but all runs of a study share that: move it to base")
        if replaced := replacements(overrides):
            earlier, later = replaced[0]
            raise InputError(f"{place} gives both {earlier.input_line} and {later.input_line}: keep one")
        if set(map(key_of, overrides)).issuperset(BETA_KEYS):
            raise InputError(f"{place} gives both beta and gradient_ratio, which chooses beta: keep one")


def _check_command_line(name: str, study: Study, overrides: Sequence[str]) -> None:
    """Refuse an override of anything that the rows or the columns set, as they would lose their meaning."""
    varied = {
        key for _, level in _levels_below_base(study) for line in parse(level) for key in keys_set_by(line)
    }
    for override in parse(overrides):
        for key in sorted(keys_set_by(override)):
            rivals = BETA_KEYS if key in BETA_KEYS else (key,)
            clashes = varied.intersection(rivals)
            if override.is_delete():
                clashes |= {other for other in varied if other.startswith(f"{key}.")}
            if clashes:
                raise InputError(
                    f"{name} sets {min(clashes)} in its rows or columns, "
                    f"so either that or your {override.input_line} would be ignored"
                )


def _with_text_resolved(as_written: Study, config: DictConfig) -> Study:
    """Resolve references to the runs' settings in the study's text, as in `fid_${evaluation.extractor}`.

    Overrides stay as they are written, so that each run resolves them against its own config.
    """
    with explained(), open_dict(config):
        config.study = as_written.model_dump(mode="json", exclude=_OVERRIDE_FIELDS)
    study = _validated(plain(config)["study"])
    study.base = as_written.base
    study.rows = as_written.rows
    for column, written in zip(study.columns, as_written.columns, strict=True):
        column.overrides = written.overrides
    return study


def _first_seeds(name: str, study: Study, budget: str) -> int:
    """Return how many seeds each cell has to begin with."""
    if budget not in study.seeds:
        raise InputError(f"study.seeds has no entry for budget={budget}")
    if unknown := [key for key in study.planned if key not in study.seeds]:
        raise InputError(f"study.planned.{unknown[0]} names no budget of study.seeds")
    seeds = study.seeds[budget]
    if seeds != "auto":
        return seeds
    if not study.claims:
        raise InputError(f"study.seeds.{budget}=auto adds seeds to decide claims, and {name} has none")
    in_file = OmegaConf.select(compose([], f"study/{name}"), f"study.seeds.{budget}")
    usual = in_file if isinstance(in_file, int) and in_file > 1 else FIRST_SEEDS
    first = study.planned.get(budget) or usual
    if first > study.max_seeds:
        raise InputError(f"{name} begins with {first} seeds, more than study.max_seeds={study.max_seeds}")
    return first
