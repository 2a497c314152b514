"""Views of a run. The run's folder is the record, so a logger that fails never costs the run."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ebmlab.errors import InputError
from ebmlab.network import offline

# Takes numbers, and pictures as (height, width, 3) arrays.
Log = Callable[[Mapping[str, Any]], None]


@dataclass(frozen=True)
class CsvLogger:
    """Only metrics.csv, which every run writes."""

    @contextmanager
    def open(self, folder: Path, group: str, config: dict[str, Any]) -> Iterator[Log]:
        yield lambda values: None


@dataclass(frozen=True)
class WandbLogger:
    """A wandb run for each attempt at a run: offline pieces that shared an id would overwrite each other."""

    mode: Literal["offline", "online"] = "offline"
    project: str = "ebmlab"
    entity: str | None = None

    def __post_init__(self) -> None:
        if self.mode == "online" and offline():
            raise InputError("mode=online conflicts with EBMLAB_OFFLINE")
        if self.mode == "online" and not _has_api_key():
            raise InputError("mode=online needs an API key: run `wandb login`, or set WANDB_API_KEY")

    @contextmanager
    def open(self, folder: Path, group: str, config: dict[str, Any]) -> Iterator[Log]:
        run, exit_code = None, 1
        with _tolerated():
            run = self._start(folder, group, config)

        def log(values: Mapping[str, Any]) -> None:
            if run is not None:
                with _tolerated():
                    import wandb

                    run.log({k: wandb.Image(v) if getattr(v, "ndim", 0) else v for k, v in values.items()})

        try:
            yield log
            exit_code = 0
        finally:
            if run is not None:
                with _tolerated():
                    run.finish(exit_code=exit_code)

    def _start(self, folder: Path, group: str, config: dict[str, Any]) -> Any:
        if self.mode == "offline":
            os.environ["WANDB_ERROR_REPORTING"] = "false"
        import wandb

        # Its system monitor probes a cloud metadata address.
        settings = wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_meta=True)
        run = wandb.init(
            project=self.project,
            entity=self.entity,
            mode=self.mode,
            dir=folder,
            name=folder.name,
            group=group[:128],
            config=config,
            reinit="finish_previous",
            settings=settings,
        )
        run.define_metric("*", step_metric="step")
        return run


@contextmanager
def _tolerated() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warnings.warn(f"wandb failed, and the run goes on without it: {error}", RuntimeWarning, stacklevel=1)


def _has_api_key() -> bool:
    from requests.utils import get_netrc_auth

    host = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
    return bool(
        os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE") or get_netrc_auth(host)
    )
