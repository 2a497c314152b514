"""`ebmlab reproduce`: run what a study lacks, then report on it."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from ebmlab.errors import EXIT_FAILED, InputError
from ebmlab.launch.engines import started
from ebmlab.launch.hydra_launcher import HydraLauncher
from ebmlab.reports.console import make_console
from ebmlab.reports.results import Results, Seed
from ebmlab.runs.config import search_path
from ebmlab.store.archive import Archive, first_plan
from ebmlab.store.manifests import PLACEBO, Cell, Manifest, Study
from ebmlab.store.records import RunFolder
from ebmlab.studies.expansion import StudyRequest, expand, load_study

PILOT_BETA = 1e-18


def reproduce(name: str, overrides: Sequence[str], config_dir: str | None, jobs: int | None) -> int:
    """Return the exit code: 1 if a run failed. A diverged run is a result, which the table shows."""
    with search_path(config_dir):
        request = load_study(name, overrides)
        config, study = request.first_config, request.study
        cells = [request.cell_overrides(row, column) for row in study.rows for column in study.columns]
        launcher = HydraLauncher(["hydra/launcher=joblib", *cells[0], *request.overrides, *request.launching])
    command = shlex.join(
        ["ebmlab", "reproduce", name, *overrides, *(["-cd", config_dir] if config_dir else [])]
    )
    runs_dir, console = Path(config["runs_dir"]).expanduser(), make_console(stderr=True)

    with started(launcher, config["device"], len(set(cells)) * request.seeds, jobs) as engine:
        where = engine.devices(config)
        console.print(f"{name}, budget={request.budget}, on {where}: checking the settings and the data")
        pilot_runs, tried = [], set[tuple[Path, str]]()
        if pilot := _pilot_of(request):
            pilots, runs = engine.call(expand, pilot, config_dir, command, engine.elsewhere)
            console.print(f"{len(runs)} pilot runs, to choose β from their gradient ratios")
            engine.run(runs, console)
            request = _calibrated(request, pilots, runs_dir)
            pilot_runs = [run for cell in pilots.cells for run in cell.runs]
        next_round: StudyRequest | None = request
        while next_round:
            manifest, runs = engine.call(expand, next_round, config_dir, command, engine.elsewhere)
            manifest.pilots = pilot_runs
            _store(manifest, runs_dir, console)
            for stand_in in manifest.stand_ins * (not tried):
                console.print(
                    f"warning: using {stand_in}, which is neither in {config['data_dir']} nor downloadable"
                )
            engine.run([run for run in runs if run.key not in tried], console)
            tried |= {run.key for run in runs}
            next_round = _with_more_seeds(next_round, manifest, runs_dir, console)

    from ebmlab.reports.report import report  # Matplotlib, once the workers' memory is free
    from ebmlab.tracking.studies import log_study

    report(manifest, runs_dir)
    log_study(manifest, runs_dir, config["logger"])
    return 0 if all(run.is_done() for run in runs) else EXIT_FAILED


def _store(manifest: Manifest, runs_dir: Path, console: Console) -> None:
    """Write the manifest with its first plan, before any of its new runs starts."""
    if first := first_plan(manifest, Archive(runs_dir)):
        if manifest.study.planned.get(manifest.budget, first) != first:
            console.print(f"warning: these runs began under a plan of {first} seeds, which stands")
        manifest.study.planned = manifest.study.planned | {manifest.budget: first}
    manifest.write(manifest.path(runs_dir))


def _with_more_seeds(
    request: StudyRequest, manifest: Manifest, runs_dir: Path, console: Console
) -> StudyRequest | None:
    """The next round of `seeds: auto`, if there is one. It depends on the records alone, and so resumes."""
    study = request.study
    if study.seeds[request.budget] != "auto":
        return None
    results, rows = Results(manifest, runs_dir), {row.name: row for row in study.rows}
    undecided = [claim for claim in study.claims if results.judge(claim).undecided]
    more, hours = dict(request.more_seeds), _core_hours(results.runs)
    capped = f"study.max_seeds={study.max_seeds}" if undecided else ""
    for claim in undecided:
        names = [claim.row, claim.baseline, *[PLACEBO] * (study.placebo == claim.baseline)]
        cells = {
            request.cell_overrides(rows[n], study.column(claim.column)): results.cells[n, claim.column]
            for n in names
        }
        pairs = min(map(len, cells.values()))
        # Half as many again, so that there are few rounds and each keeps the cores busy.
        goal = results.planned if results.planned and pairs < results.planned else pairs + max(2, pairs // 2)
        for wanted in range(pairs + 1, min(study.max_seeds, goal) + 1):
            lacking = [key for key in cells if more.get(key, request.seeds) < wanted]
            cost = sum(_core_hours(cells[key]) / len(cells[key]) for key in lacking)
            if study.max_core_hours and hours + cost > study.max_core_hours:
                capped = f"study.max_core_hours={study.max_core_hours:g}"
                break
            more, hours = more | dict.fromkeys(lacking, wanted), hours + cost
    if more != request.more_seeds:
        console.print(f"Undecided claims: {len(undecided)}. Their rows go on to {max(more.values())} seeds.")
        return replace(request, more_seeds=more)
    manifest.capped = capped
    manifest.write(manifest.path(runs_dir))
    return None


def _core_hours(seeds: Sequence[Seed]) -> float:
    facts = {seed.folder: seed.record.provenance for seed in seeds if seed.record}
    return sum(run.wall_seconds * run.threads for run in facts.values()) / 3600


def _pilot_of(request: StudyRequest) -> StudyRequest | None:
    """The study's first seed at a harmless β, or None if no column chooses β by its gradient ratio.

    The ratio is proportional to β while β is too small to change training, so one run gives the scale.
    A pilot's scores are never read.
    """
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
    pilot = Study(
        title=study.title, base=study.base, seeds={}, first_seed=study.first_seed, rows=rows, columns=columns
    )
    return replace(request, study=pilot, seeds=1)


def _calibrated(request: StudyRequest, pilots: Manifest, runs_dir: Path) -> StudyRequest:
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
