"""Run jobs one after another in this process, with what Hydra's basic launcher gives each job."""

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
    """Attempt each run, and yield it with a line on its outcome. Call any `hydra.callbacks` as Hydra does."""
    config = launcher.config
    with explained():
        callbacks = [instantiate(node) for node in config.hydra.callbacks.values()]

    def notify(hook: str, **arguments: object) -> None:
        ordered = reversed(callbacks) if hook.endswith("_end") else callbacks
        for callback in ordered:
            getattr(callback, hook)(**arguments)

    command = "multirun" if config.hydra.mode == RunMode.MULTIRUN else "run"
    notify(f"on_{command}_start", config=config, config_name="config")
    end_arguments: dict[str, object] = {}
    with environment_set(launcher.environment):
        for run in runs:
            job_config = OmegaConf.create(run.config) if callbacks else None
            notify("on_job_start", config=job_config, task_function=attempt)
            line = attempt(run)
            job = JobReturn(cfg=job_config, working_dir=str(run.folder.path), status=JobStatus.COMPLETED)
            job.return_value = line
            notify("on_job_end", config=job_config, job_return=job)
            if command == "run":
                end_arguments["job_return"] = job
            yield run, line
    notify(f"on_{command}_end", config=config, config_name="config", **end_arguments)


@contextmanager
def environment_set(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables inside the block, and restore them afterwards."""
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
