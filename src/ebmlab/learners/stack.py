"""Copies of a model that run as one batched model, and an Adam with settings for each copy."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ebmlab.diversity import capture_features
from ebmlab.fenchel_young.calculus import Input
from ebmlab.fenchel_young.models import STACKABLE

BETAS = (0.9, 0.999)
EPSILON = 1e-8


def run(model: nn.Module, x: Tensor, with_features: bool, weights: dict[str, Tensor] | None = None) -> Input:
    """v and, if asked for, the features that the diversity regulariser reads."""

    def call() -> Input:
        return model(x) if weights is None else torch.func.functional_call(model, weights, (x,))

    if not with_features:
        return call(), ()
    with capture_features(model, getattr(model, "feature_layer", None)) as captured:
        return call(), captured[-1]


class Stack(nn.Module):
    """`size` copies of a model's parameters, on a new leading axis."""

    def __init__(self, model: nn.Module, size: int) -> None:
        super().__init__()
        named = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self.names = list(named)
        self.copies = nn.ParameterList(
            value.detach().expand(size, *value.shape).clone() for value in named.values()
        )

    def forward(self, model: nn.Module, x: Tensor, with_features: bool = False) -> Input:
        """`run` for every copy, on the same x."""
        weights = dict(zip(self.names, self.copies, strict=True))
        if type(model) in STACKABLE and all(value.requires_grad for value in model.parameters()):
            return run(model, x, with_features, weights)
        return torch.vmap(lambda own: run(model, x, with_features, own), randomness="same")(weights)


class StackAdam(torch.optim.Optimizer):
    """Adam on loss + (l2 / 2) ‖weights‖², where the rate and l2 may differ along a leading axis.

    `settings(group, step)` gives both for a parameter group, as tensors of shape `()` or `(copies,)`.
    The penalty applies to groups whose `penalised` is true.
    """

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        settings: Callable[[dict[str, Any], int], tuple[Tensor, Tensor]],
    ) -> None:
        super().__init__(groups, {})
        self._settings = settings

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            settings = None
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state.update(step=0, mean=torch.zeros_like(parameter), square=torch.zeros_like(parameter))
                settings = settings or self._settings(group, state["step"])
                self._update(parameter, parameter.grad, state, *settings, group["penalised"])
        return loss

    @staticmethod
    def _update(
        parameter: Tensor, gradient: Tensor, state: dict[str, Any], rate: Tensor, l2: Tensor, penalised: bool
    ) -> None:
        shape = rate.shape + (1,) * (parameter.dim() - rate.dim())
        state["step"] += 1
        first, second = (1 - beta ** state["step"] for beta in BETAS)
        # The gradient's memory is reused throughout: a large grid is bound by memory traffic.
        if penalised:
            gradient.addcmul_(parameter, l2.view(shape))
        state["mean"].lerp_(gradient, 1 - BETAS[0])
        state["square"].lerp_(gradient.square_(), 1 - BETAS[1])
        scratch = torch.sqrt(state["square"], out=gradient).add_(EPSILON * second**0.5)
        torch.div(state["mean"], scratch, out=scratch)
        parameter.addcmul_(scratch, rate.view(shape), value=-(second**0.5) / first)
        parameter.grad = None
