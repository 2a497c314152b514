"""Make a resume exact, by deciding when a checkpoint is written and stopping only after one."""

import copy
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from ebmlab.training.checkpoints import State

CHECKPOINT_SECONDS = 30.0


class StopRequestedError(Exception):
    """This error stands in for KeyboardInterrupt, which Lightning would turn into an exit."""


def is_stop_request(error: BaseException) -> bool:
    """Return whether the run was asked to stop. An exit is a failure, unless submitit is requeueing a job."""
    is_requeued = isinstance(error, SystemExit) and "SUBMITIT_FOLDER" in os.environ
    return is_requeued or isinstance(error, KeyboardInterrupt)


class HeldSignals:
    """Hold back Ctrl-C, SIGTERM, and the SIGUSR2 with which submitit requeues a job that is out of time."""

    def __init__(self) -> None:
        numbers = [signal.SIGINT, signal.SIGTERM]
        if callable(signal.getsignal(signal.SIGUSR2)):
            numbers.append(signal.SIGUSR2)
        self.handlers = {number: signal.getsignal(number) for number in numbers}
        self.received: list[signal.Signals] = []

    def __enter__(self) -> Self:
        self.hold()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        try:
            self.deliver()  # An error may have come first, and the request to stop must survive it.
        except StopRequestedError:
            raise KeyboardInterrupt from None

    def hold(self) -> None:
        for number in self.handlers:
            signal.signal(number, lambda number, _: self.received.append(signal.Signals(number)))

    def deliver(self) -> None:
        """Pass each received signal to a launcher's own handler, or stop if it has none."""
        while self.received:
            number = self.received.pop(0)
            handler = self.handlers[number]
            if not callable(handler) or handler is signal.default_int_handler:
                raise StopRequestedError
            handler(number, None)


def is_stateful(loader: object) -> bool:
    """Return whether Lightning saves and restores the loader's position."""
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


class Resume(Callback):
    """Save a checkpoint after any step if the loader has a state, and otherwise after each epoch.

    A step is not over when its callbacks end, because the module's hooks, validation and the loggers follow.
    So the loop's position is noted then, and the checkpoint is written as the next step or epoch begins.
    This must be the first callback.
    """

    def __init__(self, path: Path, signals: HeldSignals, on_save: Callable[[], None]) -> None:
        self.path = path
        self.signals = signals
        self.on_save = on_save
        self.stepwise = False
        self.position: State | None = None  # the loop's state, while a checkpoint is waiting to be written
        self.saved_at = 0.0
        self.core_clock = 0.0
        self.core_seconds = 0.0

    def on_train_start(self, trainer: Trainer, _: LightningModule) -> None:
        loader = trainer.train_dataloader
        # Lightning fetches ahead of a loader with no length, whose state would then be a batch too far.
        can_resume = is_stateful(loader) and hasattr(loader, "__len__")
        self.stepwise = can_resume and trainer.num_training_batches > trainer.accumulate_grad_batches
        self.saved_at = time.monotonic()
        self.core_clock = time.process_time() - self.core_seconds
        loop = trainer.fit_loop
        if loop.restarted_on_epoch_end:
            # With `max_steps`, Lightning would end the finished epoch again, and skip the next one's start.
            loop.epoch_progress.increment_completed()
            loop.reset_restart_stage()
            loop.epoch_loop.restarting = False
        self.signals.hold()  # Lightning has just set its own handler, which would exit within a step.

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        is_due = self.signals.received or time.monotonic() - self.saved_at > CHECKPOINT_SECONDS
        if self.stepwise and is_due and not trainer.sanity_checking:
            has_stepped = (trainer.fit_loop.batch_idx + 1) % trainer.accumulate_grad_batches == 0
            if has_stepped and not trainer.is_last_batch:
                self.position = copy.deepcopy(trainer.fit_loop.state_dict())

    def on_validation_end(self, trainer: Trainer, _: LightningModule) -> None:
        self.on_train_batch_end(trainer)

    def on_train_epoch_end(self, trainer: Trainer, _: LightningModule) -> None:
        self.position = None if self.stepwise else copy.deepcopy(trainer.fit_loop.state_dict())

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        # Lightning skips the plateau schedulers of an epoch for as long as it counts as restarting.
        trainer.fit_loop.on_iteration_done()
        self.on_train_epoch_start(trainer)

    def on_train_epoch_start(self, trainer: Trainer, *_: object) -> None:
        if self.position:
            trainer.save_checkpoint(self.path, weights_only=False, storage_options={"keep_previous": True})
            self.on_save()
        if self.position or not self.stepwise:
            self.position = None
            self.saved_at = time.monotonic()
            self.signals.deliver()

    def on_train_end(self, *_: object) -> None:
        self.core_seconds = time.process_time() - self.core_clock
        self.position = None

    def on_save_checkpoint(self, _: Trainer, __: LightningModule, checkpoint: State) -> None:
        if self.position:
            checkpoint["loops"]["fit_loop"] = self.position

    def state_dict(self) -> State:
        return {"threads": torch.get_num_threads(), "core_seconds": time.process_time() - self.core_clock}

    def load_state_dict(self, state_dict: State) -> None:
        self.core_seconds = state_dict["core_seconds"]
        torch.set_num_threads(state_dict["threads"])  # Sums round differently at another count.
