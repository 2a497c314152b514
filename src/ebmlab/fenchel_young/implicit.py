"""The derivative of an argmax, from its optimality condition alone."""

import logging
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ebmlab.fenchel_young.calculus import Input, dot, map_tensors
from ebmlab.fenchel_young.couplings import Coupling
from ebmlab.fenchel_young.omegas import Omega

logger = logging.getLogger("ebmlab.fenchel_young")


def attach_gradient(phi: Coupling, omega: Omega, v: Input, p: Tensor, log_level: int) -> Tensor:
    """The maximiser p, made differentiable in v and in Φ's parameters."""
    scores = omega.full_step(p, phi.value_and_gradient(v, p)[1])
    return _Implicit.apply(scores, p, phi, omega, map_tensors(Tensor.detach, v), log_level)


class _Implicit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, p: Tensor, *problem: Any) -> Tensor:
        ctx.save_for_backward(p)
        ctx.problem = problem
        return p.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _adjoint(gradient, *ctx.saved_tensors, *ctx.problem), None, None, None, None, None


def _adjoint(gradient: Tensor, p: Tensor, phi: Coupling, omega: Omega, v: Input, log_level: int) -> Tensor:
    """Solve z = J (gradient + K z), where p = from_scores(s(p)), J = from_scores' and K = s'.

    Both are symmetric, so this is conjugate gradients on J⁻¹ - K, preconditioned by J. J is
    singular on active constraints, but every direction is J times a known vector, so it is never
    inverted. A Φ whose Hessian has rank r takes r + 1 iterations.
    """
    with torch.enable_grad():
        p = p.detach().requires_grad_()
        scores = omega.full_step(p, phi.value_and_gradient(v, p)[1])
        free_scores = scores.detach().requires_grad_()
        mapped = omega.from_scores(free_scores)

    def product(output: Tensor, leaf: Tensor, vector: Tensor) -> Tensor:
        if not output.requires_grad:
            return torch.zeros_like(vector)
        return torch.autograd.grad(output, leaf, vector, retain_graph=True, materialize_grads=True)[0]

    solution = torch.zeros_like(gradient)
    remainder = preimage = gradient
    direction = product(mapped, free_scores, remainder)
    error = dot(remainder, direction)
    enough = error * torch.finfo(p.dtype).eps ** 1.5
    active = error > 0
    for _ in range(2 * p.shape[-1] + 10):
        if not active.any():
            return solution
        image = preimage - product(scores, p, direction)
        curvature = dot(direction, image)
        # No curvature means that the maximiser is not unique there, and has no derivative.
        active = active & (curvature > 0)
        step = (error / curvature).where(active, 0)[..., None]
        solution, remainder = solution + step * direction, remainder - step * image
        preconditioned = product(mapped, free_scores, remainder)
        previous, error = error, dot(remainder, preconditioned)
        active = active & (error > enough)
        keep = (error / previous).where(active, 0)[..., None]
        preimage, direction = remainder + keep * preimage, preconditioned + keep * direction
    if active.any():
        logger.log(log_level, "The argmax's derivative did not converge in %d rows", int(active.sum()))
    return solution
