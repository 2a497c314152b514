"""Unadjusted Langevin dynamics."""

import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import ClassVar, Literal

import torch
from torch import Tensor

from ebmlab.accel.graphs import Graphs, can_record, has_hooks, signature
from ebmlab.energies import Energy
from ebmlab.errors import InputError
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
from ebmlab.sampling.native import library
from ebmlab.sampling.native.kernel import kernel_is_faster, run_chains
from ebmlab.sampling.native.tracing import Network, UnsupportedEnergyError, trace

NO_KERNEL = (
    "ebmlab was installed without its native sampler, so sampling on the CPU is several times slower. "
    "Install a C compiler, then install ebmlab again."
)
# A graph holds all of its noise, so a chain past either limit replays in pieces.
GRAPH_STEPS, GRAPH_NOISE_BYTES = 512, 2**27
GRAPHS = Graphs("this energy's chain")


@dataclass(frozen=True)
class Langevin:
    """Each step adds noise and then descends the clipped gradient, returning to `bounds` after both.

    Args:
        steps: The length of a chain.
        step_size: The factor on the gradient of the energy.
        noise: The noise's standard deviation, or "tied" for sqrt(2 * step_size), which targets exp(-E).
        grad_clip: A limit on the size of each gradient entry.
        bounds: The (low, high) limits of each coordinate.
        backend: "torch" runs any energy on any device. "native" is the CPU kernel, and refuses an
            energy that it cannot compute. "auto" takes the kernel where it applies and is faster,
            and on a GPU replays the chain as a CUDA graph, with the results of "torch".
            "compiled" gives each step to `torch.compile`, which on a GPU replays it as a CUDA graph.
        walls: "clamp" stops a coordinate at `bounds`. "reflect" folds it back, so that no mass piles up
            on the walls, and tied noise targets exp(-E) on the box.
        schedule: How the step size falls along the chain. Tied noise follows it; other noise stays.
        final_share: The last step's size as a share of `step_size`, unless the schedule is constant.
    """

    kind: ClassVar = "sampler"
    provenance: ClassVar = ("backend",)

    steps: int
    step_size: float
    noise: float | Literal["tied"]
    grad_clip: float | None = None
    bounds: tuple[float, float] | None = None
    backend: Literal["auto", "torch", "native", "compiled"] = "auto"
    walls: Literal["clamp", "reflect"] = "clamp"
    schedule: Schedule = "constant"
    final_share: float = 0.1

    def __post_init__(self) -> None:
        if not 0 <= self.steps < 2**31:
            raise InputError(f"steps must be from 0 to 2^31 - 1, not {self.steps}")
        if not (0 <= self.step_size < math.inf and 0 <= self.noise_scale < math.inf):
            raise InputError("step_size and noise must be finite and not negative")
        if self.grad_clip is not None and not self.grad_clip > 0:
            raise InputError(f"grad_clip must be positive, not {self.grad_clip}")
        if self.bounds is not None and not (len(self.bounds) == 2 and self.bounds[0] < self.bounds[1]):
            raise InputError(f"bounds must be (low, high) with low < high, not {self.bounds}")
        if self.backend not in ("auto", "torch", "native", "compiled"):
            raise InputError(f"backend must be auto, torch, native or compiled, not {self.backend!r}")
        if self.walls not in ("clamp", "reflect"):
            raise InputError(f"walls must be clamp or reflect, not {self.walls!r}")
        if self.walls == "reflect" and not (self.bounds and math.isfinite(self.bounds[1] - self.bounds[0])):
            raise InputError(f"walls=reflect needs finite bounds, not {self.bounds}")
        check_schedule(self.schedule, self.final_share)

    @property
    def noise_scale(self) -> float:
        return math.sqrt(2 * self.step_size) if self.noise == "tied" else self.noise

    @property
    def temperature(self) -> float:
        """The T of the density exp(-E / T) that small unclamped steps would sample, at the first step."""
        return self.noise_scale**2 / (2 * self.step_size) if self.step_size else math.inf

    @property
    def plan(self) -> ChainPlan:
        limits, tied = Limits(self.grad_clip, self.bounds, self.walls == "reflect"), self.noise == "tied"
        return ChainPlan(
            self.steps, self.step_size, self.noise_scale, tied, self.schedule, self.final_share, limits
        )

    def __call__(self, energy: Energy, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Run one chain from each row of `x`. No gradient flows through the result."""
        if key := self._graph_key(energy, x):
            return self._replay(key, energy, x, generator)
        network = self._native_network(energy, x) if len(x) else None
        if network is None:
            return self._run_in_torch(energy, x, generator)
        return run_chains(network, self.plan, x, draw_seed(generator), library.instruction_sets()[-1])

    def backend_for(self, energy: Energy, x: Tensor) -> str:
        """What a call would run on: "torch", "graph", "compiled", or "native" with its instruction set."""
        if key := self._graph_key(energy, x):
            return "torch" if (key, next(self._pieces(x))) in GRAPHS.refused else "graph"
        if self._native_network(energy, x):
            return f"native ({library.instruction_sets()[-1]})"
        return "compiled" if self._compiles(energy) else "torch"

    def _compiles(self, energy: Energy) -> bool:
        # A compiled graph would miss a hook that was added after it.
        return self.backend == "compiled" and not has_hooks(energy)

    def _native_network(self, energy: Energy, x: Tensor) -> Network | None:
        if self.backend in ("torch", "compiled"):
            return None
        try:
            network = trace(energy, x)
        except UnsupportedEnergyError as reason:
            if self.backend == "native":
                raise InputError(f"backend=native cannot run this energy: {reason}") from None
            return None
        if library.load():
            job = (len(x), self.steps, torch.get_num_threads(), library.instruction_sets()[-1])
            return network if self.backend == "native" or kernel_is_faster(network, *job) else None
        if self.backend == "native":
            raise InputError(NO_KERNEL)
        warn_of_missing_kernel()
        return None

    # Lightning evaluates in inference mode, which enable_grad alone does not undo.
    @torch.inference_mode(False)
    def _run_in_torch(self, energy: Energy, x: Tensor, generator: torch.Generator | None) -> Tensor:
        x, generator = x.detach().clone(), on_device(generator, x.device)
        noise = torch.empty_like(x)
        noises = (noise.normal_(generator=generator) for _ in range(self.steps))
        return self._advance(energy, map(self.plan.share, range(self.steps)), x, noises)[0]

    def _advance(
        self, energy: Energy, shares: Iterable[float], x: Tensor, noises: Iterable[Tensor]
    ) -> tuple[Tensor]:
        plan, advance = self.plan, compiled_step if self._compiles(energy) else eager_step
        for share, noise in zip(shares, noises, strict=True):
            x = x.add(noise, alpha=plan.noise * (math.sqrt(share) if plan.tied else 1))
            x = advance(energy, x, plan.step_size * share, plan.limits)
        return (x,)

    @torch.inference_mode(False)
    def _graph_key(self, energy: Energy, x: Tensor) -> tuple[str, str] | None:
        # Noise fills another layout in another order.
        if not (
            self.backend == "auto" and can_record(x.device) and self.steps and x.numel() and x.is_contiguous()
        ):
            return None
        watched = signature(partial(value_and_gradient, energy), x.detach().clone(), energy)
        return (watched, repr(self.plan)) if watched else None

    def _pieces(self, x: Tensor) -> Iterator[tuple[float, ...]]:
        """The step shares of each graph that a chain takes."""
        plan, length = self.plan, min(max(GRAPH_NOISE_BYTES // x.nbytes, 1), GRAPH_STEPS)
        for first in range(0, self.steps, length):
            yield tuple(map(plan.share, range(self.steps)[first : first + length]))

    @torch.inference_mode(False)
    def _replay(self, key: object, energy: Energy, x: Tensor, generator: torch.Generator | None) -> Tensor:
        x, generator = x.detach().clone(), on_device(generator, x.device)
        like = x
        for shares in self._pieces(x):
            # Drawn outside of the graph, by the eager loop's own calls, so both get the same numbers.
            noises = torch.stack([torch.empty_like(like).normal_(generator=generator) for _ in shares])
            (x,) = GRAPHS.run((key, shares), partial(self._advance, energy, shares), x, noises)
        return x


@cache
def warn_of_missing_kernel() -> None:
    warnings.warn(NO_KERNEL, RuntimeWarning, stacklevel=4)
