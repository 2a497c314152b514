"""Adding a regulariser to a loss, and measuring whether it matters."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ebmlab.diversity.spread import theta


def regularise(
    loss: Tensor,
    features: Tensor,
    regulariser: Callable[[Tensor], Tensor],
    beta: float,
    parameters: Iterable[Tensor] | None = None,
) -> tuple[Tensor, dict[str, float]]:
    """Return `loss + beta * regulariser(features)` and, given `parameters`, a diagnosis.

    The diagnosis has `diversity` (ϑ at τ = 0.95) and `gradient_ratio`: the norm of the added
    term's gradient over that of the loss's. It costs two more backward passes and changes no
    gradient. Over leading grid axes, ϑ is averaged and the norms are taken jointly.
    """
    term = beta * regulariser(features) if beta else None
    total = loss if term is None else loss + term
    if parameters is None:
        return total, {}
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    ratio = 0.0 if term is None else float(_gradient_norm(term, trained) / _gradient_norm(loss, trained))
    return total, {"diversity": float(theta(features.detach()).mean()), "gradient_ratio": ratio}


def _gradient_norm(value: Tensor, parameters: list[Tensor]) -> Tensor:
    if not value.requires_grad:
        return torch.zeros((), dtype=torch.float64)
    gradients = torch.autograd.grad(value.sum(), parameters, retain_graph=True, materialize_grads=True)
    # The squares of a tiny β's gradient underflow in float32.
    return torch.stack([gradient.cpu().double().norm() for gradient in gradients]).norm()
