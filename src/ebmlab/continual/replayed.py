"""Run the forward and backward passes of a learner's step as one CUDA graph.

"Replay" here means launching a recorded graph again. It has nothing to do with experience replay.
"""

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
    """Replaces `learner.loss`, and computes the same loss and gradients with a CUDA graph where it can.

    A user's code could behave differently from one step to the next, and checking for that would cost as
    much as the graph saves. So only ebmlab's own energies and regularisers use a graph, and only with
    `OneNegative`. All other steps run eagerly, as do those with diagnostics or under autocast.
    """

    def __init__(self, learner: ContinualLearner) -> None:
        self.learner = learner
        self.graphs = Graphs("the training step", size=2)
        # `_is_replayable` is decided again only when `_graph_key` changes.
        self._graph_key: Hashable = None
        self._is_replayable = False
        # These are the divergence checks that the loss made when it last ran in Python.
        self._checks = Checks()

    def __call__(self, step: int, diagnose: bool = False) -> tuple[Tensor, dict[str, float]]:
        """Return what `ContinualLearner.loss` returns for these arguments."""
        batch = self.learner.batch(step)
        if diagnose or not torch.is_grad_enabled() or not self._can_replay(batch):
            return self.learner.loss_of(batch, diagnose)

        weights = self.learner.trained_parameters()
        work = partial(self._forward_and_backward, batch)
        loss, *results = self.graphs.run(self._graph_key, work, batch.x, batch.plan["pairs"])
        gradients, checked_values = results[: len(weights)], results[len(weights) :]
        # A replay runs no Python, so the loss's divergence checks are repeated here with its new values.
        for check, value in zip(self._checks.unread, checked_values, strict=True):
            require_within(value, check.message, check.limit)
        return _LossWithKnownGradients.apply(loss, gradients, *weights), {}

    def _can_replay(self, batch: Batch) -> bool:
        """Return whether a graph can compute this step, and bring `_graph_key` up to date."""
        energy = self.learner.energy
        device = batch.x.device
        if not can_record(device) or torch.is_autocast_enabled(device.type) or has_hooks(energy):
            return False
        key = self._current_key()
        if key != self._graph_key:
            self._graph_key = key
            self._is_replayable = self._runs_only_known_code()
            if self._is_replayable:
                # A dry run finds operations that a graph cannot repeat, such as dropout's random draws.
                work = partial(self._forward_and_backward, batch, pairs=batch.plan["pairs"])
                self._is_replayable = signature(work, batch.x, energy) is not None
        return self._is_replayable

    def _current_key(self) -> Hashable:
        """Collect everything that a recorded graph depends on, other than the values in tensors."""
        learner = self.learner
        energy = learner.energy
        tensors = chain(energy.parameters(), energy.buffers())
        return (
            learner.beta,
            learner.method,
            learner.regulariser,
            learner.feature_layer,
            learner.feature_labels,
            tuple((module, module.training) for module in energy.modules()),
            tuple((tensor.data_ptr(), tensor.requires_grad) for tensor in tensors),
        )

    def _runs_only_known_code(self) -> bool:
        """Return whether the method is `OneNegative`, and every other class is ebmlab's or PyTorch's."""
        if type(self.learner.method) is not OneNegative:
            return False
        parts = [self.learner.regulariser, *self.learner.energy.modules()]
        return all(type(part).__module__.startswith(("ebmlab.", "torch.nn.")) for part in parts)

    def _forward_and_backward(self, batch: Batch, x: Tensor, pairs: Tensor) -> list[Tensor]:
        """Return the loss, then each weight's gradient, and then the values of the divergence checks.

        This is the function that is recorded. `x` and `pairs` are the graph's inputs, and replace the
        batch's own.
        """
        step = _LossModule(self.learner)
        # The weights are replaced by detached aliases. An earlier step's loss may still be alive, and its
        # autograd nodes would tie the weights to a CUDA stream that is not being recorded.
        aliases = {
            name: weight.detach().requires_grad_()
            for name, weight in step.named_parameters()
            if weight.requires_grad
        }
        batch = replace(batch, x=x, labels=pairs[:, 0], plan={"pairs": pairs})
        checks = Checks(even_on_cpu=True)
        token = current.set(checks)
        try:
            loss = torch.func.functional_call(step, aliases, (batch,))
        finally:
            current.reset(token)
        self._checks = checks
        gradients = torch.autograd.grad(loss, list(aliases.values()))
        return [loss.detach(), *gradients, *(check.value for check in checks.unread)]


class _LossModule(nn.Module):
    """Wraps a learner's loss as a module, so that `functional_call` can substitute the energy's weights."""

    def __init__(self, learner: ContinualLearner) -> None:
        super().__init__()
        self.energy = learner.energy
        self.loss_of = learner.loss_of

    def forward(self, batch: Batch) -> Tensor:
        loss, _ = self.loss_of(batch)
        return loss


class _LossWithKnownGradients(torch.autograd.Function):
    """Attaches precomputed gradients to a loss, so that the caller can use `backward` as usual."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Sequence[Tensor], *weights: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(grad_loss * gradient for gradient in ctx.gradients)
