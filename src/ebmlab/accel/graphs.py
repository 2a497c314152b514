"""Replaying work as a CUDA graph: one launch in place of thousands.

A replay repeats the same kernels on the same addresses, and runs no Python. So each graph has a key that
holds all that could change its kernels or addresses, and its first replay must equal the eager result.
"""

import gc
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

Work = Callable[..., Sequence[Tensor]]
Replay = Callable[[], Sequence[Tensor]]
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_UNREPEATABLE = {
    torch.Tag.nondeterministic_seeded,
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
}


def record_on_cuda(work: Replay, device: torch.device) -> Replay:
    """What replays `work`, and gives its results in the same tensors each time."""
    graph = torch.cuda.CUDAGraph()
    with ExitStack() as stack:
        stack.enter_context(torch.cuda.device(device))
        caller, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(caller)
        stack.callback(caller.wait_stream, side)
        stack.enter_context(torch.cuda.stream(side))  # `graph` restores the stream only if it succeeds
        with _waits_refused():  # here a wait is a plain error, while in a capture it spoils the stream
            work()
        if gc.isenabled():  # freeing another graph spoils a capture too
            gc.disable()
            stack.callback(gc.enable)
        # As torch.compile does: the graph then owns its cuBLAS workspace, which others could otherwise free.
        torch._C._cuda_clearCublasWorkspaces()
        stack.callback(torch._C._cuda_clearCublasWorkspaces)
        try:
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                results = work()
        except Exception:
            # Some versions leave the global generator unusable until a capture ends well.
            with suppress(Exception), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side):
                torch.zeros(1, device=device)
            raise

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay


@contextmanager
def _waits_refused() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


RECORDERS: dict[str, Callable[[Replay, torch.device], Replay]] = {"cuda": record_on_cuda}


def can_record(device: torch.device) -> bool:
    inside_another = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return device.type in RECORDERS and not inside_another


class Graphs:
    """The graphs of the `size` latest keys. Work is recorded when its key comes a second time."""

    def __init__(self, name: str, size: int = 4) -> None:
        self.name, self.size = name, size
        self.refused: deque[Hashable] = deque(maxlen=64)
        self._graphs: dict[Hashable, tuple[list[Tensor], Replay] | None] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[object, ...]:
        return Graphs, (self.name, self.size)  # a copy's tensors would lie elsewhere

    def run(self, key: Hashable, work: Work, *inputs: Tensor) -> Sequence[Tensor]:
        """`work(*inputs)`, which must change no tensor, draw nothing, and give results with no gradient.

        Equal keys promise the same operations on the same other tensors, whose values may have changed.
        """
        if not can_record(inputs[0].device) or key in self.refused:
            return work(*inputs)
        whole_key = key, _circumstances(inputs)
        with self._lock, _no_cached_casts():
            seen = whole_key in self._graphs
            graph = self._graphs[whole_key] = self._graphs.pop(whole_key, None)
            if len(self._graphs) > self.size:
                del self._graphs[next(iter(self._graphs))]
            if graph:
                for slot, tensor in zip(graph[0], inputs, strict=True):
                    slot.copy_(tensor)
                return [result.clone() for result in graph[1]()]
            results = work(*inputs)
            try:
                self._graphs[whole_key] = _checked_graph(work, inputs, results) if seen else None
            except Exception as error:
                self.refused.append(key)
                reason = str(error).strip().partition("\n")[0]
                warnings.warn(f"{self.name} runs without a CUDA graph: {reason}", RuntimeWarning, 2)
            return results


def _checked_graph(
    work: Work, inputs: Sequence[Tensor], expected: Sequence[Tensor]
) -> tuple[list[Tensor], Replay]:
    with torch.inference_mode(False):
        slots = [tensor.detach().clone() for tensor in inputs]
    replay = RECORDERS[slots[0].device.type](partial(work, *slots), slots[0].device)
    for ours, eager in zip(replay(), expected, strict=True):
        if not ((ours == eager) | (ours.isnan() & eager.isnan())).all():
            raise RuntimeError("its replay gave other numbers, as kernels that are not deterministic do")
    return slots, replay


def _circumstances(inputs: Sequence[Tensor]) -> Hashable:
    """The inputs' layouts, and the settings by which PyTorch chooses kernels."""
    device, cudnn = inputs[0].device, torch.backends.cudnn
    return (
        *((x.shape, x.stride(), x.dtype, x.device) for x in inputs),
        device.type == "cuda" and torch.cuda.current_stream(device).cuda_stream,
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.fp32_precision,
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision),  # type: ignore[attr-defined]
    )


@contextmanager
def _no_cached_casts() -> Iterator[None]:
    """A graph must cast the weights itself: autocast's copies go stale, and are then freed."""
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def has_hooks(function: object) -> bool:
    return any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS) or any(
        getattr(module, hooks) for module in _modules(function) for hooks in _HOOKS
    )


def as_written() -> Any:
    """A context in which compiled code runs uncompiled. It spares the second that importing dynamo takes."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def _modules(function: object) -> list[nn.Module]:
    return list(function.modules()) if isinstance(function, nn.Module) else []


def signature(work: Callable[[Tensor], object], x: Tensor, owner: object) -> str | None:
    """A key for `work(x)`, from watching it once, or None if a replay could not stand in for it.

    It has each operation with its numbers, and the address of each tensor that comes from elsewhere. So it
    follows a mode, an attribute, a closure or a replaced weight. `owner` is the module that does the work.
    """
    if has_hooks(owner):
        return None
    watch, before = _Watch(x), [(vars(module), dict(vars(module))) for module in _modules(owner)]
    try:
        with as_written(), _no_cached_casts(), watch:
            work(x)
    except Exception:  # if the work is at fault, its eager run raises that again
        watch.repeatable = False
    for now, earlier in before:
        if now.keys() != earlier.keys() or any(now[name] is not earlier[name] for name in now):
            watch.repeatable = False  # it keeps state in Python, which our look must not have moved
            now.clear()
            now.update(earlier)
    # A kernel that is launched from outside of PyTorch reads weights unseen.
    weights = [weight.data_ptr() for weight in owner.parameters()] if isinstance(owner, nn.Module) else []
    return repr((watch.calls, weights)) if watch.repeatable else None


class _Watch(TorchDispatchMode):
    """Lists operations, and stops before one that draws, reads to the host or changes an outside tensor."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.device, self.repeatable = x.device, True
        self.calls: list[object] = []
        self.made = {x.untyped_storage().data_ptr(): 0}  # the work's own memory, numbered
        self.kept: list[Tensor] = []  # so that no address is used twice

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, schema = kwargs or {}, func.overloadpacket.__name__, func._schema.arguments
        named = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        if name == "index":  # whose shape depends on values only for a mask
            self.require(all(i.dtype in (torch.int32, torch.int64) for i in _tensors(named["indices"])))
        else:  # `torch.tensor` has copied from the host by the time that it lifts
            self.require(name != "lift_fresh" and _UNREPEATABLE.isdisjoint(func.tags))
        written = [named.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
        if named.get("training"):  # batch norm does not declare this
            written.append(named.get("running_mean"))
        self.require(all(self.made.get(self.address(tensor)) for tensor in _tensors(written)))
        self.calls.append((str(func), self.describe([*named.values()]), [*kwargs]))
        read = {self.address(tensor) for tensor in _tensors([*named.values()])}
        result = func(*args, **kwargs)
        for tensor in _tensors([result]):
            self.kept.append(tensor)
            if (address := self.address(tensor)) not in read:
                self.made.setdefault(address, len(self.made))
        return result

    def require(self, condition: bool) -> None:
        if not condition:
            self.repeatable = False  # in case the work catches the error
            raise RuntimeError("this cannot be replayed")

    def address(self, tensor: Tensor) -> int:
        # A number in a CPU tensor would be recorded by its value.
        self.require(tensor.device == self.device and type(tensor) in (Tensor, nn.Parameter))
        return tensor.untyped_storage().data_ptr()

    def describe(self, value: object) -> object:
        if isinstance(value, list | tuple):
            return [self.describe(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        address = self.address(value)
        return (
            self.made.get(address, -address),
            value.storage_offset(),
            value.shape,
            value.stride(),
            value.dtype,
        )


def _tensors(values: Sequence[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors(value)
        elif isinstance(value, Tensor):
            yield value
