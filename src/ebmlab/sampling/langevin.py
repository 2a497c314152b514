"""This module runs unadjusted Langevin dynamics, and chooses among its backends."""

import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import ClassVar, Literal

import torch
from torch import Tensor

from ebmlab.accel.graphs import Graphs, can_record, has_hooks, signature
from ebmlab.conditions import AnyEnergy, check_batch, conditioned
from ebmlab.energies import Energy
from ebmlab.errors import InputError, require_non_negative
from ebmlab.randomness import draw_seed, on_device
from ebmlab.sampling.langevin_step import (
    ChainPlan,
    Limits,
    Schedule,
    check_schedule,
    compiled_step,
    eager_step,
    value_and_gradient,
)
from ebmlab.sampling.limits import Bounds, checked_bounds, differ_by_column, walls_for, widths
from ebmlab.sampling.native import library
from ebmlab.sampling.native.kernel import kernel_is_faster, run_chains
from ebmlab.sampling.native.tracing import Network, UnsupportedEnergyError, trace

NO_KERNEL = (
    "ebmlab was installed without its native sampler, so sampling on the CPU is several times slower. "
    "Install a C compiler, then install ebmlab again."
)
# A CUDA graph holds the noise of all of its steps, so a chain past either limit is replayed in pieces.
MAX_GRAPH_STEPS = 512
MAX_GRAPH_NOISE_BYTES = 2**27
GRAPHS = Graphs("this energy's chain")


@dataclass(frozen=True)
class Langevin:
    """Runs unadjusted Langevin dynamics, the usual sampler for training with contrastive divergence.

    Each step adds standard normal noise z, and then descends the clipped gradient:

        x ← confine(x + noise × z)
        x ← confine(x - step_size × clip(∇E(x)))

    Here `confine` returns the chain to `bounds`. With small steps and no clipping, the chains sample
    exp(-E / T), at the temperature T = noise² / (2 × step_size).

    Args:
        steps: The length of a chain.
        step_size: The factor on the gradient of the energy.
        noise: The noise's standard deviation, or "tied" for √(2 × step_size), which gives T = 1.
        grad_clip: The largest absolute value of each entry of the gradient, or None for no clipping.
        bounds: The (low, high) limits, each a number or one for each column, or None for no limits.
        backend: What runs the chain.

            - "torch" is eager PyTorch, which runs any energy on any device.
            - "native" is our C kernel for the CPU. It raises `InputError` for an energy that it cannot
              compute, and it draws other noise than PyTorch does.
            - "compiled" passes each step to `torch.compile`.
            - "auto" takes the C kernel where it applies and should be faster. On a GPU, it replays the
              whole chain as a CUDA graph if it can, with the results of "torch". Otherwise it is "torch".

            A condition, or bounds for each column, needs "torch" or "auto", and runs in eager PyTorch.
        walls: What happens at `bounds`. "clamp" stops a coordinate there. "reflect" folds it back, so that no
            mass piles up on the walls, and tied noise samples exp(-E) restricted to the box.
        schedule: How the step size falls along the chain: "constant", "linear" or "geometric". Tied noise
            falls with it, and any other noise stays constant.
        final_share: The last step's size as a share of `step_size`. A constant schedule ignores it.

    Example:
        >>> def energy(x):  # that of a standard normal distribution
        ...     return x.square().sum(1) / 2
        >>> sampler = Langevin(steps=300, step_size=0.01, noise="tied")
        >>> samples = sampler(energy, torch.zeros(2000, 2), torch.Generator().manual_seed(0))
        >>> round(samples.std().item(), 1)
        1.0
    """

    kind: ClassVar = "sampler"
    provenance: ClassVar = ("backend",)  # a run records these settings, but they are not in its identity

    steps: int
    step_size: float
    noise: float | Literal["tied"]
    grad_clip: float | None = None
    bounds: Bounds | None = None
    backend: Literal["auto", "torch", "native", "compiled"] = "auto"
    walls: Literal["clamp", "reflect"] = "clamp"
    schedule: Schedule = "constant"
    final_share: float = 0.1

    def __post_init__(self) -> None:
        if not 0 <= self.steps < 2**31:
            raise InputError(f"steps must be from 0 to 2^31 - 1, not {self.steps}")
        require_non_negative(step_size=self.step_size)  # first, because tied noise is its root
        require_non_negative(noise=self.noise_scale)
        if self.grad_clip is not None and not self.grad_clip > 0:
            raise InputError(f"grad_clip must be positive, not {self.grad_clip}")
        if self.bounds is not None:
            object.__setattr__(self, "bounds", checked_bounds(self.bounds))
        if self.backend not in ("auto", "torch", "native", "compiled"):
            raise InputError(f"backend must be auto, torch, native or compiled, not {self.backend!r}")
        if self.walls not in ("clamp", "reflect"):
            raise InputError(f"walls must be clamp or reflect, not {self.walls!r}")
        if self.walls == "reflect" and (self.bounds is None or math.inf in widths(self.bounds)):
            raise InputError(f"walls=reflect needs finite bounds, not {self.bounds}")
        check_schedule(self.schedule, self.final_share)

    @property
    def noise_scale(self) -> float:
        """Return the standard deviation of the noise at the first step."""
        return math.sqrt(2 * self.step_size) if self.noise == "tied" else self.noise

    @property
    def temperature(self) -> float:
        """Return T at the first step. Small steps without clipping or clamping sample exp(-E / T)."""
        return self.noise_scale**2 / (2 * self.step_size) if self.step_size else math.inf

    @property
    def plan(self) -> ChainPlan:
        """Return the settings in the form that the backends take."""
        return ChainPlan(
            steps=self.steps,
            step_size=self.step_size,
            noise=self.noise_scale,
            tied=self.noise == "tied",
            schedule=self.schedule,
            final_share=self.final_share,
            limits=Limits(self.grad_clip, self.bounds, reflect=self.walls == "reflect"),
        )

    def __call__(
        self,
        energy: AnyEnergy,
        x: Tensor,
        generator: torch.Generator | None = None,
        *,
        condition: Tensor | None = None,
    ) -> Tensor:
        """Run one chain from each row of `x`.

        This also works under `torch.no_grad()` and in inference mode.

        Args:
            energy: A function from a batch of shape `(B, ...)` to energies of shape `(B,)` or `(B, 1)`.
            x: The starting points, with shape `(B, ...)`. They are not changed.
            generator: The source of the noise. By default it is PyTorch's global generator.
            condition: A tensor of shape `(B, ...)`. With it, the energy is called as `energy(x, condition)`.

        Returns:
            The chains' final states, with the shape of `x` and no gradient.
        """
        check_batch(x, condition)
        if self._needs_eager_mode(condition):
            return self._run_in_torch(conditioned(energy, condition), x, generator)
        graph_key = self._graph_key(energy, x)
        if graph_key is not None:
            return self._run_as_graph(graph_key, energy, x, generator)
        network = self._native_network(energy, x) if len(x) else None
        if network is not None:
            return run_chains(network, self.plan, x, draw_seed(generator), library.best_instruction_set())
        return self._run_in_torch(energy, x, generator)

    def backend_for(self, energy: AnyEnergy, x: Tensor, *, condition: Tensor | None = None) -> str:
        """Name the backend that a call with these arguments would use, without running a chain.

        Args:
            energy: The energy to sample from.
            x: Starting points of shape `(B, ...)`. Their size, dtype and device affect the choice.
            condition: The condition of each chain, if the energy takes one.

        Returns:
            "torch", "graph", "compiled", or "native" with its instruction set, as in "native (avx2)".
        """
        check_batch(x, condition)
        if self._needs_eager_mode(condition):
            return "torch"
        graph_key = self._graph_key(energy, x)
        if graph_key is not None:
            first_piece = next(self._graph_pieces(x))
            return "torch" if (graph_key, first_piece) in GRAPHS.refused else "graph"
        if self._native_network(energy, x) is not None:
            return f"native ({library.best_instruction_set()})"
        return "compiled" if self._compiles(energy) else "torch"

    def _needs_eager_mode(self, condition: Tensor | None) -> bool:
        """Tell whether only eager PyTorch can run the call. If so, refuse a backend that forbids it."""
        if condition is None and not differ_by_column(self.bounds):
            return False
        if self.backend in ("native", "compiled"):
            feature = "bounds for each column" if condition is None else "a condition"
            raise InputError(
                f"backend={self.backend} cannot take {feature}. Use backend=auto or backend=torch."
            )
        return True

    def _compiles(self, energy: Energy) -> bool:
        # A compiled step would miss a hook that was added after it was compiled.
        return self.backend == "compiled" and not has_hooks(energy)

    def _native_network(self, energy: Energy, x: Tensor) -> Network | None:
        """Return the energy's layers if the C kernel should run this call, and otherwise None."""
        if self.backend in ("torch", "compiled"):
            return None
        required = self.backend == "native"
        try:
            network = trace(energy, x)
        except UnsupportedEnergyError as reason:
            if required:
                raise InputError(
                    f"backend=native cannot run this energy: {reason}. Use backend=auto or backend=torch."
                ) from None
            return None
        if not library.load():
            if required:
                raise InputError(NO_KERNEL)
            warn_of_missing_kernel()
            return None
        threads = torch.get_num_threads()
        if required or kernel_is_faster(network, len(x), self.steps, threads, library.best_instruction_set()):
            return network
        return None

    # Lightning evaluates in inference mode, which enable_grad alone does not undo.
    @torch.inference_mode(False)
    def _run_in_torch(self, energy: Energy, x: Tensor, generator: torch.Generator | None) -> Tensor:
        x = x.detach().clone()
        generator = on_device(generator, x.device)
        # Each step's noise is drawn only when it is needed, into the same tensor.
        noise = torch.empty_like(x)
        noises = (noise.normal_(generator=generator) for _ in range(self.steps))
        shares = map(self.plan.share, range(self.steps))
        (x,) = self._take_steps(energy, shares, x, noises)
        return x

    def _take_steps(
        self, energy: Energy, shares: Iterable[float], x: Tensor, noises: Iterable[Tensor]
    ) -> tuple[Tensor]:
        """Take one step for each share of the step size. The result is a tuple, as `Graphs.run` needs."""
        plan = self.plan
        limits = plan.limits
        if self.bounds is not None:
            limits = limits._replace(bounds=walls_for(self.bounds, x))
        descend = compiled_step if self._compiles(energy) else eager_step
        for share, noise in zip(shares, noises, strict=True):
            noise_scale = plan.noise * math.sqrt(share) if plan.tied else plan.noise
            x = x.add(noise, alpha=noise_scale)
            x = descend(energy, x, plan.step_size * share, limits)
        return (x,)

    @torch.inference_mode(False)
    def _graph_key(self, energy: Energy, x: Tensor) -> tuple[str, str] | None:
        """Return the key of this call's CUDA graph, or None if the call should not use a graph."""
        if self.backend != "auto" or not can_record(x.device) or self.steps == 0 or x.numel() == 0:
            return None
        # Noise fills another memory layout in another order, so the result would differ from eager mode's.
        if not x.is_contiguous():
            return None
        operations = signature(partial(value_and_gradient, energy), x.detach().clone(), energy)
        if operations is None:
            return None
        return operations, repr(self.plan)

    def _graph_pieces(self, x: Tensor) -> Iterator[tuple[float, ...]]:
        """Split the chain into pieces that each fit in a graph, and yield each one's shares of the step."""
        plan = self.plan
        steps_that_fit = max(MAX_GRAPH_NOISE_BYTES // x.nbytes, 1)
        length = min(steps_that_fit, MAX_GRAPH_STEPS)
        for first in range(0, self.steps, length):
            stop = min(first + length, self.steps)
            yield tuple(plan.share(step) for step in range(first, stop))

    @torch.inference_mode(False)
    def _run_as_graph(
        self, key: object, energy: Energy, x: Tensor, generator: torch.Generator | None
    ) -> Tensor:
        start = x.detach().clone()
        generator = on_device(generator, x.device)
        x = start
        for shares in self._graph_pieces(start):
            # The noise is drawn outside the graph, by the same calls as in eager mode, so both are equal.
            noises = torch.stack([torch.empty_like(start).normal_(generator=generator) for _ in shares])
            (x,) = GRAPHS.run((key, shares), partial(self._take_steps, energy, shares), x, noises)
        return x


@cache
def warn_of_missing_kernel() -> None:
    """Warn that the C kernel was not built. The cache limits this to one warning in a process."""
    warnings.warn(NO_KERNEL, RuntimeWarning, stacklevel=4)
