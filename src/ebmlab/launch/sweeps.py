"""`ebmlab train`: a Hydra app that checks every job of a sweep before the first one starts."""

import itertools
import sys
from collections.abc import Callable, Sequence
from functools import partial

import hydra
from hydra.core.override_parser.types import IntervalSweep
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from ebmlab.errors import EXIT_DIVERGED, EXIT_FAILED, InputError
from ebmlab.launch.engines import HydraLauncher, started
from ebmlab.launch.progress import announce, following, outcome
from ebmlab.reports.console import make_console
from ebmlab.runs.config import (
    CONFIG_MODULE,
    Config,
    OptunaSweeper,
    as_typed,
    compose,
    explained,
    how_to_quote,
    parse,
    plain,
    require_text,
    search_path,
)
from ebmlab.runs.run import Run

MAX_JOBS = 10_000


def train(overrides: Sequence[str], multirun: bool, config_dir: str | None, flags: Sequence[str]) -> int:
    """Run the jobs and return the exit code. `flags` are Hydra's own, such as `--cfg job`."""
    with search_path(config_dir):
        first = compose(_first_job(overrides, multirun), with_hydra=True)
        typed, overrides = overrides, as_typed(overrides, first)
        if flags:  # Hydra shows one config, and refuses -m with that
            overrides, multirun = _first_job(overrides, multirun), False
        search = None if flags else _search(overrides, typed, first, multirun, config_dir)
        jobs = [] if flags or search else _jobs(overrides)
        configs = [plain(compose(job)) for job in jobs]
        launcher = _launcher(overrides, jobs[0], multirun or _sweeps(first)) if jobs else None
    if search:
        return search()
    if launcher:
        runs = _launch(launcher, configs, config_dir)
    else:
        checked = dict(zip(map(repr, configs), _check(configs, config_dir), strict=True)) if jobs else {}
        runs = _run_as_app(checked, [*overrides, *flags], multirun, config_dir) or list(checked.values())

    if not all(run.is_done() for run in runs):
        return EXIT_FAILED
    records = (run.folder.read() for run in runs)
    return EXIT_DIVERGED if any(record and record.status == "diverged" for record in records) else 0


def _first_job(overrides: Sequence[str], multirun: bool) -> list[str]:
    """The overrides with one value of each sweep, which is enough to learn the sweeper."""
    job = []
    for line, override in zip(overrides, parse(overrides), strict=True):
        if override.is_hydra_override() or not override.is_sweep_override():
            job.append(str(override.input_line))
            continue
        if not multirun:
            raise InputError(f"{line} is a sweep: add -m. If it is one value, {how_to_quote(line)}")
        sweep = override.value()
        values = [str(sweep.start)] if isinstance(sweep, IntervalSweep) else override.sweep_string_iterator()
        job += [f"{override.get_key_element()}={value}" for value in itertools.islice(values, 1)]
    return job


def _tunes(config: DictConfig) -> bool:
    return bool(config.hydra.runtime.choices.get("hydra/sweeper") == "optuna")


def _sweeps(config: DictConfig) -> bool:
    return bool(config.hydra.mode == RunMode.MULTIRUN)


def _search(
    overrides: Sequence[str], typed: Sequence[str], first: DictConfig, multirun: bool, config_dir: str | None
) -> Callable[[], int] | None:
    """What runs the search, if one is asked for. A YAML file's sweeper rests when nothing is left to tune."""
    asked = any(override.key_or_group == "hydra/sweeper" for override in parse(overrides))
    if not (_tunes(first) and (multirun or _sweeps(first))):
        if _tunes(first) and asked:
            raise InputError("Hydra uses a sweeper only for a sweep: add -m")
        return None
    from ebmlab.studies.tuning import SearchRequest, tune  # Optuna

    with explained():
        sweeper = OmegaConf.to_object(first.hydra.sweeper)
    assert isinstance(sweeper, OptunaSweeper)
    request = SearchRequest.of(overrides, sweeper, config_dir)
    if request.space:
        launcher = HydraLauncher([*request.fixed, *request.first, *request.launching])
        return partial(tune, request, launcher, typed)
    if asked:
        raise InputError(
            "there is nothing to tune: add a sweep, such as 'beta=tag(log,interval(1e-12,1e-4))'"
        )
    return None


def _jobs(overrides: Sequence[str]) -> list[tuple[str, ...]]:
    choices = []
    for line, override in zip(overrides, parse(overrides), strict=True):
        key = override.get_key_element()
        if override.is_hydra_override():
            continue
        if not override.is_sweep_override():
            choices.append([str(override.input_line)])
        elif not override.is_discrete_sweep():
            raise InputError(
                f"{line}: only lists of values can be swept. To search it, add hydra/sweeper=optuna"
            )
        else:
            values = itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1)
            choices.append([f"{key}={value}" for value in values])
    jobs = list(itertools.islice(itertools.product(*choices), MAX_JOBS + 1))
    if not jobs or len(jobs) > MAX_JOBS:
        raise InputError(f"the sweep has {f'more than {MAX_JOBS:,}' if jobs else 'no'} jobs")
    return jobs


def _launcher(overrides: Sequence[str], job: Sequence[str], multirun: bool) -> HydraLauncher | None:
    """The launcher for the checked jobs, unless they run in this process or a sweeper picks its own."""
    for_hydra = [str(override.input_line) for override in parse(overrides) if override.is_hydra_override()]
    if not (multirun or for_hydra):
        return None
    launcher = HydraLauncher([*job, *for_hydra])
    sweeper = launcher.config.hydra.sweeper
    plugin = not sweeper._target_.endswith(".BasicSweeper") or sweeper.params
    in_app = launcher.kind == "BasicLauncher"
    if (in_app and not multirun) if _tunes(launcher.config) else (in_app or plugin):
        return None
    if not multirun:
        raise InputError("Hydra uses a launcher only for a sweep: add -m")
    return launcher


def _launch(launcher: HydraLauncher, configs: Sequence[Config], config_dir: str | None) -> list[Run]:
    with started(launcher, str(configs[0]["device"]), len(configs)) as engine:
        runs = engine.call(_check, configs, config_dir, engine.elsewhere)
        needed, console = [need for run in runs for need in run.needs.values()], make_console(stderr=True)
        console.print(f"On {engine.devices(configs[0])}, with {'; '.join(dict.fromkeys(map(_data, runs)))}")
        engine.run(list({run.key: run for run in (*needed, *runs)}.values()), console)
    return runs


def _run_as_app(
    checked: dict[str, Run], words: Sequence[str], multirun: bool, config_dir: str | None
) -> list[Run]:
    """Return the runs that were carried out in this process."""
    ran: list[Run] = []
    said: set[str] = set()

    def job(hydra_config: DictConfig) -> None:
        from ebmlab.runs.execute import execute  # torch

        require_text(hydra_config)  # a sweeper may have values of its own
        config, console = plain(hydra_config), make_console(stderr=True)
        run = checked.get(repr(config)) or _plan([config])[0]
        state = ": nothing to do" * run.is_done()
        console.print(f"{run.folder.path}: on {run.config['device']}, with {_data(run)}{state}")
        announce([*run.needs.values(), run], console, said)
        needed = [need for need in run.needs.values() if not (need.is_done() or run.is_done())]
        with following([*needed, run], console, jobs=1) as outcomes:
            outcomes.end(run, outcome(run, execute(run)))
        ran.append(run)

    # Hydra's parser breaks on a flag between overrides, so they go in this order.
    sys.argv = ["ebmlab train", *words]
    sys.argv += ["--multirun"] * multirun + (["--config-dir", config_dir] if config_dir else [])
    hydra.main(f"pkg://{CONFIG_MODULE}", "config", version_base="1.3")(job)()
    return ran


def _check(configs: Sequence[Config], config_dir: str | None, elsewhere: bool = False) -> list[Run]:
    with search_path(config_dir):
        return _plan(configs, elsewhere)


def _plan(configs: Sequence[Config], elsewhere: bool = False) -> list[Run]:
    from ebmlab.runs.checks import Checker  # torch, which a typo or `--cfg` need not wait for

    return list(map(Checker(elsewhere).check, configs))


def _data(run: Run) -> str:
    return run.data_name + (f", in place of {run.stands_in_for}" if run.stands_in_for else "")
