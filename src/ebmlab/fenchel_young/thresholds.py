"""Solve the forward pass of α-entmax exactly.

With a = α - 1 and z = a · scores, α-entmax is p = relu(z - τ)^(1/a), where the threshold τ makes p sum to
one. The classes with p > 0 are called the support.

Every solver here takes rows whose largest score is 0, so that τ lies in [-1, 0). A row may also be all -inf,
and then gets zeros. None of them is differentiable: mappings.py supplies the backward pass.
"""

import torch
from torch import Tensor

from ebmlab.fenchel_young.waiting import Finish

# Up to this many entries in all, sorting is faster than the many calls that Newton's method makes.
MAX_SORTED_ENTRIES = 4096
# This many entries stay in one core's cache throughout the passes of Newton's method.
CACHED_ENTRIES = 2**18
# This many of the largest scores of a long row usually include its whole support.
TOP_SCORES = 128
# Newton's method usually takes about 8 iterations, so this limit is only a safeguard.
MAX_ITERATIONS = 100
# Below this α, the power 1/a magnifies rounding errors too much, so we work with logarithms.
NEAR_SOFTMAX = 1.05


def solve_entmax(scores: Tensor, alpha: float | Tensor) -> Tensor:
    """Compute α-entmax along the last axis of `(..., k)` scores. A tensor α has the shape `(..., 1)`."""
    if isinstance(alpha, Tensor):
        min_alpha, max_alpha = map(float, alpha.aminmax())
    else:
        if alpha == 1:
            return _normalise_(scores.exp())
        if alpha in (1.5, 2):
            p = _solve_by_sorting(scores, alpha)
            if p is not None:
                return p
        min_alpha = max_alpha = alpha

    if min_alpha <= 2 < max_alpha:
        # The rows need different solvers. Run both, with a stand-in α for the rows that a solver cannot take.
        assert isinstance(alpha, Tensor)
        up_to_two = solve_entmax(scores, alpha.clamp(max=2))
        above_two = solve_entmax(scores, alpha.where(alpha > 2, 3))
        return torch.where(alpha <= 2, up_to_two, above_two)

    if min_alpha < NEAR_SOFTMAX:
        solver = _solve_near_softmax
    elif max_alpha <= 2:
        solver = _solve_for_threshold
    else:
        solver = _solve_for_smallest_p
    if isinstance(alpha, Tensor) or not scores.is_cpu or scores.numel() <= CACHED_ENTRIES:
        return solver(scores, alpha - 1)

    # Solve a large batch in blocks of rows that fit in the CPU's caches.
    classes = scores.shape[-1]
    block_rows = max(CACHED_ENTRIES * torch.get_num_threads() // classes, 1)
    p = scores.new_empty(scores.shape)
    blocks = scores.reshape(-1, classes).split(block_rows)
    for block, result in zip(blocks, p.view(-1, classes).split(block_rows), strict=True):
        result.copy_(solver(block, alpha - 1))
    return p


def _solve_by_sorting(scores: Tensor, alpha: float) -> Tensor | None:
    """Compute p for an α of 1.5 or 2 by sorting, or return None if Newton's method would be faster."""
    rows_are_short = scores.shape[-1] <= 3 * TOP_SCORES
    if not scores.is_cpu or (rows_are_short and scores.numel() <= MAX_SORTED_ENTRIES):
        threshold = _threshold_of_sorted(scores.sort(-1, descending=True).values, alpha)
    elif not rows_are_short and scores.numel() <= 8 * MAX_SORTED_ENTRIES:
        top = scores.topk(TOP_SCORES).values
        threshold = _threshold_of_sorted(top, alpha)
        if (top[..., -1:] > threshold).any():
            return None  # The support may reach beyond the top scores.
    else:
        return None
    gaps = (scores - threshold).relu_()
    return gaps if alpha == 2 else _normalise_(gaps.square_())


def _threshold_of_sorted(ordered: Tensor, alpha: float) -> Tensor:
    """Return τ / a for scores in descending order and an α of 1.5 or 2. It may clamp the scores in place.

    For these α, τ has a formula for each size of the support (Peters et al., 2019), and we try every size.
    """
    sizes = torch.arange(1, ordered.shape[-1] + 1, dtype=ordered.dtype, device=ordered.device)
    if alpha == 2:
        # Each candidate is (sum - 1) / size.
        candidates = ordered.cumsum(-1).sub_(1).div_(sizes)
        return candidates.amax(-1, keepdim=True).clamp_(min=-1)
    # Each candidate is mean - sqrt((4 - sum of squared deviations) / size). No score below -2 gets any mass.
    sums = ordered.clamp_(min=-2).cumsum(-1)
    means = sums / sizes
    minus_squared_deviations = ordered.square().cumsum(-1).neg_().addcmul_(sums, means)
    candidates = means.sub_(minus_squared_deviations.add_(4).div_(sizes).relu_().sqrt_())
    # A support that is too small gives a τ that is too low. One that is too large ends in a score below τ.
    return candidates.clamp_(max=ordered).amax(-1, keepdim=True)


def _solve_for_threshold(scores: Tensor, a: float | Tensor) -> Tensor:
    """Compute p for α ≤ 2, by Newton's method on τ.

    The (1/a)-norm of relu(z - τ) is convex in τ, and is 1 at the solution. From a τ that is too low, Newton's
    method therefore rises to the solution without overshooting.
    """
    z = scores * a
    classes = scores.shape[-1]
    has_simple_power = not isinstance(a, Tensor) and a in (0.5, 1)
    if has_simple_power and classes >= 16 * TOP_SCORES:
        # Any subset of the scores gives a τ that is too low, and the maxima of groups give one that is close.
        # The factor of 1.001 leaves a margin for rounding.
        maxima = scores[..., : classes - classes % TOP_SCORES].unflatten(-1, (-1, TOP_SCORES)).amax(-2)
        threshold = _threshold_of_sorted(maxima.sort(descending=True).values, float(a) + 1)
        threshold.mul_(1.001 * a).clamp_(min=-1)
    else:
        threshold = scores.new_full((*scores.shape[:-1], 1), -1)

    rounding = 2 * torch.finfo(scores.dtype).eps
    finished = Finish()
    p = torch.empty_like(scores)
    for _ in range(MAX_ITERATIONS):
        # Each branch turns the gaps into the unnormalised p, in place, and sums their powers 1/a - 1.
        gaps = torch.sub(z, threshold, out=p).relu_()
        if not has_simple_power:
            slopes = power(gaps, 1 / a - 1)
            slope = slopes.sum(-1, keepdim=True)
            gaps.mul_(slopes)
        elif a == 1:
            slope = gaps.sign().sum(-1, keepdim=True)
        else:
            slope = gaps.sum(-1, keepdim=True)
            gaps.square_()
        mass = p.sum(-1, keepdim=True)
        step = (mass - mass.pow(1 - a)).div_(slope)
        active = step > -rounding * threshold
        if finished(active):
            break
        threshold += step.where(active, 0)
    return p.div_(mass.clamp_(min=torch.finfo(z.dtype).tiny))


def _solve_near_softmax(scores: Tensor, a: float | Tensor) -> Tensor:
    """Compute p for α ≤ 2 as `_solve_for_threshold` does, in a form that stays accurate as α tends to 1.

    With τ = a · shift - 1, we have log p = log1p(a · (scores - shift)) / a. That tends to scores - shift,
    which is the logarithm of softmax.
    """
    precision = torch.finfo(scores.dtype)
    if isinstance(a, Tensor):
        a = a.clamp(min=precision.eps**2)  # This avoids 0/0 at α = 1, and changes p by less than rounding.
    shift = scores.new_zeros((*scores.shape[:-1], 1))
    finished = Finish()
    for _ in range(MAX_ITERATIONS):
        p = (scores - shift).mul_(a).clamp_(min=-1).log1p_().div_(a).exp_()
        mass = p.sum(-1, keepdim=True)
        slope = power(p, 1 - a).sum(-1, keepdim=True)
        # This is (mass - mass^(1 - a)) / (a · slope), without the cancellation.
        step = -mass * (-a * mass.log()).expm1() / (a * slope)
        active = step > 2 * precision.eps * (1 + shift)
        if finished(active):
            break
        shift += step.where(active, 0)
    return _normalise_(p)


def _solve_for_smallest_p(scores: Tensor, a: float | Tensor) -> Tensor:
    """Compute p for α > 2, by Newton's method on the smallest probability of the support.

    Here p is so steep in τ that no float is near enough to the true τ. So we first find the support, and then
    solve for its smallest probability, in which the sum of p is convex.
    """
    z = (scores * a).clamp_(min=-1)
    ordered = z.sort(-1, descending=True).values
    if z.is_cpu:
        # A class at -1 is outside the support, so drop the columns that hold nothing else.
        candidates = int((z != -1).sum(-1).max())
        ordered = ordered[..., : max(candidates, 1)]
    last_index = _last_of_support(ordered, a)
    last_z = ordered.gather(-1, last_index)
    if z.is_cpu:
        ordered = ordered[..., : int(last_index.max()) + 1]

    def probabilities(z: Tensor, smallest_p: Tensor) -> Tensor:
        p = ((z - last_z).relu_() + smallest_p.pow(a)).pow_(1 / a)
        in_support = (z >= last_z) & (z > -1)
        return torch.where(z == last_z, smallest_p, p) * in_support

    rounding = 2 * torch.finfo(scores.dtype).eps
    finished = Finish()
    smallest_p = 1 / (last_index + 1).to(z.dtype)  # This is an upper bound, from which the steps descend.
    for _ in range(MAX_ITERATIONS):
        p = probabilities(ordered, smallest_p)
        slope = (smallest_p / p).pow_(a - 1).where(p > 0, 0).sum(-1, keepdim=True)
        excess = p.sum(-1, keepdim=True) - 1
        proposal = (smallest_p - excess / slope).clamp_(min=torch.finfo(z.dtype).tiny)
        active = (excess > rounding) & (proposal < smallest_p)
        if finished(active):
            break
        smallest_p = proposal.where(active, smallest_p)
    return _normalise_(probabilities(z, smallest_p))


def _last_of_support(ordered: Tensor, a: float | Tensor) -> Tensor:
    """Bisect for the index of the last class of the support, given z in descending order."""
    inside = torch.zeros_like(ordered[..., :1], dtype=torch.long)
    outside = inside + ordered.shape[-1]
    for _ in range((ordered.shape[-1] - 1).bit_length()):
        middle = (inside + outside) // 2
        # A class is in the support if setting τ to its z leaves the classes above it less than the full mass.
        mass = power((ordered - ordered.gather(-1, middle)).relu_(), 1 / a).sum(-1, keepdim=True)
        inside = middle.where(mass < 1, inside)
        outside = outside.where(mass < 1, middle)
    return inside


def power(p: Tensor, exponent: float | Tensor) -> Tensor:
    """Return p ** exponent for p ≥ 0. Where p is 0, the result and its gradient are 0 for any exponent."""
    if not torch.is_grad_enabled() and not isinstance(exponent, Tensor):
        if exponent == 0:
            return p.sign()
        if exponent in (0.5, 1):
            return p.pow(exponent)
    zero = p == 0
    return p.masked_fill(zero, 1).pow(exponent).masked_fill(zero, 0)


def _normalise_(p: Tensor) -> Tensor:
    """Scale each row in place so that it sums to one. A row of zeros stays as it is."""
    return p.div_(p.sum(-1, keepdim=True).clamp_(min=torch.finfo(p.dtype).tiny))
