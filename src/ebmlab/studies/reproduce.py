"""`ebmlab reproduce`: train the runs that a study lacks, and then report on it."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from ebmlab.errors import EXIT_FAILED
from ebmlab.launch.engines import Engine, started
from ebmlab.launch.hydra_launcher import HydraLauncher
from ebmlab.launch.pilots import train_pilots
from ebmlab.reports.console import make_console
from ebmlab.runs.calibration import require_beta
from ebmlab.runs.config import search_path
from ebmlab.runs.run import Run
from ebmlab.store.archive import Archive, first_plan
from ebmlab.store.manifests import Manifest
from ebmlab.studies.auto_seeds import with_more_seeds
from ebmlab.studies.definition import StudyRequest, load_study
from ebmlab.studies.expansion import expand
from ebmlab.studies.power import out_of_reach


def reproduce(name: str, overrides: Sequence[str], config_dir: str | None, jobs: int | None) -> int:
    """Run a study, and return the exit code, which is 1 if a run failed.

    A run that diverged is no failure. It is a result, which the table shows.
    """
    with search_path(config_dir):
        request = load_study(name, overrides)
        launcher, run_count = study_launcher(request)
    words = ["ebmlab", "reproduce", name, *overrides]
    if config_dir:
        words += ["-cd", config_dir]
    command = shlex.join(words)
    config = request.first_config
    runs_dir = Path(config["runs_dir"]).expanduser()
    console = make_console(stderr=True)

    with started(launcher, config["device"], run_count, jobs) as engine:
        where = engine.devices(config)
        console.print(f"{name}, budget={request.budget}, on {where}: checking the settings and the data")
        tried: set[tuple[Path, str]] = set()
        # There is one round, unless `seeds: auto` adds seeds.
        this_round: StudyRequest | None = request
        while this_round:
            manifest, runs = _expand_after_pilots(this_round, config_dir, command, engine, console)
            _store(manifest, runs_dir, console)
            if this_round is request:
                _introduce(request, manifest, runs_dir, console)
            engine.run([run for run in runs if run.key not in tried], console)
            tried |= {run.key for run in runs}
            this_round = with_more_seeds(this_round, manifest, runs_dir, console)

    from ebmlab.reports.report import report  # It imports Matplotlib, now that the workers' memory is free.
    from ebmlab.tracking.studies import log_study

    report(manifest, runs_dir)
    log_study(manifest, runs_dir, config["logger"])
    return 0 if all(run.is_done() for run in runs) else EXIT_FAILED


def study_launcher(request: StudyRequest) -> tuple[HydraLauncher, int]:
    """Return the study's launcher, and how many runs it begins with. Call it within `search_path`."""
    study = request.study
    cells = [request.cell_overrides(row, column) for row in study.rows for column in study.columns]
    launcher = HydraLauncher(["hydra/launcher=joblib", *cells[0], *request.overrides, *request.launching])
    return launcher, len(set(cells)) * request.seeds


def _expand_after_pilots(
    request: StudyRequest, config_dir: str | None, command: str, engine: Engine, console: Console
) -> tuple[Manifest, list[Run]]:
    """Return the study's manifest and runs, after training any pilots that must choose their β."""
    manifest, runs = engine.call(expand, request, config_dir, command, engine.elsewhere)
    if train_pilots(runs, engine, console):
        manifest, runs = engine.call(expand, request, config_dir, command, engine.elsewhere)
    require_beta(runs)
    return manifest, runs


def _store(manifest: Manifest, runs_dir: Path, console: Console) -> None:
    """Write the manifest with the number of seeds that was first planned, before any new run starts."""
    if first := first_plan(manifest, Archive(runs_dir)):
        if manifest.study.planned.get(manifest.budget, first) != first:
            console.print(f"warning: these runs began under a plan of {first} seeds, which stands")
        manifest.study.planned = manifest.study.planned | {manifest.budget: first}
    manifest.write(manifest.path(runs_dir))


def _introduce(request: StudyRequest, manifest: Manifest, runs_dir: Path, console: Console) -> None:
    """Say what the user should know before spending time on training."""
    for note in request.notes:
        console.print(note)
    data_dir = request.first_config["data_dir"]
    for stand_in in manifest.stand_ins:
        console.print(f"warning: using {stand_in}, which is neither in {data_dir} nor downloadable")
    for line in out_of_reach(manifest, runs_dir):
        console.print(line)
