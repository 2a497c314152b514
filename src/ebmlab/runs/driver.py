"""The one training driver: Lightning's loop over step numbers, with exact resume."""

import logging
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.plugins.environments import LightningEnvironment

from ebmlab.errors import DivergenceError
from ebmlab.experiments.learner import Learner
from ebmlab.randomness import stream_seed
from ebmlab.records import RunFolder, write_curves
from ebmlab.runs import checkpoints
from ebmlab.runs.signals import HeldSignals
from ebmlab.tracking.client import Log

CHECKPOINT_SECONDS = 30.0


class _StopRequestedError(Exception):
    """Stands in for KeyboardInterrupt, which Lightning would turn into an exit."""


class TrainingDriver:
    """Trains the stages of one run."""

    def __init__(
        self, folder: RunFolder, seed: int, device: torch.device, log: Log, progress: Callable[[float], None]
    ) -> None:
        self.folder, self.seed, self.device, self.log, self.advance = folder, seed, device, log, progress
        self.earlier_rows: list[dict[str, Any]] = []
        self.done = self.core_seconds = 0.0

    def train(self, learner: Learner, stage: str = "train", until: float = 1.0) -> None:
        loop = _Loop(self, learner, stage, until)
        loop.restore()
        try:
            if loop.step < learner.total_steps:
                self._fit(learner, loop)
        except DivergenceError as error:
            raise DivergenceError(f"at step {loop.step}, {error}") from None
        except _StopRequestedError:
            raise KeyboardInterrupt from None
        finally:
            write_curves(self.folder.curves, loop.rows())
        learner.to(self.device)  # Lightning leaves it on the CPU
        self.earlier_rows, self.done = loop.rows(), until
        self.core_seconds += loop.core_seconds

    def _fit(self, learner: Learner, loop: "_Loop") -> None:
        with _quiet_lightning(), loop.signals:
            trainer = Trainer(
                accelerator=self.device.type,
                devices=[self.device.index or 0] if self.device.type == "cuda" else 1,
                # One epoch with no length: Lightning's own epochs do not resume exactly.
                max_epochs=1,
                gradient_clip_val=learner.clip_norm,
                callbacks=[loop],
                plugins=[LightningEnvironment()],  # a run is one process, even inside a cluster job
                barebones=True,
                inference_mode=False,
            )
            trainer.fit(learner, iter(range(loop.step, learner.total_steps)))
        if loop.signals.deliver():
            raise _StopRequestedError


class _Loop(Callback):
    """Everything around a step: seeding, the curves, checkpoints and signals."""

    def __init__(self, driver: TrainingDriver, learner: Learner, stage: str, until: float) -> None:
        self.driver, self.learner, self.stage, self.until = driver, learner, stage, until
        self.path = driver.folder.checkpoint(stage)
        self.step = self.rows_logged = 0
        self.optimiser_state: dict[str, Any] | None = None
        self.signals = HeldSignals()
        self.saved_at = time.monotonic()
        self.core_seconds = self.core_clock = 0.0

    def rows(self) -> list[dict[str, Any]]:
        return self.driver.earlier_rows + [{"stage": self.stage, **row} for row in self.learner.rows]

    def restore(self) -> None:
        if saved := checkpoints.recover(self.path):
            self.learner.load_state_dict(saved["learner"])
            self.step, self.learner.rows = saved["step"], saved["rows"]
            self.optimiser_state, self.rows_logged = saved["optimiser"], len(saved["rows"])
            self.core_seconds = saved.get("core_seconds", 0.0)
            torch.set_num_threads(saved["threads"])  # sums round differently at another count

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        self.core_clock = time.process_time() - self.core_seconds
        if self.optimiser_state:
            trainer.optimizers[0].load_state_dict(self.optimiser_state)
        # After Lightning has set its own handler, which would exit in the middle of a step.
        self.signals.hold()

    def on_train_batch_start(self, *_: Any) -> None:
        # For layers that take no generator, such as dropout.
        seed = stream_seed(self.driver.seed, f"{self.stage} layers", self.step)
        (torch.default_generator if self.driver.device.type == "cpu" else torch).manual_seed(seed)

    def on_before_backward(self, _: Trainer, __: Any, loss: torch.Tensor) -> None:
        if not math.isfinite(value := loss.item()):
            raise DivergenceError(f"the loss is {value}")

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        learner, driver = self.learner, self.driver
        learner.after_step(self.step)
        for row in learner.rows[self.rows_logged :]:
            driver.log(row)
        if learner.pictures:
            driver.log({"step": self.step, **learner.pictures})
        self.rows_logged, learner.pictures = len(learner.rows), {}
        self.step += 1
        driver.advance(driver.done + (self.until - driver.done) * self.step / learner.total_steps)

        signalled, due = bool(self.signals.received), time.monotonic() - self.saved_at > CHECKPOINT_SECONDS
        if signalled or due or self.step == learner.total_steps:
            self._save(trainer)
            if self.signals.deliver():
                raise _StopRequestedError

    def _save(self, trainer: Trainer) -> None:
        if not self.learner.weights_are_finite():
            raise DivergenceError("the weights are not finite")
        optimiser = trainer.optimizers[0].state_dict() if trainer.optimizers else None
        content = {"learner": self.learner.state_dict(), "optimiser": optimiser}
        position = {"step": self.step, "rows": self.learner.rows, "threads": torch.get_num_threads()}
        self.core_seconds = time.process_time() - self.core_clock
        checkpoints.save(
            self.path, content | position | {"core_seconds": self.core_seconds}, keep_previous=True
        )
        write_curves(self.driver.folder.curves, self.rows())
        self.saved_at = time.monotonic()


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        yield
