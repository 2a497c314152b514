"""A study in wandb: its runs, its report and its dashboard."""

import csv
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ebmlab.errors import InputError
from ebmlab.reports.console import make_console
from ebmlab.reports.figures import pictures
from ebmlab.reports.results import Results, Seed
from ebmlab.reports.tables import Content, ReportTable
from ebmlab.store.manifests import CurvesFigure, Manifest, Study, latest_manifests
from ebmlab.store.records import curve_names, read_rows
from ebmlab.tracking.client import (
    Destination,
    Entry,
    Receipt,
    cell_group,
    digest,
    require_account,
    study_group,
)

OVER_SEEDS: Any = {"groupby_aggfunc": "mean", "groupby_rangefunc": "stderr"}


def publish(study: str, runs_dir: Path, entity: str, project: str) -> int:
    """Save the dashboard as a new view of the project. wandb prints its address."""
    require_account("publishing a dashboard")
    manifests = {manifest.name: manifest for manifest in latest_manifests(runs_dir)}
    if study not in manifests:
        raise InputError(f"{runs_dir} holds no study {study!r}. It holds: {', '.join(manifests) or 'none'}")
    workspace = define(manifests[study], runs_dir, entity, project)
    try:
        workspace.save()
    except Exception as error:  # wandb reports a refusal in many types
        raise InputError(f"wandb did not save the dashboard in {entity}/{project}: {error}") from None
    return 0


def define(manifest: Manifest, runs_dir: Path, entity: str, project: str) -> Any:
    """The `wandb_workspaces` workspace. Making it opens no connection."""
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as views
    except ImportError:
        raise InputError(
            "a dashboard needs the dashboard extra: in ebmlab's folder, pip install '.[dashboard]'"
        ) from None

    for owner in (entity, None):  # what was logged for the default entity may well be this one's
        if report := Receipt.find(manifest.path(runs_dir).parent, owner, project, study_group(manifest)):
            break
    else:
        raise InputError(
            f"{manifest.name} has not been logged for the wandb project {project!r} of {entity}. Repeat its "
            "`ebmlab reproduce` with that logger.project and logger.entity: no finished run trains again."
        )
    results = Results(manifest, runs_dir)
    ended = _ended_runs(results)
    receipts = [r for group, run in ended if (r := Receipt.find(run.folder.path, owner, project, group))]
    runs = [run for _, run in ended]
    sections: dict[str, list[Any]] = {
        "Report": [panels.WeavePanelSummaryTable(table_name=key) for key in report.tables],
        "Figures": [panels.MediaBrowser(title=key, media_keys=[key]) for key in report.pictures],
        "Final metrics by cell": [
            panels.BarPlot(title=name, metrics=[f"final/{name}"], max_bars_to_show=len(runs), **OVER_SEEDS)
            for name in _final_metrics(manifest.study, runs)
        ],
        "Curves": [
            panels.LinePlot(title=y, x=x, y=[y], **OVER_SEEDS) for x, y in _curves(manifest.study, runs)
        ],
        "Pictures": [
            panels.MediaBrowser(title=key, media_keys=[key])
            for key in _distinct(key for receipt in receipts for key in receipt.pictures)
        ],
    }
    return views.Workspace(
        entity=entity,
        project=project,
        name=re.sub(r"[^\w ,.-]", " ", study_group(manifest)),  # wandb refuses symbols here
        sections=[views.Section(name=name, panels=p, is_open=True) for name, p in sections.items() if p],
        settings=views.WorkspaceSettings(max_runs=len(receipts) + 1),
        runset_settings=views.RunsetSettings(
            # By id, which leaves out other budgets, edited classes, and the pieces of a resumed run.
            filters=views.And(views.Metric("ID").isin([receipt.id for receipt in (report, *receipts)])),
            groupby=[views.Metric("Group")],
        ),
    )


def _ended_runs(results: Results) -> list[tuple[str, Seed]]:
    """Each wandb group with each of its finished or diverged runs."""
    study = results.study
    found: dict[tuple[str, Path], tuple[str, Seed]] = {}
    for row, column in ((row, column) for row in study.rows for column in study.columns):
        group = cell_group(results.manifest.name, row, column)
        runs = results.cells[row.name, column.name]
        found |= {(group, r.folder.path): (group, r) for r in runs if r.evaluation or r.status == "diverged"}
    return list(found.values())


def _final_metrics(study: Study, runs: list[Seed]) -> list[str]:
    """The table's metrics, and then the others."""
    scored = _distinct(name for run in runs if run.evaluation for name in run.evaluation.metrics)
    return _distinct([*(column.metric for column in study.columns if column.metric in scored), *scored])


def _curves(study: Study, runs: list[Seed]) -> list[tuple[str, str]]:
    """Each curve's axes: first as the study's figures draw them, and then against the step."""
    logged = ["step", *_distinct(name for run in runs for name in curve_names(run.folder.curves))]
    figures = (figure for figure in study.figures if isinstance(figure, CurvesFigure))
    wanted = [(figure.against, name) for figure in figures for name in figure.curves]
    axes = [*wanted, *(("step", name) for name in logged)]
    return _distinct((x, y) for x, y in axes if x != y and x in logged and y in logged)


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


def log_study(manifest: Manifest, runs_dir: Path, logger_config: Mapping[str, Any]) -> None:
    """Call it after `report`. Whatever wandb already has is not sent again."""
    settings = dict(logger_config)
    if settings.pop("_target_", None) != "ebmlab.runs.WandbLogger":
        return
    destination = Destination(**settings)
    results = Results(manifest, runs_dir)
    # Runs that were resumed, scored again, or trained for another study or with another logger.
    lacking = [(entry, run) for entry, run in _entries(results) if not destination.has(entry)]
    if lacking:
        make_console(stderr=True).print(f"wandb: runs to log from their folders: {len(lacking)}")
    if all(destination.send(entry, _history(run), 0 if run.evaluation else 1) for entry, run in lacking):
        _log_report(destination, results, runs_dir)


def _entries(results: Results) -> Iterator[tuple[Entry, Seed]]:
    for group, run in _ended_runs(results):
        assert run.record is not None
        config = run.record.config | ({"evaluation": run.evaluation.settings} if run.evaluation else {})
        yield Entry.of_run(run.folder.path, group, config), run


def _history(run: Seed) -> list[dict[str, Any]]:
    """What the run would have logged, but for the pictures made during training, which are not stored."""
    try:
        history: list[dict[str, Any]] = read_rows(run.folder.curves)
    except (OSError, ValueError, TypeError, csv.Error):  # absent or damaged: the scores still count
        history = []
    if scored := run.evaluation:
        images = {name: run.folder.image(run.reference.evaluation, name) for name in scored.image_columns}
        final = scored.metrics | {name: path for name, path in images.items() if path.exists()}
        history.append({f"final/{name}": value for name, value in final.items()})
    return history


def _log_report(destination: Destination, results: Results, runs_dir: Path) -> None:
    manifest, content, folder = results.manifest, Content(results), runs_dir / "reports"
    tables = {
        "verdicts": content.verdict_table,
        "table": content.results_table,
        "contrasts": content.contrast_table,
        "notes": ReportTable([content.title], [[note] for note in content.notes]),
    }
    texts = {
        f"study/{name}": {"columns": [heading or "Row" for heading in table.header], "data": table.rows}
        for name, table in tables.items()
        if table.rows
    }
    paths = (folder / picture.file for picture in pictures(results, folder, reuse=True).drawn)
    figures = {f"study/figures/{path.stem.removeprefix(f'{manifest.name}-')}": path for path in paths}
    state = digest([texts, [hashlib.sha256(path.read_bytes()).hexdigest() for path in figures.values()]])
    config = {"study": manifest.name, "budget": manifest.budget, "command": manifest.command}
    group = study_group(manifest)
    entry = Entry(manifest.path(runs_dir).parent, group, group, config, state)
    if not destination.has(entry):
        destination.send(entry, [texts | figures])
