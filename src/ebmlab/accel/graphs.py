"""Replay a computation as a CUDA graph, which takes one launch instead of thousands.

A replay repeats the same kernels on the same memory addresses, and runs no Python. Two safeguards keep it
correct. Each graph is stored under a key that covers everything that could change its kernels or addresses,
which `signature` computes. And a graph is used only if its first replay equals the eager result.
"""

import gc
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

Work = Callable[..., Sequence[Tensor]]
Replay = Callable[[], Sequence[Tensor]]
_HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# PyTorch gives these tags to operations that draw random numbers, or that need a tensor's values on the CPU.
_UNREPLAYABLE_TAGS = {
    torch.Tag.nondeterministic_seeded,
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
}


def record_on_cuda(work: Replay, device: torch.device) -> Replay:
    """Capture `work` as a CUDA graph, and return a function that replays it.

    Every replay writes its results into the same tensors.
    """
    graph = torch.cuda.CUDAGraph()
    with ExitStack() as stack:
        stack.enter_context(torch.cuda.device(device))
        caller_stream = torch.cuda.current_stream()
        side_stream = torch.cuda.Stream()
        side_stream.wait_stream(caller_stream)
        stack.callback(caller_stream.wait_stream, side_stream)
        # `torch.cuda.graph` switches streams too, but switches back only if the capture succeeds.
        stack.enter_context(torch.cuda.stream(side_stream))
        # Warm up first. A synchronisation is a plain error here, but in a capture it breaks the stream.
        with _synchronisation_forbidden():
            work()
        # The garbage collector could free another graph, which would also break the capture.
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        # As in torch.compile, this gives the graph its own cuBLAS workspace, which no other code can free.
        torch._C._cuda_clearCublasWorkspaces()
        stack.callback(torch._C._cuda_clearCublasWorkspaces)
        try:
            with torch.cuda.graph(graph, stream=side_stream, capture_error_mode="thread_local"):
                results = work()
        except Exception:
            # Some versions of PyTorch leave the global generator unusable until a capture has succeeded.
            with suppress(Exception), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side_stream):
                torch.zeros(1, device=device)
            raise

    def replay() -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay


@contextmanager
def _synchronisation_forbidden() -> Iterator[None]:
    """Make every operation that waits for the GPU raise an error inside the block."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)


# Each type of device that has graphs is listed here with its recorder. Tests add a stand-in for the CPU.
RECORDERS: dict[str, Callable[[Replay, torch.device], Replay]] = {"cuda": record_on_cuda}


def can_record(device: torch.device) -> bool:
    """Tell whether the device has graphs, and is not in the middle of capturing another."""
    already_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return device.type in RECORDERS and not already_capturing


class _Graph(NamedTuple):
    """Hold a recorded graph, and the tensors from which it reads its inputs."""

    static_inputs: list[Tensor]
    replay: Replay

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for static_input, tensor in zip(self.static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        return [result.clone() for result in self.replay()]  # the next replay overwrites the originals


class Graphs:
    """Cache the most recently used graphs. Work is recorded when its key is seen for the second time.

    Args:
        name: What the work is called in the warning that it cannot be recorded.
        size: The number of keys to keep.

    Attributes:
        refused: The latest keys whose recording failed. Their work runs eagerly.
    """

    def __init__(self, name: str, size: int = 4) -> None:
        self.name = name
        self.size = size
        self.refused: deque[Hashable] = deque(maxlen=64)
        # The most recently used key comes last. None marks a key that was seen but not yet recorded.
        self._graphs: dict[Hashable, _Graph | None] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[object, ...]:
        # A copy starts empty, because the copied model's tensors are at other addresses.
        return Graphs, (self.name, self.size)

    def run(self, key: Hashable, work: Work, *inputs: Tensor) -> Sequence[Tensor]:
        """Compute `work(*inputs)`, by replaying a graph if there is one.

        Args:
            key: What identifies the work. Equal keys must mean the same operations on the same outside
                tensors, such as weights, although the values in those tensors may have changed.
            work: A function that returns a sequence of tensors. It must change no tensor, draw no random
                numbers, and return nothing that requires a gradient.
            *inputs: The tensors that change from call to call.
        """
        if not can_record(inputs[0].device) or key in self.refused:
            return work(*inputs)
        full_key = (key, _kernel_choice_key(inputs))
        with self._lock, _autocast_cache_disabled():
            seen_before = full_key in self._graphs
            graph = self._mark_as_used(full_key)
            if graph is not None:
                return graph.run(inputs)
            results = work(*inputs)
            if seen_before:
                try:
                    self._graphs[full_key] = _record_and_verify(work, inputs, results)
                except Exception as error:
                    self.refused.append(key)
                    message = f"{self.name} runs without a CUDA graph: {first_line(error)}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
            return results

    def _mark_as_used(self, full_key: Hashable) -> _Graph | None:
        """Make the key the most recent one, evict the oldest if the cache is full, and return the graph."""
        graph = self._graphs.pop(full_key, None)
        self._graphs[full_key] = graph
        if len(self._graphs) > self.size:
            oldest_key = next(iter(self._graphs))
            del self._graphs[oldest_key]
        return graph


def first_line(error: Exception) -> str:
    """Return the first line of an error's message, as PyTorch's can run to many lines."""
    return str(error).strip().partition("\n")[0]


def _record_and_verify(work: Work, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> _Graph:
    """Record a graph of the work, and raise an error unless its replay gives exactly `expected`."""
    with torch.inference_mode(False):
        static_inputs = [tensor.detach().clone() for tensor in inputs]
    device = static_inputs[0].device
    replay = RECORDERS[device.type](partial(work, *static_inputs), device)
    for replayed, eager in zip(replay(), expected, strict=True):
        if not ((replayed == eager) | (replayed.isnan() & eager.isnan())).all():
            raise RuntimeError(
                "the replay gave other numbers than the eager run, as nondeterministic kernels can"
            )
    return _Graph(static_inputs, replay)


def _kernel_choice_key(inputs: Sequence[Tensor]) -> Hashable:
    """Collect what PyTorch chooses its kernels by: the inputs' layouts, the stream and the global flags."""
    device = inputs[0].device
    cudnn = torch.backends.cudnn
    return (
        tuple((x.shape, x.stride(), x.dtype, x.device) for x in inputs),
        torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None,
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cuda.matmul.fp32_precision,
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision),  # type: ignore[attr-defined]
    )


@contextmanager
def _autocast_cache_disabled() -> Iterator[None]:
    """Make autocast cast the weights at every use, so that the casts become part of a graph.

    A graph must not read autocast's cached copies, which go stale and are then freed.
    """
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def has_hooks(function: object) -> bool:
    """Tell whether any global module hook is set, or `function` is a module with a hook anywhere inside."""
    if any(getattr(nn.modules.module, f"_global{name}") for name in _HOOK_ATTRIBUTES):
        return True
    return any(getattr(module, name) for module in _submodules(function) for name in _HOOK_ATTRIBUTES)


def compilation_disabled() -> Any:
    """Return a context manager in which functions wrapped by `torch.compile` run eagerly."""
    # Nothing can have been compiled if Dynamo was never imported, and importing it takes a second.
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


def _submodules(function: object) -> list[nn.Module]:
    return list(function.modules()) if isinstance(function, nn.Module) else []


def signature(work: Callable[[Tensor], object], x: Tensor, owner: object) -> str | None:
    """Trace `work(x)` once, and return a key for its graph, or None if a replay could not replace it.

    The key lists every operation with its arguments, and the address of every tensor that the work reads
    but did not create. It therefore changes with a module's mode, an attribute, a closure or a replaced
    weight.

    Args:
        work: The function to trace.
        x: Its input.
        owner: The module that does the work. If it is no module, its hooks and attributes are not checked.
    """
    if has_hooks(owner):
        return None
    log = _OperationLog(x)
    attributes_before = [(module, dict(vars(module))) for module in _submodules(owner)]
    try:
        with compilation_disabled(), _autocast_cache_disabled(), log:
            work(x)
    except Exception:  # if the work itself is at fault, its eager run will raise the error again
        log.replayable = False
    for module, attributes in attributes_before:
        # A replay would not update state that is kept in Python, and this extra call must not either.
        if _attributes_changed(module, attributes):
            log.replayable = False
            vars(module).clear()
            vars(module).update(attributes)
    if not log.replayable:
        return None
    # A kernel that is launched from outside PyTorch reads weights without appearing in the log.
    weights = owner.parameters() if isinstance(owner, nn.Module) else []
    return repr((log.calls, [weight.data_ptr() for weight in weights]))


def _attributes_changed(module: nn.Module, before: dict[str, object]) -> bool:
    now = vars(module)
    return now.keys() != before.keys() or any(now[name] is not before[name] for name in now)


class _OperationLog(TorchDispatchMode):
    """Log every operation, and raise an error before any that a graph could not replay.

    Such an operation draws random numbers, moves values between the device and the CPU, or writes to a
    tensor that the work did not create.
    """

    _INPUT = 0

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.device = x.device
        self.replayable = True
        self.calls: list[object] = []
        # The addresses of the input and of intermediate results change from call to call. So the log names
        # them by number, in their order of creation.
        self._number_at_address = {x.untyped_storage().data_ptr(): self._INPUT}
        self._kept_alive: list[Tensor] = []  # so that no address is used twice

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        names = (argument.name for argument in func._schema.arguments)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        self._require_replayable(func, arguments)
        values = list(arguments.values())
        self.calls.append((str(func), self._describe(values), list(kwargs)))
        addresses_read = {self._address(tensor) for tensor in _tensors_in(values)}
        result = func(*args, **kwargs)
        for tensor in _tensors_in([result]):
            self._kept_alive.append(tensor)
            address = self._address(tensor)
            if address not in addresses_read:  # otherwise it is a view, or was written in place
                self._number_at_address.setdefault(address, len(self._number_at_address))
        return result

    def _require_replayable(self, func: Any, arguments: dict[str, Any]) -> None:
        name = func.overloadpacket.__name__
        if name == "index":
            # Indexing is tagged as having a dynamic shape, but that is true only with a boolean mask.
            indices = _tensors_in(arguments["indices"])
            self._require(all(index.dtype in (torch.int32, torch.int64) for index in indices))
        else:
            # `torch.tensor(...)` appears as lift_fresh, after it has already copied data from the CPU.
            self._require(name != "lift_fresh" and _UNREPLAYABLE_TAGS.isdisjoint(func.tags))
        written = [
            arguments.get(argument.name)
            for argument in func._schema.arguments
            if argument.alias_info and argument.alias_info.is_write
        ]
        if arguments.get("training"):  # batch norm's schema does not declare that it writes its statistics
            written.append(arguments.get("running_mean"))
        self._require(all(self._is_intermediate(tensor) for tensor in _tensors_in(written)))

    def _require(self, condition: bool) -> None:
        if not condition:
            self.replayable = False  # in case the work catches the error
            raise RuntimeError("this operation cannot be replayed in a CUDA graph")

    def _is_intermediate(self, tensor: Tensor) -> bool:
        """Tell whether the work itself created this tensor's memory."""
        number = self._number_at_address.get(self._address(tensor))
        return number is not None and number != self._INPUT

    def _address(self, tensor: Tensor) -> int:
        # A graph would freeze the value of a scalar on the CPU, and a subclass may run Python code.
        self._require(tensor.device == self.device and type(tensor) in (Tensor, nn.Parameter))
        return tensor.untyped_storage().data_ptr()

    def _describe(self, value: object) -> object:
        """Replace each tensor in an argument by its identity and its layout."""
        if isinstance(value, list | tuple):
            return [self._describe(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        address = self._address(value)
        # An outside tensor is named by its address, negated so that it cannot equal one of the numbers.
        identity = self._number_at_address.get(address, -address)
        return (identity, value.storage_offset(), value.shape, value.stride(), value.dtype)


def _tensors_in(values: Sequence[object]) -> Iterator[Tensor]:
    """Yield the tensors in nested lists and tuples."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from _tensors_in(value)
        elif isinstance(value, Tensor):
            yield value
