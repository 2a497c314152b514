"""Noticing a runaway. The paper's term is unbounded below, so the loss can stay finite throughout."""

from torch import Tensor

from ebmlab.errors import DivergenceError

FEATURE_LIMIT = 1e4
ENERGY_LIMIT = 1e4


def require_bounded(features: Tensor, energies: Tensor | None = None) -> None:
    """Raise `DivergenceError` if the typical feature or energy is past its limit, or not finite."""
    for name, values, limit in (("features", features, FEATURE_LIMIT), ("energies", energies, ENERGY_LIMIT)):
        if values is not None and not (size := float(values.detach().square().mean().sqrt())) <= limit:
            raise DivergenceError(f"the root mean square of the {name} is {size:.3g} (limit {limit:g})")
