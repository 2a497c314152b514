"""An inner model whose class is fixed before training, so that the theorems' constants are known."""

import math

import torch
from torch import Tensor, nn

from ebmlab.bounds.complexity import Units
from ebmlab.errors import InputError, require_positive

MOST_FEATURES = 256


class InnerModel(nn.Module):
    """G(x) = Σ w_i φ_i(x), with each φ_i one of `units`: `(B, inputs) -> (B,)`.

    After `project`, |w_i| ≤ `weight_bound`, and ‖φ(x)‖ ≤ `feature_norm` wherever ‖x‖ ≤ 1.
    """

    def __init__(self, units: Units, width: int, weight_bound: float, feature_norm: float) -> None:
        super().__init__()
        require_positive(weight_bound=weight_bound, feature_norm=feature_norm)
        if not 2 <= width <= MOST_FEATURES:
            raise InputError(f"width must be from 2 to {MOST_FEATURES}, not {width}")
        self.units, self.weight_bound, self.feature_norm = units, weight_bound, feature_norm
        self.rows = nn.Parameter(units.random(width))
        self.head = nn.Linear(width, 1, bias=False)
        self.project()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.units(self.rows, x).T).squeeze(-1)

    @torch.no_grad()
    def project(self) -> None:
        self.head.weight.clamp_(-self.weight_bound, self.weight_bound)
        # ‖φ(x)‖ ≤ the largest singular value times ‖(x, 1)‖. Clipping singular values lengthens no row.
        rows = self.units.project(self.rows.cpu())
        left, values, right = torch.linalg.svd(rows, full_matrices=False)
        self.rows.copy_(left * values.clamp(max=self.feature_norm / math.sqrt(2)) @ right)
