"""This module supports conditional energies E(x | c), and checks the batches of samplers and losses.

A condition is a tensor with one row for each example, such as class numbers or the features of a regression.
Given one, a sampler or a loss calls `energy(x, condition)`, and keeps the rows of the two aligned however it
stacks them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ebmlab.energies import Energy
from ebmlab.errors import InputError

# It is called as `energy(x)`, or as `energy(x, condition)` if there is a condition.
AnyEnergy = Callable[..., Tensor]


def check_batch(x: Tensor, condition: Tensor | None = None, name: str = "x") -> None:
    """Raise `InputError` unless `x` is a tensor, and any condition is a tensor with as many rows."""
    require_tensor(x, name)
    if condition is None:
        return
    require_tensor(condition, "a condition")
    if condition.ndim == 0 or len(condition) != len(x):
        raise InputError(
            f"a condition needs one row for each of the {len(x)} rows of {name}, "
            f"but its shape is {tuple(condition.shape)}"
        )


def require_tensor(value: object, name: str) -> None:
    """Raise `InputError` for a NumPy array, or anything else that is not a tensor."""
    if not isinstance(value, Tensor):
        found = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise InputError(f"{name} must be a torch.Tensor, not a {found}. Convert it with torch.as_tensor.")


def conditioned(energy: AnyEnergy, *conditions: Tensor | None) -> Energy:
    """Return the energy of a batch that stacks several parts, given each part's condition in order.

    Without conditions, this is the energy itself.
    """
    given = [condition for condition in conditions if condition is not None]
    if not given:
        return energy
    # The copy is made outside of inference mode, whose tensors autograd cannot use.
    with torch.inference_mode(False):
        stacked = torch.cat(given)
    return lambda x: energy(x, stacked)
