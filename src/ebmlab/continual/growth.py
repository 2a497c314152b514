"""Extend a trained label energy, so that it can go on to learn additional classes."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ebmlab.errors import InputError


@torch.no_grad()
def with_more_classes(
    build: Callable[[int], nn.Module], state: Mapping[str, Tensor], old: int, new: int
) -> nn.Module:
    """Build an energy for more classes, and copy a trained energy's weights into it.

    An axis whose length changes from `old` to `new` is taken to index the classes. Its first `old`
    entries get the trained weights, and the others keep their fresh initialisation.

    Args:
        build: Returns an untrained energy for a given number of classes.
        state: The `state_dict()` of a trained `build(old)`.
        old: The number of classes that it was trained on.
        new: The total number of classes from now on.

    Returns:
        `build(new)`, with the trained weights.
    """
    # Loading into an energy of the old size checks that `state` has the right shapes.
    build(old).load_state_dict(state)
    energy = build(new)
    weights = energy.state_dict()
    if weights.keys() != state.keys():
        raise InputError(
            f"{type(energy).__name__} has different layers for {new} classes than for {old}, so its "
            "trained weights cannot be carried over"
        )
    for name, trained in state.items():
        old_shape, new_shape = tuple(trained.shape), tuple(weights[name].shape)
        changes = {(a, b) for a, b in zip(old_shape, new_shape, strict=True) if a != b}
        if not changes:
            weights[name] = trained
        elif changes == {(old, new)}:
            leading_entries = tuple(slice(length) for length in old_shape)
            weights[name][leading_entries] = trained
        else:
            raise InputError(
                f"{name} changes shape from {old_shape} to {new_shape}, so it is unclear which of its "
                "weights belong to which class. Only an axis with one entry for each class can grow."
            )
    energy.load_state_dict(weights)
    return energy
