"""Sparsemax and α-entmax (Martins and Astudillo, 2016; Peters et al., 2019): softmax with exact zeros."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from ebmlab.errors import InputError
from ebmlab.fenchel_young.calculus import widened
from ebmlab.fenchel_young.thresholds import power, solve

STEEPEST = 1e18  # for α > 2, the slope of a tiny p could overflow


def entmax(
    scores: Tensor, alpha: float | Tensor = 1.5, dim: int = -1, *, mask: Tensor | None = None
) -> Tensor:
    """Probabilities along `dim`, in the dtype of `scores`: softmax at α = 1, and sparsemax at α = 2.

    α may be a tensor above 1 that broadcasts against `scores`, with one entry along `dim`, and may be
    learnt. A class has p = 0 where `mask` is False or its score is -inf, even if that leaves none.
    """
    if not isinstance(scores, Tensor) or not scores.is_floating_point():
        raise InputError(f"scores must be a floating-point tensor, not {_kind(scores)}")
    if not -scores.dim() <= dim < scores.dim():
        raise InputError(f"dim is {dim}, but the scores have shape {tuple(scores.shape)}")
    x = widened(scores if mask is None else masked(scores, mask))
    is_last = dim in (-1, x.dim() - 1)
    if isinstance(alpha, Tensor):
        alpha = _for_each_row(alpha, x, dim)
    else:
        require_alpha(alpha)
    if not x.numel():
        return scores.clone()
    p = _Entmax.apply(x, alpha) if is_last else _Entmax.apply(x.movedim(dim, -1), alpha).movedim(-1, dim)
    return (p if x is scores else p.to(scores.dtype)).contiguous()


def sparsemax(scores: Tensor, dim: int = -1, *, mask: Tensor | None = None) -> Tensor:
    """The nearest probabilities to the scores: `entmax` at α = 2."""
    return entmax(scores, 2, dim, mask=mask)


class Entmax(nn.Module):
    """`entmax` as a layer. Pass an `nn.Parameter` to learn α."""

    def __init__(self, alpha: float | Tensor = 1.5, dim: int = -1) -> None:
        super().__init__()
        if isinstance(alpha, Tensor):
            alpha = alpha if isinstance(alpha, nn.Parameter) or alpha.requires_grad else nn.Buffer(alpha)
        else:
            require_alpha(alpha)
        self.alpha, self.dim = alpha, dim

    def forward(self, scores: Tensor, mask: Tensor | None = None) -> Tensor:
        return entmax(scores, self.alpha, self.dim, mask=mask)


class Sparsemax(Entmax):
    """`sparsemax` as a layer."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__(2, dim)


class _Entmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, alpha: float | Tensor) -> Tensor:
        p = solve(shifted(scores), alpha)
        ctx.alpha = None if isinstance(alpha, Tensor) else alpha
        ctx.save_for_backward(p, None if ctx.alpha else alpha)
        return p

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        p, alphas = ctx.saved_tensors
        alpha = ctx.alpha or alphas
        # The gradient of a log p is infinite where p is 0, and cannot move it.
        slopes, gradient = power(p, 2 - alpha), gradient.where(p.bool(), 0)
        if alphas is not None or alpha > 2:
            # A constant changes nothing, and this one keeps the steepest class from cancelling itself.
            slopes = slopes.clamp(max=STEEPEST)
            gradient = gradient - gradient.gather(-1, slopes.argmax(-1, keepdim=True))
        moves, total = slopes * gradient, slopes.sum(-1, keepdim=True).clamp(min=1e-30)
        mean = moves.sum(-1, keepdim=True) / total
        of_scores = torch.addcmul(moves, slopes, mean, value=-1)
        if not ctx.needs_input_grad[1]:
            return of_scores, None
        # Correia et al. (2019), Adaptively sparse transformers.
        a = alpha - 1
        weights = p * (1 - a * p.masked_fill(p == 0, 1).log())
        return of_scores, (weights * (gradient - mean)).sum(-1, keepdim=True) / a.square()


def shifted(scores: Tensor) -> Tensor:
    """With 0 as each row's largest, unless they are all -inf."""
    return scores - scores.detach().amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)


def masked(scores: Tensor, mask: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        raise InputError(f"mask must be a boolean tensor, True for what is kept, not {_kind(mask)}")
    if not _broadcasts(mask, scores.shape):
        raise InputError(f"mask has shape {tuple(mask.shape)}, which does not fit {tuple(scores.shape)}")
    return scores.where(mask, -math.inf)


def require_alpha(alpha: object) -> None:
    if not isinstance(alpha, float | int | Real) or not 1 <= float(alpha) < math.inf:
        raise InputError(f"alpha must be a finite number, at least 1, not {alpha!r}")


def _for_each_row(alpha: Tensor, scores: Tensor, dim: int) -> Tensor:
    shape = list(scores.shape)
    shape[dim] = 1
    if not _broadcasts(alpha, shape):
        raise InputError(f"alpha has shape {tuple(alpha.shape)}, which does not broadcast to {tuple(shape)}")
    alpha = alpha.to(scores)
    if not ((alpha > 1) & alpha.isfinite()).all():
        raise InputError("a tensor alpha must be finite and above 1: learn it as 1.01 + sigmoid(parameter)")
    return alpha.expand(shape).movedim(dim, -1)


def _broadcasts(tensor: Tensor, shape: Any) -> bool:
    sizes = zip(tensor.shape[::-1], shape[::-1], strict=False)
    return tensor.dim() <= len(shape) and all(own in (1, size) for own, size in sizes)


def _kind(value: object) -> str:
    return (
        f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
    )
