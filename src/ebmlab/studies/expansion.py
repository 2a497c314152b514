"""A study's rows × columns × seeds as checked plans, and the manifest that lists them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from ebmlab.errors import InputError, MissingDataError
from ebmlab.manifests import Cell, Manifest, RunReference
from ebmlab.records import TRAINING_TIME, Metric, dotted
from ebmlab.runs.config import compose, plain, search_path
from ebmlab.runs.run import Run
from ebmlab.studies.definition import Definition
from ebmlab.tracking.client import cell_group

MOST_RUNS = 10_000
_NO_RESULTS = ("budget", "seed", "tag", "device", "data_dir", "runs_dir", "logger")


def expand(
    definition: Definition, config_dir: str | None, command: str, elsewhere: bool = False
) -> tuple[Manifest, list[Run]]:
    """Check every run. The plans come without repeats: needed runs first, then seed by seed."""
    from ebmlab.runs.planning import Planner  # imports torch, so a worker calls this

    study, planner, composed = definition.study, Planner(elsewhere), cache(compose)
    if len(study.rows) * len(study.columns) * len(definition.seeds) > MOST_RUNS:
        raise InputError(f"the study has more than {MOST_RUNS:,} rows × columns × seeds")
    cells: list[Cell] = []
    plans: dict[tuple[str, str], Run] = {}
    metrics: dict[str, Metric] = {}
    changes: dict[str, set[str]] = defaultdict(set)
    # A study with no claims may be pointed at another experiment, whose own protocol is then the reference.
    subject = [] if study.claims else [o for o in definition.overrides if o.startswith("experiment=")]
    with search_path(config_dir):
        for row, column in ((row, column) for row in study.rows for column in study.columns):
            overrides = definition.cell_overrides(row, column)
            config = composed((*overrides, *definition.overrides))
            cells.append(cell := Cell(row=row.name, column=column.name, runs=[]))
            try:
                for seed in definition.seeds:
                    config.seed = seed
                    plan = planner.plan(plain(config))
                    group = cell_group(definition.name, row, column)
                    plans.setdefault((plan.id, plan.evaluation), replace(plan, group=group))
                    cell.runs.append(RunReference(seed=seed, folder=plan.name, evaluation=plan.evaluation))
            except MissingDataError as error:
                if not column.optional:
                    raise
                # Reports get shared, so they do not name this machine's folders.
                cell.missing = str(error).replace(str(Path(config.data_dir).expanduser()), "<data_dir>")
                continue
            if not column.metric:
                column.metric = next(iter(plan.metrics))
                if (note := f"Columns that name no metric show {column.metric}.") not in study.notes:
                    study.notes.insert(0, note)
            if column.metric == TRAINING_TIME:
                metrics[TRAINING_TIME] = Metric(unit="s")
            elif column.metric not in plan.metrics:
                choices = ", ".join(plan.metrics)
                raise InputError(f"the column {column.name!r} wants {column.metric}; the runs give {choices}")
            metrics |= plan.metrics
            runs = [
                ("", plan, [*overrides, *subject]),
                *((f"{n}: ", need, need.overrides) for n, need in plan.needs.items()),
            ]
            for prefix, run, asked in runs:
                paper = composed((*asked, "budget=paper", f"seed={run.config['seed']}"))
                for key, change in _changes(run, plain(paper, complete=False)):
                    changes[prefix + key].add(change)

    for claim in study.claims:
        metric = study.column(claim.column).metric
        if metric in metrics and metrics[metric].better is None:
            raise InputError(f"a claim is made about {metric}, which has no better direction")
    needed = {(need.id, need.evaluation): need for plan in plans.values() for need in plan.needs.values()}
    ordered = needed | dict(sorted(plans.items(), key=lambda item: item[1].config["seed"]))
    stand_ins = {f"{p.data_name} in place of {p.stands_in_for}" for p in plans.values() if p.stands_in_for}
    manifest = Manifest(
        name=definition.name,
        budget=definition.first_config["budget"],
        command=command,
        created=datetime.now(UTC).isoformat(),
        study=study,
        metrics=metrics,
        cells=cells,
        stand_ins=sorted(stand_ins),
        any_code=any(plan.other_code for plan in ordered.values()),
        changes=[f"{key}={' or '.join(sorted(values))}" for key, values in changes.items()],
    )
    if len(definition.seeds) != (seeds := study.seeds.get("paper", len(definition.seeds))):
        manifest.changes.append(f"seeds={len(definition.seeds)} ({seeds})")
    return manifest, list(ordered.values())


def _changes(plan: Run, paper: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each setting that differs from the paper's, with the paper's value in brackets."""
    theirs = dotted(paper)
    for key, value in dotted(plan.config).items():
        matters = key.partition(".")[0] not in _NO_RESULTS and key not in plan.provenance_keys
        if matters and value != theirs.get(key):
            yield key, f"{_shown(value)} ({_shown(theirs.get(key))})"


def _shown(value: Any) -> str:
    return "unset" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
