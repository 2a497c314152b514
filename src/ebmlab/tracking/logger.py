"""The Lightning loggers that `logger=wandb` and `logger=csv` select."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
from pytorch_lightning.loggers import Logger

from ebmlab.errors import DivergenceError
from ebmlab.store.records import RunFolder
from ebmlab.tracking.client import Destination, Entry, WandbThread


class CsvLogger(Logger):
    """Adds nothing to metrics.csv, which every run writes."""

    def __init__(self) -> None:
        super().__init__()

    @property
    def name(self) -> str:
        return "ebmlab"

    @property
    def version(self) -> str:
        return ""

    @contextmanager
    def open(self, folder: Path, group: str, config: Mapping[str, object]) -> Iterator[None]:
        """Log one attempt at the run in `folder`. It outlasts Lightning's `finalize`, as scores follow."""
        yield

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._log(metrics, step)

    def log_image(self, key: str, images: Sequence[np.ndarray], step: int | None = None) -> None:
        """Each image is (height, width, 3), of uint8."""
        self._log({key: images[0] if len(images) == 1 else list(images)}, step)

    def log_hyperparams(self, *_: object, **__: object) -> None:
        """`open` has the whole config."""

    def _log(self, values: Mapping[str, object], step: int | None = None) -> None:
        pass


class WandbLogger(CsvLogger):
    """A wandb run for each attempt at a run: offline pieces that shared an id would overwrite each other."""

    def __init__(
        self,
        mode: Literal["offline", "online"] = "offline",
        project: str = "ebmlab",
        entity: str | None = None,
    ) -> None:
        super().__init__()
        self.destination = Destination(mode, project, entity)
        self._thread: WandbThread | None = None

    @contextmanager
    def open(self, folder: Path, group: str, config: Mapping[str, object]) -> Iterator[None]:
        entry, run = Entry.of_run(folder, group, config), RunFolder(folder)
        first = not any(path.exists() for path in (run.curves, run.model, run.checkpoints))
        self._thread = thread = self.destination.start(entry)
        exit_code, ended = 1, False
        try:
            yield
            exit_code, ended = 0, True
        except DivergenceError:
            ended = True
            raise
        finally:
            self._thread = None
            self.destination.finish(thread, entry, exit_code, whole=first and ended)

    def _log(self, values: Mapping[str, object], step: int | None = None) -> None:
        if self._thread is None:
            raise RuntimeError("WandbLogger logs only within `with logger.open(folder, group, config)`")
        self._thread.log(values if step is None else {**values, "step": step})
