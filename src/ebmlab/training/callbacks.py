"""Define the callbacks that every run has. They seed each step, keep the curves, and detect divergence."""

import math
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers import Logger
from torch import Tensor
from torch.nn.parameter import is_lazy

from ebmlab.accel.deferred_checks import Checks, current, require_finite_weights, require_within
from ebmlab.errors import DivergenceError
from ebmlab.randomness import stream_seed
from ebmlab.store.records import CurveRow, write_curves

MAX_KEPT_LOSSES = 1000


def step_of(trainer: Trainer) -> int:
    """Return the number of the latest batch. `global_step` counts optimiser steps, and there may be none."""
    return trainer.fit_loop.total_batch_idx


class LayerSeeding(Callback):
    """Make what a step draws from torch's global generator, as dropout does, a function of (seed, step)."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        number = stream_seed(self.seed, "train layers", step_of(trainer))
        # `torch.manual_seed` is slow, as it walks the stack for each kind of device that is absent.
        torch.default_generator.manual_seed(number)
        if module.device.type in ("cuda", "mps"):
            getattr(torch, module.device.type).manual_seed(number)


class Curves(Logger, Callback):
    """Write metrics.csv. As a logger it gets every row, and as a callback it keeps them in checkpoints."""

    name = "curves"
    version = ""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self.rows: list[CurveRow] = []

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if step is None:
            return
        if not self.rows or self.rows[-1]["step"] != step:
            self.rows.append({"step": step})
        self.rows[-1] |= {name: float(value) for name, value in metrics.items() if name != "step"}

    def log_hyperparams(self, *_: object, **__: object) -> None:
        """Do nothing, because the record has the whole config."""

    def write(self) -> None:
        write_curves(self.path, self.rows)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]


class Divergence(Callback):
    """Stop training at a loss that is not finite, and keep such weights out of every checkpoint.

    Reading a check's result makes the CPU wait for an accelerator. The checks of steps that log nothing are
    therefore deferred, and read before anything is logged or saved.
    """

    def __init__(self) -> None:
        self.checks = Checks()
        self._losses: deque[tuple[int, Tensor]] = deque(maxlen=MAX_KEPT_LOSSES)  # since the last logged step

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        step = self.checks.step = step_of(trainer)
        if hasattr(module, "logs_at"):
            logs = module.logs_at(step)  # type: ignore[operator]
        else:  # Lightning logs at the last step of an interval, and `Beta` at the first.
            logs = (step + 1) % (trainer.log_every_n_steps or math.inf) < 2  # type: ignore[attr-defined]
        # Callbacks are not told about a checkpoint that has only weights.
        if logs or any(getattr(saver, "save_weights_only", False) for saver in trainer.checkpoint_callbacks):
            self._read_deferred_checks()
        else:
            current.set(self.checks)
        if logs:
            self._losses.clear()

    def on_before_backward(self, trainer: Trainer, _: LightningModule, loss: Tensor) -> None:
        self._losses.append((step_of(trainer), loss.detach()))
        require_within(loss, "the loss is {}")

    def on_validation_start(self, *_: object) -> None:
        self._read_deferred_checks()

    def on_train_epoch_end(self, *_: object) -> None:
        self._read_deferred_checks()

    def on_exception(self, trainer: Trainer, _: LightningModule, error: BaseException) -> None:
        current.set(None)
        try:
            if isinstance(error, Exception):  # The error may only be the result of an earlier divergence.
                self.checks.read()
        except DivergenceError as earlier:
            self._log_last_losses(trainer, earlier)
            raise
        if isinstance(error, DivergenceError):
            self._log_last_losses(trainer, error)

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, _: object) -> None:
        self.on_train_end(trainer, module)

    def on_train_end(self, _: Trainer, module: LightningModule) -> None:
        self._read_deferred_checks()
        weights = getattr(module, "kept_parameters", module.parameters)()
        require_finite_weights(weight for weight in weights if not is_lazy(weight))

    def _log_last_losses(self, trainer: Trainer, error: DivergenceError) -> None:
        """Log the steps that led to the divergence, which the usual curves skip."""
        end = step_of(trainer) if error.step is None else error.step
        for step, loss in self._losses:
            if step < end and loss.isfinite().all():
                for logger in trainer.loggers:
                    logger.log_metrics({"loss_before_divergence": loss.mean().item()}, step)

    def _read_deferred_checks(self) -> None:
        """Read the deferred checks, and defer no more in this step."""
        current.set(None)
        self.checks.read()


class Progress(Callback):
    """Tell `report` what share of the steps is done."""

    def __init__(self, report: Callable[[float], None]) -> None:
        self.report = report
        self.steps = math.inf

    def on_train_start(self, trainer: Trainer, _: LightningModule) -> None:
        self.steps = trainer.estimated_stepping_batches * trainer.accumulate_grad_batches

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        self.report(min(max((step_of(trainer) + 1) / self.steps, 0), 1))
