"""Checking configs and giving them their identity, before any folder exists."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ebmlab.atomic import require_writable
from ebmlab.errors import InputError
from ebmlab.experiments.contract import Checked, Setup
from ebmlab.records import RunFolder
from ebmlab.runs.config import Config, compose, plain
from ebmlab.runs.identity import evaluation_id, folder_name, run_id
from ebmlab.runs.run import Run
from ebmlab.runs.settings import Settings

# What a needed run takes from the run that needs it.
_INHERITED = ("data_dir", "runs_dir", "device", "logger")


def make_setup(settings: Settings, data: Any) -> Setup:
    root = settings.root
    return Setup(
        config=settings.config(),
        seed=root.seed,
        beta=root.beta,
        device=settings.device(),
        data=data,
        evaluation=settings.evaluation.build(),
        cache_dir=Path(root.runs_dir, "cache"),
        build=settings.build,
    )


def load_data(settings: Settings) -> Any:
    return settings.build("data").load(Path(settings.root.data_dir))


def confirm(plan: Run, settings: Settings, setup: Setup) -> Checked:
    """Check a plan where it runs. That may be days after it was made, on another machine."""
    checked = settings.experiment.check(setup)
    today = run_id(settings, setup.data.digest, {name: need.id for name, need in plan.needs.items()})
    if (today, evaluation_id(settings, checked.evaluation_digest)) != (plan.id, plan.evaluation):
        raise InputError(
            "the code or the extractor changed after the run was planned. Run the command again."
        )
    return checked


class Planner:
    """Plans the runs of one command, reading each data set once. Use it within `search_path`.

    For runs that will go `elsewhere`, the trial is on the CPU: a login node need not have their device.
    """

    def __init__(self, elsewhere: bool = False) -> None:
        self._elsewhere = elsewhere
        self._data: dict[str, Any] = {}
        self._plans: dict[str, Run] = {}
        self._compose = cache(compose)

    def plan(self, config: Config) -> Run:
        key = json.dumps(config, sort_keys=True)
        if key not in self._plans:
            self._plans[key] = self._plan(Settings.of(config))
        return self._plans[key]

    def _plan(self, settings: Settings) -> Run:
        root, experiment = settings.root, settings.experiment
        settings.device(here=not self._elsewhere)
        settings.logger.build()
        require_writable(Path(root.runs_dir), "runs_dir=")
        on_cpu = replace(settings, root=root.model_copy(update={"device": "cpu"}))
        setup = make_setup(on_cpu if self._elsewhere else settings, self._load(settings))
        try:
            checked = experiment.check(setup)
        except InputError:
            raise
        except Exception as error:  # from a user's own part, or a shape that does not fit the data
            raise InputError(f"a trial of the settings failed: {type(error).__name__}: {error}") from error

        own = {**setup.config, "device": root.device}
        inherited = {key: own[key] for key in _INHERITED}
        needs = {}
        for name, overrides in experiment.needs(setup).items():
            config = plain(self._compose((f"budget={root.budget}", *overrides))) | inherited
            needs[name] = replace(self.plan(config), overrides=tuple(overrides))
        identity = run_id(settings, setup.data.digest, {name: need.id for name, need in needs.items()})
        name = folder_name(experiment.name, root.budget, root.tag, root.beta, root.seed, identity)
        return Run(
            id=identity,
            evaluation=evaluation_id(settings, checked.evaluation_digest),
            folder=RunFolder(Path(root.runs_dir, name)),
            config=own,
            data_name=setup.data.name,
            data_digest=setup.data.digest,
            stands_in_for=getattr(setup.data, "stands_in_for", None),
            backend="" if self._elsewhere else checked.backend,
            metrics=experiment.metrics(setup),
            provenance_keys=frozenset(
                f"{k}.{a}" for k, part in settings.parts.items() for a in part.provenance
            ),
            group=name.rpartition("_seed")[0],
            needs=needs,
        )

    def _load(self, settings: Settings) -> Any:
        key = json.dumps([settings.training["data"].config(), settings.root.data_dir])
        if key not in self._data:
            self._data[key] = load_data(settings)
        return self._data[key]
