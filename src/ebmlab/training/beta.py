"""Give any LightningModule the diversity regulariser, through the callback that `callbacks=beta` selects."""

from collections.abc import Callable, Sized
from contextlib import ExitStack, suppress
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ebmlab.diversity import SpreadRegulariser, capture_features, regularise, require_bounded, theta
from ebmlab.errors import InputError
from ebmlab.training.callbacks import step_of
from ebmlab.training.parts import Node, build
from ebmlab.training.real_features import Pass, Rows, Step

MAX_HELD_OUT_ROWS = 2048


class Beta(Callback):
    """Add `beta` times the diversity regulariser to a module's loss, and log whether that matters.

    The regulariser acts on the real examples only. Where a step also runs negatives through the model, the
    real ones are recognised by comparing the model's inputs with the batch.

    Args:
        beta: The regulariser's weight.
        regulariser: The config node of the regulariser. By default it is the paper's.
        feature_layer: The submodule whose input is the features. By default it is the last linear layer.
        real_pass: Which of the loss's forward passes has the real examples, counting from 0.
        real_rows: Whether they are "all" rows of that pass, or its "first" or "last" ones.
    """

    metrics = ("diversity", "gradient_ratio")

    def __init__(
        self,
        beta: float = 0.0,
        regulariser: Node | None = None,
        feature_layer: str | None = None,
        real_pass: int | None = None,
        real_rows: Rows | None = None,
    ) -> None:
        self.beta = beta
        self.node = regulariser
        self.feature_layer = feature_layer
        self.regulariser: Callable[[Tensor], Tensor] = SpreadRegulariser()
        self.last_features: Tensor | None = None  # those of the latest training batch
        self._given = None if real_pass is real_rows is None else (real_pass or 0, real_rows or "all")
        self._found: dict[int, tuple[int, Rows]] = {}  # by the number of passes in a step
        self._held_out: list[Tensor] = []
        self._step = Step(())
        self._watching = ExitStack()

    def check(self, module: LightningModule) -> None:
        """Refuse a module that cannot take the term."""
        if not module.automatic_optimization:
            raise InputError(
                "callbacks=beta adds to the loss that training_step returns, and yours steps itself"
            )
        with capture_features(module, self.feature_layer):
            pass

    def held_out_diversity(self) -> float | None:
        """Return ϑ on the examples of the latest `test` or `validate`, if their features could be found."""
        return float(theta(torch.cat(self._held_out))) if self._held_out else None

    # Training.

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.check(module)
        if self.node:
            dataset = getattr(trainer.train_dataloader, "dataset", None)
            sizes = {"dataset_size": len(dataset)} if isinstance(dataset, Sized) else {}
            self.regulariser = build(self.node, "regulariser", **sizes)

    def on_train_batch_start(self, _: Trainer, module: LightningModule, batch: object, *__: object) -> None:
        self._step = Step(batch)
        self._watching.enter_context(self._step.watching(module, self.feature_layer))

    def on_before_backward(self, trainer: Trainer, module: LightningModule, loss: Tensor) -> None:
        features = self._real_features(self._step.passes_behind(loss))
        self.last_features = features.detach()
        # By now Lightning has divided the loss for accumulation, and scaled it for float16.
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        beta = self.beta * (scaler.get_scale() if scaler else 1) / trainer.accumulate_grad_batches
        step, interval = step_of(trainer), trainer.log_every_n_steps  # type: ignore[attr-defined]
        if step == 0 or (interval and step % interval == 0):
            _, diagnosis = regularise(loss, features, self.regulariser, beta, module.parameters())
            for logger in trainer.loggers:
                logger.log_metrics(diagnosis, step)
        if beta:
            require_bounded(features)
            (beta * self.regulariser(features)).backward(retain_graph=True)

    def _stop_watching(self, *_: object, **__: object) -> None:
        """Remove the step's hooks. One is global, and would turn off the native sampler for the process."""
        self._watching.close()
        self._step = Step(())

    on_train_batch_end = _stop_watching
    # A batch gets no end if the module skips it, or if the Trainer fails or is stopped during it.
    on_validation_start = _stop_watching
    on_train_epoch_end = _stop_watching
    on_exception = _stop_watching
    teardown = _stop_watching

    def state_dict(self) -> dict[str, Any]:
        return {"found": self._found}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._found = state_dict["found"]

    def _real_features(self, passes: list[Pass]) -> Tensor:
        if not passes:
            raise InputError("β has no learnt features to act on: set callbacks.beta.feature_layer")
        if len(passes) not in self._found:
            self._found[len(passes)] = self._given or self._step.find_real(passes)
        number, rows = self._found[len(passes)]
        if not -len(passes) <= number < len(passes):
            raise InputError(f"callbacks.beta.real_pass is {number}, but a step has {len(passes)} passes")
        return self._step.select(passes[number].features, rows)

    # Scoring, where it gathers the trained model's features.

    def on_test_batch_start(self, trainer: Trainer, module: LightningModule, batch: object, *_: Any) -> None:
        if trainer.state.fn != "fit" and sum(map(len, self._held_out)) < MAX_HELD_OUT_ROWS:
            self.on_train_batch_start(trainer, module, batch)

    def on_test_batch_end(self, *_: Any) -> None:
        if passes := self._step.passes():
            with suppress(InputError):
                number, rows = self._step.find_real(passes)
                features = self._step.select(passes[number].features, rows).detach().cpu()
                if not self._held_out or features.shape[1] == self._held_out[0].shape[1]:
                    self._held_out.append(features)
        self._stop_watching()

    on_validation_batch_start = on_test_batch_start  # type: ignore[assignment]
    on_validation_batch_end = on_test_batch_end  # type: ignore[assignment]
