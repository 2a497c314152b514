"""`ebmlab train` turns a command line into the runs of one job or of a sweep.

It composes each job's config, checks them all, and hands the runs to an engine, as `ebmlab reproduce` does.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hydra.core.override_parser.types import IntervalSweep
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from rich.console import Console

from ebmlab.errors import EXIT_DIVERGED, EXIT_FAILED, InputError
from ebmlab.launch.engines import count_line, started
from ebmlab.launch.hydra_launcher import HydraLauncher
from ebmlab.launch.pilots import train_pilots
from ebmlab.launch.repeats import Checks
from ebmlab.reports.console import make_console
from ebmlab.runs.calibration import describe_choices, require_beta, run_config
from ebmlab.runs.config import OptunaSweeper, compose, explained, key_of, parse, plain, search_path
from ebmlab.runs.precedence import command_line_notes, with_sweeper_params
from ebmlab.runs.quoting import as_typed, how_to_quote
from ebmlab.runs.run import Run, with_prerequisites
from ebmlab.store.names import sweep_group_names
from ebmlab.store.records import Config

if TYPE_CHECKING:
    from ebmlab.studies.search_request import SearchRequest

MAX_JOBS = 10_000


def train(overrides: Sequence[str], multirun: bool, config_dir: str | None) -> int:
    """Run the jobs that the overrides ask for, and return the exit code."""
    with search_path(config_dir):
        launcher = HydraLauncher(first_job(overrides, multirun))
        if multirun:
            launcher.config.hydra.mode = RunMode.MULTIRUN
        multirun = launcher.config.hydra.mode == RunMode.MULTIRUN
        quoted = as_typed(overrides, launcher.config)
        notes = command_line_notes(quoted)
        search = _search_request(quoted, launcher.config, multirun, config_dir)
        jobs = [] if search else job_overrides(quoted, launcher, multirun)
        configs = [run_config(compose(job)) for job in jobs]
    if search:
        from ebmlab.studies.tuning import tune

        return tune(search, launcher, overrides, notes)

    console = make_console(stderr=True)
    checks = Checks(Path(str(configs[0]["runs_dir"])), [overrides, multirun, config_dir, configs])
    if earlier := checks.finished():
        runs = earlier.runs
        _introduce(runs, notes, runs[0].config["device"] if multirun else None, console)
        if multirun:
            console.print(count_line(len(with_prerequisites(runs))))
    else:
        with started(launcher, str(configs[0]["device"]), len(configs)) as engine:
            runs = checks.call(engine, check_jobs, configs, config_dir, engine.elsewhere)
            if train_pilots(runs, engine, console):
                runs = checks.call(engine, check_jobs, configs, config_dir, engine.elsewhere)
            if multirun:
                runs = [replace(run, label=label) for run, label in zip(runs, job_labels(jobs), strict=True)]
            require_beta(runs)
            _introduce(runs, notes, engine.devices(runs[0].config) if multirun else None, console)
            engine.run(with_prerequisites(runs), console, counted=multirun)
        checks.store(runs)
    if multirun:
        _report(runs, console)
    return _exit_code(runs)


def first_job(overrides: Sequence[str], multirun: bool) -> list[str]:
    """Return the overrides with one value of each sweep, which is enough to learn Hydra's settings."""
    job = []
    for line, override in zip(overrides, parse(overrides), strict=True):
        if override.is_hydra_override() or not override.is_sweep_override():
            job.append(line)
            continue
        if not multirun:
            raise InputError(f"{line} is a sweep: add -m. If it is one value, {how_to_quote(line)}")
        sweep = override.value()
        values = [str(sweep.start)] if isinstance(sweep, IntervalSweep) else override.sweep_string_iterator()
        job += [f"{override.get_key_element()}={value}" for value in itertools.islice(values, 1)]
    return job


def job_configs(overrides: Sequence[str], launcher: HydraLauncher, multirun: bool) -> list[Config]:
    """Compose the config of each job. Call it within `search_path`."""
    return [run_config(compose(job)) for job in job_overrides(overrides, launcher, multirun)]


def job_overrides(overrides: Sequence[str], launcher: HydraLauncher, multirun: bool) -> list[tuple[str, ...]]:
    """Return the overrides of each job, with any sweeps from `hydra.sweeper.params`."""
    if not multirun and launcher.kind != "BasicLauncher":
        raise InputError("Hydra uses a launcher only for a sweep: add -m")
    sweeper = launcher.config.hydra.sweeper
    if multirun and sweeper._target_.endswith(".BasicSweeper"):
        overrides = with_sweeper_params(plain(sweeper.params) if sweeper.params else {}, overrides)
    elif multirun and not _selects_optuna(launcher.config):
        raise InputError(f"{sweeper._target_} would get no scores. To tune, use hydra/sweeper=optuna")
    return _combinations(overrides)


def check_jobs(configs: Sequence[Config], config_dir: str | None, elsewhere: bool) -> list[Run]:
    """Check each job's config, and return its run. A run whose β is not yet chosen has `awaits_pilot`."""
    from ebmlab.runs.checks import Checker  # It imports torch, which a typo need not wait for.

    checker = Checker(elsewhere)
    with search_path(config_dir):
        runs = [checker.check(config) for config in configs]
    # Only the whole sweep shows that a setting such as `fold${seed}.csv` follows the seed.
    groups = sweep_group_names([(run.config, run.data_name) for run in runs])
    return [replace(run, group=group) for run, group in zip(runs, groups, strict=True)]


def job_labels(jobs: Sequence[tuple[str, ...]]) -> list[str]:
    """Name each job by the overrides, other than the seed, that not all jobs share."""
    shared = set(jobs[0]).intersection(*jobs)
    return [
        ", ".join(line.lstrip("+") for line in job if line not in shared and key_of(line) != "seed")
        for job in jobs
    ]


def _combinations(overrides: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the overrides of each job, which are all the combinations of the swept values."""
    choices = []
    for line, override in zip(overrides, parse(overrides), strict=True):
        if override.is_hydra_override():
            continue
        if not override.is_sweep_override():
            choices.append([line])
        elif override.is_discrete_sweep():
            values = itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1)
            choices.append([f"{override.get_key_element()}={value}" for value in values])
        else:
            raise InputError(
                f"{line}: only lists of values can be swept. To search it, add hydra/sweeper=optuna"
            )
    jobs = list(itertools.islice(itertools.product(*choices), MAX_JOBS + 1))
    if not jobs:
        raise InputError("the sweep has no jobs")
    if len(jobs) > MAX_JOBS:
        raise InputError(f"the sweep has more than {MAX_JOBS:,} jobs")
    return jobs


def _selects_optuna(config: DictConfig) -> bool:
    return bool(config.hydra.runtime.choices.get("hydra/sweeper") == "optuna")


def _search_request(
    overrides: Sequence[str], config: DictConfig, multirun: bool, config_dir: str | None
) -> "SearchRequest | None":
    """Return the search that is asked for. A YAML file's sweeper rests when nothing is left to tune."""
    if not _selects_optuna(config):
        return None
    is_on_command_line = any(override.key_or_group == "hydra/sweeper" for override in parse(overrides))
    if not multirun:
        if is_on_command_line:
            raise InputError("Hydra uses a sweeper only for a sweep: add -m")
        return None
    from ebmlab.studies.search_request import SearchRequest  # It imports Optuna, which is an extra.

    with explained():
        sweeper = OmegaConf.to_object(config.hydra.sweeper)
    assert isinstance(sweeper, OptunaSweeper)
    request = SearchRequest.of(overrides, sweeper, config_dir)
    if not request.space and is_on_command_line:
        raise InputError(
            "there is nothing to tune: add a sweep, such as 'beta=tag(log,interval(1e-12,1e-4))'"
        )
    return request if request.space else None


def _introduce(
    runs: Sequence[Run], notes: Sequence[str], sweep_devices: str | None, console: Console
) -> None:
    """Say where the runs will go, and on which data. A single run has no `sweep_devices`."""
    for note in (*notes, *describe_choices(runs)):
        console.print(note)
    if sweep_devices:
        data = "; ".join(dict.fromkeys(map(_data_of, runs)))
        console.print(f"On {sweep_devices}, with {data}")
        return
    (run,) = runs
    line = f"{run.folder.path}: on {run.config['device']}, with {_data_of(run)}"
    console.print(f"{line}: nothing to do" if run.is_done() else line)


def _data_of(run: Run) -> str:
    return f"{run.data_name}, in place of {run.stands_in_for}" if run.stands_in_for else run.data_name


def _report(runs: Sequence[Run], console: Console) -> None:
    """Print and log the sweep's tables. The records are safe by now, so a failure is only a warning."""
    run_ids: dict[Path, list[str]] = defaultdict(list)
    for run in runs:
        run_ids[run.runs_dir].append(run.id)
    for runs_dir, ids in run_ids.items():
        try:
            from ebmlab.reports.report import report_sweep  # It imports Matplotlib, which takes a while.
            from ebmlab.tracking.studies import log_sweep

            log_sweep(report_sweep(runs_dir, ids), runs_dir, runs[0].config["logger"])
        except Exception as error:
            console.print(f"warning: the sweep's report failed: {type(error).__name__}: {error}")


def _exit_code(runs: Sequence[Run]) -> int:
    if not all(run.is_done() for run in runs):
        return EXIT_FAILED
    records = (run.folder.read() for run in runs)
    return EXIT_DIVERGED if any(record and record.status == "diverged" for record in records) else 0
