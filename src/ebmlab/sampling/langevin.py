"""Unadjusted Langevin dynamics."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import ClassVar, Literal

import torch
from torch import Tensor

from ebmlab.errors import InputError
from ebmlab.sampling.native import library
from ebmlab.sampling.native.kernel import run_chains
from ebmlab.sampling.native.tracing import Network, UnsupportedEnergyError, trace
from ebmlab.sampling.schedule import Schedule, check_schedule, step_share

Energy = Callable[[Tensor], Tensor]
NO_KERNEL = (
    "ebmlab was installed without its native sampler, so sampling on the CPU is about 4 times slower. "
    "Install a C compiler, then install ebmlab again."
)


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
            energy that it cannot compute. "auto" takes the kernel where it applies.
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
    backend: Literal["auto", "torch", "native"] = "auto"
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
        if self.backend not in ("auto", "torch", "native"):
            raise InputError(f"backend must be auto, torch or native, not {self.backend!r}")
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

    def __call__(self, energy: Energy, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Run one chain from each row of `x`. No gradient flows through the result."""
        network = self._native_network(energy, x) if len(x) else None
        if network is None:
            return self._run_in_torch(energy, x, generator)
        return run_chains(network, self, x, _draw_seed(generator), library.instruction_sets()[-1])

    def backend_for(self, energy: Energy, x: Tensor) -> str:
        """What a call would run on: "torch", or "native" with its instruction set."""
        return f"native ({library.instruction_sets()[-1]})" if self._native_network(energy, x) else "torch"

    def _native_network(self, energy: Energy, x: Tensor) -> Network | None:
        if self.backend == "torch":
            return None
        try:
            network = trace(energy, x)
        except UnsupportedEnergyError as reason:
            if self.backend == "native":
                raise InputError(f"backend=native cannot run this energy: {reason}") from None
            return None
        if library.load():
            return network
        if self.backend == "native":
            raise InputError(NO_KERNEL)
        _warn_of_missing_kernel()
        return None

    # Lightning evaluates in inference mode, which enable_grad alone does not undo.
    @torch.inference_mode(False)
    def _run_in_torch(self, energy: Energy, x: Tensor, generator: torch.Generator | None) -> Tensor:
        x = x.detach().clone()
        if generator is not None and generator.device.type != x.device.type:
            generator = torch.Generator(x.device).manual_seed(_draw_seed(generator))
        noise = torch.empty_like(x)
        for step in range(self.steps):
            share = step_share(self.schedule, self.final_share, step, self.steps)
            noise_scale = self.noise_scale * (math.sqrt(share) if self.noise == "tied" else 1)
            x = self._confine(x.add(noise.normal_(generator=generator), alpha=noise_scale))
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(energy(x.requires_grad_()).sum(), x)
            if self.grad_clip is not None:
                gradient = gradient.clamp(-self.grad_clip, self.grad_clip)
            x = self._confine(x.detach().sub(gradient, alpha=self.step_size * share))
        return x

    def _confine(self, x: Tensor) -> Tensor:
        if self.bounds is None:
            return x
        low, high = self.bounds
        if self.walls == "reflect":
            folded = high - ((x - low).remainder(2 * (high - low)) - (high - low)).abs()
            x = torch.where((x < low) | (x > high), folded, x)
        return x.clamp_(low, high)


def _draw_seed(generator: torch.Generator | None) -> int:
    device = generator.device if generator else "cpu"
    return int(torch.randint(2**63 - 1, (), generator=generator, device=device))


@cache
def _warn_of_missing_kernel() -> None:
    warnings.warn(NO_KERNEL, RuntimeWarning, stacklevel=4)
