"""Solvers for the argmax of Φ(v, p) - Ω(p)."""

import ctypes
import math
from abc import ABC, abstractmethod
from ctypes import c_float, c_int32, c_int64, c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ebmlab.accel.compiled import load_compiled
from ebmlab.errors import InputError
from ebmlab.fenchel_young.calculus import Input, dot
from ebmlab.fenchel_young.couplings import Coupling, LinearCoupling, Pairwise, Quadratic
from ebmlab.fenchel_young.omegas import (
    Box,
    ClosedFormOmega,
    Domain,
    Gini,
    NoOmega,
    Omega,
    QuadraticOmega,
    Reals,
    Simplex,
    SquaredNorm,
)
from ebmlab.fenchel_young.waiting import Finish, possibly

Mask = Tensor | None
SUFFICIENT_INCREASE = 0.1
LARGEST_STEP = 1e4
MEMORY = 0.85
ORDINARY_SCORE = 100  # rounding at this size is about the default tolerance


class Solution(NamedTuple):
    """An argmax `(..., k)`, each row's residual and convergence `(...)`, and the iterations used.

    The residual is the largest move of a coordinate under one full ascent step: zero exactly at
    stationary points. On an accelerator, the iterations include those after the last row had stopped.
    """

    p: Tensor
    residual: Tensor
    converged: Tensor
    iterations: int


@dataclass(frozen=True)
class Solver(ABC):
    """Stops each row on its own, so that its result does not depend on the rest of the batch.

    The default tolerance on the residual is 1e-10 in float64, and 1e-5 in float32.
    """

    iterations: int = 500
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.iterations, int) or self.iterations < 1:
            raise InputError(f"iterations must be a positive integer, not {self.iterations!r}")
        if self.tolerance is not None and not 0 <= self.tolerance < math.inf:
            raise InputError(f"tolerance must be finite and at least 0, not {self.tolerance}")

    @abstractmethod
    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor, masked: Mask = None) -> Solution:
        """Maximise Φ(v, p) - Ω(p) with p zero on `masked`. `start` is such a point, of the result's shape."""

    def threshold(self, like: Tensor) -> float:
        if self.tolerance is not None:
            return self.tolerance
        return 1e-10 if like.dtype == torch.float64 else 1e-5


def residual_of(omega: Omega, p: Tensor, phi_gradient: Tensor, masked: Mask = None) -> Tensor:
    return (omega.to_point(omega.full_step(p, phi_gradient), masked) - p).abs_().amax(-1)


class _Settings(ctypes.Structure):
    _fields_ = (("curvature", c_float), ("slope", c_float), ("tolerance", c_float), ("iterations", c_int32))


def solve_compiled(omega: Omega, u: Tensor, a: Tensor, tolerance: float, iterations: int) -> Solution | None:
    """The argmax for u and a of one shape, or None where the C code does not apply."""
    library = load_compiled(f"{__package__}._rank_one_box")
    # Exact types, as a subclass may change the mathematics.
    if not (library and type(omega) in (Gini, SquaredNorm) and type(omega.domain) is Box):
        return None
    if not all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in (u, a)):
        return None
    assert isinstance(omega, Gini | SquaredNorm)
    u, a, batch = u.contiguous(), a.contiguous(), u.shape[:-1]
    p, residual, converged = u.new_empty(u.shape), u.new_empty(batch), u.new_empty(batch, dtype=torch.bool)
    used = library.ebmlab_rank_one_box(
        ctypes.byref(_Settings(omega.curvature, omega.slope, tolerance, min(iterations, 2**31 - 1))),
        c_int64(batch.numel()),
        c_int64(u.shape[-1]),
        *(c_void_p(tensor.data_ptr()) for tensor in (u, a, p, residual, converged)),
    )
    return Solution(p, residual, converged, used)


class RankOneRoot(Solver):
    """For `Pairwise` of rank one: a root in one variable, exact after a few iterations."""

    @staticmethod
    def applies(phi: Coupling, omega: Omega, v: Input) -> bool:
        domains = Box | Simplex if isinstance(omega, NoOmega) else Box | Simplex | Reals
        return (
            type(phi) is Pairwise
            and v[1].shape[-1] == 1
            and isinstance(omega, ClosedFormOmega | NoOmega)
            and isinstance(omega.domain, domains)
        )

    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor, masked: Mask = None) -> Solution:
        if not self.applies(phi, omega, v):
            raise InputError("RankOneRoot needs Pairwise of rank one, and a built-in omega and domain")
        u, a = v[0].expand_as(start), v[1][..., 0].expand_as(start)
        if masked is not None:
            solution = self(phi, omega, self._set_apart(omega, u, a, masked), start)
            return solution._replace(p=solution.p.masked_fill(masked, 0))
        if compiled := solve_compiled(omega, u, a, self.threshold(u), self.iterations):
            return compiled
        u, a = u.reshape(-1, start.shape[-1]), a.reshape(-1, start.shape[-1])
        if isinstance(omega, ClosedFormOmega):
            p, unfinished, used = self._newton(omega, u, a)
        else:
            p, unfinished, used = self._cutting_planes(omega.domain, u, a)
        residual = residual_of(omega, p, torch.addcmul(u, a, dot(a, p)[:, None], value=-1))
        # A row that stopped at the limit of rounding is exact, whatever a large ‖a‖ makes of its residual.
        converged = (residual <= self.threshold(u)).where(unfinished, residual < torch.inf)
        batch = start.shape[:-1]
        return Solution(p.view(start.shape), residual.view(batch), converged.view(batch), used)

    @staticmethod
    def _set_apart(omega: Omega, u: Tensor, a: Tensor, masked: Tensor) -> tuple[Tensor, Tensor]:
        """A v in which the masked classes touch no other, and take no share of a simplex."""
        a = a.masked_fill(masked, 0)
        if isinstance(omega.domain, Simplex):
            # Cutting planes need a finite score. This one is below every other, at any t.
            beaten = -1 - 2 * (u.abs() + a.square().amax(-1, keepdim=True)).amax(-1, keepdim=True)
            kept = ~masked | masked.all(-1, keepdim=True)
            u = u.where(kept, beaten) if isinstance(omega, NoOmega) else u.where(kept, -math.inf)
        return u, a[..., None]

    @np.errstate(all="ignore")
    def _newton(self, omega: ClosedFormOmega, u: Tensor, a: Tensor) -> tuple[Tensor, Tensor, int]:
        """Newton's method on t - <a, p(t)>, which bisects unless its steps shrink fast.

        On the CPU, the few numbers kept for each row are in NumPy, whose calls cost a fraction of PyTorch's.
        """
        on_cpu, finished, rounding = u.is_cpu, Finish(), 2 * torch.finfo(u.dtype).eps
        arrays: Any = np if on_cpu else torch

        def held(values: Tensor) -> Any:
            return values.numpy(force=True) if on_cpu else values

        enough = self.threshold(u) * omega.scale / held(a.abs().amax(-1))
        rows, t = np.arange(len(u)), arrays.zeros_like(enough)
        result = p = omega.from_scores(u)
        gap = -held(dot(a, p))
        # The function's slope is at least one, so the root is within |gap| of t.
        low, high, moved = -2 * abs(gap), 2 * abs(gap), 4 * abs(gap)
        for used in range(self.iterations + 1):
            active = abs(gap) > enough
            if on_cpu and not active.any():
                break
            step = gap / (1 + held(omega.sensitivity(p, a)))
            active &= arrays.minimum(abs(step), high - low) > rounding * abs(t)
            if used == self.iterations or (not active.any() if on_cpu else finished(active)):
                break
            # Dropping finished rows costs a copy, which pays once most are finished.
            if on_cpu and 2 * active.sum() < len(rows):
                result = _put(result, rows, p)
                kept = torch.as_tensor(active.nonzero()[0])
                u, a = u.index_select(0, kept), a.index_select(0, kept)
                rows, enough, t, gap, step, low, high, moved, active = (
                    array[active] for array in (rows, enough, t, gap, step, low, high, moved, active)
                )
            low, high = arrays.where(gap > 0, low, t), arrays.where(gap > 0, t, high)
            newton = t - step
            trusted = (newton > low) & (newton < high) & (abs(step) < moved / 2)
            target = arrays.where(active, arrays.where(trusted, newton, (low + high) / 2), t)
            moved, t = arrays.maximum(0.7 * moved, abs(target - t)), target
            point = omega.from_scores(torch.addcmul(u, a, torch.as_tensor(-t[:, None])))
            p = point if on_cpu else point.where(active[:, None], p)
            gap = t - held(dot(a, p))
        unfinished = _put(u.new_zeros(len(result), dtype=torch.bool), rows, torch.as_tensor(active))
        return _put(result, rows, p), unfinished, used

    def _cutting_planes(self, domain: Domain, u: Tensor, a: Tensor) -> tuple[Tensor, Tensor, int]:
        """Without Ω, p(t) jumps between vertices. The maximum is on the segment across one jump."""
        precision, finished = torch.finfo(u.dtype), Finish()
        rows, result = torch.arange(len(u), device=u.device), torch.empty_like(u)
        active = torch.ones_like(rows, dtype=torch.bool)
        left, right = domain.vertex(a), domain.vertex(-a)
        largest = u.abs().amax(-1)
        if outliers := possibly(largest > ORDINARY_SCORE):
            u = u.clamp(
                precision.min * precision.eps, precision.max * precision.eps
            )  # so that sums are finite
        used = 0
        while len(rows) and used < self.iterations:
            used += 1
            edge = left - right
            span = dot(a, edge)
            share = (dot(u, edge) - dot(a, right) * span) / span.square().clamp(min=precision.tiny)
            p = torch.addcmul(right, share.clamp(0, 1)[:, None], edge)
            result = result.index_copy_(0, rows, p) if u.is_cpu else p.where(active[:, None], result)
            t = dot(a, p)
            scores = torch.addcmul(u, a, t[:, None], value=-1)
            vertex = domain.vertex(scores)
            moves = vertex - left, vertex - right
            gains = [dot(scores, move) for move in moves]
            rises = torch.minimum(*gains) > 4 * precision.eps * largest
            if outliers:
                # A huge score, as of a class masked by -1e9, rounds only the gains in which it takes part.
                sizes = 16 * precision.eps * (u.abs() + a.square())
                real = [gain > (sizes * move.abs()).amax(-1) for gain, move in zip(gains, moves, strict=True)]
                rises = (real[0] & real[1]).where(largest > ORDINARY_SCORE, rises)
            goes_left = (dot(a, vertex) > t).to(u.dtype)[:, None]
            left, right = left.lerp(vertex, goes_left), vertex.lerp(right, goes_left)
            if u.is_cpu:
                kept = rises.nonzero()[:, 0]
                rows, u, a, left, right, largest = (
                    tensor.index_select(0, kept) for tensor in (rows, u, a, left, right, largest)
                )
            elif finished(active := active & rises):
                break
        return result, (~active).index_fill_(0, rows, True) if u.is_cpu else active, used


def _put(whole: Tensor, rows: np.ndarray, part: Tensor) -> Tensor:
    return part if len(part) == len(whole) else whole.index_copy_(0, torch.as_tensor(rows), part)


class AutoSolver(Solver):
    """The closed form if there is one, else the rank-one root, else projected gradient."""

    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor, masked: Mask = None) -> Solution:
        chosen: type[ClosedForm | RankOneRoot | ProjectedGradient] = ProjectedGradient
        if ClosedForm.applies(phi, omega):
            chosen = ClosedForm
        elif RankOneRoot.applies(phi, omega, v):
            chosen = RankOneRoot
        return chosen(self.iterations, self.tolerance)(phi, omega, v, start, masked)


class ClosedForm(Solver):
    """For a coupling that is linear in p, with a built-in Ω."""

    @staticmethod
    def applies(phi: Coupling, omega: Omega) -> bool:
        return isinstance(phi, LinearCoupling) and isinstance(omega, ClosedFormOmega | NoOmega)

    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor, masked: Mask = None) -> Solution:
        if not self.applies(phi, omega):
            raise InputError("ClosedForm needs a coupling that is linear in p, and a built-in omega")
        assert isinstance(phi, LinearCoupling)
        scores = phi.scores(v)
        if not isinstance(omega, NoOmega):
            p = omega.to_point(scores, masked)
        elif masked is None:
            p = omega.domain.vertex(scores)
        else:
            p = omega.domain.vertex(scores.masked_fill(masked, -math.inf)).masked_fill(masked, 0)
        # Zero, unless a score is not finite.
        residual = (0 * scores).sum(-1).abs()
        return Solution(p, residual, residual == 0, 0)


class _Ascent(NamedTuple):
    p: Tensor
    scores: Tensor
    full_step: Tensor
    value: Tensor
    residual: Tensor
    excess: Tensor | None  # each coordinate's steepness above the row's least, which the step size covers

    def where(self, rows: Tensor, other: "_Ascent") -> "_Ascent":
        wide = rows[..., None]
        return _Ascent(
            self.p.where(wide, other.p),
            self.scores.where(wide, other.scores),
            self.full_step.where(wide, other.full_step),
            self.value.where(rows, other.value),
            self.residual.where(rows, other.residual),
            None if self.excess is None or other.excess is None else self.excess.where(wide, other.excess),
        )


class ProjectedGradient(Solver):
    """Gradient ascent with backtracking, for any Φ and Ω. It finds a local maximum.

    Each row has its own step size, guessed from the last step's curvature and cut until the
    objective beats a running average of its past values (insisting on the last value takes several
    times the iterations). An iteration is one trial. With `Shannon`, it projects in KL divergence.
    A user's Ω adds its own curvature to each coordinate's, which makes the steps nearly Newton's.
    """

    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor, masked: Mask = None) -> Solution:
        threshold, rounding = self.threshold(start), 50 * torch.finfo(start.dtype).eps
        state = self._state(phi, omega, v, start, masked)
        size, credit = torch.ones_like(state.value), torch.zeros_like(state.value)
        finished = Finish()
        for used in range(self.iterations + 1):
            p, scores, full_step, value, residual, excess = state
            active = residual > threshold
            if used == self.iterations or finished(active):
                break
            if excess is None:
                point = omega.to_point(scores.lerp(full_step, size[..., None]), masked)
            else:
                weights = excess + 1 / size[..., None]
                point = omega.to_point(weights * p + (full_step - p), masked, weights)
                # Newton's steps would swing ever wider across a steep zero, as that of |p|^1.5.
                point = point.masked_fill((point * p.sign() < 0) & (weights > 2 / size[..., None]), 0)
            trial = self._state(phi, omega, v, point, masked)
            move = trial.p - p
            length = dot(move, trial.scores - scores)
            curvature = length - dot(move, trial.full_step - full_step)
            promised, least = length / size, SUFFICIENT_INCREASE * length / size
            if excess is not None:
                known = dot(move, excess * move)
                promised, curvature = promised + known / 2, curvature - known
            rise = trial.value - value
            # Near the maximum the rise is lost in rounding; its estimate from gradients is not.
            rise = rise.where(rise.abs() > rounding * (1 + value.abs()), promised - curvature / 2)
            accepted = active & (rise + credit >= least)
            credit = (MEMORY * (credit + rise)).where(accepted, credit)
            guess = (length / curvature).where((curvature > 0) & (length > 0), 2 * size)
            if excess is not None:  # one trial on the boundary can show a curvature of 1e30
                guess = guess.maximum(size / 10)
            size = guess.clamp(max=LARGEST_STEP).where(accepted, guess.minimum(size / 2))
            state = trial if accepted.is_cpu and accepted.all() else trial.where(accepted, state)
        return Solution(p, residual, residual <= threshold, used)

    @staticmethod
    def _state(phi: Coupling, omega: Omega, v: Input, p: Tensor, masked: Mask) -> _Ascent:
        value, gradient = phi.value_and_gradient(v, p)
        full_step, excess = omega.full_step(p, gradient), None
        if (steepness := omega.steepness(p)) is not None:
            # A slope that the next float would reverse is as near to zero as it can get.
            rounding = steepness * p.abs() * torch.finfo(p.dtype).eps / 2
            full_step = p.where((full_step - p).abs() <= rounding, full_step)
            excess = steepness - steepness.amin(-1, keepdim=True)
        residual = (omega.to_point(full_step, masked) - p).abs().amax(-1)
        return _Ascent(p, omega.to_scores(p), full_step, value - omega(p), residual, excess)


class CoordinateAscent(Solver):
    """Exact steps on one coordinate at a time, for `Quadratic` and `Pairwise`. An iteration is a sweep."""

    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor, masked: Mask = None) -> Solution:
        separable = isinstance(omega, QuadraticOmega | NoOmega) and isinstance(omega.domain, Box | Reals)
        if type(phi) not in (Quadratic, Pairwise) or not separable:
            raise InputError(
                "CoordinateAscent needs Quadratic or Pairwise, with Gini, SquaredNorm or NoOmega "
                "on Box() or Reals()"
            )
        p, finished = start, Finish()
        for used in range(self.iterations + 1):
            residual = residual_of(omega, p, phi.value_and_gradient(v, p)[1], masked)
            active = residual > self.threshold(p)
            if used == self.iterations or finished(active):
                break
            p = self._sweep(isinstance(phi, Pairwise), omega, v, p, masked).where(active[..., None], p)
        return Solution(p, residual, residual <= self.threshold(p), used)

    @staticmethod
    def _sweep(factored: bool, omega: Omega, v: Input, p: Tensor, masked: Mask) -> Tensor:
        u, matrix = v
        # Row j of U p is <reads[j], running>, and a change of p[j] adds writes[j] to `running`.
        if factored:
            reads, writes = -matrix, matrix
        else:
            reads, writes = (matrix + matrix.mT) / 2, torch.eye(p.shape[-1], dtype=p.dtype, device=p.device)
        running = dot(writes.mT, p.unsqueeze(-2))
        curvatures = (omega.curvature if isinstance(omega, QuadraticOmega) else 0) - dot(reads, writes)
        slopes = u - omega.gradient(p)
        p = p.clone()
        for j in range(p.shape[-1]):
            old, curvature = p[..., j], curvatures[..., j]
            slope = slopes[..., j] + dot(reads[..., j, :], running)
            if isinstance(omega.domain, Box):
                # Along a coordinate that is not concave, the better end wins.
                end = (slope + curvature * (old - 0.5) > 0).to(p.dtype)
            else:
                end = torch.full_like(old, math.nan)
            new = omega.domain.project(old + slope / curvature).where(curvature > 0, end)
            new = new if masked is None else new.masked_fill(masked[..., j], 0)
            running = running + writes[..., j, :] * (new - old)[..., None]
            p[..., j] = new
        return p
