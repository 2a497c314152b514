"""`ebmlab reproduce`: run what a study lacks, then report on it."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ebmlab.console import make_console
from ebmlab.errors import InputError
from ebmlab.runs.composition import search_path
from ebmlab.runs.plan import Plan
from ebmlab.runs.progress import outcome, showing_progress
from ebmlab.runs.workers import Workers, default_jobs
from ebmlab.studies.calibration import calibrated, pilot_of
from ebmlab.studies.definition import load_study
from ebmlab.studies.expansion import expand


def reproduce(name: str, overrides: Sequence[str], config_dir: str | None, jobs: int | None) -> int:
    """Return the exit code: 1 if a run failed. A diverged run is a result, which the table shows."""
    if jobs is not None and jobs < 1:
        raise InputError(f"--jobs must be positive, not {jobs}")
    with search_path(config_dir):
        definition = load_study(name, overrides)
    config, study = definition.first_config, definition.study
    command = shlex.join(
        ["ebmlab", "reproduce", name, *overrides, *(["-cd", config_dir] if config_dir else [])]
    )
    # Not from the number of unfinished runs: a run's thread count decides how its sums round.
    cells = {tuple(definition.cell_overrides(row, column)) for row in study.rows for column in study.columns}
    jobs = jobs or min(default_jobs(config["device"]), len(cells) * len(definition.seeds))
    console = make_console(stderr=True)

    console.print(f"{name}, budget={config['budget']}: checking the settings and the data")
    with Workers(jobs) as workers:
        runs_dir = Path(config["runs_dir"]).expanduser()
        if pilot := pilot_of(definition):
            pilots, plans = workers.call(expand, pilot, config_dir, command)
            console.print(f"{len(plans)} pilot runs, to choose β from their gradient ratios")
            list(workers.execute([plan for plan in plans if not plan.settled()]))
            definition = calibrated(definition, pilots, runs_dir)
        manifest, plans = workers.call(expand, definition, config_dir, command)
        manifest.write(manifest.path(runs_dir))
        for stand_in in manifest.stand_ins:
            console.print(
                f"warning: using {stand_in}, which is neither in {config['data_dir']} nor downloadable"
            )
        pending = [plan for plan in plans if not plan.settled()]
        console.print(
            f"{len(plans)} runs: {len(plans) - len(pending)} done, {len(pending)} to do, {jobs} at a time"
        )
        with showing_progress(pending, console) as pace:
            for plan, error in workers.execute(pending):
                pace.end(plan)
                if error:
                    _record_loss(plan, error)
                console.print(f"failed: {plan.name}: {error}" if error else outcome(plan, plan.folder.read()))

    from ebmlab.reports.report import report  # SciPy and Matplotlib, once the workers' memory is free

    report(manifest, runs_dir)
    return 0 if all(plan.settled() for plan in plans) else 1


def _record_loss(plan: Plan, error: BaseException) -> None:
    """Mark a run whose process could not: it was killed, perhaps for want of memory."""
    record = plan.folder.read()
    if record and record.status == "running":
        record.status, record.message = "failed", f"{type(error).__name__}: {error}"
        plan.folder.write(record)
