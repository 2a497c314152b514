"""Time a run without making it: a shortened copy goes through `execute` in a scratch folder.

One of our experiments is shortened by its settings. Its stages then keep their shares of the steps, so that
chains that start halfway, or a grid search and its refit, are each timed. A user's module is stopped early.
"""

import signal
import statistics
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.ndimage import median_filter

from ebmlab.experiments.base import Experiment
from ebmlab.experiments.multilabel import Multilabel
from ebmlab.runs import identity
from ebmlab.runs.devices import computing, device_of
from ebmlab.runs.execute import cache_dir, execute
from ebmlab.runs.groups import Dataset
from ebmlab.runs.ours.fit import make_experiment
from ebmlab.runs.ours.runner import ExperimentRunner
from ebmlab.runs.ours.score import make_scoring
from ebmlab.runs.run import Run
from ebmlab.runs.runners import runner_for
from ebmlab.runs.stored import CSV_LOGGER
from ebmlab.scoring.images import ImageScoring
from ebmlab.store.records import Config, RunFolder
from ebmlab.studies import stopwatch
from ebmlab.studies.forecast import Cost
from ebmlab.studies.image_timing import LEAST_EVALUATION, ImageScoringTime
from ebmlab.studies.stopwatch import TIMED_SECONDS, TIMED_STEPS, Laps

MAX_REHEARSAL_SECONDS = 60
REPEATED_BELOW_SECONDS = 10  # A longer rehearsal is not worth repeating for a better measurement.
STEP_SETTINGS = ("steps", "aware_steps", "agnostic_steps")
NEIGHBOURS = 5  # A step's usual time is the median of this many.
ONE_OFF_FACTOR = 3  # A step that takes this many times the usual did something that most steps do not.

_has_made_a_run = threading.Event()  # A process's first run is slower, as it imports more.


class _OutOfTimeError(Exception):
    """This error ends a rehearsal that takes too long."""


class _Rehearsal(NamedTuple):
    laps: Laps
    problem: str  # why it did not finish, if it did not


def time_run(run: Run, scratch: Path) -> Cost:
    """Estimate what the whole run costs in this process, and write nothing outside `scratch`."""
    is_cold = not _has_made_a_run.is_set()
    _has_made_a_run.set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about the shortened run. The checks have given the rest.
        run = _with_stand_ins(run, scratch)
        if isinstance(runner_for(run.config), ExperimentRunner):
            return _time_experiment(run, scratch, is_cold)
        return _time_users_module(run, scratch, is_cold)


def _time_users_module(run: Run, scratch: Path, is_cold: bool) -> Cost:
    first = rehearsal = _rehearsal(run, run.config, stopwatch.ShorteningStopwatch, scratch)
    if is_cold and _can_repeat(first):
        rehearsal = _rehearsal(run, run.config, stopwatch.ShorteningStopwatch, scratch)
    laps = rehearsal.laps
    steps = max(int(laps.planned_steps), len(laps.steps))
    if rehearsal.problem:
        return _unfinished_cost(rehearsal, steps)
    # The mean counts what happens between epochs, which recurs. The first two steps warm up.
    later = laps.steps[2:] or laps.steps or [0.0]
    training = sum(laps.steps) + (steps - len(laps.steps)) * statistics.fmean(later)
    if laps.validations:
        validation = statistics.median(laps.validations) + laps.skipped_in_validation
        training += laps.planned_validations * validation
    return Cost(
        start=_before_training(laps),
        training=(training,),
        scoring=_after_training(laps) + laps.skipped_in_scoring,
        steps=steps,
        once=max(0.0, _outside_training(first.laps) - _outside_training(laps)),
        caveats=tuple(dict.fromkeys(laps.caveats)),
    )


def _time_experiment(run: Run, scratch: Path, is_cold: bool) -> Cost:
    config = run.config
    dataset = runner_for(config).load_data()
    module = make_experiment(config, dataset).to(device_of(config))
    module.datamodule(module.splits(dataset), {})

    first = rehearsal = _rehearsal(run, _shortened(config, module, TIMED_STEPS), stopwatch.Stopwatch, scratch)
    if _can_repeat(first):
        seconds = sum(_usual_times(first.laps.steps))
        wants_more = seconds < TIMED_SECONDS / 2 and len(first.laps.steps) < module.total_steps
        if wants_more or is_cold:
            steps = round(TIMED_STEPS * TIMED_SECONDS / seconds) if wants_more else TIMED_STEPS
            rehearsal = _rehearsal(run, _shortened(config, module, steps), stopwatch.Stopwatch, scratch)
    if rehearsal.problem:
        return _unfinished_cost(rehearsal, module.total_steps)

    laps = rehearsal.laps
    cost = Cost(
        start=_before_training(laps),
        training=_whole_training(laps, module, config),
        scoring=_after_training(laps),
        steps=module.total_steps,
        once=max(0.0, _one_off_seconds(first.laps) - _one_off_seconds(laps)),
    )
    return _with_skipped_scoring(cost, run, module, dataset, laps)


def _shortened(config: Config, module: Experiment[Any], steps: int) -> Config:
    """Return the config with at most this many steps in each stage, and with little to score."""
    experiment = dict(config["experiment"])
    for key in STEP_SETTINGS:
        if isinstance(module.hparams.get(key), int):
            experiment[key] = min(module.hparams[key], steps)
    short = config | {"experiment": experiment}
    if isinstance(interval := config["trainer"].get("val_check_interval"), int):
        short["trainer"] = config["trainer"] | {"val_check_interval": min(interval, steps)}
    if isinstance(make_scoring(config), ImageScoring):
        experiment["snapshots"] = 0
        short["evaluation"] = config["evaluation"] | LEAST_EVALUATION
    return short


def _in_scratch(run: Run, config: Config, scratch: Path) -> Run:
    """Return the run with this config, and with a new folder in `scratch`."""
    config = config | {"runs_dir": str(scratch), "logger": _private_logger(config["logger"])}
    code = identity.training_code(config)
    folder = RunFolder(Path(mkdtemp(prefix="rehearsal-", dir=scratch)))
    return replace(
        run, config=config, folder=folder, code=code, scoring_code=identity.scoring_code(config, code)
    )


def _with_stand_ins(run: Run, scratch: Path) -> Run:
    """Replace each run that this one needs by a copy of one step, whose weights cost as much to use."""
    needs = {}
    for name, need in run.needs.items():
        config = need.config | {"logger": CSV_LOGGER}
        runner = runner_for(config)
        if isinstance(runner, ExperimentRunner):
            config = _shortened(config, make_experiment(config, runner.load_data()), steps=1)
        needs[name] = _in_scratch(_with_stand_ins(need, scratch), config, scratch)
        execute(needs[name])
    return replace(run, needs=needs)


def _rehearsal(run: Run, config: Config, callback: type, scratch: Path) -> _Rehearsal:
    """Execute the run with this config, while a callback of the given class times it."""
    timer = {"_target_": f"{callback.__module__}.{callback.__name__}"}
    rehearsal = _in_scratch(run, config | {"callbacks": config["callbacks"] | {"stopwatch": timer}}, scratch)
    record = None
    with stopwatch.recording() as laps, suppress(_OutOfTimeError), _time_limit() as expired:
        record = execute(rehearsal)
    if record and record.status == "finished":
        return _Rehearsal(laps, "")
    if expired.is_set() or record is None:
        return _Rehearsal(laps, f"its rehearsal was stopped after {MAX_REHEARSAL_SECONDS} s")
    return _Rehearsal(laps, f"its rehearsal at beta={config['beta']:g} {record.status}: {record.message}")


def _private_logger(node: Config) -> Config:
    """Return a logger that costs about the same, but sends nothing and writes only in the run's folder."""
    if not node["_target_"].startswith("ebmlab."):
        return dict(CSV_LOGGER)
    return node | {"mode": "offline"} if "mode" in node else node


@contextmanager
def _time_limit() -> Iterator[threading.Event]:
    """Raise `_OutOfTimeError` once time is up. `execute` catches it, so the yielded event is set too."""
    expired = threading.Event()

    def expire(*_: object) -> None:
        expired.set()
        raise _OutOfTimeError

    handler = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, MAX_REHEARSAL_SECONDS)
    try:
        yield expired
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


def _can_repeat(rehearsal: _Rehearsal) -> bool:
    return not rehearsal.problem and rehearsal.laps.ended - rehearsal.laps.started < REPEATED_BELOW_SECONDS


def _unfinished_cost(rehearsal: _Rehearsal, steps: int) -> Cost:
    """Count what a rehearsal got through, and assume that the other steps are like those that it took."""
    laps = rehearsal.laps
    seconds = laps.ended - laps.started
    if laps.steps:
        seconds += statistics.fmean(_usual_times(laps.steps)) * (steps - len(laps.steps))
    caveat = f"its time may be far off, as {rehearsal.problem}"
    return Cost(start=0.0, training=(seconds,), scoring=0.0, steps=steps, caveats=(caveat,))


def _before_training(laps: Laps) -> float:
    return 0.0 if laps.training_started is None else laps.training_started - laps.started


def _after_training(laps: Laps) -> float:
    return laps.ended - (laps.started if laps.training_ended is None else laps.training_ended)


def _outside_training(laps: Laps) -> float:
    return _before_training(laps) + _after_training(laps)


def _one_off_seconds(laps: Laps) -> float:
    """Return the part of a rehearsal's time that does not grow with its steps."""
    return laps.ended - laps.started - sum(_usual_times(laps.steps))


def _usual_times(steps: Sequence[float]) -> list[float]:
    """Give each step that did some one-off work, such as starting a task, the time of its neighbours."""
    if not steps:
        return []
    times = np.array(steps)
    medians = median_filter(times, NEIGHBOURS, mode="mirror")
    is_one_off = times > ONE_OFF_FACTOR * medians
    is_one_off[0] = True
    return np.where(is_one_off, medians, times).tolist()


def _whole_training(laps: Laps, module: Experiment[Any], config: Config) -> tuple[float, ...]:
    """Return the seconds for each part of the whole training that one step of the rehearsal stands for."""
    if not laps.steps:
        return ()
    measured, usual = np.array(laps.steps), np.array(_usual_times(laps.steps))
    last = len(measured) - 1
    # Steps that log also measure the gradient ratio, and may run chains. A short run has more than its share.
    logged = [step for step in range(1, last + 1) if step % module.log_every == 0 or step == last]
    logging = 0.0
    if logged and module.log_every > 1:
        usual[logged] = usual[[step - 1 for step in logged]]
        logging = max(0.0, float(np.median(measured[logged] - usual[logged]))) / module.log_every
    further_steps = module.total_steps / len(measured) - 1

    validation = 0.0
    if laps.validations:
        count = len(module.validation_steps() or laps.validations)
        if isinstance(interval := config["trainer"].get("val_check_interval"), int):
            count = module.total_steps // interval
        validation = count * statistics.fmean(laps.validations)
    return tuple((measured + further_steps * (usual + logging) + validation / len(measured)).tolist())


def _with_skipped_scoring(cost: Cost, run: Run, module: Any, dataset: Dataset, laps: Laps) -> Cost:
    """Add the work after training that the rehearsal did less of than the run will."""
    scoring = make_scoring(run.config)
    if isinstance(scoring, ImageScoring):
        module.trained = {"components": torch.zeros(1, *module.sizes["input_shape"])}
        with computing(run.config, training=False), torch.no_grad():
            skipped = ImageScoringTime(scoring, module.eval(), dataset)  # type: ignore[arg-type]
            once = cost.once + skipped.for_the_first_run(cache_dir(run))
            return replace(cost, scoring=cost.scoring + skipped.for_each_run(), once=once)
    # Cross-validation trains a model for each fold, and a grid of one setting trains a second to validate.
    trains_again = isinstance(module, Multilabel) and laps.steps and not module.search.search_steps
    if laps.steps and (scoring.trains_afresh or trains_again):
        # Writing the files and closing the logger take about as long as starting did.
        fitting = max(0.0, cost.scoring - cost.start)
        return replace(cost, scoring=cost.scoring + fitting * (cost.steps / len(laps.steps) - 1))
    return cost
