"""Observe a user's module while it is scored, and note what is needed to compare it with others."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from ebmlab.runs.user import examples
from ebmlab.runs.user.values import value_hash

LAYER = "layer "  # the prefix of a layer's entry in `first_batch`
MAX_LAYERS = 12


class Observer(Callback):
    """Summarise what the module computes on its first batch, and hash every example that it is given.

    A restored module must give the same `first_batch`. Two runs are paired only if their `examples_hash`
    is equal.
    """

    def __init__(self) -> None:
        self.examples_hash = ""
        self._layers: dict[str, float] = {}
        self._logged: dict[str, float] = {}
        self._streamed: dict[int, list[int]] = {}  # by loader: the hashes of the batches' rows
        self._loaders: list[Any] = []
        self._has_started = False
        self._hooks = ExitStack()

    @property
    def first_batch(self) -> dict[str, float]:
        """Return the mean size of the last layers' outputs, and each value that the step logged."""
        values = dict(list(self._layers.items())[-MAX_LAYERS:]) | self._logged
        return {name: value for name, value in values.items() if math.isfinite(value)}

    def on_test_start(self, trainer: Trainer, _: LightningModule) -> None:
        self._loaders = examples.flattened(
            trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        )
        limits = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        # A data set's own examples do not depend on padding or batching, so they are hashed where possible.
        for number, (loader, limit) in enumerate(zip(self._loaders, limits, strict=True)):
            if not examples.is_indexable(loader) or limit < len(loader):
                self._streamed[number] = []

    def on_test_batch_start(
        self, _: Trainer, module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if dataloader_idx in self._streamed:
            self._streamed[dataloader_idx] += map(examples.example_hash, examples.unbatched(batch))
        if not self._has_started:
            self._has_started = True
            self._watch(module)

    def on_test_batch_end(self, *_: Any, **__: Any) -> None:
        self.stop_watching()

    def on_test_end(self, *_: object) -> None:
        hashes = [
            self._streamed[number] if number in self._streamed else examples.all_hashes(loader) or []
            for number, loader in enumerate(self._loaders)
        ]
        self.examples_hash = value_hash([sorted(of_one_loader) for of_one_loader in hashes])

    on_validation_start = on_test_start  # type: ignore[assignment]
    on_validation_batch_start = on_test_batch_start  # type: ignore[assignment]
    on_validation_batch_end = on_test_batch_end
    on_validation_end = on_test_end  # type: ignore[assignment]

    def stop_watching(self) -> None:
        self._hooks.close()

    def _watch(self, module: LightningModule) -> None:
        for name, layer in module.named_modules():
            has_weights = next(layer.parameters(recurse=False), None) is not None
            if has_weights and not isinstance(layer, torch.jit.ScriptModule):
                self._hooks.callback(layer.register_forward_hook(partial(self._note_output, name)).remove)
        original_log = module.log

        def log(name: str, value: Any, *arguments: Any, **options: Any) -> None:
            number = getattr(value, "_forward_cache", value)  # A torchmetrics metric keeps its batch's value.
            if isinstance(number, int | float) or (isinstance(number, Tensor) and number.numel() == 1):
                self._logged[name] = float(number)
            original_log(name, value, *arguments, **options)

        vars(module)["log"] = log
        self._hooks.callback(vars(module).pop, "log")

    def _note_output(self, name: str, _: nn.Module, __: object, output: Any) -> None:
        first = output[0] if isinstance(output, tuple) else output
        if isinstance(first, Tensor) and first.layout == torch.strided and not first.is_nested:
            self._layers.setdefault(LAYER + name, float(first.detach().abs().float().mean()))
