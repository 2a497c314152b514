"""Handing plans to the Hydra launcher that a command line chose, one job for each."""

import logging
import pickle
import sys
import tempfile
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from ebmlab.errors import InputError, plain_warnings
from ebmlab.runs.config import compose, explained, parse
from ebmlab.runs.progress import outcome
from ebmlab.runs.run import Run

_QUIET = ["hydra/hydra_logging=none", "hydra/job_logging=none"]


class HydraLauncher:
    """Make it within `search_path`, from the overrides of any one of the jobs."""

    def __init__(self, overrides: Sequence[str]) -> None:
        self.config = config = compose(["hydra.job.name=ebmlab", *_QUIET, *overrides], with_hydra=True)
        self.settings: DictConfig = config.hydra.launcher
        with explained():
            OmegaConf.to_container(self.settings, resolve=True, throw_on_missing=True)
            self.sweep_dir = Path(config.hydra.sweep.dir).expanduser().absolute()
        # Such as BasicLauncher, JoblibLauncher, SlurmLauncher or submitit's LocalLauncher.
        self.kind = str(self.settings._target_).rpartition(".")[2]
        given = {override.key_or_group: str(override.input_line) for override in parse(overrides)}
        self.given = {
            key.removeprefix("hydra.launcher.") for key in given if key.startswith("hydra.launcher.")
        }
        logging.getLogger("hydra_plugins").setLevel(logging.WARNING)  # it lists jobs by number only
        self._context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
        # A plan holds its run's whole config, so a job composes only Hydra's own.
        config.hydra.job.config_name = None
        config.hydra.overrides.hydra = [*_QUIET, "hydra.output_subdir=null", "hydra.sweep={dir:.,subdir:.}"]
        config.hydra.overrides.hydra += [line for key, line in given.items() if key.startswith("hydra.job.")]

    def launch(self, plans: Sequence[Run], folder: Path) -> list[str]:
        """Return a line on each run's outcome. The jobs must be able to read `folder`."""
        folder.mkdir(parents=True, exist_ok=True)
        self.config.hydra.sweep.dir = str(folder)
        stored = Path(tempfile.mkdtemp(prefix="plans-", dir=folder))
        for number, plan in enumerate(plans):
            (stored / f"{number}.pickle").write_bytes(pickle.dumps(plan))
        task = partial(_job, stored, str(Path.cwd()))
        try:
            launcher = Plugins.instance().instantiate_launcher(self._context, task, self.config)
        except (ImportError, RuntimeError) as error:
            raise InputError(f"hydra.launcher: {error}") from None
        jobs = launcher.launch([[f"+job={number}"] for number in range(len(plans))], initial_job_idx=0)
        return [job.return_value for job in jobs]


def _job(stored: Path, working_folder: str, config: DictConfig) -> str:
    """It raises no error, which would end the whole launch."""
    plain_warnings()
    if working_folder not in sys.path:  # for a user's own `_target_` classes
        sys.path.append(working_folder)
    plan: Run = pickle.loads((stored / f"{config.job}.pickle").read_bytes())
    try:
        from ebmlab.runs.execute import execute

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "ebmlab was installed without")  # planning has said so
            return outcome(plan, execute(plan))
    except Exception as error:
        return f"failed: {plan.name}: {type(error).__name__}: {error}"
