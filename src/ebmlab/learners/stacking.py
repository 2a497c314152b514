"""Stack many copies of one model on a leading axis, so that they train in the same batched calls."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ebmlab.diversity import capture_features
from ebmlab.fenchel_young.calculus import Input
from ebmlab.fenchel_young.models import STACKABLE

# These are PyTorch's defaults for Adam.
ADAM_MEAN_DECAY = 0.9
ADAM_SQUARE_DECAY = 0.999
ADAM_EPSILON = 1e-8


def run_model(
    model: nn.Module, x: Tensor, with_features: bool, weights: dict[str, Tensor] | None = None
) -> tuple[Input, Any]:
    """Run the model on x, with `weights` in place of its own if they are given.

    The results are the model's output v, and the features that the diversity regulariser reads. Without
    `with_features`, the second is an empty tuple, because `torch.vmap` cannot return None.
    """

    def call() -> Input:
        return model(x) if weights is None else torch.func.functional_call(model, weights, (x,))

    if not with_features:
        return call(), ()
    with capture_features(model, getattr(model, "feature_layer", None)) as captured:
        v = call()
    return v, captured[-1]


class StackedParameters(nn.Module):
    """Holds `size` copies of a model's trainable parameters, stacked on a new leading axis."""

    def __init__(self, model: nn.Module, size: int) -> None:
        super().__init__()
        trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
        self.names = list(trainable)
        self.copies = nn.ParameterList(
            value.detach().expand(size, *value.shape).clone() for value in trainable.values()
        )

    def by_name(self) -> dict[str, Tensor]:
        """Return the stacked copies under the names that the parameters have in the model."""
        return dict(zip(self.names, self.copies, strict=True))

    def forward(self, model: nn.Module, x: Tensor, with_features: bool = False) -> tuple[Input, Any]:
        """Call `run_model` with every copy on the same x. Each resulting tensor gains the leading axis."""
        if type(model) in STACKABLE and all(value.requires_grad for value in model.parameters()):
            return run_model(model, x, with_features, self.by_name())

        def run_one_copy(weights: dict[str, Tensor]) -> tuple[Input, Any]:
            return run_model(model, x, with_features, weights)

        return torch.vmap(run_one_copy, randomness="same")(self.by_name())


class StackedAdam(torch.optim.Optimizer):
    """Runs Adam on loss + (l2 / 2) ‖weights‖², with a learning rate and an l2 for each stacked copy.

    A step consumes the gradients: it reuses their memory, and then sets them to None.

    Args:
        groups: Parameter groups. The penalty applies to those whose entry `penalised` is true.
        settings: A function of a group and a step that returns the learning rate and l2, as two tensors of
            shape `()` or `(copies,)`.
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
        """Update every parameter that has a gradient, and return the result of `closure`, if there is one."""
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
                if settings is None:
                    settings = self._settings(group, state["step"])
                rate, l2 = settings
                self._update(parameter, parameter.grad, state, rate, l2, group["penalised"])
        return loss

    @staticmethod
    def _update(
        parameter: Tensor, gradient: Tensor, state: dict[str, Any], rate: Tensor, l2: Tensor, penalised: bool
    ) -> None:
        # This shape lines up the copies' settings with the leading axis of the parameter.
        shape = rate.shape + (1,) * (parameter.dim() - rate.dim())
        state["step"] += 1
        mean_correction = 1 - ADAM_MEAN_DECAY ** state["step"]
        root_correction = (1 - ADAM_SQUARE_DECAY ** state["step"]) ** 0.5
        # The gradient's memory is reused throughout, because memory traffic limits the speed of a large grid.
        if penalised:
            gradient.addcmul_(parameter, l2.view(shape))
        state["mean"].lerp_(gradient, 1 - ADAM_MEAN_DECAY)
        state["square"].lerp_(gradient.square_(), 1 - ADAM_SQUARE_DECAY)
        denominator = torch.sqrt(state["square"], out=gradient).add_(ADAM_EPSILON * root_correction)
        direction = torch.div(state["mean"], denominator, out=denominator)
        parameter.addcmul_(direction, rate.view(shape), value=-root_correction / mean_correction)
        parameter.grad = None
