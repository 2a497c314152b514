"""This is the one place that tells our experiments from a user's own LightningModule."""

from ebmlab.runs.runner import Runner
from ebmlab.store.records import Config
from ebmlab.training.parts import is_subclass, target


def runner_for(config: Config) -> Runner:
    """Return the runner of the config's `experiment`. Any subclass of `Experiment` counts as ours."""
    # These import Lightning, which takes seconds. Whatever needs no runner does not wait for that.
    from ebmlab.experiments.base import Experiment
    from ebmlab.runs.ours.runner import ExperimentRunner
    from ebmlab.runs.user.runner import ModuleRunner

    if is_subclass(target(config.get("experiment"), "experiment"), Experiment):
        return ExperimentRunner(config)
    return ModuleRunner(config)
