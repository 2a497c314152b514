"""Find the argmax of Φ(v, p) - Ω(p) with general solvers, and choose the solver that suits a problem."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.fenchel_young.calculus import Input, dot
from ebmlab.fenchel_young.couplings import Coupling, LinearCoupling, Pairwise, Quadratic
from ebmlab.fenchel_young.domains import Box, Reals
from ebmlab.fenchel_young.omegas import ClosedFormOmega, NoOmega, Omega, QuadraticOmega
from ebmlab.fenchel_young.rank_one import RankOneRoot
from ebmlab.fenchel_young.solver_base import Mask, Solution, Solver, residual_of
from ebmlab.fenchel_young.waiting import Finish

# These three set the line search of `ProjectedGradient`.
SUFFICIENT_INCREASE = 0.1  # A step must gain this fraction of the increase that the gradient predicts.
MAX_STEP_SIZE = 1e4
AVERAGE_DECAY = 0.85  # This is the weight of the past in the running average that a step must beat.


class AutoSolver(Solver):
    """Uses the first solver that applies: `ClosedForm`, `RankOneRoot`, or else `ProjectedGradient`.

    Args:
        iterations: The largest number of iterations.
        tolerance: The residual at which a row stops. The default is 1e-5 in float32, and 1e-10 in float64.
    """

    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor, masked: Mask = None) -> Solution:
        solver: Solver
        if ClosedForm.applies(phi, omega):
            solver = ClosedForm(self.iterations, self.tolerance)
        elif RankOneRoot.applies(phi, omega, v):
            solver = RankOneRoot(self.iterations, self.tolerance)
        else:
            solver = ProjectedGradient(self.iterations, self.tolerance)
        return solver(phi, omega, v, start, masked)


class ClosedForm(Solver):
    """Solves a `LinearCoupling` with a built-in Ω in one step, such as a softmax or a projection.

    Args:
        iterations: This is not used. It is accepted so that all solvers take the same arguments.
        tolerance: This is not used either.
    """

    @staticmethod
    def applies(phi: Coupling, omega: Omega) -> bool:
        """Return whether this solver can solve the problem."""
        return isinstance(phi, LinearCoupling) and isinstance(omega, ClosedFormOmega | NoOmega)

    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor, masked: Mask = None) -> Solution:
        if not self.applies(phi, omega):
            raise InputError(
                "ClosedForm needs a coupling that is linear in p, and a built-in omega. "
                "Use ProjectedGradient for other problems"
            )
        assert isinstance(phi, LinearCoupling)
        scores = phi.scores(v)
        if not isinstance(omega, NoOmega):
            p = omega.to_point(scores, masked)
        elif masked is None:
            p = omega.domain.vertex(scores)
        else:
            p = omega.domain.vertex(scores.masked_fill(masked, -math.inf)).masked_fill(masked, 0)
        # The residual is zero, except that a row with a score that is not finite gets a NaN.
        residual = (0 * scores).sum(-1).abs()
        return Solution(p, residual, residual == 0, 0)


class _Iterate(NamedTuple):
    """Holds a point of `ProjectedGradient`, with all that has been computed there."""

    p: Tensor
    scores: Tensor  # These are `omega.to_scores(p)`.
    full_step: Tensor  # These are the scores after a step of size one.
    objective: Tensor
    residual: Tensor
    # For a user's Ω, this is each coordinate's steepness minus the row's smallest. The step size accounts
    # for that smallest part.
    extra_steepness: Tensor | None

    def where(self, rows: Tensor, other: "_Iterate") -> "_Iterate":
        """Take the flagged rows from this iterate, and the rest from `other`."""
        entries = rows[..., None]
        extra_steepness = None
        if self.extra_steepness is not None and other.extra_steepness is not None:
            extra_steepness = self.extra_steepness.where(entries, other.extra_steepness)
        return _Iterate(
            self.p.where(entries, other.p),
            self.scores.where(entries, other.scores),
            self.full_step.where(entries, other.full_step),
            self.objective.where(rows, other.objective),
            self.residual.where(rows, other.residual),
            extra_steepness,
        )


class ProjectedGradient(Solver):
    """Finds a local maximum for any Φ and Ω, by projected gradient ascent with a line search.

    Each row has its own step size. It is guessed from the curvature along the last step (Barzilai-Borwein),
    and cut until the objective beats a running average of its past values. Insisting on beating the last
    value would take several times as many iterations.

    With a built-in Ω, the steps are those of mirror ascent, so `Shannon` projects in KL divergence. With
    your own Ω on a built-in domain, each coordinate's step is scaled by the curvature of Ω, which makes it
    nearly a Newton step.

    Args:
        iterations: The largest number of steps that are tried, including those that are rejected.
        tolerance: The residual at which a row stops. The default is 1e-5 in float32, and 1e-10 in float64.
    """

    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor, masked: Mask = None) -> Solution:
        tolerance = self.tolerance_for(start)
        rounding = 50 * torch.finfo(start.dtype).eps
        current = self._evaluate(phi, omega, v, start, masked)
        step_size = torch.ones_like(current.objective)
        lead = torch.zeros_like(current.objective)  # The objective is this far above its running average.
        finished = Finish()

        for iteration in range(self.iterations + 1):
            active = current.residual > tolerance
            if iteration == self.iterations or finished(active):
                break
            trial = self._evaluate(phi, omega, v, self._step(omega, current, step_size, masked), masked)

            # Measure the move in the geometry of Ω, and the objective's curvature along it.
            move = trial.p - current.p
            squared_length = dot(move, trial.scores - current.scores)
            curvature = squared_length - dot(move, trial.full_step - current.full_step)
            linear_gain = squared_length / step_size
            required_gain = SUFFICIENT_INCREASE * squared_length / step_size
            if current.extra_steepness is not None:
                known_curvature = dot(move, current.extra_steepness * move)
                linear_gain = linear_gain + known_curvature / 2
                curvature = curvature - known_curvature

            # Near the maximum the gain is lost in rounding, but its estimate from gradients is not.
            gain = trial.objective - current.objective
            gain = gain.where(
                gain.abs() > rounding * (1 + current.objective.abs()), linear_gain - curvature / 2
            )
            accepted = active & (gain + lead >= required_gain)
            lead = (AVERAGE_DECAY * (lead + gain)).where(accepted, lead)

            guess = (squared_length / curvature).where((curvature > 0) & (squared_length > 0), 2 * step_size)
            if current.extra_steepness is not None:
                # A single trial on the boundary can show a curvature of 1e30, so shrink gradually.
                guess = guess.maximum(step_size / 10)
            step_size = torch.where(accepted, guess.clamp(max=MAX_STEP_SIZE), guess.minimum(step_size / 2))
            current = trial if accepted.is_cpu and accepted.all() else trial.where(accepted, current)

        return Solution(current.p, current.residual, current.residual <= tolerance, iteration)

    @staticmethod
    def _step(omega: Omega, current: _Iterate, step_size: Tensor, masked: Mask) -> Tensor:
        """Return the point that an ascent step reaches, given a step size for each row."""
        step_size = step_size[..., None]
        if current.extra_steepness is None:
            return omega.to_point(current.scores.lerp(current.full_step, step_size), masked)
        p = current.p
        weights = current.extra_steepness + 1 / step_size
        point = omega.to_point(weights * p + (current.full_step - p), masked, weights)
        # Newton steps would swing ever wider across a steep zero, such as that of |p|^1.5, so stop at zero.
        crosses_steep_zero = (point * p.sign() < 0) & (weights > 2 / step_size)
        return point.masked_fill(crosses_steep_zero, 0)

    @staticmethod
    def _evaluate(phi: Coupling, omega: Omega, v: Input, p: Tensor, masked: Mask) -> _Iterate:
        """Compute the objective, the full step and the residual at p."""
        value, gradient = phi.value_and_gradient(v, p)
        full_step = omega.full_step(p, gradient)
        steepness = omega.steepness(p)
        extra_steepness = None
        if steepness is not None:
            # If moving to the next float would reverse a slope, that slope is as near zero as it can get.
            rounding = steepness * p.abs() * torch.finfo(p.dtype).eps / 2
            full_step = p.where((full_step - p).abs() <= rounding, full_step)
            extra_steepness = steepness - steepness.amin(-1, keepdim=True)
        residual = (omega.to_point(full_step, masked) - p).abs().amax(-1)
        return _Iterate(p, omega.to_scores(p), full_step, value - omega(p), residual, extra_steepness)


class CoordinateAscent(Solver):
    """Solves `Quadratic` or `Pairwise` by maximising exactly over one coordinate at a time.

    It needs `Gini`, `SquaredNorm` or `NoOmega`, on `Box()` or `Reals()`.

    Args:
        iterations: The largest number of sweeps over all k coordinates.
        tolerance: The residual at which a row stops. The default is 1e-5 in float32, and 1e-10 in float64.
    """

    def __call__(self, phi: Coupling, omega: Omega, v: Input, start: Tensor, masked: Mask = None) -> Solution:
        separable = isinstance(omega, QuadraticOmega | NoOmega) and isinstance(omega.domain, Box | Reals)
        if type(phi) not in (Quadratic, Pairwise) or not separable:
            raise InputError(
                "CoordinateAscent needs Quadratic or Pairwise, with Gini, SquaredNorm or NoOmega "
                "on Box() or Reals(). Use ProjectedGradient for other problems"
            )
        tolerance = self.tolerance_for(start)
        p = start
        finished = Finish()
        for iteration in range(self.iterations + 1):
            _, phi_gradient = phi.value_and_gradient(v, p)
            residual = residual_of(omega, p, phi_gradient, masked)
            active = residual > tolerance
            if iteration == self.iterations or finished(active):
                break
            p = self._sweep(phi, omega, v, p, masked).where(active[..., None], p)
        return Solution(p, residual, residual <= tolerance, iteration)

    @staticmethod
    def _sweep(phi: Coupling, omega: Omega, v: Input, p: Tensor, masked: Mask) -> Tensor:
        """Return a copy of p in which each coordinate has been maximised once, in order."""
        u, matrix = v
        # Write the interactions as U = left rightᵀ, and keep `projection` = rightᵀ p up to date. Entry j of
        # U p is then <left[j], projection>, and a change of p[j] adds a multiple of right[j] to `projection`.
        if isinstance(phi, Pairwise):
            left = -matrix
            right = matrix
        else:
            left = (matrix + matrix.mT) / 2
            right = torch.eye(p.shape[-1], dtype=p.dtype, device=p.device)
        projection = dot(right.mT, p.unsqueeze(-2))
        omega_curvature = omega.curvature if isinstance(omega, QuadraticOmega) else 0
        curvatures = omega_curvature - dot(left, right)
        unary_slopes = u - omega.gradient(p)

        p = p.clone()
        for j in range(p.shape[-1]):
            old = p[..., j]
            curvature = curvatures[..., j]
            slope = unary_slopes[..., j] + dot(left[..., j, :], projection)
            # Along a coordinate that is not concave, the better end of the box wins. The reals have no end.
            if isinstance(omega.domain, Box):
                better_end = (slope + curvature * (old - 0.5) > 0).to(p.dtype)
            else:
                better_end = torch.full_like(old, math.nan)
            new = omega.domain.project(old + slope / curvature).where(curvature > 0, better_end)
            if masked is not None:
                new = new.masked_fill(masked[..., j], 0)
            projection = projection + right[..., j, :] * (new - old)[..., None]
            p[..., j] = new
        return p
