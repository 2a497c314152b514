"""The problem max over p of Φ(v, p) - Ω(p): its maximiser, its value and their derivatives."""

import logging
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ebmlab.errors import InputError
from ebmlab.fenchel_young.calculus import Input, dot, in_full_precision, map_tensors, tensors
from ebmlab.fenchel_young.couplings import Bilinear, Coupling, FunctionCoupling, LinearCoupling, Unmasked
from ebmlab.fenchel_young.omegas import Box, ClosedFormOmega, Omega, Simplex, Tsallis
from ebmlab.fenchel_young.solvers import AutoSolver, ClosedForm, Solution, Solver
from ebmlab.fenchel_young.waiting import Finish, out_of_sight

logger = logging.getLogger("ebmlab.fenchel_young")
BREGMAN_ITERATIONS = 500


class _Implicit(torch.autograd.Function):
    """The maximiser p, as a function of the scores of a full step from it."""

    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, p: Tensor, problem: Unmasked, omega: Omega, log_level: int
    ) -> Tensor:
        ctx.save_for_backward(p)
        ctx.problem = (
            problem._replace(v=map_tensors(Tensor.detach, problem.v)),
            omega,
            log_level,
            out_of_sight(p),
        )
        return p.clone()

    @staticmethod
    @once_differentiable
    @in_full_precision
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _adjoint(gradient, *ctx.saved_tensors, *ctx.problem), None, None, None, None


def _adjoint(
    gradient: Tensor, p: Tensor, problem: Unmasked, omega: Omega, log_level: int, unseen: bool
) -> Tensor:
    """Solve z = J (gradient + K z), where p = from_scores(s(p)), J = from_scores' and K = s'.

    Both are symmetric, so this is conjugate gradients on J⁻¹ - K, preconditioned by J. J is
    singular on active constraints, but every direction is J times a known vector, so it is never
    inverted. A Φ whose Hessian has rank r takes r + 1 iterations. If `unseen`, nothing is logged.
    """
    phi, v, masked = problem
    steepness = omega.steepness(p)
    weights = None if steepness is None else 1 + (steepness - steepness.amin(-1, keepdim=True))
    with torch.enable_grad():
        p = p.detach().requires_grad_()
        scores = omega.full_step(p, phi.value_and_gradient(v, p)[1])
        scores = scores if weights is None else scores + (weights - 1) * p
        free_scores = scores.detach().requires_grad_()
        mapped = omega.to_point(free_scores, masked, weights)

    def product(output: Tensor, leaf: Tensor, vector: Tensor) -> Tensor:
        if not output.requires_grad:
            return torch.zeros_like(vector)
        return torch.autograd.grad(output, leaf, vector, retain_graph=True, materialize_grads=True)[0]

    def along(direction: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
        """The vector and the dot product, without the infinities of coordinates that cannot move."""
        total = dot(direction, vector)
        if not unseen and math.isfinite(total.sum()):
            return vector, total
        vector = vector.where(vector.isfinite() | (direction != 0), 0)
        total = dot(direction, vector)
        if not unseen and not total.isfinite().all():
            logger.log(
                log_level, "The argmax's derivative is not finite in %d rows", int((~total.isfinite()).sum())
            )
        return vector, total

    direction = product(mapped, free_scores, gradient)
    remainder, error = along(direction, gradient)
    solution, preimage = 0 * direction, remainder
    enough = error * torch.finfo(p.dtype).eps ** 1.5
    active, finished = error > 0, Finish()
    if finished(active):
        return solution
    for _ in range(2 * p.shape[-1] + 10):
        image, curvature = along(direction, preimage - product(scores, p, direction))
        # No curvature means that the maximiser is not unique there, and has no derivative.
        active = active & (curvature > 0)
        step = (error / curvature).where(active, 0)[..., None]
        moved, remainder = solution + step * direction, remainder - step * image
        solution = moved if p.is_cpu else moved.where(active[..., None], solution)  # 0 times a NaN would move
        preconditioned = product(mapped, free_scores, remainder)
        previous, error = error, dot(remainder, preconditioned)
        active = active & (error > enough)
        if finished(active):
            return solution
        keep = (error / previous).where(active, 0)[..., None]
        preimage, direction = remainder + keep * preimage, preconditioned + keep * direction
    if not unseen and active.any():
        logger.log(log_level, "The argmax's derivative did not converge in %d rows", int(active.sum()))
    return solution


class Argmax(nn.Module):
    """The layer v -> argmax over p of Φ(v, p) - Ω(p), differentiated implicitly.

    `phi` is a `Coupling`, or any function or module `(v, p) -> (...)` that treats rows
    independently. p then has the shape of v's first tensor, with a last axis of `size` if given.
    A score of -inf masks its class: p is held at zero there, and the score has no gradient.
    Unconverged rows are logged at `log_level` on the 1st, 10th, 100th... call that has any.
    """

    def __init__(
        self,
        phi: Callable[[Input, Tensor], Tensor],
        omega: Omega,
        solver: Solver | None = None,
        *,
        size: int | None = None,
    ) -> None:
        super().__init__()
        if isinstance(phi, type) or not callable(phi):
            raise InputError(f"phi must be a function of (v, p) or a coupling such as Bilinear(), not {phi}")
        if not isinstance(omega, Omega):
            raise InputError(f"omega must be one such as Gini(), or Omega(function, domain), not {omega}")
        if size is not None and (isinstance(phi, Coupling) or size < 1):
            raise InputError("size must be positive, and is only for a phi that is not a Coupling")
        self.phi = phi if isinstance(phi, Coupling) else FunctionCoupling(phi, size)
        self.omega = omega
        self.solver = solver or AutoSolver()
        self.log_level = logging.WARNING
        self.unconverged_calls: int | Tensor = 0  # a tensor once a call was `unattended` on an accelerator
        self._seen_misses = 0

    @in_full_precision
    def forward(self, v: Input) -> Tensor:
        omega, direct = self.omega, isinstance(self.solver, AutoSolver | ClosedForm)
        if direct and isinstance(self.phi, LinearCoupling) and isinstance(omega, ClosedFormOmega):
            scores = self.phi.scores(v)
            takes_infinities = type(omega.domain) is Box or type(omega) is Tsallis
            return omega.to_point(scores, None if takes_infinities else scores.isneginf())
        problem, p = self.maximise(v, self._blank(v))
        if not torch.is_grad_enabled():
            return p
        scores = omega.full_step(p, problem.phi.value_and_gradient(problem.v, p)[1])
        return _Implicit.apply(scores, p, problem, omega, self.log_level)

    @in_full_precision
    def solve(self, v: Input, start: Tensor | None = None, *, omega: Omega | None = None) -> Solution:
        """The maximiser, with no gradient, and how well it was found. `omega` replaces Ω."""
        omega = omega or self.omega
        start = (
            omega.domain.centre(self._blank(v))
            if start is None
            else self.check(v, start, "start").detach().clone()
        )
        return self._solve(self.phi.unmask(v), omega, start)

    def maximise(self, v: Input, like: Tensor, omega: Omega | None = None) -> tuple[Unmasked, Tensor]:
        """The problem without its infinities, and its maximiser, shaped as `like` and with no gradient."""
        omega, problem = omega or self.omega, self.phi.unmask(v)
        return problem, self._solve(problem, omega, omega.domain.centre(like)).p

    @in_full_precision
    def objective(self, v: Input, p: Tensor) -> Tensor:
        """Φ(v, p) - Ω(p)."""
        problem = self.phi.unmask(v)
        return problem.fill(problem.phi(problem.v, p) - self.omega(p), p, -math.inf)

    @in_full_precision
    def conjugate(self, v: Input) -> Tensor:
        """The maximum. By the envelope theorem its gradient holds the maximiser fixed."""
        (phi, v, masked), p = self.maximise(v, self._blank(v))
        value = phi(v, p) - self.omega(p)
        if masked is not None and isinstance(self.omega.domain, Simplex):
            return value.masked_fill(masked.all(-1), -math.inf)  # a maximum over no points
        return value

    @in_full_precision
    def unrolled(self, v: Input, steps: int, step_size: float) -> Tensor:
        """`steps` fixed ascent steps under plain autograd, as a check of the implicit derivative."""
        omega, centre = self.omega, self.omega.domain.centre(self._blank(v))
        phi, v, masked = self.phi.unmask(v)
        p = centre if masked is None else omega.to_point(omega.to_scores(centre), masked)
        for _ in range(steps):
            full_step = omega.full_step(p, phi.value_and_gradient(v, p)[1])
            p = omega.to_point(omega.to_scores(p).lerp(full_step, step_size), masked)
        return p

    @in_full_precision
    def bregman(self, p: Tensor, q: Tensor, v: Input | None = None) -> Tensor:
        """The generalized Bregman divergence Ω(p) - Ω(q) - Φ(v', p) + Φ(v', q).

        v' minimises the Fenchel-Young loss at q. For `Bilinear` it is ∇Ω(q). Otherwise it is
        searched for from `v`, which decides among several minimisers, and has no gradient.
        """
        if v is not None:
            v = self._input_for(self.check(v, q, "q").detach(), v)
        elif isinstance(self.phi, Bilinear):
            p, q = torch.broadcast_tensors(p, q)
            v = self.omega.gradient(q)
        else:
            raise InputError(f"the divergence of {type(self.phi).__name__} needs a v to search from")
        return self.objective(v, self.check(v, q, "q")) - self.objective(v, self.check(v, p, "p"))

    def check(self, v: Input, y: Tensor, name: str = "y") -> Tensor:
        """y in the shape and dtype of a prediction. Raises unless it lies in the domain."""
        blank = self._blank(v)
        if not 1 <= y.dim() <= blank.dim() or y.shape != blank.shape[-y.dim() :]:
            raise InputError(f"{name} has shape {tuple(y.shape)}, but predictions have {tuple(blank.shape)}")
        y = y.to(blank.dtype)
        if y.numel() and not out_of_sight(y) and not self.omega.domain.contains(y.detach()):
            raise InputError(f"{name} must be finite and lie in the domain, {self.omega.domain}")
        return y if y.shape == blank.shape else y.expand_as(blank)

    @torch.no_grad()
    def _solve(self, problem: Unmasked, omega: Omega, start: Tensor) -> Solution:
        phi, v, masked = problem
        if masked is None:
            solution = self.solver(phi, omega, v, start)
        else:
            solution = self.solver(phi, omega, v, omega.to_point(omega.to_scores(start), masked), masked)
        if out_of_sight(start):
            self.unconverged_calls = self.unconverged_calls + (~solution.converged.all()).long()
        elif not solution.converged.all():
            self._log(solution)
        return solution

    def _blank(self, v: Input) -> Tensor:
        first = tensors(v)[0]
        if not isinstance(first, Tensor) or first.dtype not in (torch.float32, torch.float64):
            found = getattr(first, "dtype", type(first).__name__)
            raise InputError(f"v must be a float32 or float64 tensor, or a tuple of them, not {found}")
        if not first.dim():
            raise InputError("v needs a last axis: one row has shape (k,)")
        return first.new_zeros(()).expand(*first.shape[:-1], self.phi.size(v))

    def _input_for(self, q: Tensor, start: Input) -> Input:
        v = map_tensors(lambda tensor: tensor.detach().contiguous().clone().requires_grad_(), start)
        leaves = tensors(v)
        epsilon = torch.finfo(q.dtype).eps
        optimiser = torch.optim.LBFGS(
            leaves,
            max_iter=BREGMAN_ITERATIONS,
            tolerance_grad=epsilon**0.6,
            tolerance_change=epsilon**2,
            line_search_fn="strong_wolfe",
        )

        def loss() -> Tensor:
            value = (self.conjugate(v) - self.objective(v, q)).sum()
            gradients = torch.autograd.grad(value, leaves, materialize_grads=True)
            for leaf, gradient in zip(leaves, gradients, strict=True):
                leaf.grad = gradient.contiguous()
            return value.detach()

        optimiser.step(loss)
        miss = float((self.solve(v).p - q).abs().max())
        if not miss <= epsilon**0.25:
            logger.log(self.log_level, "Found no v that predicts q (off by %.2g): D may be negative", miss)
        return map_tensors(Tensor.detach, v)

    def _log(self, solution: Solution) -> None:
        self.unconverged_calls, self._seen_misses = int(self.unconverged_calls) + 1, self._seen_misses + 1
        if math.log10(self._seen_misses).is_integer():
            logger.log(
                self.log_level,
                "The argmax did not converge in %d of %d rows: residual %.2g after %d iterations "
                "(calls so far with such rows: %d). %s",
                int((~solution.converged).sum()),
                solution.converged.numel(),
                float(solution.residual.max()),
                solution.iterations,
                self.unconverged_calls,
                "Allow more iterations or a looser tolerance."
                if solution.residual.isfinite().all()
                else "v, or the gradient of Φ or Ω, is not finite.",
            )
