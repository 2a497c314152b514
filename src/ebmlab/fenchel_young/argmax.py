"""Maximise Φ(v, p) - Ω(p) over p, in a layer that gives the maximiser, the maximum and their gradients."""

import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ebmlab.errors import InputError
from ebmlab.fenchel_young.calculus import Input, in_full_precision, map_tensors, tensors
from ebmlab.fenchel_young.couplings import Bilinear, Coupling, FiniteProblem, FunctionCoupling, LinearCoupling
from ebmlab.fenchel_young.domains import Box, Simplex
from ebmlab.fenchel_young.implicit import attach_gradient
from ebmlab.fenchel_young.omegas import ClosedFormOmega, Omega, Tsallis
from ebmlab.fenchel_young.solver_base import Solution, Solver
from ebmlab.fenchel_young.solvers import AutoSolver, ClosedForm
from ebmlab.fenchel_young.waiting import can_read

logger = logging.getLogger("ebmlab.fenchel_young")
BREGMAN_ITERATIONS = 500


class Argmax(nn.Module):
    """Predicts the point of Ω's domain that maximises a regularised energy, as a differentiable layer.

        p(v) = argmax over p of Φ(v, p) - Ω(p)

    The input v is a float tensor or a tuple of them, and the leading axes of its first tensor are the batch.
    Half precision is solved in float32. A score of -inf masks its class: p is held at zero there, and that
    score gets no gradient.

    Args:
        phi: A `Coupling`, or any differentiable function or module that maps v and a p of shape `(..., k)`
            to values of shape `(...)`, and treats the rows independently.
        omega: The regulariser Ω, which also carries the domain, as in `Gini(Box())`.
        solver: The solver that finds the maximiser. The default is `AutoSolver()`.
        size: The length k of p, if `phi` is not a `Coupling` and k differs from the length of the last axis
            of v's first tensor.

    Attributes:
        unconverged_calls: The number of calls in which some row did not converge.
        log_level: The level at which the 1st, 10th, 100th... such call is logged. The default is WARNING.

    Example:
        >>> import torch
        >>> from ebmlab import fenchel_young as fy
        >>> argmax = fy.Argmax(fy.Bilinear(), fy.Gini(fy.Box()))
        >>> argmax(torch.tensor([-3.0, 0.5, 3.0]))
        tensor([0.0000, 0.7500, 1.0000])
    """

    # This counts only the unconverged calls whose result could be read, and decides which of them to log.
    _observed_failures = 0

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
            raise InputError(
                f"omega must be a regulariser such as Gini(), not {omega}. "
                "Wrap your own function as Omega(function, domain)"
            )
        if size is not None and isinstance(phi, Coupling):
            raise InputError(f"{type(phi).__name__} knows the length of p, so leave size out")
        if size is not None and size < 1:
            raise InputError(f"size must be positive, not {size}")
        self.phi = phi if isinstance(phi, Coupling) else FunctionCoupling(phi, size)
        self.omega = omega
        self.solver = solver or AutoSolver()
        self.log_level = logging.WARNING
        # The count becomes a tensor after an `unattended` call on an accelerator.
        self.unconverged_calls: int | Tensor = 0

    @in_full_precision
    def forward(self, v: Input) -> Tensor:
        """Return the maximiser p, which is differentiated in closed form or implicitly.

        Args:
            v: The input of Φ, with batch axes `(...)`.

        Returns:
            The maximiser, of shape `(..., k)`. For second derivatives, use `unrolled`.
        """
        omega = self.omega
        if (
            isinstance(self.solver, AutoSolver | ClosedForm)
            and isinstance(self.phi, LinearCoupling)
            and isinstance(omega, ClosedFormOmega)
        ):
            scores = self.phi.scores(v)
            # These mappings send a score of -inf to zero by themselves, so they need no mask.
            accepts_infinity = type(omega.domain) is Box or type(omega) is Tsallis
            return omega.to_point(scores, None if accepts_infinity else scores.isneginf())
        problem, p = self.maximise(v, self._prediction_template(v))
        if not torch.is_grad_enabled():
            return p
        return attach_gradient(p, problem, omega, self.log_level)

    @in_full_precision
    def solve(self, v: Input, start: Tensor | None = None, *, omega: Omega | None = None) -> Solution:
        """Find the maximiser without a gradient, and report how well it was found.

        Args:
            v: The input of Φ, with batch axes `(...)`.
            start: The point of the domain at which an iterative solver starts, of shape `(..., k)`. The
                default is the centre of the domain.
            omega: A regulariser to use in place of the layer's own.

        Returns:
            A `Solution`, which holds p of shape `(..., k)` and the residual of each row.
        """
        omega = omega or self.omega
        if start is None:
            start = omega.domain.centre(self._prediction_template(v))
        else:
            start = self.check(v, start, "start").detach().clone()
        return self._run_solver(self.phi.finite_problem(v), omega, start)

    def maximise(self, v: Input, like: Tensor, omega: Omega | None = None) -> tuple[FiniteProblem, Tensor]:
        """Find the maximiser without a gradient, for a loss that goes on to evaluate Φ there.

        Args:
            v: The input of Φ, with batch axes `(...)`.
            like: Any tensor with the shape `(..., k)`, dtype and device of a prediction.
            omega: A regulariser to use in place of the layer's own.

        Returns:
            The problem with a mask in place of its -inf scores, and its maximiser of shape `(..., k)`.
        """
        omega = omega or self.omega
        problem = self.phi.finite_problem(v)
        return problem, self._run_solver(problem, omega, omega.domain.centre(like)).p

    @in_full_precision
    def objective(self, v: Input, p: Tensor) -> Tensor:
        """Evaluate Φ(v, p) - Ω(p) at a given point.

        Args:
            v: The input of Φ, with batch axes `(...)`.
            p: Points of the domain, of shape `(..., k)`.

        Returns:
            The values, of shape `(...)`. A row whose p has weight on a masked class gets -inf.
        """
        problem = self.phi.finite_problem(v)
        values = problem.phi(problem.v, p) - self.omega(p)
        return problem.fill_infeasible(values, p, -math.inf)

    @in_full_precision
    def conjugate(self, v: Input) -> Tensor:
        """Return the generalized conjugate of Ω, which is the maximum over p of Φ(v, p) - Ω(p).

        By the envelope theorem, its gradient is that of the objective with the maximiser held fixed.

        Args:
            v: The input of Φ, with batch axes `(...)`.

        Returns:
            The maxima, of shape `(...)`.
        """
        problem, p = self.maximise(v, self._prediction_template(v))
        values = problem.phi(problem.v, p) - self.omega(p)
        if problem.masked is not None and isinstance(self.omega.domain, Simplex):
            # With every class masked, no point of the simplex is left to maximise over.
            return values.masked_fill(problem.masked.all(-1), -math.inf)
        return values

    @in_full_precision
    def unrolled(self, v: Input, steps: int, step_size: float) -> Tensor:
        """Approximate the maximiser by a fixed number of ascent steps, which autograd records.

        Use this for second derivatives, or to check the implicit derivative. Its memory grows with `steps`.

        Args:
            v: The input of Φ, with batch axes `(...)`.
            steps: The number of steps, starting from the centre of the domain.
            step_size: The size of each step, where 1 is a full step.

        Returns:
            The last iterate, of shape `(..., k)`.
        """
        omega = self.omega
        p = omega.domain.centre(self._prediction_template(v))
        phi, v, masked = self.phi.finite_problem(v)
        if masked is not None:
            p = omega.to_point(omega.to_scores(p), masked)
        for _ in range(steps):
            _, phi_gradient = phi.value_and_gradient(v, p)
            full_step = omega.full_step(p, phi_gradient)
            p = omega.to_point(omega.to_scores(p).lerp(full_step, step_size), masked)
        return p

    @in_full_precision
    def bregman(self, p: Tensor, q: Tensor, v: Input | None = None) -> Tensor:
        """Return the generalized Bregman divergence, which is the loss of p at an input that predicts q.

            D(p, q) = Ω(p) - Ω(q) - Φ(v', p) + Φ(v', q)

        The input v' minimises the Fenchel-Young loss of the target q. For `Bilinear` it is ∇Ω(q).

        Args:
            p: Points of the domain, of shape `(..., k)`.
            q: Points of the domain, of shape `(..., k)`.
            v: The input from which L-BFGS searches for v'. Every coupling but `Bilinear` needs it. If there
                are several minimisers, the result depends on it. A v' found in this way has no gradient.

        Returns:
            The divergences, of shape `(...)`.
        """
        if v is not None:
            v = self._input_that_predicts(self.check(v, q, "q").detach(), v)
        elif isinstance(self.phi, Bilinear):
            p, q = torch.broadcast_tensors(p, q)
            v = self.omega.gradient(q)
        else:
            raise InputError(
                f"the divergence of {type(self.phi).__name__} has no closed form, so it needs a v to search "
                "from: call bregman(p, q, v)"
            )
        return self.objective(v, self.check(v, q, "q")) - self.objective(v, self.check(v, p, "p"))

    def check(self, v: Input, y: Tensor, name: str = "y") -> Tensor:
        """Check that y lies in the domain, and give it the shape and dtype of a prediction.

        Args:
            v: The input of Φ, with batch axes `(...)`.
            y: Points of shape `(..., k)`. Leading batch axes may be left out.
            name: What an error message calls y.

        Returns:
            y with shape `(..., k)`, in the dtype of v.

        Raises:
            InputError: If y has another shape, is not finite, or lies outside the domain.
        """
        template = self._prediction_template(v)
        if not 1 <= y.dim() <= template.dim() or y.shape != template.shape[-y.dim() :]:
            raise InputError(
                f"{name} has shape {tuple(y.shape)}, but the predictions have shape {tuple(template.shape)}"
            )
        y = y.to(template.dtype)
        if y.numel() and can_read(y) and not self.omega.domain.contains(y.detach()):
            raise InputError(f"{name} must be finite and lie in the domain, {self.omega.domain}")
        return y if y.shape == template.shape else y.expand_as(template)

    @torch.no_grad()
    def _run_solver(self, problem: FiniteProblem, omega: Omega, start: Tensor) -> Solution:
        """Call the solver, and count the call if some row did not converge."""
        phi, v, masked = problem
        if masked is None:
            solution = self.solver(phi, omega, v, start)
        else:
            feasible_start = omega.to_point(omega.to_scores(start), masked)
            solution = self.solver(phi, omega, v, feasible_start, masked)
        if not can_read(start):
            self.unconverged_calls = self.unconverged_calls + (~solution.converged.all()).long()
        elif not solution.converged.all():
            self._report_unconverged(solution)
        return solution

    def _prediction_template(self, v: Input) -> Tensor:
        """Check v, and return zeros with the shape, dtype and device of p. They take no memory."""
        first = tensors(v)[0]
        if not isinstance(first, Tensor) or first.dtype not in (torch.float32, torch.float64):
            found = getattr(first, "dtype", type(first).__name__)
            raise InputError(f"v must be a float32 or float64 tensor, or a tuple of them, not {found}")
        if not first.dim():
            raise InputError("v must have at least one axis, but it is a scalar. A single row has shape (k,)")
        return first.new_zeros(()).expand(*first.shape[:-1], self.phi.size(v))

    def _input_that_predicts(self, q: Tensor, start: Input) -> Input:
        """Search from `start` for an input whose maximiser is q, by minimising the Fenchel-Young loss."""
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

        def closure() -> Tensor:
            loss = (self.conjugate(v) - self.objective(v, q)).sum()
            # `backward` would also add to the gradients of the parameters of Φ and Ω.
            gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
            for leaf, gradient in zip(leaves, gradients, strict=True):
                leaf.grad = gradient.contiguous()
            return loss.detach()

        optimiser.step(closure)
        distance = float((self.solve(v).p - q).abs().max())
        if math.isnan(distance) or distance > epsilon**0.25:
            logger.log(
                self.log_level,
                "No v was found that predicts q (the best is off by %.2g), so the divergence may be negative",
                distance,
            )
        return map_tensors(Tensor.detach, v)

    def _report_unconverged(self, solution: Solution) -> None:
        """Count a call that did not converge, and log it if it is the 1st, 10th, 100th... such call."""
        self.unconverged_calls = int(self.unconverged_calls) + 1
        self._observed_failures += 1
        if not math.log10(self._observed_failures).is_integer():
            return
        if solution.residual.isfinite().all():
            advice = "Allow more iterations or a looser tolerance."
        else:
            advice = "The input v, or the gradient of Φ or Ω, is not finite."
        logger.log(
            self.log_level,
            "The argmax did not converge in %d of %d rows: the residual is %.2g after %d iterations "
            "(unconverged calls so far: %d). %s",
            int((~solution.converged).sum()),
            solution.converged.numel(),
            float(solution.residual.max()),
            solution.iterations,
            self.unconverged_calls,
            advice,
        )
