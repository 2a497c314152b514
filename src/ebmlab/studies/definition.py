"""Reading a study, with the overrides given on the command line."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf, open_dict
from pydantic import ValidationError

from ebmlab.errors import InputError
from ebmlab.manifests import Column, Row, Study
from ebmlab.records import explain
from ebmlab.runs.config import Config, compose, explained, options, parse, plain

_OVERRIDES: Any = {"base": True} | {
    key: {"__all__": {"overrides", "by_column"}} for key in ("rows", "columns")
}


@dataclass(frozen=True)
class Definition:
    name: str
    study: Study
    overrides: list[str]  # the user's, for every run
    first_config: Config
    launching: Sequence[str] = ()  # the user's overrides of Hydra's own settings

    @property
    def seeds(self) -> range:
        return range(self.study.seeds[self.first_config["budget"]])

    def cell_overrides(self, row: Row, column: Column) -> list[str]:
        return _cell_overrides(self.study, row, column)


def load_study(name: str, overrides: Sequence[str]) -> Definition:
    """Call it within `search_path`. Keys that start with `study.` change the study itself."""
    if name not in options("study"):
        raise InputError(f"there is no study {name!r}. Choose one of: {', '.join(options('study'))}")
    parsed = parse(overrides)
    if sweeps := [override.input_line for override in parsed if override.is_sweep_override()]:
        raise InputError(f"{sweeps[0]} is a sweep, which `ebmlab train -m` runs; a study takes single values")
    for_study = [str(o.input_line) for o in parsed if o.key_or_group.startswith("study.")]
    for_hydra = [str(o.input_line) for o in parsed if o.is_hydra_override()]
    for_runs = [str(o.input_line) for o in parsed if o.input_line not in (*for_study, *for_hydra)]
    node = compose(for_study, f"study/{name}").get("study", OmegaConf.create())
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
    for key in (override.key_or_group for override in parsed):
        if key == "seed":
            raise InputError(
                f"a study chooses its seeds: set study.seeds.{first_config['budget']}=N for N of them"
            )
        if key in varied:
            raise InputError(f"{name} sets {key} in its rows or columns, so your value would be ignored")
    if first_config["budget"] not in study.seeds:
        raise InputError(f"study.seeds has no entry for budget={first_config['budget']}")
    return Definition(name, study, for_runs, first_config, for_hydra)


def _cell_overrides(study: Study, row: Row, column: Column) -> list[str]:
    return [*study.base, *column.overrides, *row.overrides, *row.by_column.get(column.name, ())]


def _validated(values: Any) -> Study:
    try:
        return Study.model_validate(values)
    except ValidationError as error:
        raise InputError(explain(error, "study")) from None
