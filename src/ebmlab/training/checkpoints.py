"""Exact resume: when a checkpoint is written, how it is stored, and stopping only once it is."""

import copy
import os
import pickle
import signal
import time
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import pytorch_lightning
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.plugins import CheckpointIO

from ebmlab.errors import InputError
from ebmlab.files.atomic import replacing
from ebmlab.store.records import FORMAT
from ebmlab.training.callbacks import Curves

CHECKPOINT_SECONDS = 30.0
State = dict[str, Any]  # only tensors and primitives, so that it loads with weights_only=True


class DamagedError(InputError):
    """A file is not as it was written."""


class StopRequestedError(Exception):
    """Stands in for KeyboardInterrupt, which Lightning would turn into an exit."""


def save(path: Path, content: State, keep_previous: bool = False) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        try:
            torch.save(content | {"format": FORMAT}, file)
        except RuntimeError as error:  # torch hides a full disk behind its failure to end the archive
            raise error.__context__ or error from None
        if keep_previous and path.exists():
            path.replace(path.with_suffix(".previous.pt"))


def load(path: Path) -> State:
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but never reads them
            if archive.testzip():
                raise ValueError("a checksum is wrong")
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(f"{path} holds more than tensors and primitives, so it is not loaded") from None
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # a damaged file is reported in many types
        cause = str(error).partition("\n")[0]
        raise DamagedError(f"{path} is damaged ({cause})") from None
    if (found := content.pop("format", FORMAT)) > FORMAT:
        raise InputError(f"{path} has format {found}, which needs a newer ebmlab")
    return content


def recover(path: Path) -> State | None:
    """The last good content saved at `path`, which then holds it. A damaged file is set aside."""
    for candidate in filter(Path.exists, (path, path.with_suffix(".previous.pt"))):
        try:
            content = load(candidate)
        except DamagedError as error:
            warnings.warn(f"{error}, so the run goes on from its last good state", stacklevel=1)
            candidate.replace(candidate.with_suffix(".damaged"))
            continue
        candidate.replace(path)
        return content
    return None


class CheckedFiles(CheckpointIO):
    """Lightning's checkpoints, written atomically, read with their checksums and never unpickled."""

    def save_checkpoint(
        self, checkpoint: State, path: str | Path, storage_options: State | None = None
    ) -> None:
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):
            if key in checkpoint:  # `save_hyperparameters` takes any object
                checkpoint[key] = {name: value for name, value in checkpoint[key].items() if _plain(value)}
        save(Path(path), checkpoint, **(storage_options or {}))

    def load_checkpoint(self, path: str | Path, *_: object, **__: object) -> State:
        return load(Path(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)


def _plain(value: object) -> bool:
    if isinstance(value, dict | list | tuple) and type(value) in (dict, list, tuple):
        return all(map(_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (type(None), bool, int, float, str, torch.Tensor)


def is_stop_request(error: BaseException) -> bool:
    """An exit is a run's own failure, except that submitit leaves a requeued job that way."""
    requeued = isinstance(error, SystemExit) and "SUBMITIT_FOLDER" in os.environ
    return requeued or isinstance(error, KeyboardInterrupt)


class HeldSignals:
    """Notes Ctrl-C and SIGTERM, and the SIGUSR2 with which submitit requeues a job that is out of time."""

    def __init__(self) -> None:
        requeues = callable(signal.getsignal(signal.SIGUSR2))
        numbers = [signal.SIGINT, signal.SIGTERM] + [signal.SIGUSR2] * requeues
        self.handlers = {number: signal.getsignal(number) for number in numbers}
        self.received: list[signal.Signals] = []

    def __enter__(self) -> Self:
        self.hold()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        try:
            self.deliver()  # an error may have come first, and must not cost the request to stop
        except StopRequestedError:
            raise KeyboardInterrupt from None

    def hold(self) -> None:
        for number in self.handlers:
            signal.signal(number, lambda number, _: self.received.append(signal.Signals(number)))

    def deliver(self) -> None:
        """Pass what was received to a launcher's own handlers, and stop for any of the rest."""
        while self.received:
            number = self.received.pop(0)
            if not callable(handler := self.handlers[number]) or handler is signal.default_int_handler:
                raise StopRequestedError
            handler(number, None)


class Resume(Callback):
    """Saves after any step if the loader has a state, and otherwise after each epoch.

    A step is not over when its callbacks end: the module's hooks, validation and the loggers follow. So the
    loop's position is noted then, and the checkpoint is written as the next step or epoch begins.
    It must be the first callback.
    """

    def __init__(self, path: Path, signals: HeldSignals, on_save: Callable[[], None]) -> None:
        self.path, self.signals, self.on_save = path, signals, on_save
        self.stepwise = False
        self.position: State | None = None
        self.saved_at = self.core_clock = self.core_seconds = 0.0

    def on_train_start(self, trainer: Trainer, _: LightningModule) -> None:
        loader = trainer.train_dataloader
        # Lightning fetches ahead of a loader with no length, and its state would then be a batch too far.
        stateful = all(hasattr(loader, name) for name in ("state_dict", "load_state_dict", "__len__"))
        self.stepwise = stateful and trainer.num_training_batches > trainer.accumulate_grad_batches
        self.saved_at, self.core_clock = time.monotonic(), time.process_time() - self.core_seconds
        if (loop := trainer.fit_loop).restarted_on_epoch_end:
            # With `max_steps`, Lightning would end the finished epoch again, and skip the next one's start.
            loop.epoch_progress.increment_completed()
            loop.reset_restart_stage()
            loop.epoch_loop.restarting = False
        self.signals.hold()  # after Lightning has set its own handler, which would exit within a step

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        due = self.signals.received or time.monotonic() - self.saved_at > CHECKPOINT_SECONDS
        if self.stepwise and due and not trainer.sanity_checking:
            stepped = (trainer.fit_loop.batch_idx + 1) % trainer.accumulate_grad_batches == 0
            if stepped and not trainer.is_last_batch:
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
            self.position, self.saved_at = None, time.monotonic()
            self.signals.deliver()

    def on_train_end(self, *_: object) -> None:
        self.core_seconds = time.process_time() - self.core_clock

    def on_save_checkpoint(self, _: Trainer, __: LightningModule, checkpoint: State) -> None:
        if self.position:
            checkpoint["loops"]["fit_loop"] = self.position

    def state_dict(self) -> State:
        return {"threads": torch.get_num_threads(), "core_seconds": time.process_time() - self.core_clock}

    def load_state_dict(self, state_dict: State) -> None:
        self.core_seconds = state_dict["core_seconds"]
        torch.set_num_threads(state_dict["threads"])  # sums round differently at another count


def from_format_1(saved: State, module: LightningModule, trainer: Trainer) -> State:
    """The Lightning checkpoint that a format-1 one, of `learner`, `optimiser` and `step`, stands for."""
    step, weights, optimised = saved["step"], saved["learner"], saved["optimiser"] is not None
    # A stream or a grid held the only reference to its energy, and an early file has no extra state.
    unnamed = ("_extra_state", *["energy."] * all(not key.startswith("energy.") for key in weights))
    loop = trainer.fit_loop.state_dict()
    done = {"epoch_loop.batch_progress": step, "epoch_loop.scheduler_progress": step}
    for name, count in done.items():
        loop[name] |= {span: dict.fromkeys(loop[name][span], count) for span in ("total", "current")}
    optimiser = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]
    for span in ("total", "current"):
        loop["epoch_progress"][span] |= {"ready": 1, "started": 1}
        optimiser["step"][span] = dict.fromkeys(optimiser["step"][span], step * optimised)
    loop["state_dict"] = {"combined_loader": [{"position": step}]}
    loop["epoch_loop.state_dict"] = {"_batches_that_stepped": step}
    return {
        "pytorch-lightning_version": pytorch_lightning.__version__,
        "state_dict": {k: v for k, v in module.state_dict().items() if k.startswith(unnamed)} | weights,
        "loops": {"fit_loop": loop},
        "optimizer_states": [saved["optimiser"]] * optimised,
        "lr_schedulers": [{"step": step}] * optimised,
        "callbacks": {
            Curves.__qualname__: {"rows": saved["rows"]},
            Resume.__qualname__: {
                "threads": saved["threads"],
                "core_seconds": saved.get("core_seconds", 0.0),
            },
        },
    }
