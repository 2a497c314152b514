"""Compute sparsemax and α-entmax, which replace softmax and can give probabilities of exactly zero.

They are from Martins and Astudillo (2016), and Peters et al. (2019).
"""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from ebmlab.errors import InputError
from ebmlab.fenchel_young.calculus import at_least_float32, exp_remainder
from ebmlab.fenchel_young.thresholds import power, solve_entmax
from ebmlab.fenchel_young.waiting import may_have_any

# For α > 2, the slope p^(2 - α) of a tiny p could overflow without this limit.
MAX_SLOPE = 1e18
# Below this α, the usual formula for the derivative in α loses too many digits.
SMALL_ALPHA = 1.25


def entmax(
    scores: Tensor, alpha: float | Tensor = 1.5, dim: int = -1, *, mask: Tensor | None = None
) -> Tensor:
    """Map scores to probabilities, as softmax does, but with exact zeros for α > 1.

        p = relu((α - 1) · scores - τ)^(1 / (α - 1)), where τ makes p sum to one

    It is softmax at α = 1 and sparsemax at α = 2, and a larger α gives more zeros. The result is exact up to
    rounding, and twice differentiable.

    Args:
        scores: A floating-point tensor of any shape. A score of -inf masks its class.
        alpha: A number of at least 1, or a tensor of such numbers, which may be learnt. A tensor must
            broadcast against `scores` and have one entry along `dim`, as with one α for each attention head.
        dim: The axis of the classes.
        mask: Booleans that broadcast against `scores`, and are True for the classes to keep.

    Returns:
        Probabilities with the shape and dtype of `scores`. A masked class gets exactly 0, so a row with
        every class masked is all zeros.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> fy.entmax(torch.tensor([1.0, 0.5, -1.0]), alpha=1.5)
        tensor([0.6740, 0.3260, 0.0000])
    """
    if not isinstance(scores, Tensor) or not scores.is_floating_point():
        raise InputError(f"scores must be a floating-point tensor, not {_describe(scores)}")
    if not -scores.dim() <= dim < scores.dim():
        raise InputError(f"dim is {dim}, but the scores have shape {tuple(scores.shape)}")
    inputs = at_least_float32(scores if mask is None else apply_mask(scores, mask))
    if isinstance(alpha, Tensor):
        alpha = _alpha_for_each_row(alpha, inputs, dim)
    else:
        require_alpha(alpha)
    if not inputs.numel():
        return scores.clone()

    if dim in (-1, inputs.dim() - 1):
        p = _EntmaxFunction.apply(inputs, alpha)
    else:
        p = _EntmaxFunction.apply(inputs.movedim(dim, -1), alpha).movedim(-1, dim)
    if p.dtype != scores.dtype:
        p = p.to(scores.dtype)
    return p.contiguous()


def sparsemax(scores: Tensor, dim: int = -1, *, mask: Tensor | None = None) -> Tensor:
    """Map scores to the nearest probabilities in Euclidean distance. This is `entmax` at α = 2.

        p = relu(scores - τ), where τ makes p sum to one

    Args:
        scores: A floating-point tensor of any shape. A score of -inf masks its class.
        dim: The axis of the classes.
        mask: Booleans that broadcast against `scores`, and are True for the classes to keep.

    Returns:
        Probabilities with the shape and dtype of `scores`. A masked class gets exactly 0.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> fy.sparsemax(torch.tensor([1.0, 0.5, -1.0]))
        tensor([0.7500, 0.2500, 0.0000])
    """
    return entmax(scores, 2, dim, mask=mask)


class Entmax(nn.Module):
    """Applies `entmax` as a layer, in place of `nn.Softmax`.

    Args:
        alpha: A number of at least 1, or a tensor as for `entmax`. Pass an `nn.Parameter` to learn it.
        dim: The axis of the classes.
    """

    def __init__(self, alpha: float | Tensor = 1.5, dim: int = -1) -> None:
        super().__init__()
        if isinstance(alpha, Tensor):
            alpha = store_alpha(alpha)
        else:
            require_alpha(alpha)
        self.alpha = alpha
        self.dim = dim

    def forward(self, scores: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map scores to probabilities along the layer's `dim`.

        Args:
            scores: A floating-point tensor of any shape. A score of -inf masks its class.
            mask: Booleans that broadcast against `scores`, and are True for the classes to keep.

        Returns:
            Probabilities with the shape and dtype of `scores`.
        """
        return entmax(scores, self.alpha, self.dim, mask=mask)


class Sparsemax(Entmax):
    """Applies `sparsemax` as a layer, in place of `nn.Softmax`.

    Args:
        dim: The axis of the classes.
    """

    def __init__(self, dim: int = -1) -> None:
        super().__init__(2, dim)


class _EntmaxFunction(torch.autograd.Function):
    """Computes entmax along the last axis, with a backward pass that autograd can differentiate again."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, alpha: float | Tensor) -> Tensor:
        p = solve_entmax(subtract_maximum(scores), alpha)
        if isinstance(alpha, Tensor):
            ctx.save_for_backward(p, alpha)
        else:
            ctx.save_for_backward(p, None)
            ctx.fixed_alpha = alpha
        return p

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        p, tensor_alpha = ctx.saved_tensors
        alpha = ctx.fixed_alpha if tensor_alpha is None else tensor_alpha
        # The Jacobian is diag(s) - s sᵀ / Σ s, with the slopes s = p^(2 - α) on the support and 0 elsewhere.
        slopes = power(p, 2 - alpha)
        # Where p is 0 it cannot move, so drop the gradient there. That of log p would be infinite.
        gradient = gradient.where(p.bool(), 0)
        if tensor_alpha is not None or alpha > 2:
            slopes = slopes.clamp(max=MAX_SLOPE)
            # Subtracting a constant changes nothing. This one avoids cancellation in the steepest class.
            gradient = gradient - gradient.gather(-1, slopes.argmax(-1, keepdim=True))
        weighted = slopes * gradient
        total_slope = slopes.sum(-1, keepdim=True).clamp(min=1e-30)
        mean = weighted.sum(-1, keepdim=True) / total_slope
        scores_gradient = torch.addcmul(weighted, slopes, mean, value=-1)
        if not ctx.needs_input_grad[1]:
            return scores_gradient, None
        return scores_gradient, (_alpha_weights(p, alpha) * (gradient - mean)).sum(-1, keepdim=True)


def _alpha_weights(p: Tensor, alpha: Tensor) -> Tensor:
    """Return the weights w with which the gradient of α is Σ w · (gradient - mean).

    With a = α - 1, Correia et al. (2019, Adaptively sparse transformers) give w = p (1 - a log p) / a². Near
    α = 1 these are huge, and the sum cancels. The mean is weighted by the slopes, so subtracting slopes / a²
    from w leaves the sum as it is. What remains is -p log²p · exp_remainder(-a log p), which stays bounded.
    """
    log_p = log_on_support(p)
    is_small = alpha < SMALL_ALPHA
    # Each formula gets a harmless stand-in where the other applies, so that second derivatives stay finite.
    a = (alpha - 1).where(~is_small, 1)
    weights = p * (1 - a * log_p) / a.square()
    if not may_have_any(is_small):
        return weights
    a = (alpha - 1).where(is_small, 0)
    return torch.where(is_small, -p * log_p.square() * exp_remainder(-a * log_p), weights)


def log_on_support(p: Tensor) -> Tensor:
    """Return log p where p > 0, and 0 where p is 0."""
    return p.masked_fill(p == 0, 1).log()


def store_alpha(alpha: Tensor) -> Tensor:
    """Prepare a tensor α to be an attribute of a module. One that is not learnt becomes a buffer."""
    if isinstance(alpha, nn.Parameter) or alpha.requires_grad:
        return alpha
    return nn.Buffer(alpha)


def subtract_maximum(scores: Tensor) -> Tensor:
    """Shift each row so that its largest score is 0. A row that is all -inf stays so."""
    return scores - scores.detach().amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)


def apply_mask(scores: Tensor, mask: Tensor) -> Tensor:
    """Check the mask, and return the scores with -inf wherever it is False."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise InputError(
            f"mask must be a boolean tensor that is True for what is kept, not {_describe(mask)}"
        )
    if not _broadcasts_to(mask, scores.shape):
        raise InputError(
            f"mask has shape {tuple(mask.shape)}, which does not broadcast to {tuple(scores.shape)}"
        )
    return scores.where(mask, -math.inf)


def require_alpha(alpha: object) -> None:
    """Raise `InputError` unless α is a finite number of at least 1."""
    if not isinstance(alpha, float | int | Real) or not 1 <= float(alpha) < math.inf:
        raise InputError(f"alpha must be a finite number of at least 1, not {alpha!r}")


def _alpha_for_each_row(alpha: Tensor, scores: Tensor, dim: int) -> Tensor:
    """Check a tensor α, and expand it to `(..., 1)`, to go with the scores once `dim` is their last axis."""
    shape = list(scores.shape)
    shape[dim] = 1
    if not _broadcasts_to(alpha, shape):
        raise InputError(f"alpha has shape {tuple(alpha.shape)}, which does not broadcast to {tuple(shape)}")
    alpha = alpha.to(scores)
    if not ((alpha >= 1) & alpha.isfinite()).all():
        raise InputError(
            "alpha must be finite and at least 1. To keep it so, learn it as 1 + sigmoid(parameter)"
        )
    return alpha.expand(shape).movedim(dim, -1)


def _broadcasts_to(tensor: Tensor, shape: Sequence[int]) -> bool:
    if tensor.dim() > len(shape):
        return False
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return all(size in (1, target) for size, target in sizes)


def _describe(value: object) -> str:
    """Describe an argument for an error message."""
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return type(value).__name__
