"""Check a search before it starts, and each of its trials before it is trained.

The two `check_` functions import torch, so a command has a worker call them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ebmlab.errors import InputError
from ebmlab.reports.directions import Better, direction_from_name
from ebmlab.runs.calibration import run_config
from ebmlab.runs.config import OptunaSweeper, compose, plain, search_path
from ebmlab.runs.run import Run
from ebmlab.store.records import Config, Metric, dotted
from ebmlab.studies.search_request import NEVER_TEST, SPLIT_KEYS, SearchRequest
from ebmlab.studies.search_space import Settings, extremes

_DIRECTIONS: dict[str | None, Better] = {"minimize": "lower", "maximize": "higher"}


@dataclass(frozen=True)
class CheckedSearch:
    """Hold what is known about a search before any trial is trained."""

    request: SearchRequest
    split_key: str  # the setting that switches between validation and test data
    to_test: list[str]  # the override that selects test data, if that is not the default
    probes: list[Run]  # a run for each extreme of the space, which is checked but not trained
    metric: str
    better: Better

    @property
    def first(self) -> Run:
        return self.probes[0]


def check_search(request: SearchRequest, elsewhere: bool) -> CheckedSearch:
    """Check the runs at the extremes of the space, and find the metric that the search optimises."""
    from ebmlab.runs.checks import Checker
    from ebmlab.runs.runners import runner_for

    # The probes' ids name the search, so they must not change when a pilot finishes.
    checker = Checker(elsewhere, chooses_beta=False)
    probes = []
    with search_path(request.config_dir):
        first = plain(compose([*request.fixed, *request.first]))
        if first.get("reuse") == "any_code":
            raise InputError(
                "reuse=any_code would rank trials that different code made, so a search refuses it"
            )
        split_key = runner_for(first).split_key()
        if not split_key:
            raise InputError(f"neither the experiment nor its scoring has a `split` setting. {NEVER_TEST}.")
        jobs = [(*settings, *request.seeds[:1]) for settings in extremes(request.space)]
        jobs += [(*request.first, seed) for seed in request.seeds[1:]]
        for job in jobs:
            try:
                probes.append(checker.check(_validation_config(request, job, split_key)))
            except InputError as error:
                message = f"with {' '.join(job)}: {error}"
                if "valid integer" in str(error):
                    message += ". For whole numbers, use int(interval(1,9))"
                raise InputError(message) from None
    if len({run.key for run in probes}) < len(probes):
        raise InputError("a swept setting has no effect on the result: some of its values give the same run")
    to_test = [f"++{key}=test" for key in SPLIT_KEYS if dotted(first).get(key) == "validation"]
    metric = _metric(request.sweeper, probes)
    better = _direction(request.sweeper, probes[0], metric)
    return CheckedSearch(request, split_key, to_test, probes, metric, better)


def check_trials(
    request: SearchRequest, split_key: str, trials: Sequence[Settings], elsewhere: bool
) -> list[list[Run] | str]:
    """Return each trial's runs, or else the reason why its settings cannot be run together."""
    from ebmlab.runs.checks import Checker

    checker = Checker(elsewhere)

    def check(settings: Settings) -> list[Run]:
        jobs = [(*settings, seed) for seed in request.seeds] or [settings]
        return [checker.check(_validation_config(request, job, split_key)) for job in jobs]

    found: list[list[Run] | str] = []
    with search_path(request.config_dir):
        for settings in trials:
            try:
                found.append(check(settings))
            except InputError as error:
                check(request.first)  # If the settings that passed before fail too, no trial is to blame.
                found.append(str(error))
    return found


def shared_inputs(run: Run) -> Iterator[tuple[tuple[str, str], str]]:
    """Yield the hashes that all trials must agree on.

    Each comes under a pair: the name to show a user, and the setting that the hash may depend on.
    """
    for file, digest in run.code.items():
        yield (file, "training"), digest
    for file, digest in run.scoring_code.items():
        yield (file, "scoring"), digest
    values = dotted(run.config)
    for key, digest in run.files.items():
        yield (str(values.get(key, key)), key), digest
    yield ("the data", repr(run.config.get("data"))), run.data_digest
    yield ("the extractor", repr(run.config["evaluation"])), run.extractor_digest
    for need in run.needs.values():
        yield from shared_inputs(need)


def _validation_config(request: SearchRequest, job: Sequence[str], split_key: str) -> Config:
    return run_config(compose([*request.fixed, *job, f"++{split_key}=validation"]))


def _metric(sweeper: OptunaSweeper, probes: Sequence[Run]) -> str:
    """Return the metric to optimise, which by default is the experiment's first."""
    known = [run.metrics for run in probes if run.metrics]
    if not known:
        if not sweeper.metric:
            raise InputError(
                "the module's metrics are known only after training: "
                "set hydra.sweeper.metric to one that its validation logs"
            )
        return sweeper.metric
    name = sweeper.metric or next(iter(known[0]))
    shared = [other for other in known[0] if all(other in metrics for metrics in known)]
    if name not in shared:
        raise unknown_metric_error(name, shared)
    return name


def unknown_metric_error(name: str, choices: Sequence[str]) -> InputError:
    """Explain that the trials do not give the metric that the search was asked to optimise."""
    return InputError(
        f"{name} is not a validation metric of every trial. {NEVER_TEST}. "
        f"Set hydra.sweeper.metric to one of: {', '.join(choices) or 'none'}"
    )


def _direction(sweeper: OptunaSweeper, run: Run, metric: str) -> Better:
    """Return whether higher or lower is better."""
    declared = run.metrics.get(metric, Metric()).better
    asked = _DIRECTIONS.get(sweeper.direction)
    if declared and asked and declared != asked:
        raise InputError(
            f"hydra.sweeper.direction={sweeper.direction} seeks the worst: {declared} {metric} is better"
        )
    # Our experiments declare their directions, so a metric of theirs without one is a diagnostic.
    named = None if run.declares_directions else direction_from_name(metric)
    if better := declared or asked or named:
        return better
    raise InputError(f"{metric} has no better direction: set hydra.sweeper.direction to minimize or maximize")
