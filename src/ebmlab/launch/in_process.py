"""Running jobs one after another in this process, with what Hydra's basic launcher gives each job."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hydra.core.utils import JobReturn, JobStatus
from hydra.types import RunMode
from hydra.utils import instantiate
from omegaconf import OmegaConf

from ebmlab.launch.hydra_launcher import HydraLauncher, attempt
from ebmlab.runs.config import explained
from ebmlab.runs.run import Run


def run_here(launcher: HydraLauncher, runs: Sequence[Run]) -> Iterator[tuple[Run, str]]:
    """Attempt each run, and yield it with a line on its outcome. Any `hydra.callbacks` hear of each."""
    config = launcher.config
    with explained():
        callbacks = [instantiate(node) for node in config.hydra.callbacks.values()]

    def notify(hook: str, **arguments: object) -> None:
        for callback in reversed(callbacks) if hook.endswith("_end") else callbacks:
            getattr(callback, hook)(**arguments)

    command = "multirun" if config.hydra.mode == RunMode.MULTIRUN else "run"
    notify(f"on_{command}_start", config=config, config_name="config")
    ending: dict[str, object] = {}
    with _environment(launcher.environment):
        for run in runs:
            job_config = OmegaConf.create(run.config) if callbacks else None
            notify("on_job_start", config=job_config, task_function=attempt)
            line = attempt(run)
            job = JobReturn(cfg=job_config, working_dir=str(run.folder.path), status=JobStatus.COMPLETED)
            job.return_value = line
            notify("on_job_end", config=job_config, job_return=job)
            ending = {"job_return": job} if command == "run" else {}
            yield run, line
    notify(f"on_{command}_end", config=config, config_name="config", **ending)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
