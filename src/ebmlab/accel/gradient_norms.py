"""Measure the norm of a gradient, even if part of the backward pass runs in float16.

float16 holds only magnitudes from 6e-8 to 65504. A gradient can fall outside of that range at either end: a
regulariser's may be tiny or huge, and a `GradScaler` multiplies a loss by 65536 or more. So, much as a
`GradScaler` does, we run the backward pass at the largest scale that does not overflow, and then divide the
scale out in float64.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# Scaling by a power of two is exact. One of these leaves the largest float16 value of a pass above 255.
_FLOAT16_SCALES = [2.0**exponent for exponent in range(-56, 57, 8)]


def gradient_norm(value: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Compute the norm of the gradient of `value.sum()`, and leave the graph and every `.grad` as they are.

    This takes one backward pass, or four if the graph has float16 tensors.

    Returns:
        A float64 scalar on the CPU. It is not finite if the gradient is not finite at any scale.
    """
    if not value.requires_grad:
        return torch.zeros((), dtype=torch.float64)
    if not _uses_float16(value):  # bfloat16 has the same range as float32
        return _norm_at_scale(value, parameters, 1.0)

    # An overflow shows as a norm that is not finite, so a binary search finds the largest safe scale.
    norm = torch.tensor(math.nan, dtype=torch.float64)
    scales = _FLOAT16_SCALES
    while scales:
        middle = len(scales) // 2
        candidate = _norm_at_scale(value, parameters, scales[middle])
        if candidate.isfinite():
            norm = candidate
            scales = scales[middle + 1 :]
        else:
            scales = scales[:middle]
    return norm


def _norm_at_scale(value: Tensor, parameters: Sequence[Tensor], scale: float) -> Tensor:
    """Backpropagate `scale` times the value, and return the gradient's norm with the scale divided out."""
    scaled = value.to(torch.promote_types(value.dtype, torch.float32)).sum() * scale
    gradients = torch.autograd.grad(scaled, parameters, retain_graph=True, materialize_grads=True)
    # The squares could underflow or overflow even in float32. Apple's GPUs have no float64, so use the CPU.
    return torch.stack([gradient.cpu().double().norm() for gradient in gradients]).norm() / scale


def _uses_float16(value: Tensor) -> bool:
    """Tell whether any gradient in the backward pass of `value` will be float16.

    Autocast's state cannot tell: the forward pass may have run in an autocast block that has since ended.
    """
    pending = [value.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if any(gradient.dtype == torch.float16 for gradient in node._input_metadata):
            return True
        pending.extend(next_node for next_node, _ in node.next_functions)
    return False
