"""What happens around a step of any LightningModule: seeding, curves, divergence, progress and β."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers import Logger
from torch import Tensor

from ebmlab.accel.deferred_checks import Checks, current, require_finite_weights, require_within
from ebmlab.diversity import SpreadRegulariser, capture_features, regularise, require_bounded
from ebmlab.errors import InputError
from ebmlab.randomness import seed_globals, stream_seed
from ebmlab.store.records import CurveRow, write_curves
from ebmlab.training.parts import Node, build


def step_of(trainer: Trainer) -> int:
    """The number of the latest batch. `global_step` counts optimiser steps, of which there may be none."""
    return trainer.fit_loop.total_batch_idx


class LayerSeeding(Callback):
    """Makes what a step draws from torch's global generator, as dropout does, a function of (seed, step)."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        number = stream_seed(self.seed, "train layers", step_of(trainer))
        torch.default_generator.manual_seed(number)
        if module.device.type in ("cuda", "mps"):  # `torch.manual_seed` walks the stack for each absent kind
            getattr(torch, module.device.type).manual_seed(number)


class LoaderSeeding(Callback):
    """The same for a loader that shuffles or augments with the global generators.

    It seeds before each fetch, so rows whose models draw differently still see the same batches.
    """

    def __init__(self, seed: int) -> None:
        self.seed, self.purpose, self.number = seed, "epoch", 0

    def setup(self, *_: object, **__: object) -> None:
        seed_globals(self.seed, "setup")  # for the module's, which follows

    def on_fit_start(self, *_: object) -> None:
        self._seed(self.purpose, self.number)

    def on_train_start(self, *_: object) -> None:
        if self.purpose == "batch":  # resumed within an epoch, where making the iterator drew too
            self._seed(self.purpose, self.number)

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        self._seed("batch", step_of(trainer) + 1)

    def on_validation_end(self, trainer: Trainer, *_: object) -> None:
        if not trainer.sanity_checking:
            self._seed("batch", step_of(trainer) + 1)

    def on_train_epoch_end(self, trainer: Trainer, *_: object) -> None:
        self._seed("epoch", trainer.current_epoch + 1)

    def state_dict(self) -> dict[str, Any]:
        return {"purpose": self.purpose, "number": self.number}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.purpose, self.number = state_dict["purpose"], state_dict["number"]

    def _seed(self, purpose: str, number: int) -> None:
        self.purpose, self.number = purpose, number
        seed_globals(self.seed, f"loader {purpose}", number)


class Curves(Logger, Callback):
    """metrics.csv. As a logger it gets every row, and as a callback it keeps them in the checkpoint."""

    name, version = "curves", ""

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
        """The record has them."""

    def write(self) -> None:
        write_curves(self.path, self.rows)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]


class Divergence(Callback):
    """Stops at a loss that is not finite, and keeps weights that are not out of every checkpoint.

    On an accelerator, the checks of steps that log nothing are read before anything is logged or saved.
    """

    def __init__(self) -> None:
        self.checks = Checks()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        step = self.checks.step = step_of(trainer)
        if hasattr(module, "logs_at"):
            logs = module.logs_at(step)  # type: ignore[operator]
        else:  # Lightning logs at the last step of an interval, and `Beta` at the first
            logs = (step + 1) % (trainer.log_every_n_steps or math.inf) < 2  # type: ignore[attr-defined]
        # No callback hears of a checkpoint that has only weights.
        if logs or any(getattr(saver, "save_weights_only", False) for saver in trainer.checkpoint_callbacks):
            self._catch_up()
        else:
            current.set(self.checks)

    def on_before_backward(self, _: Trainer, __: LightningModule, loss: Tensor) -> None:
        require_within(loss, "the loss is {}")

    def on_validation_start(self, *_: object) -> None:
        self._catch_up()

    def on_train_epoch_end(self, *_: object) -> None:
        self._catch_up()

    def on_exception(self, _: Trainer, __: LightningModule, error: BaseException) -> None:
        current.set(None)
        if isinstance(error, Exception):  # which may only be the sequel of a runaway
            self.checks.read()

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, _: object) -> None:
        self.on_train_end(trainer, module)

    def on_train_end(self, _: Trainer, module: LightningModule) -> None:
        self._catch_up()
        require_finite_weights(getattr(module, "kept_parameters", module.parameters)())

    def _catch_up(self) -> None:
        """Read what was put off, and put off nothing more in this step."""
        current.set(None)
        self.checks.read()


class Progress(Callback):
    """Tells `report` what share of the steps is done."""

    def __init__(self, report: Callable[[float], None]) -> None:
        self.report, self.steps = report, math.inf

    def on_train_start(self, trainer: Trainer, _: LightningModule) -> None:
        self.steps = trainer.estimated_stepping_batches * trainer.accumulate_grad_batches

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        self.report(min(max((step_of(trainer) + 1) / self.steps, 0), 1))


class Beta(Callback):
    """Adds `beta` times the diversity regulariser to the loss of any module, and logs whether that matters.

    The features are the input of the submodule `feature_layer`: by default the last linear layer.
    """

    metrics = ("diversity", "gradient_ratio")

    def __init__(
        self, beta: float = 0.0, regulariser: Node | None = None, feature_layer: str | None = None
    ) -> None:
        self.beta, self.node, self.feature_layer = beta, regulariser, feature_layer
        self.regulariser: Callable[[Tensor], Tensor] = SpreadRegulariser()
        self._watching = ExitStack()
        self._captured: list[Tensor] = []

    def on_test_start(self, _: Trainer, module: LightningModule) -> None:
        """A run's trial only tests, so this is where a module that cannot take the term is refused."""
        if not module.automatic_optimization:
            raise InputError(
                "callbacks=beta adds to the loss that training_step returns, and yours steps itself"
            )
        with capture_features(module, self.feature_layer):
            pass

    def on_train_start(self, trainer: Trainer, _: LightningModule) -> None:
        if self.node:
            dataset = getattr(trainer.train_dataloader, "dataset", None)
            size = {"dataset_size": len(dataset)} if dataset and hasattr(dataset, "__len__") else {}
            self.regulariser = build(self.node, "regulariser", **size)

    def on_train_batch_start(self, _: Trainer, module: LightningModule, *__: object) -> None:
        self._captured = self._watching.enter_context(capture_features(module, self.feature_layer))

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        learnt = [features for features in self._captured if features.requires_grad]
        if not learnt:
            raise InputError("β has no learnt features to act on: set callbacks.beta.feature_layer")
        features, step = learnt[-1].flatten(1).float(), step_of(trainer)
        # By now Lightning has divided the loss for accumulation, and scaled it for float16.
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        beta = self.beta * (scaler.get_scale() if scaler else 1) / trainer.accumulate_grad_batches
        if step % (trainer.log_every_n_steps or math.inf) == 0:  # type: ignore[attr-defined]
            _, diagnosis = regularise(loss, features, self.regulariser, beta, module.parameters())
            for logger in trainer.loggers:
                logger.log_metrics(diagnosis, step)
        if beta:
            require_bounded(features)
            (beta * self.regulariser(features)).backward(retain_graph=True)

    def on_train_batch_end(self, *_: object) -> None:
        self._watching.close()
        self._captured = []
