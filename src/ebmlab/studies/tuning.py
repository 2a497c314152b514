"""`hydra/sweeper=optuna`: a search for the settings with the best validation score.

A search is stored as a study with a row for each trial, and the scores are read from the runs' records.
Hydra's own plugin needs Optuna 2, whose database no longer opens, and it stops at the first lost trial.
"""

import hashlib
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean

from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from ebmlab.errors import EXIT_DIVERGED, EXIT_FAILED, InputError
from ebmlab.launch.engines import Engine, started
from ebmlab.launch.hydra_launcher import HydraLauncher
from ebmlab.reports.console import make_console
from ebmlab.reports.directions import Better, direction_from_name
from ebmlab.reports.results import LOST, Seed
from ebmlab.runs.config import MAX_TRIALS, OptunaSweeper, compose, parse, plain, search_path
from ebmlab.runs.run import Run, with_prerequisites
from ebmlab.store.archive import ScoredRun
from ebmlab.store.manifests import Cell, Column, Manifest, Row, RunReference, Study, TrialsFigure
from ebmlab.store.names import experiment_name
from ebmlab.store.records import Metric, RunFolder, Stored, dotted
from ebmlab.studies.search_space import Dimension, Settings, extremes, suggest

TRIALS_AT_ONCE = 4  # on a launcher, by default: a trial learns nothing from those beside it
WIDTH = 100
NEVER_TEST = "A search never sees test data, as the best of many test scores is no honest estimate"
_DIRECTIONS: dict[str | None, Better] = {"minimize": "lower", "maximize": "higher"}
_NOT_TUNED = {
    **dict.fromkeys(("experiment", "data", "data.path", "budget"), "the trials' scores would not compare"),
    **dict.fromkeys(("tag", "device", "runs_dir", "data_dir", "logger"), "it is no setting of the model"),
}


@dataclass(frozen=True)
class SearchRequest:
    """What a command asks for. Make it within `search_path`."""

    space: list[Dimension]
    fixed: list[str]
    seeds: list[str]  # overrides; a trial's score is the mean over them
    sweeper: OptunaSweeper
    config_dir: str | None
    launching: list[str]  # the overrides of Hydra's own settings

    @classmethod
    def of(cls, overrides: Sequence[str], sweeper: OptunaSweeper, config_dir: str | None) -> "SearchRequest":
        _require_sound(sweeper)
        in_yaml = [f"{key}={'null' if v is None else v}" for key, v in dotted(sweeper.params).items()]
        given = {o.get_key_element().lstrip("+"): o for o in parse([*in_yaml, *overrides])}
        space, fixed, seeds, launching = [], [], [], []
        for key, override in given.items():
            line = str(override.input_line)
            if override.is_hydra_override():
                launching.append(line)
            elif key in ("evaluation.split", "experiment.split") and "test" in line:
                raise InputError(f"{line} cannot be tuned on. {NEVER_TEST}.")
            elif not override.is_sweep_override():
                fixed.append(line)
            elif key in _NOT_TUNED:
                raise InputError(f"{key} cannot be tuned, as {_NOT_TUNED[key]}. Run a search for each.")
            elif key != "seed":
                space.append(Dimension.of(override))
            elif not (seeds := [f"seed={value}" for value in Dimension.of(override).values]):
                raise InputError("a lucky seed is no result. With seed=0,1,2 each trial is their mean.")
        return cls(sorted(space, key=lambda d: d.key), fixed, seeds, sweeper, config_dir, launching)

    @property
    def first(self) -> Settings:
        return extremes(self.space)[0]

    def command(self, *words: str) -> list[str]:
        return ["ebmlab", "train", *words, *(["-cd", self.config_dir] if self.config_dir else [])]


def _require_sound(sweeper: OptunaSweeper) -> None:
    if sweeper.storage or sweeper.study_name:
        raise InputError("a search needs no storage or study_name: the same command finds it in runs_dir")
    if sweeper.direction not in (None, *_DIRECTIONS):
        raise InputError(f"hydra.sweeper.direction is minimize or maximize, not {sweeper.direction}")
    for key, least in {"n_trials": 1, "n_jobs": 1, "sampler.n_startup_trials": 0}.items():
        value = OmegaConf.select(OmegaConf.structured(sweeper), key)
        if value is not None and not least <= value <= MAX_TRIALS:
            raise InputError(f"hydra.sweeper.{key} must be from {least} to {MAX_TRIALS:,}, not {value}")
    if sweeper.sampler.seed < 0:
        raise InputError("hydra.sweeper.sampler.seed must not be negative")


@dataclass
class Trial:
    settings: Settings
    runs: list[RunReference] = field(default_factory=list)
    refusal: str = ""  # why these settings cannot be run together
    status: str = "unfinished"
    value: float | None = None

    def read(self, runs_dir: Path, metric: str) -> None:
        """One lost seed loses the trial, as the mean of the rest would flatter it."""
        seeds = []
        for reference in self.runs:
            record = (folder := RunFolder(runs_dir / reference.folder)).read()
            scored = record and reference.evaluation in record.evaluations
            scoring = ScoredRun(reference, record) if record and scored else None
            seeds.append(Seed(reference, folder, record, metric, scoring=scoring))
        statuses = {seed.status for seed in seeds}
        worst = (status for status in ("unfinished", *LOST[::-1], "finished") if status in statuses)
        self.status = next(worst, "refused")
        self.value = fmean(seed.value or 0 for seed in seeds) if self.status == "finished" else None

    def __str__(self) -> str:
        return ", ".join(line.lstrip("+") for line in self.settings)


def tune(request: SearchRequest, launcher: HydraLauncher, overrides: Sequence[str]) -> int:
    """Return the exit code: 1 if a run failed, and 3 if no trial gave a score."""
    sweeper, seeds = request.sweeper, max(1, len(request.seeds))
    with started(launcher, str(launcher.config.device), (sweeper.n_jobs or TRIALS_AT_ONCE) * seeds) as engine:
        search = _Search(request, engine, shlex.join(request.command("-m", *overrides)))
        usual = math.ceil(engine.jobs / seeds) if engine.jobs else TRIALS_AT_ONCE if engine.elsewhere else 1
        with search.opened():
            search.run(sweeper.n_jobs or usual)
            manifest = search.store()

    from ebmlab.reports.report import report  # Matplotlib, once the workers' memory is free

    report(manifest, search.runs_dir)
    statuses = {trial.status for trial in search.trials}
    return (
        EXIT_FAILED if statuses & {"failed", "unfinished"} else EXIT_DIVERGED * ("finished" not in statuses)
    )


class _Search:
    def __init__(self, request: SearchRequest, engine: Engine, command: str) -> None:
        self.request, self.engine, self.command = request, engine, command
        self.console, self.trials = make_console(stderr=True), list[Trial]()
        self.split, self.to_test, probes = engine.call(_check_extremes, request, engine.elsewhere)
        self.first, self.runs_dir = probes[0], probes[0].runs_dir
        self.metric, self.better = _objective(request.sweeper, probes)
        self.inputs = {name: digest for run in probes for name, digest in _inputs(run)}
        # The runs at the extremes have ids of all the settings, data, files and code that trials can have.
        facts = [(run.id, run.evaluation) for run in probes], request.space, request.seeds
        digest = hashlib.sha256(repr((facts, self.metric, self.better, request.sweeper.sampler)).encode())
        self.subject = experiment_name(self.first.config)
        self.name = f"tuning-{re.sub(r'[^A-Za-z0-9]+', '_', self.subject)[:40]}-{digest.hexdigest()[:8]}"
        self.path = self._manifest([Trial(())]).path(self.runs_dir)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """With the trials of earlier commands."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path.with_name(f".{self.name}.lock")).acquire(blocking=False)
        except Timeout:
            raise InputError(f"another command is running this search, {self.name}") from None
        with held:
            if self.path.exists():
                stored = Manifest.read(self.path)
                settings = {row.name: tuple(row.overrides) for row in stored.study.rows}
                self.trials = [Trial(settings[cell.row], cell.runs) for cell in stored.cells]
            for trial in self.trials:
                trial.read(self.runs_dir, self.metric)
            yield

    def run(self, at_once: int) -> None:
        space, sweeper = self.request.space, self.request.sweeper
        self.total = max(len(self.trials), int(min(sweeper.n_trials, math.prod(d.size for d in space))))
        open_ones = [trial for trial in self.trials if trial.status in ("unfinished", "failed", "refused")]
        self.console.print(
            f"{self.name}: the {'highest' if self.better == 'higher' else 'lowest'} {self.metric} on "
            f"validation data of {self.first.data_name}, on {self.engine.devices(self.first.config)}. "
            f"{self.total} trials, {len(self.trials) - len(open_ones)} done."
        )
        if open_ones:
            self._carry_out(open_ones)
        while count := min(at_once, self.total - len(self.trials)):
            losses = {trial.settings: self._loss(trial) for trial in self.trials}
            found = suggest(space, losses, count, sweeper.sampler.seed, sweeper.sampler.n_startup_trials)
            if not found:
                break
            self.trials += (batch := list(map(Trial, found)))
            self._carry_out(batch)

    def store(self) -> Manifest:
        # Not as a study's manifest writes itself, which keeps every version.
        Stored.write(manifest := self._manifest(self.trials), self.path)
        return manifest

    def _carry_out(self, batch: list[Trial]) -> None:
        asked = [trial.settings for trial in batch]
        checked = self.engine.call(_check_trials, self.request, self.split, asked, self.engine.elsewhere)
        runs: list[Run] = []
        for trial, found in zip(batch, checked, strict=True):
            trial.refusal, own = (found, []) if isinstance(found, str) else ("", found)
            trial.runs = [
                RunReference(seed=run.config["seed"], folder=run.name, evaluation=run.evaluation)
                for run in own
            ]
            runs += own
        for name, digest in (item for run in runs for item in _inputs(run)):
            if self.inputs.setdefault(name, digest) != digest:
                raise InputError(
                    f"{name[0]} changed during the search, so new trials would not compare with the others. "
                    "The same command starts a new search, or goes on with this one if the change is undone."
                )
        self.store()  # before they start, so that a kill loses none
        self.engine.run(with_prerequisites(runs), self.console, counted=False)
        for trial in batch:
            trial.read(self.runs_dir, self.metric)
        best = min(self.trials, key=self._loss)
        for trial in batch:
            result = trial.status if trial.value is None else f"{self.metric} {trial.value:.5g}"
            result += f": {trial.refusal}" if trial.refusal else ""
            result += ", the best so far" * (trial is best and trial.value is not None)
            self.console.print(f"Trial {self.trials.index(trial) + 1} of {self.total} ({trial}): {result}")
        self.store()

    def _loss(self, trial: Trial) -> float:
        return math.inf if trial.value is None else -trial.value if self.better == "higher" else trial.value

    def _manifest(self, trials: list[Trial]) -> Manifest:
        """Its rows go from the best trial to the worst, and its cells from the first to the last."""
        request, first, metric = self.request, self.first, self.first.metrics[self.metric]
        names = {trial.settings: f"{number}: {trial}" for number, trial in enumerate(trials, 1)}
        ranked = sorted(trials, key=self._loss)
        best = ranked[0] if ranked[0].value is not None else None
        note = (
            f"{self.better.capitalize()} is better, and the best trial is first. Its validation score was "
            "picked from many and so is optimistic: it gives no verdict."
        )
        for dimension, line in zip(request.space, best.settings if best else (), strict=False):
            if dimension.at_an_end(line):
                note += f" The best {dimension.key} is near an end of its interval."
        logarithmic = {dimension.key: dimension.log for dimension in request.space}
        study = Study(
            title=f"Tuning of {self.subject} on validation data of {first.data_name}",
            base=[*request.fixed, f"++{self.split}=validation"],
            seeds={first.config["budget"]: max(1, len(request.seeds))},
            rows=[Row(name=names[trial.settings], overrides=list(trial.settings)) for trial in ranked],
            columns=[
                Column(
                    name=self.metric,
                    metric=self.metric,
                    better=self.better,
                    label=f"{self.metric} ({metric.unit})" if metric.unit else "",
                )
            ],
            figures=[TrialsFigure(kind="trials", name="trials", logarithmic=logarithmic)],
            notes=[note],
        )
        return Manifest(
            name=self.name,
            budget=first.config["budget"],
            command=self.command,
            created=datetime.now(UTC).isoformat(),
            study=study,
            metrics=first.metrics,
            cells=[
                Cell(
                    row=names[trial.settings],
                    column=self.metric,
                    runs=trial.runs,
                    missing=f"trial {number} was refused: {trial.refusal}" * bool(trial.refusal),
                )
                for number, trial in enumerate(trials, 1)
            ],
            stand_ins=[f"{first.data_name} in place of {first.stands_in_for}"] * bool(first.stands_in_for),
            best=self._command_for(best) if best else "",
        )

    def _command_for(self, trial: Trial) -> str:
        """Scores these settings on test data. Its lines are short, as a terminal's wrapping can break it."""
        request = self.request
        launching = [line for line in request.launching if not re.match(r"[+~]*hydra[./]sweeper", line)]
        words = [line for line in request.fixed if not line.lstrip("+").startswith(f"{self.split}=")]
        words += [*trial.settings, *self.to_test, *launching]
        if request.seeds:
            words.append("seed=" + ",".join(line.partition("=")[2] for line in request.seeds))
        lines = [""]
        for word in map(shlex.quote, request.command(*["-m"] * bool(request.seeds or launching), *words)):
            if len(lines[-1]) + len(word) + 2 > WIDTH:
                lines.append("  ")
            lines[-1] += f"{word} "
        return "\\\n".join(lines).rstrip()


def _objective(sweeper: OptunaSweeper, runs: Sequence[Run]) -> tuple[str, Better]:
    """The metric, by default the experiment's first, and its direction."""
    shared = [name for name in runs[0].metrics if all(name in run.metrics for run in runs)]
    name = sweeper.metric or next(iter(runs[0].metrics))
    if name not in shared:
        raise InputError(
            f"{name} is not a validation metric of every trial. {NEVER_TEST}. "
            f"Set hydra.sweeper.metric to one of: {', '.join(shared) or 'none'}"
        )
    declared, asked = runs[0].metrics.get(name, Metric()).better, _DIRECTIONS.get(sweeper.direction)
    if declared and asked and declared != asked:
        raise InputError(
            f"hydra.sweeper.direction={sweeper.direction} seeks the worst: {declared} {name} is better"
        )
    # Our experiments declare their directions, so a metric of theirs without one is a diagnostic.
    named = direction_from_name(name) if not runs[0].declares_directions else None
    if better := declared or asked or named:
        return name, better
    raise InputError(f"{name} has no better direction: set hydra.sweeper.direction to minimize or maximize")


def _inputs(run: Run) -> Iterator[tuple[tuple[str, str], str]]:
    """Digests that all trials must agree on, each under a name and the setting that it follows from."""
    values = dotted(run.config)
    yield from (((name, "training"), digest) for name, digest in run.code.items())
    yield from (((name, "scoring"), digest) for name, digest in run.scoring_code.items())
    yield from (((str(values.get(key, key)), key), digest) for key, digest in run.files.items())
    yield ("the data", repr(run.config.get("data"))), run.data_digest
    yield ("the extractor", repr(run.config["evaluation"])), run.extractor_digest
    for need in run.needs.values():
        yield from _inputs(need)


def _check_extremes(request: SearchRequest, elsewhere: bool) -> tuple[str, list[str], list[Run]]:
    """The key that switches to validation data, any override for test data, and a run for each extreme."""
    from ebmlab.runs.checks import Checker  # torch
    from ebmlab.runs.runners import runner_for

    checker, runs = Checker(elsewhere), []
    with search_path(request.config_dir):
        first = plain(compose([*request.fixed, *request.first]))
        if first.get("reuse") == "any_code":
            raise InputError(
                "reuse=any_code would rank trials that different code made, so a search refuses it"
            )
        if not (split := runner_for(first).split_key()):
            raise InputError(f"neither the experiment nor its scoring has a `split` setting. {NEVER_TEST}.")
        jobs = [(*settings, *request.seeds[:1]) for settings in extremes(request.space)]
        for job in [*jobs, *((*jobs[0], seed) for seed in request.seeds[1:])]:
            try:
                runs.append(checker.check(plain(compose([*request.fixed, *job, f"++{split}=validation"]))))
            except InputError as error:
                advice = ". For whole numbers, use int(interval(1,9))" * ("valid integer" in str(error))
                raise InputError(f"with {' '.join(job)}: {error}{advice}") from None
    start = RunFolder(Path(runs[0].config["init_from"])).read() if "init_from" in runs[0].config else None
    seen = (
        start
        and start.data["digest"] == runs[0].data_digest
        and dotted(start.config).get(split) != "validation"
    )
    if seen and split == "experiment.split":
        raise InputError(f"init_from has trained on the validation data: train it with {split}=validation")
    if len({(run.id, run.evaluation) for run in runs}) < len(runs):
        raise InputError("a swept setting has no effect on the result: some of its values give the same run")
    return split, [f"++{split}=test"] * (dotted(first).get(split) == "validation"), runs


def _check_trials(
    request: SearchRequest, split: str, trials: Sequence[Settings], elsewhere: bool
) -> list[list[Run] | str]:
    """Each trial's runs, or why it is refused."""
    from ebmlab.runs.checks import Checker

    checker = Checker(elsewhere)

    def check(settings: Settings) -> list[Run]:
        jobs = [(*settings, seed) for seed in request.seeds] or [settings]
        return [
            checker.check(plain(compose([*request.fixed, *job, f"++{split}=validation"]))) for job in jobs
        ]

    found: list[list[Run] | str] = []
    with search_path(request.config_dir):
        for settings in trials:
            try:
                found.append(check(settings))
            except InputError as error:
                check(request.first)  # if what passed before fails too, no trial is to blame
                found.append(str(error))
    return found
