"""`ebmlab reproduce`: run what a study lacks, then report on it."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ebmlab.console import make_console
from ebmlab.errors import EXIT_FAILED
from ebmlab.runs.config import search_path
from ebmlab.runs.hydra_launcher import HydraLauncher
from ebmlab.runs.launching import started
from ebmlab.studies.calibration import calibrated, pilot_of
from ebmlab.studies.definition import load_study
from ebmlab.studies.expansion import expand


def reproduce(name: str, overrides: Sequence[str], config_dir: str | None, jobs: int | None) -> int:
    """Return the exit code: 1 if a run failed. A diverged run is a result, which the table shows."""
    with search_path(config_dir):
        definition = load_study(name, overrides)
        config, study = definition.first_config, definition.study
        cells = [
            tuple(definition.cell_overrides(row, column)) for row in study.rows for column in study.columns
        ]
        launcher = HydraLauncher(
            ["hydra/launcher=joblib", *cells[0], *definition.overrides, *definition.launching]
        )
    command = shlex.join(
        ["ebmlab", "reproduce", name, *overrides, *(["-cd", config_dir] if config_dir else [])]
    )
    runs_dir, console = Path(config["runs_dir"]).expanduser(), make_console(stderr=True)

    with started(launcher, config["device"], len(set(cells)) * len(definition.seeds), jobs) as engine:
        console.print(f"{name}, budget={config['budget']}: checking the settings and the data")
        if pilot := pilot_of(definition):
            pilots, plans = engine.call(expand, pilot, config_dir, command, engine.elsewhere)
            console.print(f"{len(plans)} pilot runs, to choose β from their gradient ratios")
            engine.run(plans, console)
            definition = calibrated(definition, pilots, runs_dir)
        manifest, plans = engine.call(expand, definition, config_dir, command, engine.elsewhere)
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
