"""Taking a trained label energy on to further classes."""

import hashlib
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from ebmlab.errors import InputError


@torch.no_grad()
def grown(build: Callable[[int], nn.Module], state: Mapping[str, Tensor], old: int, new: int) -> nn.Module:
    """`build(new)`, with the weights `state` of a `build(old)`. Only those of further classes are fresh."""
    before, energy = build(old), build(new)
    before.load_state_dict(state)  # which refuses other sizes
    weights = energy.state_dict()
    if weights.keys() != state.keys():
        raise InputError(f"{type(energy).__name__} has other layers for {new} classes than for {old}")
    for name, value in state.items():
        changes = {(a, b) for a, b in zip(value.shape, weights[name].shape, strict=True) if a != b}
        if not changes:
            weights[name] = value
        elif changes == {(old, new)}:
            weights[name][tuple(map(slice, value.shape))] = value
        else:
            shapes = f"from {tuple(value.shape)} to {tuple(weights[name].shape)}"
            raise InputError(f"{name} grows {shapes}, so which weights are a class's is not known")
    energy.load_state_dict(weights)
    return energy


def marks(images: Tensor) -> Tensor:
    """An int64 digest of each image, to tell later whether a test image was ever trained on."""
    digests = b"".join(hashlib.sha256(image.tobytes()).digest()[:8] for image in images.numpy())
    return torch.from_numpy(np.frombuffer(digests, "<i8").astype(np.int64))
