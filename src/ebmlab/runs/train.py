"""`ebmlab train`: a Hydra app that checks every job of a sweep before the first one starts."""

import itertools
import sys
from collections.abc import Sequence

import hydra
from omegaconf import DictConfig

from ebmlab.console import make_console
from ebmlab.errors import InputError
from ebmlab.runs.composition import CONFIG_MODULE, compose, parse, plain, search_path
from ebmlab.runs.plan import Plan
from ebmlab.runs.progress import outcome, showing_progress

MOST_JOBS = 10_000
EXIT_FAILED, EXIT_DIVERGED = 1, 3

# A launcher's workers have not imported this module's state, and plan their job again.
_planned: dict[str, Plan] = {}


def train(overrides: Sequence[str], multirun: bool, config_dir: str | None, flags: Sequence[str]) -> int:
    """Run the jobs and return the exit code. `flags` are Hydra's own, such as `--cfg job`."""
    if not flags:
        with search_path(config_dir):
            configs = [plain(compose(job)) for job in _jobs(overrides, multirun)]
            from ebmlab.runs.planning import Planner  # torch, only once the keys are known to exist

            planner = Planner()
            _planned.clear()
            _planned.update({repr(config): planner.plan(config) for config in configs})

    # Hydra's parser breaks on a flag between overrides, so they go in this order.
    sys.argv = ["ebmlab train", *overrides, *flags]
    sys.argv += ["--multirun"] * multirun + (["--config-dir", config_dir] if config_dir else [])
    hydra.main(f"pkg://{CONFIG_MODULE}", "config", version_base="1.3")(_job)()

    records = [(plan, plan.folder.read()) for plan in _planned.values()]
    if not all(plan.settled() for plan, _ in records):
        return EXIT_FAILED
    return EXIT_DIVERGED if any(record and record.status == "diverged" for _, record in records) else 0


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


def _job(hydra_config: DictConfig) -> None:
    from ebmlab.runs.execution import execute
    from ebmlab.runs.planning import Planner

    config, console = plain(hydra_config), make_console(stderr=True)
    plan = _planned.get(repr(config)) or _planned.setdefault(repr(config), Planner().plan(config))
    stand_in = f", in place of {plan.stands_in_for}" if plan.stands_in_for else ""
    state = "nothing to do" if plan.settled() else f"on {plan.data_name}{stand_in}"
    console.print(f"{plan.folder.path}: {state}")
    with showing_progress([plan], console):
        record = execute(plan)
    console.print(outcome(plan, record))
