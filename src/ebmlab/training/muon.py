"""Apply the Muon optimiser (Jordan et al. 2024) to a whole network. PyTorch's own refuses convolutions."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ebmlab.accel.precision import resolve_precision
from ebmlab.errors import InputError

MIN_WIDTH = 16  # A layer with fewer rows or columns, such as a head, does better with Adam.
ADAM_UPDATE_SIZE = 0.2  # Scaling to a typical entry of Adam's update lets one learning rate serve both.


class Muon(torch.optim.Adam):
    """Moves matrices and kernels along their orthogonalised Nesterov momentum, and other weights by Adam.

    Args:
        params: The weights to train.
        lr: The learning rate of both kinds of weight.
        betas: Adam's decay rates, for vectors and narrow layers.
        momentum: The decay rate of the momentum of matrices and kernels, in [0, 1).
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        momentum: float = 0.95,
    ) -> None:
        if not 0 <= momentum < 1:
            raise InputError(f"momentum must be in [0, 1), not {momentum}")
        super().__init__(params, lr, betas)
        self.momentum = momentum
        # The iteration is only approximate, so it loses nothing in bfloat16, which PyTorch's Muon also uses.
        self.iteration_dtype: torch.dtype = getattr(torch, resolve_precision("auto"))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.ndim > 1 and min(weight.flatten(1).shape) >= MIN_WIDTH:
                    self._move(weight, weight.grad.flatten(1), group["lr"])
                    weight.grad = None  # Adam skips a weight that has no gradient.
        super().step()
        return loss

    @torch.no_grad()
    def _move(self, weight: Tensor, gradient: Tensor, rate: float) -> None:
        """Take one Muon step, for a gradient that is flattened to a matrix."""
        state = self.state[weight]
        if not state:
            # The step is never used, but Adam's `load_state_dict` needs it.
            state |= {"step": torch.zeros(()), "momentum": torch.zeros_like(gradient)}
        state["momentum"].lerp_(gradient, 1 - self.momentum)
        nesterov = gradient.lerp(state["momentum"], self.momentum).to(self.iteration_dtype)
        size = ADAM_UPDATE_SIZE * max(gradient.shape) ** 0.5
        weight.sub_(_orthogonalised(nesterov).reshape(weight.shape), alpha=rate * size)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Bring the singular values near 1, by five Newton-Schulz steps with Jordan et al.'s coefficients."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
