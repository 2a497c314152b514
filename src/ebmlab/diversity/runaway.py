"""Noticing a runaway. The paper's term is unbounded below, so the loss can stay finite throughout."""

from torch import Tensor

from ebmlab.errors import DivergenceError

# In healthy runs both are near 1.
LIMIT = 1000


def require_bounded(features: Tensor, energies: Tensor | None = None) -> None:
    """Raise `DivergenceError` if the typical feature or energy is past the limit, or not finite."""
    for name, values in (("features", features), ("energies", energies)):
        if values is not None and not (size := float(values.detach().square().mean().sqrt())) <= LIMIT:
            raise DivergenceError(f"the root mean square of the {name} is {size:.3g} (limit {LIMIT})")
