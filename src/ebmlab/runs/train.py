"""`ebmlab train`: a Hydra app that checks every job of a sweep before the first one starts."""

import itertools
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import hydra
from hydra.types import RunMode
from omegaconf import DictConfig

from ebmlab.console import make_console
from ebmlab.errors import EXIT_DIVERGED, EXIT_FAILED, InputError
from ebmlab.runs.config import CONFIG_MODULE, Config, compose, parse, plain, search_path
from ebmlab.runs.hydra_launcher import HydraLauncher
from ebmlab.runs.progress import outcome, showing_progress
from ebmlab.runs.run import Run

if TYPE_CHECKING:
    from ebmlab.runs.planning import Planner

MOST_JOBS = 10_000


def train(overrides: Sequence[str], multirun: bool, config_dir: str | None, flags: Sequence[str]) -> int:
    """Run the jobs and return the exit code. `flags` are Hydra's own, such as `--cfg job`."""
    if flags:
        _run_as_app({}, [*overrides, *flags], multirun, config_dir)
        return 0
    with search_path(config_dir):
        jobs = _jobs(overrides, multirun)
        configs = [plain(compose(job)) for job in jobs]
        launcher = _launcher(overrides, jobs[0], multirun)
    if launcher:
        plans = _launch(launcher, configs, config_dir)
    else:
        checked = dict(zip(map(repr, configs), _check(configs, config_dir), strict=True))
        plans = _run_as_app(checked, overrides, multirun, config_dir) or list(checked.values())

    if not all(plan.settled() for plan in plans):
        return EXIT_FAILED
    records = (plan.folder.read() for plan in plans)
    return EXIT_DIVERGED if any(record and record.status == "diverged" for record in records) else 0


def _launcher(overrides: Sequence[str], job: Sequence[str], multirun: bool) -> HydraLauncher | None:
    """The launcher for the checked jobs, unless they run in this process or a sweeper picks its own."""
    for_hydra = [str(override.input_line) for override in parse(overrides) if override.is_hydra_override()]
    if not (multirun or for_hydra):
        return None
    launcher = HydraLauncher([*job, *for_hydra])
    sweeper = launcher.config.hydra.sweeper
    if launcher.kind == "BasicLauncher" or not sweeper._target_.endswith(".BasicSweeper") or sweeper.params:
        return None
    if not multirun and launcher.config.hydra.mode != RunMode.MULTIRUN:
        raise InputError("Hydra uses a launcher only for a sweep: add -m")
    return launcher


def _launch(launcher: HydraLauncher, configs: Sequence[Config], config_dir: str | None) -> list[Run]:
    from ebmlab.runs.launching import started

    with started(launcher, str(configs[0]["device"]), len(configs)) as engine:
        plans = engine.call(_check, configs, config_dir, engine.elsewhere)
        needed, console = [need for plan in plans for need in plan.needs.values()], make_console(stderr=True)
        console.print(f"On {'; '.join(dict.fromkeys(map(_data, plans)))}")
        engine.run(list({plan.key: plan for plan in (*needed, *plans)}.values()), console)
    return plans


def _run_as_app(
    checked: dict[str, Run], words: Sequence[str], multirun: bool, config_dir: str | None
) -> list[Run]:
    """Return the plans that ran in this process."""
    ran: list[Run] = []

    def job(hydra_config: DictConfig) -> None:
        config = plain(hydra_config)
        ran.append(_run(checked.get(repr(config)) or _planner().plan(config)))

    # Hydra's parser breaks on a flag between overrides, so they go in this order.
    sys.argv = ["ebmlab train", *words]
    sys.argv += ["--multirun"] * multirun + (["--config-dir", config_dir] if config_dir else [])
    hydra.main(f"pkg://{CONFIG_MODULE}", "config", version_base="1.3")(job)()
    return ran


def _planner(elsewhere: bool = False) -> "Planner":
    from ebmlab.runs.planning import Planner  # torch, which a typo or `--cfg` need not wait for

    return Planner(elsewhere)


def _check(configs: Sequence[Config], config_dir: str | None, elsewhere: bool = False) -> list[Run]:
    with search_path(config_dir):
        return list(map(_planner(elsewhere).plan, configs))


def _jobs(overrides: Sequence[str], multirun: bool) -> list[tuple[str, ...]]:
    choices = []
    for override in parse(overrides):
        key = override.get_key_element()
        if override.is_hydra_override():
            continue
        if not override.is_sweep_override():
            choices.append([str(override.input_line)])
        elif not multirun:
            raise InputError(f"{override.input_line} is a sweep: add -m, or quote the value")
        elif not override.is_discrete_sweep():
            raise InputError(f"{override.input_line}: only lists of values can be swept")
        else:
            values = itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1)
            choices.append([f"{key}={value}" for value in values])
    jobs = list(itertools.islice(itertools.product(*choices), MOST_JOBS + 1))
    if len(jobs) > MOST_JOBS:
        raise InputError(f"the sweep has more than {MOST_JOBS:,} jobs")
    return jobs


def _run(plan: Run) -> Run:
    from ebmlab.runs.execute import execute

    console = make_console(stderr=True)
    state = ": nothing to do" if plan.settled() else ""
    console.print(f"{plan.folder.path}: on {_data(plan)}{state}")
    with showing_progress([plan], console):
        record = execute(plan)
    console.print(outcome(plan, record))
    return plan


def _data(plan: Run) -> str:
    return plan.data_name + (f", in place of {plan.stands_in_for}" if plan.stands_in_for else "")
