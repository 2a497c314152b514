"""`ebmlab reproduce`: run what a study lacks, then report on it."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ebmlab.console import make_console
from ebmlab.errors import EXIT_FAILED, InputError
from ebmlab.manifests import Cell, Manifest, Study
from ebmlab.records import RunFolder
from ebmlab.runs.config import search_path
from ebmlab.runs.launch import HydraLauncher, started
from ebmlab.studies.expansion import Request, expand, load_study

PILOT_BETA = 1e-18


def reproduce(name: str, overrides: Sequence[str], config_dir: str | None, jobs: int | None) -> int:
    """Return the exit code: 1 if a run failed. A diverged run is a result, which the table shows."""
    with search_path(config_dir):
        request = load_study(name, overrides)
        config, study = request.first_config, request.study
        cells = [tuple(request.cell_overrides(row, column)) for row in study.rows for column in study.columns]
        launcher = HydraLauncher(["hydra/launcher=joblib", *cells[0], *request.overrides, *request.launching])
    command = shlex.join(
        ["ebmlab", "reproduce", name, *overrides, *(["-cd", config_dir] if config_dir else [])]
    )
    runs_dir, console = Path(config["runs_dir"]).expanduser(), make_console(stderr=True)

    with started(launcher, config["device"], len(set(cells)) * len(request.seeds), jobs) as engine:
        console.print(f"{name}, budget={config['budget']}: checking the settings and the data")
        if pilot := pilot_of(request):
            pilots, plans = engine.call(expand, pilot, config_dir, command, engine.elsewhere)
            console.print(f"{len(plans)} pilot runs, to choose β from their gradient ratios")
            engine.run(plans, console)
            request = calibrated(request, pilots, runs_dir)
        manifest, plans = engine.call(expand, request, config_dir, command, engine.elsewhere)
        if pilot:
            manifest.pilots = [run for cell in pilots.cells for run in cell.runs]
        manifest.write(manifest.path(runs_dir))
        for stand_in in manifest.stand_ins:
            console.print(
                f"warning: using {stand_in}, which is neither in {config['data_dir']} nor downloadable"
            )
        engine.run(plans, console)

    from ebmlab.reports.report import report  # SciPy and Matplotlib, once the workers' memory is free
    from ebmlab.tracking.studies import log_study

    report(manifest, runs_dir)
    log_study(manifest, runs_dir, config["logger"])
    return 0 if all(plan.settled() for plan in plans) else EXIT_FAILED


def pilot_of(request: Request) -> Request | None:
    """The study's first seed at a harmless β, or None if no column needs that."""
    study = request.study
    columns = [
        column.model_copy(update={"metric": "gradient_ratio"})
        for column in study.columns
        if column.gradient_ratio is not None
    ]
    if not columns:
        return None
    if any(override.partition("=")[0].lstrip("+") == "beta" for override in request.overrides):
        raise InputError(f"{request.name} chooses beta by the gradient ratio, so yours would be ignored")
    betas = {(row.name, column.name): PILOT_BETA for row in study.rows for column in columns}
    rows = _with_betas(study, betas).rows
    for row in rows:
        row.by_column = {column.name: row.by_column[column.name] for column in columns}
    seeds = dict.fromkeys(study.seeds, 1)
    pilot = Study(title=study.title, base=study.base, seeds=seeds, rows=rows, columns=columns)
    return replace(request, study=pilot)


def calibrated(request: Request, pilots: Manifest, runs_dir: Path) -> Request:
    """The study with each such cell's β written out, from the pilots' finished runs."""
    study, betas = request.study, {}
    for cell in (cell for cell in pilots.cells if cell.runs):
        wanted = study.column(cell.column).gradient_ratio or 0.0
        # One digit, so that machines that round differently mostly choose the same runs.
        betas[cell.row, cell.column] = wanted * float(f"{PILOT_BETA / _measured(cell, runs_dir):.0e}")
    return replace(request, study=_with_betas(study, betas))


def _measured(cell: Cell, runs_dir: Path) -> float:
    (reference,) = cell.runs
    record = RunFolder(runs_dir / reference.folder).read()
    if record is None or reference.evaluation not in record.evaluations:
        cause = f"{record.status}: {record.message}" if record else "did not start"
        raise InputError(f"β cannot be chosen for {cell.row!r}, as its pilot run {reference.folder} {cause}")
    if not (ratio := record.evaluations[reference.evaluation].metrics["gradient_ratio"]):
        raise InputError(f"β cannot be chosen for {cell.row!r}: its regulariser has no gradient")
    return ratio


def _with_betas(study: Study, betas: dict[tuple[str, str], float]) -> Study:
    study = study.model_copy(deep=True)
    rows = {row.name: row for row in study.rows}
    for (row, column), beta in betas.items():
        rows[row].by_column.setdefault(column, []).append(f"beta={beta:.3g}")
    return study
