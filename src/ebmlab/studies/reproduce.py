"""`ebmlab reproduce` trains the runs that a study lacks, and then reports on it."""

import re
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from rich.console import Console

from ebmlab.errors import EXIT_FAILED, InputError
from ebmlab.files.arrays import file_digest
from ebmlab.files.stamps import files_below
from ebmlab.launch.engines import Engine, count_line, started
from ebmlab.launch.hydra_launcher import HydraLauncher
from ebmlab.launch.pilots import train_pilots
from ebmlab.launch.repeats import Checks
from ebmlab.reports.console import make_console
from ebmlab.runs.calibration import require_beta
from ebmlab.runs.config import search_path
from ebmlab.runs.run import Run
from ebmlab.store.archive import Archive, first_plan
from ebmlab.store.manifests import Manifest, latest_manifests
from ebmlab.studies.auto_seeds import with_more_seeds
from ebmlab.studies.definition import StudyRequest, load_study
from ebmlab.studies.expansion import expand
from ebmlab.studies.power import out_of_reach

# This matches a resolver such as `${oc.env:NAME}` or `${now:%H}`, whose value no file shows.
_OUTSIDE_RESOLVER = re.compile(r"\$\{(?!by_budget:|by_backbone:|by_folder:|oc\.select:)[^}]*:")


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

    checks = Checks(runs_dir, [command, jobs, request.study, config, _config_digests(config_dir)])
    earlier = checks.finished()
    if earlier and earlier.manifest and _is_latest(earlier.manifest, runs_dir):
        manifest, runs = earlier.manifest, earlier.runs
        console.print(f"{name}, budget={request.budget}: nothing has changed since its last check")
        _introduce(request, manifest, runs_dir, console)
        console.print(count_line(len(runs)))
    else:
        with started(launcher, config["device"], run_count, jobs) as engine:
            where = engine.devices(config)
            console.print(f"{name}, budget={request.budget}, on {where}: checking the settings and the data")
            check = partial(_expand_after_pilots, config_dir, command, checks, engine, console)
            manifest, runs = _train_in_rounds(request, check, runs_dir, engine, console)
        if _depends_only_on_files(request, manifest, launcher, config_dir):
            checks.store(runs, manifest)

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


def _train_in_rounds(
    request: StudyRequest,
    check: Callable[[StudyRequest], tuple[Manifest, list[Run]]],
    runs_dir: Path,
    engine: Engine,
    console: Console,
) -> tuple[Manifest, list[Run]]:
    """Check the study and train what it lacks. There is one round, unless `seeds: auto` adds seeds."""
    tried: set[tuple[Path, str]] = set()
    this_round: StudyRequest | None = request
    while this_round:
        manifest, runs = check(this_round)
        _store(manifest, runs_dir, console)
        if this_round is request:
            _introduce(request, manifest, runs_dir, console)
        engine.run([run for run in runs if run.key not in tried], console)
        tried |= {run.key for run in runs}
        this_round = with_more_seeds(this_round, manifest, runs_dir, console)
    return manifest, runs


def _config_files(config_dir: str | None) -> list[Path]:
    return [path for path in files_below(Path(config_dir)) if path.suffix == ".yaml"] if config_dir else []


def _config_digests(config_dir: str | None) -> dict[str, str]:
    """Hash all the user's config files, because any of them could be selected by a row or a column."""
    return {str(path): file_digest(path) for path in _config_files(config_dir) if path.is_file()}


def _depends_only_on_files(
    request: StudyRequest, manifest: Manifest, launcher: HydraLauncher, config_dir: str | None
) -> bool:
    """Return whether the same command and the same files would always give the same cells."""
    if request.study.seeds[request.budget] == "auto" or launcher.config.hydra.searchpath:
        return False
    if any(cell.missing for cell in manifest.cells):  # Its data may turn up anywhere.
        return False
    texts = [path.read_text("utf-8", "replace") for path in _config_files(config_dir) if path.is_file()]
    return not any(map(_OUTSIDE_RESOLVER.search, [manifest.command, *texts]))


def _is_latest(manifest: Manifest, runs_dir: Path) -> bool:
    """Return whether this manifest is on disk, and the study has not been run in another way since."""
    try:
        return any(latest.model_dump() == manifest.model_dump() for latest in latest_manifests(runs_dir))
    except InputError:
        return False


def _expand_after_pilots(
    config_dir: str | None,
    command: str,
    checks: Checks,
    engine: Engine,
    console: Console,
    request: StudyRequest,
) -> tuple[Manifest, list[Run]]:
    """Return the study's manifest and runs, after training any pilots that must choose their β."""
    manifest, runs = checks.call(engine, expand, request, config_dir, command, engine.elsewhere)
    if train_pilots(runs, engine, console):
        manifest, runs = checks.call(engine, expand, request, config_dir, command, engine.elsewhere)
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
