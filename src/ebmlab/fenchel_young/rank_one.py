"""The exact argmax of <u, p> - ½ <a, p>² - Ω(p), at a cost linear in k.

With t = <a, p>, the maximiser is Ω's own argmax at the scores u - t a. So only t is unknown.
"""

import numpy as np
import torch
from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.fenchel_young.calculus import Input, dot
from ebmlab.fenchel_young.couplings import Coupling, Pairwise
from ebmlab.fenchel_young.domains import Box, Domain, Reals, Simplex
from ebmlab.fenchel_young.omegas import ClosedFormOmega, NoOmega, Omega
from ebmlab.fenchel_young.rank_one_box import solve_compiled
from ebmlab.fenchel_young.solution import Solution, Solver, residual_of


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

    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor) -> Solution:
        if not self.applies(phi, omega, v):
            raise InputError("RankOneRoot needs Pairwise of rank one, and a built-in omega and domain")
        u, a = v[0].expand_as(start), v[1][..., 0].expand_as(start)
        if solution := solve_compiled(omega, u, a, self.threshold(u), self.iterations):
            return solution
        u, a = u.reshape(-1, start.shape[-1]), a.reshape(-1, start.shape[-1])
        if isinstance(omega, ClosedFormOmega):
            p, unfinished, used = self._newton(omega, u, a)
        else:
            p, unfinished, used = self._cutting_planes(omega.domain, u, a)
        residual = residual_of(omega, p, torch.addcmul(u, a, dot(a, p)[:, None], value=-1))
        # A row that stopped at the limit of rounding is exact, whatever a large ‖a‖ makes of its residual.
        converged = residual < torch.inf
        if len(unfinished):
            converged[unfinished] = residual[unfinished] <= self.threshold(u)
        batch = start.shape[:-1]
        return Solution(p.view(start.shape), residual.view(batch), converged.view(batch), used)

    @np.errstate(all="ignore")
    def _newton(self, omega: ClosedFormOmega, u: Tensor, a: Tensor) -> tuple[Tensor, Tensor, int]:
        """Newton's method on t - <a, p(t)>, which bisects unless its steps shrink fast.

        The few numbers kept for each row are in NumPy, whose calls cost a fraction of PyTorch's.
        """
        rounding = 2 * torch.finfo(u.dtype).eps
        enough = self.threshold(u) * omega.scale / a.abs().amax(-1).numpy(force=True)
        rows, t = np.arange(len(u)), np.zeros_like(enough)
        result = p = omega.from_scores(u)
        gap = -dot(a, p).numpy(force=True)
        # The function's slope is at least one, so the root is within |gap| of t.
        low, high, moved = -2 * abs(gap), 2 * abs(gap), 4 * abs(gap)
        for used in range(self.iterations + 1):
            active = abs(gap) > enough
            if not active.any():
                break
            step = gap / (1 + omega.sensitivity(p, a).numpy(force=True))
            active &= np.minimum(abs(step), high - low) > rounding * abs(t)
            if used == self.iterations or not active.any():
                break
            # Dropping finished rows costs a copy, which pays once most are finished.
            if 2 * active.sum() < len(rows):
                result = _put(result, rows, p)
                kept = torch.as_tensor(active.nonzero()[0], device=u.device)
                u, a = u.index_select(0, kept), a.index_select(0, kept)
                rows, enough, t, gap, step, low, high, moved, active = (
                    array[active] for array in (rows, enough, t, gap, step, low, high, moved, active)
                )
            low, high = np.where(gap > 0, low, t), np.where(gap > 0, t, high)
            newton = t - step
            trusted = (newton > low) & (newton < high) & (abs(step) < moved / 2)
            target = np.where(active, np.where(trusted, newton, (low + high) / 2), t)
            moved, t = np.maximum(0.7 * moved, abs(target - t)), target
            p = omega.from_scores(torch.addcmul(u, a, torch.as_tensor(-t[:, None], device=u.device)))
            gap = t - dot(a, p).numpy(force=True)
        return _put(result, rows, p), torch.as_tensor(rows[active], device=u.device), used

    def _cutting_planes(self, domain: Domain, u: Tensor, a: Tensor) -> tuple[Tensor, Tensor, int]:
        """Without Ω, p(t) jumps between vertices. The maximum is on the segment across one jump."""
        rows = torch.arange(len(u), device=u.device)
        result = torch.empty_like(u)
        left, right = domain.vertex(a), domain.vertex(-a)
        precision = torch.finfo(u.dtype)
        used = 0
        while len(rows) and used < self.iterations:
            used += 1
            edge = left - right
            span = dot(a, edge)
            share = (dot(u, edge) - dot(a, right) * span) / span.square().clamp(min=precision.tiny)
            p = torch.addcmul(right, share.clamp(0, 1)[:, None], edge)
            result.index_copy_(0, rows, p)
            t = dot(a, p)
            scores = torch.addcmul(u, a, t[:, None], value=-1)
            vertex = domain.vertex(scores)
            gain = torch.minimum(dot(scores, vertex - left), dot(scores, vertex - right))
            goes_left = (dot(a, vertex) > t).to(u.dtype)[:, None]
            left, right = left.lerp(vertex, goes_left), vertex.lerp(right, goes_left)
            kept = (gain > 4 * precision.eps * u.abs().amax(-1)).nonzero()[:, 0]
            rows, u, a, left, right = (tensor.index_select(0, kept) for tensor in (rows, u, a, left, right))
        return result, rows, used


def _put(whole: Tensor, rows: np.ndarray, part: Tensor) -> Tensor:
    if len(part) == len(whole):
        return part
    return whole.index_copy_(0, torch.as_tensor(rows, device=whole.device), part)
