"""Define a study's dashboard, and publish it to a wandb account."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from ebmlab.errors import InputError
from ebmlab.reports.results import Results, Seed
from ebmlab.store.manifests import CurvesFigure, Manifest, Study, latest_manifests
from ebmlab.store.records import curve_names
from ebmlab.tracking.client import Receipt, require_account, study_group
from ebmlab.tracking.studies import ended_runs

# A panel with these settings shows the mean over each group's seeds, with its standard error.
OVER_SEEDS: Any = {"groupby_aggfunc": "mean", "groupby_rangefunc": "stderr"}

Value = TypeVar("Value")


def publish(study: str, runs_dir: Path, entity: str, project: str) -> int:
    """Save a study's dashboard as a new view of the project, whose address wandb prints. Return 0."""
    require_account("publishing a dashboard")
    manifests = {manifest.name: manifest for manifest in latest_manifests(runs_dir)}
    if study not in manifests:
        raise InputError(f"{runs_dir} holds no study {study!r}. It holds: {', '.join(manifests) or 'none'}")
    workspace = define(manifests[study], runs_dir, entity, project)
    try:
        workspace.save()
    except Exception as error:  # wandb reports a refusal with many types of exception.
        raise InputError(f"wandb did not save the dashboard in {entity}/{project}: {error}") from None
    return 0


def define(manifest: Manifest, runs_dir: Path, entity: str, project: str) -> Any:
    """Return a study's dashboard as a `wandb_workspaces` workspace. This opens no connection."""
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as views
    except ImportError:
        raise InputError(
            "a dashboard needs the dashboard extra: in ebmlab's folder, pip install '.[dashboard]'"
        ) from None

    owner, summary = _find_summary_run(manifest, runs_dir, entity, project)
    grouped_runs = ended_runs(Results(manifest, runs_dir))
    found = [Receipt.find(run.folder.path, owner, project, group) for group, run in grouped_runs]
    receipts = [receipt for receipt in found if receipt]
    runs = [run for _, run in grouped_runs]
    sections: dict[str, list[Any]] = {
        "Report": [panels.WeavePanelSummaryTable(table_name=key) for key in summary.tables],
        "Figures": [panels.MediaBrowser(title=key, media_keys=[key]) for key in summary.pictures],
        # A bar plot reads each run's summary, which is where the final scores are.
        "Final metrics by cell": [
            panels.BarPlot(title=name, metrics=[f"final/{name}"], max_bars_to_show=len(runs), **OVER_SEEDS)
            for name in _final_metrics(manifest.study, runs)
        ],
        "Curves": [
            panels.LinePlot(title=y, x=x, y=[y], **OVER_SEEDS) for x, y in _curve_axes(manifest.study, runs)
        ],
        "Pictures": [
            panels.MediaBrowser(title=key, media_keys=[key])
            for key in _distinct(key for receipt in receipts for key in receipt.pictures)
        ],
    }
    return views.Workspace(
        entity=entity,
        project=project,
        name=re.sub(r"[^\w ,.-]", " ", study_group(manifest)),  # wandb refuses symbols in this name.
        sections=[
            views.Section(name=name, panels=members, is_open=True)
            for name, members in sections.items()
            if members
        ],
        settings=views.WorkspaceSettings(max_runs=len(receipts) + 1),
        runset_settings=views.RunsetSettings(
            # Selecting by id leaves out other budgets, older code, and the pieces of a resumed run.
            filters=views.And(views.Metric("ID").isin([receipt.id for receipt in (summary, *receipts)])),
            groupby=[views.Metric("Group")],
        ),
    )


def _find_summary_run(
    manifest: Manifest, runs_dir: Path, entity: str, project: str
) -> tuple[str | None, Receipt]:
    """Return the entity that the study was logged for, and the receipt of its summary run."""
    for owner in (entity, None):  # The default entity may well be the one that is asked for.
        if receipt := Receipt.find(manifest.path(runs_dir).parent, owner, project, study_group(manifest)):
            return owner, receipt
    raise InputError(
        f"{manifest.name} has not been logged for the wandb project {project!r} of {entity}. Repeat its "
        "`ebmlab reproduce` with that logger.project and logger.entity: no finished run trains again."
    )


def _final_metrics(study: Study, runs: list[Seed]) -> list[str]:
    """Return the names of the runs' scores, with those in the study's table first."""
    scored = _distinct(name for run in runs if run.evaluation for name in run.evaluation.metrics)
    in_table = [column.metric for column in study.columns if column.metric in scored]
    return _distinct([*in_table, *scored])


def _curve_axes(study: Study, runs: list[Seed]) -> list[tuple[str, str]]:
    """Return the x and y of each chart: first as the study's figures draw them, and then against the step."""
    logged = ["step", *_distinct(name for run in runs for name in curve_names(run.folder.curves))]
    figures = [figure for figure in study.figures if isinstance(figure, CurvesFigure)]
    axes = [(figure.against, name) for figure in figures for name in figure.curves]
    axes += [("step", name) for name in logged]
    return _distinct((x, y) for x, y in axes if x != y and x in logged and y in logged)


def _distinct(values: Iterable[Value]) -> list[Value]:
    return list(dict.fromkeys(values))
