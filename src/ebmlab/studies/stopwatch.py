"""Time the steps of a rehearsal with a callback, which also cuts a user's module short."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader

TIMED_SECONDS = 1.5  # A rehearsal's steps should take this long, and be at least this many.
TIMED_STEPS = 12
TIMED_BATCHES = 10  # of each validation or test loader of a user's module

clock = time.perf_counter


@dataclass
class Laps:
    """Hold what the stopwatch saw of one rehearsal, in seconds."""

    started: float
    ended: float = math.inf
    training_started: float | None = None
    training_ended: float | None = None
    steps: list[float] = field(default_factory=list)  # without the validations between them
    validations: list[float] = field(default_factory=list)
    # For a user's module: what the whole run would do, and what the batches that were left out would add.
    planned_steps: float = 0
    planned_validations: float = 0
    skipped_in_validation: float = 0.0
    skipped_in_scoring: float = 0.0
    caveats: list[str] = field(default_factory=list)


_laps: ContextVar[Laps] = ContextVar("laps")


@contextmanager
def recording() -> Iterator[Laps]:
    """Collect what a `Stopwatch` sees. The run builds that from its config, so it cannot be handed over."""
    laps = Laps(clock())
    token = _laps.set(laps)
    try:
        yield laps
    finally:
        laps.ended = clock()
        _laps.reset(token)


def now(device: torch.device) -> float:
    """Read the clock once the device has done all its queued work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return clock()


class Stopwatch(Callback):
    """Time each training step and each validation."""

    def __init__(self) -> None:
        self._step_started: float | None = None
        self._validation_started = 0.0

    def setup(self, trainer: Trainer, *_: object, **__: object) -> None:
        for saver in trainer.checkpoint_callbacks:  # A rehearsal must write nowhere but in its own folder.
            saver.dirpath = str(Path(trainer.default_root_dir, "saved"))  # type: ignore[attr-defined]

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        self._step_started = self._end_step(module)
        laps = _laps.get()
        if laps.training_started is None:
            laps.training_started = self._step_started

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._validation_started = now(module.device)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._step_started is not None:
            seconds = now(module.device) - self._validation_started
            _laps.get().validations.append(seconds)
            self._step_started += seconds

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        _laps.get().training_ended = self._end_step(module)
        self._step_started = None

    def _end_step(self, module: LightningModule) -> float:
        moment = now(module.device)
        if self._step_started is not None:
            _laps.get().steps.append(moment - self._step_started)
        return moment


class ShorteningStopwatch(Stopwatch):
    """Time a user's module, stop it after a few steps, and score it on a few batches of each loader."""

    def __init__(self) -> None:
        super().__init__()
        self._limits: dict[str, int | float] = {}  # the user's own, of the batches in each kind of loader
        self._epochs_per_validation: int | None = None
        self._batch_ends: dict[int, list[float]] = {}  # by the number of the loader

    def setup(self, trainer: Trainer, *_: object, **__: object) -> None:
        super().setup(trainer)
        if self._limits:
            return
        for kind in ("val", "test"):
            limit = self._limits[kind] = getattr(trainer, f"limit_{kind}_batches")
            if limit and (isinstance(limit, float) or limit > TIMED_BATCHES):
                setattr(trainer, f"limit_{kind}_batches", TIMED_BATCHES)
        self._epochs_per_validation = trainer.check_val_every_n_epoch
        if self._epochs_per_validation:
            trainer.check_val_every_n_epoch = 1
        trainer.fit_loop.min_epochs = None
        trainer.fit_loop.epoch_loop.min_steps = None

    def on_train_start(self, trainer: Trainer, _: LightningModule) -> None:
        laps, per_epoch = _laps.get(), trainer.num_training_batches
        by_steps = trainer.max_steps * trainer.accumulate_grad_batches if trainer.max_steps >= 0 else math.inf
        epochs = trainer.max_epochs
        laps.planned_steps = min(by_steps, math.inf if epochs is None or epochs < 0 else epochs * per_epoch)
        if math.isinf(laps.planned_steps):
            laps.planned_steps = 0
            laps.caveats.append("its training loader has no length, so the number of steps is not known")
        if interval := trainer.val_check_batch:
            laps.planned_validations = laps.planned_steps / interval / (self._epochs_per_validation or 1)
        if trainer.early_stopping_callbacks:
            laps.caveats.append("it is counted to its last step, but may stop early")

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        steps = _laps.get().steps
        if len(steps) >= TIMED_STEPS and sum(steps[1:]) >= TIMED_SECONDS:
            trainer.should_stop = True

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._batch_ends.setdefault(dataloader_idx, []).append(now(module.device))

    def on_test_batch_end(self, *arguments: Any, **options: Any) -> None:
        self.on_validation_batch_end(*arguments, **options)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        super().on_validation_end(trainer, module)
        if trainer.sanity_checking:
            self._batch_ends = {}
        elif trainer.state.fn == "fit":
            _laps.get().skipped_in_validation = self._skipped(trainer.val_dataloaders, self._limits["val"])
        else:
            _laps.get().skipped_in_scoring = self._skipped(trainer.val_dataloaders, self._limits["val"])

    def on_test_end(self, trainer: Trainer, _: LightningModule) -> None:
        _laps.get().skipped_in_scoring = self._skipped(trainer.test_dataloaders, self._limits["test"])

    def _skipped(self, loaders: Any, limit: int | float) -> float:
        """Return how long the batches would take that the pass which has just ended left out."""
        flat: list[Any] = []
        apply_to_collection(loaders, DataLoader, flat.append)
        batch_ends, self._batch_ends = self._batch_ends, {}
        seconds = 0.0
        for number, loader in enumerate(flat or [loaders]):
            ends = batch_ends.get(number, [])
            if len(ends) < TIMED_BATCHES:
                continue
            try:
                length = len(loader)
            except TypeError:
                _laps.get().caveats.append(f"a loader has no length, so it counts as {TIMED_BATCHES} batches")
                continue
            batches = int(length * limit) if isinstance(limit, float) else min(length, limit)
            seconds += (batches - len(ends)) * (ends[-1] - ends[0]) / (len(ends) - 1)
        return seconds
