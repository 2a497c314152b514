"""Drive the Hydra launcher that a command line chose, and define the job that attempts a run."""

import logging
import os
import pickle
import sys
import tempfile
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.experimental.callback import Callback
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from ebmlab.errors import InputError, plain_warnings
from ebmlab.launch.forks import end_forks_with_their_parent
from ebmlab.launch.progress import outcome
from ebmlab.runs.config import compose, explained, parse
from ebmlab.runs.run import Run

_QUIET = ["hydra/hydra_logging=none", "hydra/job_logging=none"]


class HydraLauncher:
    """Wrap the launcher that a command line chose. Make it within `search_path`, from any job's overrides.

    Attributes:
        config: That job's config, with Hydra's own settings.
        settings: The `hydra.launcher` node.
        kind: The name of the launcher's class, such as BasicLauncher, JoblibLauncher or SlurmLauncher.
        given: The launcher's settings that the command line names.
        sweep_dir: The folder for the launcher's logs.
        environment: The variables of `hydra.job.env_set`.
    """

    def __init__(self, overrides: Sequence[str]) -> None:
        config = compose(["hydra.job.name=ebmlab", *_QUIET, *overrides], with_hydra=True)
        self.config = config
        self.settings: DictConfig = config.hydra.launcher
        with explained():
            OmegaConf.to_container(self.settings, resolve=True, throw_on_missing=True)
            self.sweep_dir = Path(config.hydra.sweep.dir).expanduser().absolute()
            self.environment: dict[str, str] = dict(config.hydra.job.env_set)
        self.kind = str(self.settings._target_).rpartition(".")[2]
        given = {override.key_or_group: str(override.input_line) for override in parse(overrides)}
        self.given = {
            key.removeprefix("hydra.launcher.") for key in given if key.startswith("hydra.launcher.")
        }
        logging.getLogger("hydra_plugins").setLevel(logging.WARNING)  # It lists jobs only by number.
        no_callbacks = Callback()
        self._context = HydraContext(GlobalHydra.instance().config_loader(), no_callbacks)  # type: ignore[arg-type]
        # A run holds its whole config, so a job composes only Hydra's own settings.
        config.hydra.job.config_name = None
        config.hydra.overrides.hydra = [*_QUIET, "hydra.output_subdir=null", "hydra.sweep={dir:.,subdir:.}"]
        config.hydra.overrides.hydra += [line for key, line in given.items() if key.startswith("hydra.job.")]

    def launch(self, runs: Sequence[Run], gpus: Sequence[str] = ()) -> list[str]:
        """Start a job for each run, on the `gpus` in turn, and return a line on each outcome."""
        self.sweep_dir.mkdir(parents=True, exist_ok=True)
        self.config.hydra.sweep.dir = str(self.sweep_dir)
        stored = Path(tempfile.mkdtemp(prefix="runs-", dir=self.sweep_dir))
        for number, run in enumerate(runs):
            (stored / f"{number}.pickle").write_bytes(pickle.dumps(run))
        task = partial(_job, stored, str(Path.cwd()), gpus)
        try:
            launcher = Plugins.instance().instantiate_launcher(self._context, task, self.config)
        except (ImportError, RuntimeError) as error:
            raise InputError(f"hydra.launcher: {error}") from None
        jobs = launcher.launch([[f"+job={number}"] for number in range(len(runs))], initial_job_idx=0)
        return [job.return_value for job in jobs]


def _job(stored: Path, working_folder: str, gpus: Sequence[str], config: DictConfig) -> str:
    """Attempt the run that was pickled under this job's number. This is the task that the launcher calls."""
    plain_warnings()
    end_forks_with_their_parent()
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[config.job % len(gpus)]
    if working_folder not in sys.path:  # A user's `_target_` classes are found there.
        sys.path.append(working_folder)
    return attempt(pickle.loads((stored / f"{config.job}.pickle").read_bytes()))


def attempt(run: Run) -> str:
    """Execute a run, and return a line on its outcome. An error goes into the line, so the sweep goes on."""
    try:
        from ebmlab.runs.execute import execute  # It imports torch.

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "ebmlab was installed without")  # The check has said so.
            return outcome(run, execute(run))
    except Exception as error:
        return f"failed: {run.title}: {type(error).__name__}: {error}"
