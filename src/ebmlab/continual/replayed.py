"""A learner's step with its forward and backward passes as one CUDA graph."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ebmlab.accel.deferred_checks import Checks, current, require_within
from ebmlab.accel.graphs import Graphs, can_record, has_hooks, signature
from ebmlab.continual.learner import ContinualLearner
from ebmlab.continual.methods import Batch, OneNegative


class ReplayedLoss:
    """Stands in for `learner.loss`, with the same loss and gradients.

    Watching each step would cost what a graph saves, so only ebmlab's own energies and regularisers replay,
    with Li et al.'s method. Steps that diagnose, and those under autocast, are the learner's own.
    """

    def __init__(self, learner: ContinualLearner) -> None:
        self.learner, self.graphs = learner, Graphs("the training step", size=2)
        self._key: Hashable = None
        self._replays = False
        self._checks = Checks()

    def __call__(self, step: int, diagnose: bool = False) -> tuple[Tensor, dict[str, float]]:
        batch = self.learner.batch(step)
        if diagnose or not torch.is_grad_enabled() or not self._applies(batch):
            return self.learner.loss_of(batch, diagnose)
        weights = self.learner.trained_parameters()
        loss, *rest = self.graphs.run(self._key, partial(self._work, batch), batch.x, batch.plan["pairs"])
        for check, value in zip(self._checks.unread, rest[len(weights) :], strict=True):
            require_within(value, check.message, check.limit)
        return _WithGradients.apply(loss, rest[: len(weights)], *weights), {}

    def _applies(self, batch: Batch) -> bool:
        learner, energy, device = self.learner, self.learner.energy, batch.x.device
        if not can_record(device) or torch.is_autocast_enabled(device.type) or has_hooks(energy):
            return False
        parts, tensors = list(energy.modules()), chain(energy.parameters(), energy.buffers())
        key = (
            (
                learner.beta,
                learner.method,
                learner.regulariser,
                learner.feature_layer,
                learner.feature_labels,
            ),
            *((part, part.training) for part in parts),
            *((tensor.data_ptr(), tensor.requires_grad) for tensor in tensors),
        )
        if key != self._key:
            kinds = map(type, [learner.regulariser, *parts])
            ours = all(kind.__module__.startswith(("ebmlab.", "torch.nn.")) for kind in kinds)
            self._key, self._replays = key, ours and type(learner.method) is OneNegative
            if self._replays:
                work = partial(self._work, batch, pairs=batch.plan["pairs"])
                self._replays = signature(work, batch.x, energy) is not None
        return self._replays

    def _work(self, batch: Batch, x: Tensor, pairs: Tensor) -> list[Tensor]:
        """The loss, its gradients, and the values that its checks would read."""
        # New leaves: an earlier step's loss may still tie the weights to a stream that is not recording.
        step = _Step(self.learner)
        trained = {name: weight for name, weight in step.named_parameters() if weight.requires_grad}
        leaves = {name: weight.detach().requires_grad_() for name, weight in trained.items()}
        token = current.set(checks := Checks(even_on_cpu=True))
        try:
            batch = replace(batch, x=x, labels=pairs[:, 0], plan={"pairs": pairs})
            loss = torch.func.functional_call(step, leaves, (batch,))
        finally:
            current.reset(token)
        self._checks = checks
        gradients = torch.autograd.grad(loss, list(leaves.values()))
        return [loss.detach(), *gradients, *(check.value for check in checks.unread)]


class _Step(nn.Module):
    def __init__(self, learner: ContinualLearner) -> None:
        super().__init__()
        self.energy, self.loss_of = learner.energy, learner.loss_of

    def forward(self, batch: Batch) -> Tensor:
        return self.loss_of(batch)[0]


class _WithGradients(torch.autograd.Function):
    """A loss whose gradients are already known, so that `backward` and what follows it stay as they are."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Sequence[Tensor], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(factor * gradient for gradient in ctx.gradients)
