"""Differentiate the argmax implicitly, for problems whose maximiser has no closed form.

The maximiser is a fixed point of one full ascent step: p = from_scores(s(p, v)), where s gives the scores
after that step. Differentiating this condition gives a linear system, so the backward pass needs no record
of the solver's iterations.
"""

import logging
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ebmlab.fenchel_young.calculus import dot, in_full_precision, map_tensors
from ebmlab.fenchel_young.couplings import FiniteProblem
from ebmlab.fenchel_young.omegas import Omega
from ebmlab.fenchel_young.waiting import Finish, can_read

logger = logging.getLogger("ebmlab.fenchel_young")


def attach_gradient(p: Tensor, problem: FiniteProblem, omega: Omega, log_level: int) -> Tensor:
    """Return a copy of the maximiser p through which gradients reach v and the parameters of Φ and Ω."""
    _, phi_gradient = problem.phi.value_and_gradient(problem.v, p)
    scores = omega.full_step(p, phi_gradient)
    detached = problem._replace(v=map_tensors(Tensor.detach, problem.v))
    return _ImplicitArgmax.apply(scores, p, _AdjointSystem(detached, omega, log_level, can_read(p)))


@dataclass(frozen=True)
class _AdjointSystem:
    """Turns a gradient with respect to p into the gradient z with respect to the scores.

    It solves z = J (gradient + K z), where J is the Jacobian of `from_scores` and K is that of s in p. Both
    are symmetric, so we run conjugate gradients on J⁻¹ - K, preconditioned by J. J is singular on active
    constraints, but every search direction is J times a known vector, so J is never inverted. If the
    Hessian of Φ has rank r, this takes r + 1 iterations.
    """

    problem: FiniteProblem
    omega: Omega
    log_level: int
    readable: bool  # This is recorded in the forward pass, because the backward pass is outside `unattended`.

    def solve(self, gradient: Tensor, p: Tensor) -> Tensor:
        """Return z for the maximiser p. All three tensors have shape `(..., k)`."""
        p, scores, free_scores, point = self._trace_step(p)

        direction = _jacobian_product(point, free_scores, gradient)
        remainder, error = self._finite_dot(direction, gradient)
        preimage = remainder  # The search direction is always J times its preimage.
        solution = 0 * direction  # Unlike `zeros_like`, this passes on a NaN in the incoming gradient.
        tolerance = error * torch.finfo(p.dtype).eps ** 1.5
        active = error > 0
        finished = Finish()
        if finished(active):
            return solution

        for _ in range(2 * p.shape[-1] + 10):
            image, curvature = self._finite_dot(direction, preimage - _jacobian_product(scores, p, direction))
            # Without curvature the maximiser is not unique, and so it has no derivative.
            active = active & (curvature > 0)
            step_size = (error / curvature).where(active, 0)[..., None]
            moved = solution + step_size * direction
            remainder = remainder - step_size * image
            # On an accelerator the loop may run on, and a step size of 0 times a NaN would spoil a row.
            solution = moved if p.is_cpu else moved.where(active[..., None], solution)

            preconditioned = _jacobian_product(point, free_scores, remainder)
            previous_error = error
            error = dot(remainder, preconditioned)
            active = active & (error > tolerance)
            if finished(active):
                return solution
            momentum = (error / previous_error).where(active, 0)[..., None]
            preimage = remainder + momentum * preimage
            direction = preconditioned + momentum * direction

        if self.readable and active.any():
            logger.log(
                self.log_level, "The argmax's derivative did not converge in %d rows", int(active.sum())
            )
        return solution

    def _trace_step(self, p: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Record the two halves of an ascent step as separate autograd graphs.

        The results are the input and output of s, which give K, and those of `from_scores`, which give J.
        """
        phi, v, masked = self.problem
        # A user's Ω can be very steep in some coordinates. Shortening their steps keeps the system solvable.
        steepness = self.omega.steepness(p)
        weights = None if steepness is None else 1 + (steepness - steepness.amin(-1, keepdim=True))
        with torch.enable_grad():
            p = p.detach().requires_grad_()
            _, phi_gradient = phi.value_and_gradient(v, p)
            scores = self.omega.full_step(p, phi_gradient)
            if weights is not None:
                scores = scores + (weights - 1) * p
            free_scores = scores.detach().requires_grad_()
            point = self.omega.to_point(free_scores, masked, weights)
        return p, scores, free_scores, point

    def _finite_dot(self, direction: Tensor, vector: Tensor) -> tuple[Tensor, Tensor]:
        """Zero the vector's infinities where `direction` is 0, and return it with the dot product of the two.

        Such coordinates lie on the boundary and cannot move, so their infinite slopes do not matter.
        """
        product = dot(direction, vector)
        if self.readable and math.isfinite(product.sum()):
            return vector, product
        vector = vector.where(vector.isfinite() | (direction != 0), 0)
        product = dot(direction, vector)
        if self.readable and not product.isfinite().all():
            rows = int((~product.isfinite()).sum())
            logger.log(self.log_level, "The argmax's derivative is not finite in %d rows", rows)
        return vector, product


class _ImplicitArgmax(torch.autograd.Function):
    """Presents the maximiser p to autograd as a function of the scores after a full step from p."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, p: Tensor, system: _AdjointSystem) -> Tensor:
        ctx.save_for_backward(p)
        ctx.system = system
        return p.clone()

    @staticmethod
    @once_differentiable
    @in_full_precision
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (p,) = ctx.saved_tensors
        return ctx.system.solve(gradient, p), None, None


def _jacobian_product(output: Tensor, leaf: Tensor, vector: Tensor) -> Tensor:
    """Multiply a vector by the symmetric Jacobian of `output` with respect to `leaf`."""
    if not output.requires_grad:
        return torch.zeros_like(vector)
    return torch.autograd.grad(output, leaf, vector, retain_graph=True, materialize_grads=True)[0]
