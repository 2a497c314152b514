"""Show a config without training, for `ebmlab train --cfg` and `--info`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from ebmlab.errors import InputError
from ebmlab.launch.sweeps import first_job
from ebmlab.runs.config import compose, explained, search_path
from ebmlab.runs.quoting import as_typed


def show_config(
    overrides: Sequence[str], config_dir: str | None, part: str, package: str | None, resolve: bool
) -> int:
    """Print the first job's config. `part` is "job", "hydra" or "all"."""
    with search_path(config_dir):
        config = compose(["hydra.job.name=ebmlab", *first_job(overrides, multirun=True)], with_hydra=True)
    # `OmegaConf.resolve` cannot store a list that a resolver returns, so the values are taken out instead.
    with explained():
        values = OmegaConf.to_container(config, resolve=resolve)
    assert isinstance(values, dict)
    del values["choices"]
    if part == "job":
        del values["hydra"]
    selected: Any = {"hydra": values["hydra"]} if part == "hydra" else values
    if package and package != "_global_":
        for name in package.split("."):
            if not isinstance(selected, dict) or name not in selected:
                raise InputError(f"the config has no package {package}")
            selected = selected[name]
        print(f"# @package {package}")
    if isinstance(selected, dict | list):
        print(OmegaConf.to_yaml(selected), end="")
    else:
        print(OmegaConf.to_yaml([selected]).removeprefix("- "), end="")  # It takes only containers.
    return 0


def show_info(overrides: Sequence[str], config_dir: str | None, topic: str) -> int:
    """Print what Hydra knows about its plugins, its search path or the first job's defaults."""
    with search_path(config_dir), explained(), _logging_restored():
        hydra = GlobalHydra.instance().hydra
        assert hydra
        job = as_typed(["hydra.job.name=ebmlab", *first_job(overrides, multirun=True)])
        hydra.show_info(topic, config_name="config", overrides=job)
    return 0


@contextmanager
def _logging_restored() -> Iterator[None]:
    """Undo Hydra's way of printing, which sends every library's debug messages to standard output."""
    root = logging.getLogger()
    level = root.level
    handlers = list(root.handlers)
    try:
        yield
    finally:
        root.setLevel(level)
        root.handlers = handlers
