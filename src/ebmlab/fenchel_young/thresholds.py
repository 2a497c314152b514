"""Exact solvers for p = relu(z - τ)^(1/a) on the simplex, where a = α - 1 and z is a times the scores.

Each takes rows whose largest score is 0, or that are all -inf and get zeros, and takes no gradient.
"""

import torch
from torch import Tensor

from ebmlab.fenchel_young.waiting import Finish

FEW = 4096  # entries, up to which sorting beats Newton's many calls
CACHED = 2**18  # entries that stay in a core's cache through Newton's passes
TOP = 128  # scores of a long row, which usually hold its support
ITERATIONS = 100  # never reached: about 8 are usual
NEAR_SOFTMAX = 1.05  # below it, the power 1/a magnifies float32's rounding too much


def solve(scores: Tensor, alpha: float | Tensor) -> Tensor:
    """α-entmax along the last axis. A tensor α has the shape `(..., 1)`."""
    if isinstance(alpha, Tensor):
        least, most = map(float, alpha.aminmax())
    elif alpha == 1:
        return _normalised(scores.exp())
    elif alpha in (1.5, 2) and (threshold := _by_sorting(scores, alpha)) is not None:
        gaps = (scores - threshold).relu_()
        return gaps if alpha == 2 else _normalised(gaps.square_())
    else:
        least = most = alpha
    if least < NEAR_SOFTMAX and scores.dtype != torch.float64 and not scores.is_mps:
        return solve(scores.double(), alpha.double() if isinstance(alpha, Tensor) else alpha).to(scores.dtype)
    if least <= 2 < most:
        assert isinstance(alpha, Tensor)
        return solve(scores, alpha.clamp(max=2)).where(alpha <= 2, solve(scores, alpha.where(alpha > 2, 3)))
    solver = _by_threshold if most <= 2 else _by_least_share
    if isinstance(alpha, Tensor) or not scores.is_cpu or scores.numel() <= CACHED:
        return solver(scores, alpha - 1)
    size, p = scores.shape[-1], scores.new_empty(scores.shape)
    rows = max(CACHED * torch.get_num_threads() // size, 1)
    for block, result in zip(scores.reshape(-1, size).split(rows), p.view(-1, size).split(rows), strict=True):
        result.copy_(solver(block, alpha - 1))
    return p


def _by_sorting(scores: Tensor, alpha: float) -> Tensor | None:
    """τ / a, unless Newton's method is quicker."""
    if not scores.is_cpu or (scores.shape[-1] <= 3 * TOP and scores.numel() <= FEW):
        return _sorted_threshold(scores.sort(-1, descending=True).values, alpha)
    if scores.shape[-1] <= 3 * TOP or scores.numel() > 8 * FEW:
        return None
    threshold = _sorted_threshold(top := scores.topk(TOP).values, alpha)
    return None if (top[..., -1:] > threshold).any() else threshold


def _sorted_threshold(ordered: Tensor, alpha: float) -> Tensor:
    """τ / a for an α of 2 or 1.5, where it has a formula for each size of the support."""
    sizes = torch.arange(1, ordered.shape[-1] + 1, dtype=ordered.dtype, device=ordered.device)
    if alpha == 2:
        return ordered.cumsum(-1).sub_(1).div_(sizes).amax(-1, keepdim=True).clamp_(min=-1)
    sums = ordered.clamp_(min=-2).cumsum(-1)
    means = sums / sizes
    roots = ordered.square().cumsum(-1).neg_().addcmul_(sums, means).add_(4).div_(sizes).relu_().sqrt_()
    # Too small a support gives too low a τ, and too large a one ends in a score below τ.
    return means.sub_(roots).clamp_(max=ordered).amax(-1, keepdim=True)


def _by_threshold(scores: Tensor, a: float | Tensor) -> Tensor:
    """For α ≤ 2, ‖relu(z - τ)‖ in the norm 1/a is convex in τ, so Newton's method rises to where it is 1."""
    finished, rounding, size = Finish(), -2 * torch.finfo(scores.dtype).eps, scores.shape[-1]
    threshold, gaps = scores.new_full((*scores.shape[:-1], 1), -1), torch.empty_like(scores)
    z, is_plain = scores * a, not isinstance(a, Tensor) and a in (0.5, 1)
    if is_plain and size >= 16 * TOP:
        # Any of a row's scores give a τ that is too low, if only just. The margin is for their rounding.
        maxima = scores[..., : size - size % TOP].unflatten(-1, (-1, TOP)).amax(-2)
        threshold = _sorted_threshold(maxima.sort(descending=True).values, float(a) + 1)
        threshold.mul_(1.001 * a).clamp_(min=-1)
    for _ in range(ITERATIONS):
        torch.sub(z, threshold, out=gaps).relu_()
        if not is_plain:
            slopes = power(gaps, 1 / a - 1)
            mass, slope = gaps.mul_(slopes).sum(-1, keepdim=True), slopes.sum(-1, keepdim=True)
        elif a == 1:
            mass, slope = gaps.sum(-1, keepdim=True), gaps.sign().sum(-1, keepdim=True)
        else:
            slope, mass = gaps.sum(-1, keepdim=True), gaps.square_().sum(-1, keepdim=True)
        step = (mass - mass.pow(1 - a)).div_(slope)
        if finished(active := step > rounding * threshold):
            break
        threshold += step.where(active, 0)
    return gaps.div_(mass.clamp_(min=torch.finfo(z.dtype).tiny))


def _by_least_share(scores: Tensor, a: float | Tensor) -> Tensor:
    """For α > 2, p is so steep at τ that no float is near enough.

    So bisect for the support, and solve for its least p, in which the sum is convex.
    """
    z, finished, rounding = (scores * a).clamp_(min=-1), Finish(), 2 * torch.finfo(scores.dtype).eps
    ordered = z.sort(-1, descending=True).values
    ordered = ordered[..., : max(int((z != -1).sum(-1).max()), 1)] if z.is_cpu else ordered
    inside = torch.zeros_like(z[..., :1], dtype=torch.long)
    outside = inside + ordered.shape[-1]
    for _ in range((ordered.shape[-1] - 1).bit_length()):
        middle = (inside + outside) // 2
        fits = power((ordered - ordered.gather(-1, middle)).relu_(), 1 / a).sum(-1, keepdim=True) < 1
        inside, outside = middle.where(fits, inside), outside.where(fits, middle)
    last = ordered.gather(-1, inside)
    ordered = ordered[..., : int(inside.max()) + 1] if z.is_cpu else ordered

    def shares(z: Tensor, least: Tensor) -> Tensor:
        p = ((z - last).relu_() + least.pow(a)).pow_(1 / a)
        return least.where(z == last, p) * ((z >= last) & (z > -1))

    least = 1 / (inside + 1).to(z.dtype)
    for _ in range(ITERATIONS):
        p = shares(ordered, least)
        slope = (least / p).pow_(a - 1).where(p > 0, 0).sum(-1, keepdim=True)
        excess = p.sum(-1, keepdim=True) - 1
        lower = (least - excess / slope).clamp_(min=torch.finfo(z.dtype).tiny)
        if finished(active := (excess > rounding) & (lower < least)):
            break
        least = lower.where(active, least)
    return _normalised(shares(z, least))


def power(p: Tensor, exponent: float | Tensor) -> Tensor:
    """p^exponent, but 0 with a gradient of 0 where p is."""
    if not (torch.is_grad_enabled() or isinstance(exponent, Tensor)) and exponent in (0, 0.5, 1):
        return p.pow(exponent) if exponent else p.sign()
    zero = p == 0
    return p.masked_fill(zero, 1).pow(exponent).masked_fill(zero, 0)


def _normalised(p: Tensor) -> Tensor:
    return p.div_(p.sum(-1, keepdim=True).clamp_(min=torch.finfo(p.dtype).tiny))
