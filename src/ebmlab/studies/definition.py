"""Reading a study, with the overrides given on the command line."""

from collections.abc import Sequence
from dataclasses import dataclass

from omegaconf import OmegaConf, open_dict
from pydantic import ValidationError

from ebmlab.errors import InputError
from ebmlab.records.stored import explain
from ebmlab.records.study import Column, Row, Study
from ebmlab.runs.composition import Config, compose, explained, options, parse, plain


@dataclass(frozen=True)
class Definition:
    name: str
    study: Study
    overrides: list[str]  # the user's, for every run
    first_config: Config

    @property
    def seeds(self) -> range:
        return range(self.study.seeds[self.first_config["budget"]])

    def cell_overrides(self, row: Row, column: Column) -> list[str]:
        return [*self.study.base, *column.overrides, *row.overrides]


def load_study(name: str, overrides: Sequence[str]) -> Definition:
    """Call it within `search_path`. Keys that start with `study.` change the study itself."""
    if name not in options("study"):
        raise InputError(f"there is no study {name!r}. Choose one of: {', '.join(options('study'))}")
    parsed = parse(overrides)
    if sweeps := [override.input_line for override in parsed if override.is_sweep_override()]:
        raise InputError(f"{sweeps[0]} is a sweep, which `ebmlab train -m` runs; a study takes single values")
    for_study = [str(o.input_line) for o in parsed if o.key_or_group.startswith("study.")]
    for_runs = [str(o.input_line) for o in parsed if not o.key_or_group.startswith("study.")]
    node = compose(for_study, f"study/{name}").get("study", {})

    # The study's text may refer to its runs' settings, as in `fid_${evaluation.extractor}`.
    with explained():
        first = [f"{key}.0.overrides" for key in ("columns", "rows")]
        lists = [OmegaConf.select(node, key, default=[]) for key in ("base", *first)]
        config = compose([str(override) for overrides in lists for override in overrides] + for_runs)
        with open_dict(config):
            config.study = node
    first_config = plain(config)
    try:
        study = Study.model_validate(first_config.pop("study"))
    except ValidationError as error:
        raise InputError(explain(error, "study")) from None

    varied = {o.key_or_group for line in (*study.rows, *study.columns) for o in parse(line.overrides)}
    for key in (override.key_or_group for override in parsed):
        if key == "seed":
            raise InputError(
                f"a study chooses its seeds: set study.seeds.{first_config['budget']}=N for N of them"
            )
        if key in varied:
            raise InputError(f"{name} sets {key} in its rows or columns, so your value would be ignored")
    if first_config["budget"] not in study.seeds:
        raise InputError(f"study.seeds has no entry for budget={first_config['budget']}")
    return Definition(name, study, for_runs, first_config)
