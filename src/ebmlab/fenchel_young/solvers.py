"""Solvers for the argmax of Φ(v, p) - Ω(p)."""

import math

import torch
from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.fenchel_young.calculus import Input, dot
from ebmlab.fenchel_young.couplings import Coupling, LinearCoupling, Pairwise, Quadratic
from ebmlab.fenchel_young.domains import Box, Reals
from ebmlab.fenchel_young.omegas import ClosedFormOmega, NoOmega, Omega, QuadraticOmega
from ebmlab.fenchel_young.rank_one import RankOneRoot
from ebmlab.fenchel_young.solution import Solution, Solver, residual_of

SUFFICIENT_INCREASE = 0.1
LARGEST_STEP = 1e4
MEMORY = 0.85


class AutoSolver(Solver):
    """The closed form if there is one, else the rank-one root, else projected gradient."""

    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor) -> Solution:
        chosen: type[ClosedForm | RankOneRoot | ProjectedGradient] = ProjectedGradient
        if ClosedForm.applies(phi, omega):
            chosen = ClosedForm
        elif RankOneRoot.applies(phi, omega, v):
            chosen = RankOneRoot
        return chosen(self.iterations, self.tolerance)(phi, omega, v, start)


class ClosedForm(Solver):
    """For a coupling that is linear in p, with a built-in Ω."""

    @staticmethod
    def applies(phi: Coupling, omega: Omega) -> bool:
        return isinstance(phi, LinearCoupling) and isinstance(omega, ClosedFormOmega | NoOmega)

    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor) -> Solution:
        if not self.applies(phi, omega):
            raise InputError("ClosedForm needs a coupling that is linear in p, and a built-in omega")
        assert isinstance(phi, LinearCoupling)
        scores = phi.scores(v)
        p = omega.domain.vertex(scores) if isinstance(omega, NoOmega) else omega.from_scores(scores)
        # Zero, unless a score is not finite.
        residual = (0 * scores).sum(-1).abs()
        return Solution(p, residual, residual == 0, 0)


class ProjectedGradient(Solver):
    """Gradient ascent with backtracking, for any Φ and Ω. It finds a local maximum.

    Each row has its own step size, guessed from the last step's curvature and cut until the
    objective beats a running average of its past values (insisting on the last value takes several
    times the iterations). An iteration is one trial. With `Shannon`, it projects in KL divergence.
    """

    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor) -> Solution:
        threshold, rounding = self.threshold(start), 50 * torch.finfo(start.dtype).eps
        state = self._state(phi, omega, v, start)
        size, credit = torch.ones_like(state[-1]), torch.zeros_like(state[-1])
        for used in range(self.iterations + 1):
            p, scores, full_step, value, residual = state
            active = residual > threshold
            if used == self.iterations or not active.any():
                break
            trial = self._state(phi, omega, v, omega.from_scores(scores.lerp(full_step, size[..., None])))
            move = trial[0] - p
            length = dot(move, trial[1] - scores)
            curvature = length - dot(move, trial[2] - full_step)
            rise = trial[3] - value
            # Near the maximum the rise is lost in rounding; its estimate from gradients is not.
            estimated = length / size - curvature / 2
            rise = rise.where(rise.abs() > rounding * (1 + value.abs()), estimated)
            accepted = active & (rise + credit >= SUFFICIENT_INCREASE * length / size)
            credit = (MEMORY * (credit + rise)).where(accepted, credit)
            guess = (length / curvature).where((curvature > 0) & (length > 0), 2 * size)
            size = guess.clamp(max=LARGEST_STEP).where(accepted, guess.minimum(size / 2))
            state = self._merge(accepted, trial, state)
        return Solution(p, residual, residual <= threshold, used)

    @staticmethod
    def _state(phi: Coupling, omega: Omega, v: Input, p: Tensor) -> list[Tensor]:
        value, gradient = phi.value_and_gradient(v, p)
        full_step = omega.full_step(p, gradient)
        residual = (omega.from_scores(full_step) - p).abs().amax(-1)
        return [p, omega.to_scores(p), full_step, value - omega(p), residual]

    @staticmethod
    def _merge(accepted: Tensor, trial: list[Tensor], state: list[Tensor]) -> list[Tensor]:
        if accepted.all():
            return trial
        masks = [accepted[..., None]] * 3 + [accepted] * 2
        return [new.where(mask, old) for new, old, mask in zip(trial, state, masks, strict=True)]


class CoordinateAscent(Solver):
    """Exact steps on one coordinate at a time, for `Quadratic` and `Pairwise`. An iteration is a sweep."""

    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor) -> Solution:
        separable = isinstance(omega, QuadraticOmega | NoOmega) and isinstance(omega.domain, Box | Reals)
        if type(phi) not in (Quadratic, Pairwise) or not separable:
            raise InputError(
                "CoordinateAscent needs Quadratic or Pairwise, with Gini, SquaredNorm or NoOmega "
                "on Box() or Reals()"
            )
        p = start
        for used in range(self.iterations + 1):
            residual = residual_of(omega, p, phi.value_and_gradient(v, p)[1])
            active = residual > self.threshold(p)
            if used == self.iterations or not active.any():
                break
            p = self._sweep(isinstance(phi, Pairwise), omega, v, p).where(active[..., None], p)
        return Solution(p, residual, residual <= self.threshold(p), used)

    @staticmethod
    def _sweep(factored: bool, omega: Omega, v: Input, p: Tensor) -> Tensor:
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
            running = running + writes[..., j, :] * (new - old)[..., None]
            p[..., j] = new
        return p
