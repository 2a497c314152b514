"""Solve exactly for the argmax of a pairwise coupling of rank one, Φ(v, p) = <u, p> - ½ <a, p>².

For a number t, let p(t) maximise <u - t a, p> - Ω(p), which has a closed form. The argmax is p(t) at the t
for which t = <a, p(t)>. The gap t - <a, p(t)> increases with t, so each row needs only the root of a monotone
function of one variable.
"""

import ctypes
import math
from ctypes import c_float, c_int32, c_int64, c_void_p
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ebmlab.accel.compiled import load_compiled
from ebmlab.errors import InputError
from ebmlab.fenchel_young.calculus import Input, dot
from ebmlab.fenchel_young.couplings import Coupling, Pairwise
from ebmlab.fenchel_young.domains import Box, Domain, Reals, Simplex
from ebmlab.fenchel_young.omegas import ClosedFormOmega, Gini, NoOmega, Omega, SquaredNorm
from ebmlab.fenchel_young.solver_base import Mask, Solution, Solver, residual_of
from ebmlab.fenchel_young.waiting import Finish, may_have_any

# Scores beyond this size need extra care, because their rounding error exceeds the default tolerance.
MAX_ORDINARY_SCORE = 100


class RankOneRoot(Solver):
    """Solves `Pairwise` of rank one exactly, by finding the root of a function of one variable.

    It takes a few iterations, each of which is linear in k. It needs a built-in Ω on a built-in domain. For
    `Gini` or `SquaredNorm` on the box, in float32 on the CPU, it runs compiled code.

    Args:
        iterations: The largest number of iterations.
        tolerance: The residual at which a row stops. The default is 1e-5 in float32, and 1e-10 in float64.
    """

    @staticmethod
    def applies(phi: Coupling, omega: Omega, v: Input) -> bool:
        """Return whether this solver can solve the problem."""
        if type(phi) is not Pairwise or v[1].shape[-1] != 1:
            return False
        if isinstance(omega, NoOmega):
            return isinstance(omega.domain, Box | Simplex)
        return isinstance(omega, ClosedFormOmega) and isinstance(omega.domain, Box | Simplex | Reals)

    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor, masked: Mask = None) -> Solution:
        if not self.applies(phi, omega, v):
            raise InputError(
                "RankOneRoot needs Pairwise of rank one, and a built-in omega and domain. "
                "Use ProjectedGradient for other problems"
            )
        u = v[0].expand_as(start)
        a = v[1][..., 0].expand_as(start)
        if masked is not None:
            solution = self(phi, omega, _decouple_masked(omega, u, a, masked), start)
            return solution._replace(p=solution.p.masked_fill(masked, 0))
        tolerance = self.tolerance_for(u)
        compiled = solve_compiled(omega, u, a, tolerance, self.iterations)
        if compiled is not None:
            return compiled

        u = u.reshape(-1, start.shape[-1])
        a = a.reshape(-1, start.shape[-1])
        if isinstance(omega, ClosedFormOmega):
            p, unfinished, iterations = _newton(omega, u, a, tolerance, self.iterations)
        else:
            p, unfinished, iterations = _cutting_planes(omega.domain, u, a, self.iterations)
        residual = residual_of(omega, p, torch.addcmul(u, a, dot(a, p)[:, None], value=-1))
        # A row that stopped at the limit of rounding is exact, even if a large ‖a‖ magnifies its residual.
        converged = torch.where(unfinished, residual <= tolerance, residual < torch.inf)
        batch = start.shape[:-1]
        return Solution(p.view(start.shape), residual.view(batch), converged.view(batch), iterations)


class _CompiledSettings(ctypes.Structure):
    """Mirrors the struct `Settings` in rank_one_box.c."""

    _fields_ = (("curvature", c_float), ("slope", c_float), ("tolerance", c_float), ("iterations", c_int32))


def solve_compiled(omega: Omega, u: Tensor, a: Tensor, tolerance: float, iterations: int) -> Solution | None:
    """Solve for u and a of shape `(..., k)` with rank_one_box.c, or return None if that does not apply."""
    library = load_compiled(f"{__package__}._rank_one_box")
    # The types must be exact, because a subclass may have changed the mathematics.
    if library is None or type(omega) not in (Gini, SquaredNorm) or type(omega.domain) is not Box:
        return None
    if not all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in (u, a)):
        return None
    assert isinstance(omega, Gini | SquaredNorm)
    u = u.contiguous()
    a = a.contiguous()
    batch = u.shape[:-1]
    p = u.new_empty(u.shape)
    residual = u.new_empty(batch)
    converged = u.new_empty(batch, dtype=torch.bool)
    settings = _CompiledSettings(omega.curvature, omega.slope, tolerance, min(iterations, 2**31 - 1))
    iterations_used = library.ebmlab_rank_one_box(
        ctypes.byref(settings),
        c_int64(batch.numel()),
        c_int64(u.shape[-1]),
        *(c_void_p(tensor.data_ptr()) for tensor in (u, a, p, residual, converged)),
    )
    return Solution(p, residual, converged, iterations_used)


def _decouple_masked(omega: Omega, u: Tensor, a: Tensor, masked: Tensor) -> tuple[Tensor, Tensor]:
    """Return an input v in which the masked classes interact with no other, and get no mass on a simplex."""
    a = a.masked_fill(masked, 0)
    if isinstance(omega.domain, Simplex):
        # A row with every class masked keeps its scores, and the caller zeroes its result.
        kept = ~masked | masked.all(-1, keepdim=True)
        if isinstance(omega, NoOmega):
            # Cutting planes need a finite score. This one is below every other score, at any t.
            losing_score = -1 - 2 * (u.abs() + a.square().amax(-1, keepdim=True)).amax(-1, keepdim=True)
            u = u.where(kept, losing_score)
        else:
            u = u.where(kept, -math.inf)
    return u, a[..., None]


@np.errstate(all="ignore")
def _newton(
    omega: ClosedFormOmega, u: Tensor, a: Tensor, tolerance: float, max_iterations: int
) -> tuple[Tensor, Tensor, int]:
    """Find the root of the gap by Newton's method, and fall back on bisection unless the steps shrink fast.

    Both u and a have shape `(rows, k)`. The results are p, a flag for each row that ran out of iterations,
    and the number of iterations.
    """
    # On the CPU, the few numbers kept for each row are in NumPy, whose calls cost a fraction of PyTorch's.
    on_cpu = u.is_cpu
    backend: Any = np if on_cpu else torch

    def to_backend(values: Tensor) -> Any:
        return values.numpy(force=True) if on_cpu else values

    finished = Finish()
    rounding = 2 * torch.finfo(u.dtype).eps
    gap_tolerance = tolerance * omega.scale / to_backend(a.abs().amax(-1))
    rows = np.arange(len(u))  # These are the original numbers of the rows that we still work on.
    t = backend.zeros_like(gap_tolerance)
    p = omega.from_scores(u)
    result = p
    gap = -to_backend(dot(a, p))
    # The gap's derivative is at least one, so the root is within |gap| of t. [low, high] brackets it.
    low = -2 * abs(gap)
    high = 2 * abs(gap)
    recent_move = 4 * abs(gap)

    for iteration in range(max_iterations + 1):
        active = abs(gap) > gap_tolerance
        if on_cpu and not active.any():
            break
        step = gap / (1 + to_backend(omega.sensitivity(p, a)))
        active &= backend.minimum(abs(step), high - low) > rounding * abs(t)
        if iteration == max_iterations:
            break
        all_stopped = not active.any() if on_cpu else finished(active)
        if all_stopped:
            break

        # Dropping the finished rows costs a copy, which pays off once most rows are finished.
        if on_cpu and 2 * active.sum() < len(rows):
            result = _write_rows(result, rows, p)
            kept = torch.as_tensor(active.nonzero()[0])
            u = u.index_select(0, kept)
            a = a.index_select(0, kept)
            rows, gap_tolerance, t, gap, step, low, high, recent_move, active = (
                array[active] for array in (rows, gap_tolerance, t, gap, step, low, high, recent_move, active)
            )

        low = backend.where(gap > 0, low, t)
        high = backend.where(gap > 0, t, high)
        newton_t = t - step
        trust_newton = (newton_t > low) & (newton_t < high) & (abs(step) < recent_move / 2)
        next_t = backend.where(active, backend.where(trust_newton, newton_t, (low + high) / 2), t)
        recent_move = backend.maximum(0.7 * recent_move, abs(next_t - t))
        t = next_t
        next_p = omega.from_scores(torch.addcmul(u, a, torch.as_tensor(-t[:, None])))
        p = next_p if on_cpu else next_p.where(active[:, None], p)
        gap = t - to_backend(dot(a, p))

    unfinished = _write_rows(u.new_zeros(len(result), dtype=torch.bool), rows, torch.as_tensor(active))
    return _write_rows(result, rows, p), unfinished, iteration


def _write_rows(whole: Tensor, rows: np.ndarray, part: Tensor) -> Tensor:
    """Return `whole` with the given rows replaced by `part`. It may be changed in place."""
    if len(part) == len(whole):
        return part
    return whole.index_copy_(0, torch.as_tensor(rows), part)


def _cutting_planes(domain: Domain, u: Tensor, a: Tensor, max_iterations: int) -> tuple[Tensor, Tensor, int]:
    """Solve the problem without Ω, where p(t) jumps between vertices and the maximum lies across one jump.

    We keep a vertex on each side of the root. An iteration finds the best point of the segment between them,
    and then replaces one end by the best vertex at that point's t. A row stops when that vertex beats neither
    end. The arguments and results are as in `_newton`.
    """
    precision = torch.finfo(u.dtype)
    finished = Finish()
    rows = torch.arange(len(u), device=u.device)
    result = torch.empty_like(u)
    active = torch.ones_like(rows, dtype=torch.bool)
    left = domain.vertex(a)
    right = domain.vertex(-a)
    largest_score = u.abs().amax(-1)
    has_huge_scores = may_have_any(largest_score > MAX_ORDINARY_SCORE)
    if has_huge_scores:
        # Leave enough room for sums of the scores to stay finite.
        u = u.clamp(precision.min * precision.eps, precision.max * precision.eps)

    iteration = 0
    while len(rows) and iteration < max_iterations:
        iteration += 1
        edge = left - right
        span = dot(a, edge)
        fraction = (dot(u, edge) - dot(a, right) * span) / span.square().clamp(min=precision.tiny)
        p = torch.addcmul(right, fraction.clamp(0, 1)[:, None], edge)
        result = result.index_copy_(0, rows, p) if u.is_cpu else p.where(active[:, None], result)

        t = dot(a, p)
        scores = torch.addcmul(u, a, t[:, None], value=-1)
        vertex = domain.vertex(scores)
        left_move = vertex - left
        right_move = vertex - right
        left_gain = dot(scores, left_move)
        right_gain = dot(scores, right_move)
        improves = torch.minimum(left_gain, right_gain) > 4 * precision.eps * largest_score
        if has_huge_scores:
            # A huge score, such as a mask of -1e9, adds rounding error only to the gains that involve it.
            rounding = 16 * precision.eps * (u.abs() + a.square())
            beats_left = left_gain > (rounding * left_move.abs()).amax(-1)
            beats_right = right_gain > (rounding * right_move.abs()).amax(-1)
            improves = torch.where(largest_score > MAX_ORDINARY_SCORE, beats_left & beats_right, improves)

        # With a weight of 0 or 1, `lerp` selects one of its two arguments.
        replaces_left = (dot(a, vertex) > t).to(u.dtype)[:, None]
        left = left.lerp(vertex, replaces_left)
        right = vertex.lerp(right, replaces_left)
        if u.is_cpu:
            kept = improves.nonzero()[:, 0]
            rows, u, a, left, right, largest_score = (
                tensor.index_select(0, kept) for tensor in (rows, u, a, left, right, largest_score)
            )
        else:
            active = active & improves
            if finished(active):
                break

    # On the CPU the finished rows have been dropped, so the unfinished ones are those that remain.
    unfinished = torch.zeros_like(active).index_fill_(0, rows, True) if u.is_cpu else active
    return result, unfinished, iteration
