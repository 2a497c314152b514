"""Define the Lightning loggers that `logger=wandb` and `logger=csv` select."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pytorch_lightning.loggers import Logger

from ebmlab.errors import DivergenceError
from ebmlab.store.records import RunFolder
from ebmlab.tracking.client import Destination, Outcome, WandbRunSpec
from ebmlab.tracking.experiment import RunProxy, as_global_run, scratch_folder, with_step
from ebmlab.tracking.media import as_uint8_image, heat_map, wandb_images, wandb_object
from ebmlab.tracking.thread import WandbThread
from ebmlab.training import packages
from ebmlab.training.resume import is_stop_request
from ebmlab.training.tracebacks import describe


class CsvLogger(Logger):
    """Log nothing beyond the metrics.csv that every run writes.

    It accepts the calls of Lightning's wandb and TensorBoard loggers, so a module that was written for one
    of those also works here. Dry runs, `ebmlab evaluate` and `ebmlab.load` rely on that.
    """

    def __init__(self) -> None:
        super().__init__()
        self._experiment = RunProxy()
        self._folder: Path | None = None
        self._until_finalized = ExitStack()

    @property
    def name(self) -> str:
        return "ebmlab"

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        """Return the run's folder, or a temporary one outside `open`."""
        return str(self._folder or scratch_folder().name)

    @property
    def log_dir(self) -> str:
        return self.save_dir

    @property
    def experiment(self) -> RunProxy:
        """Return the object that acts as the wandb run."""
        # A Trainer reads this property before the module's `setup`, and calls `finalize` after `teardown`.
        # Outside `open`, a bare `wandb.log` needs a run to go to between the two.
        wandb = sys.modules.get("wandb")
        if wandb and getattr(wandb, "run", None) is None:
            self._until_finalized.enter_context(as_global_run(self._experiment))
        return self._experiment

    def finalize(self, status: str) -> None:
        self._until_finalized.close()

    @contextmanager
    def open(self, folder: Path, group: str, config: Mapping[str, object]) -> Iterator[None]:
        """Log one attempt at the run in `folder`. This outlasts `finalize`, because the scores come later."""
        with self._logging_to(RunProxy(None, folder.name, config), folder):
            yield

    def end_training(self) -> None:
        """Send the metrics that are logged from now on to the summary, and not to the curves."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._experiment.remember(metrics)

    def log_hyperparams(self, params: Any = (), *_: object, **__: object) -> None:
        """Add a mapping or an `argparse.Namespace` to the wandb config, which starts as the run's config."""
        self._experiment.config.update(params)

    def log_image(self, key: str, images: Sequence[Any], step: int | None = None, **options: Any) -> None:
        """Log images under one key.

        Args:
            key: The name of the panel.
            images: Tensors of shape (C, H, W), arrays of shape (H, W, C) or (H, W), PIL images, matplotlib
                figures or paths. Floats within [0, 1] or [-1, 1] are stretched to [0, 255].
            step: The training step.
            **options: Arguments of `wandb.Image`, such as `caption`, each as a list with a value per image.
        """
        _require_one_each(images, options)
        converted = [as_uint8_image(image) for image in images]
        # Our copies of the pixels cannot change, so training need not wait for wandb to encode them.
        wait = bool(options) or not all(isinstance(image, np.ndarray) for image in converted)
        self._experiment.log_built(key, lambda: wandb_images(converted, options), step, wait)

    def log_heat_map(self, key: str, values: np.ndarray) -> None:
        """Log an (H, W) grid of values, such as a density on the plane, as an image."""
        self._experiment.log_built(key, lambda: wandb_images([heat_map(values)], {}), step=None)

    def log_table(
        self,
        key: str,
        columns: list[str] | None = None,
        data: list[list[Any]] | None = None,
        dataframe: Any = None,
        step: int | None = None,
    ) -> None:
        """Log a table, given either as `columns` with the rows in `data`, or as a pandas `dataframe`."""
        build = partial(wandb_object, "Table", columns=columns, data=data, dataframe=dataframe)
        self._experiment.log_built(key, build, step)

    log_text = log_table

    def log_audio(self, key: str, audios: Sequence[Any], step: int | None = None, **options: Any) -> None:
        """Log arrays or files as `wandb.Audio`. Each option is a list with a value per item."""
        self._log_each("Audio", key, audios, step, options)

    def log_video(self, key: str, videos: Sequence[Any], step: int | None = None, **options: Any) -> None:
        """Log arrays or files as `wandb.Video`. Each option is a list with a value per item."""
        self._log_each("Video", key, videos, step, options)

    def watch(
        self, model: Any, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True
    ) -> None:
        """Log histograms of the model's "gradients", its "parameters" or "all", every `log_freq` batches."""
        self._experiment.watch(model, log=log, log_freq=log_freq, log_graph=log_graph)

    def use_artifact(self, artifact: str, artifact_type: str | None = None) -> Any:
        """Record that the run uses an artifact, which needs `logger.mode=online`."""
        return self._experiment.use_artifact(artifact, type=artifact_type)

    def _log_each(
        self, kind: str, key: str, items: Sequence[Any], step: int | None, options: Mapping[str, Any]
    ) -> None:
        _require_one_each(items, options)

        def build() -> list[Any]:
            return [
                wandb_object(kind, item, **{name: values[index] for name, values in options.items()})
                for index, item in enumerate(items)
            ]

        self._experiment.log_built(key, build, step)

    @contextmanager
    def _logging_to(self, experiment: RunProxy, folder: Path) -> Iterator[None]:
        self._experiment = experiment
        self._folder = folder
        try:
            with as_global_run(experiment), self._until_finalized:
                yield
        finally:
            experiment.unwatch()
            self._experiment = RunProxy()
            self._folder = None


class WandbLogger(CsvLogger):
    """Log each attempt at a run as one wandb run, with the interface of Lightning's `WandbLogger`.

    Attempts do not share a wandb id, because their offline logs would overwrite each other when synced.

    Args:
        mode: Whether to write logs for a later `wandb sync`, or to upload them at once.
        project: The wandb project.
        entity: The wandb team or user. The default is `WANDB_ENTITY`, or else that of the account.
    """

    def __init__(
        self,
        mode: Literal["offline", "online"] = "offline",
        project: str = "ebmlab",
        entity: str | None = None,
    ) -> None:
        super().__init__()
        self.destination = Destination(mode, project, entity)
        self._thread: WandbThread | None = None
        self._is_training = True

    @property
    def name(self) -> str:
        """Return the wandb project, as Lightning's logger does."""
        return self.destination.project

    @property
    def version(self) -> str:
        """Return the id of the wandb run, as Lightning's logger does."""
        return str(self._experiment.id)

    @contextmanager
    def open(self, folder: Path, group: str, config: Mapping[str, object]) -> Iterator[None]:
        # Modules test for Lightning's class, whose methods this one has. It is an abstract base class.
        for package in packages.imported():
            package.loggers.WandbLogger.register(WandbLogger)
        if config.get("pilot"):  # A pilot only measures a gradient ratio, and would clutter the sweep.
            with super().open(folder, group, config):
                yield
            return

        spec = WandbRunSpec.of_run(folder, group, config)
        files = RunFolder(folder)
        is_first_attempt = not any(path.exists() for path in (files.curves, files.model, files.checkpoints))
        self._thread = thread = self.destination.start(spec)
        self._is_training = True
        outcome = Outcome("finished")
        try:
            with self._logging_to(RunProxy(thread, folder.name, config), folder):
                yield
        except BaseException as error:
            outcome = _outcome_of(error)
            raise
        finally:
            self._thread = None
            is_complete = is_first_attempt and outcome.status in ("finished", "diverged")
            self.destination.finish(thread, spec, outcome, is_complete)

    def end_training(self) -> None:
        self._is_training = False

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self._folder is None:
            raise RuntimeError("WandbLogger logs only within `with logger.open(folder, group, config)`")
        super().log_metrics(metrics, step)
        if self._thread is None:
            return
        if not all(isinstance(value, int | float) for value in metrics.values()):
            self._experiment.log(with_step(metrics, step))  # These are a user's tensors or wandb's types.
        elif self._is_training:
            row = with_step(metrics, step)
            self._thread.send(lambda run: run.log(row))
        else:
            scores = dict(metrics)
            self._thread.send(lambda run: run.summary.update(scores))


def _require_one_each(items: Sequence[Any], options: Mapping[str, Sequence[Any]]) -> None:
    for name, values in options.items():
        if len(values) != len(items):
            raise ValueError(f"{name} must be a list with one value for each of the {len(items)} items")


def _outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, DivergenceError):
        return Outcome("diverged", str(error))
    if is_stop_request(error):
        return Outcome("interrupted")
    return Outcome("failed", describe(error))
